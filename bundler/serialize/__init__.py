"""Pickles arguments and live functions, and learns from doing so what the job will need."""
