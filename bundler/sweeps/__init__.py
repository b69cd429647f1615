"""Sweeps: reading a file, expanding it into points, submitting them, and tables of the results."""
