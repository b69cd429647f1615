"""Reads one Python file. What is learned depends on its bytes alone, so it can be cached."""
