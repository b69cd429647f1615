"""The files that travel beside the code."""
