"""Finds a Python, and makes or reuses the job's venv."""
