"""Gives a job script what `sbatch` would: its variables, output files, modules and steps."""
