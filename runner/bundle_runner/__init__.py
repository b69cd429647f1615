"""The host's side: makes the venv, starts Ray and calls the function.

This package travels in every bundle as `runner.pyz`. It runs on Python 3.9, and keeps to the
standard library until it is inside the job's venv. It also defines the stored formats, which the
laptop's side imports from here.
"""
