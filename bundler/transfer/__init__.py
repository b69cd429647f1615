"""Sends listings of files to a host, and fetches them from it."""
