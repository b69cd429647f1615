"""Runs commands and moves files on a host: locally, through paramiko or through OpenSSH."""
