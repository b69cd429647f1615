"""Reads a job script for the paths and environments of its cluster, and makes it portable."""
