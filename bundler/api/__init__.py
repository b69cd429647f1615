"""The Python front end: thin layers over building and submitting."""
