"""This machine: its hardware, its processes and its files."""
