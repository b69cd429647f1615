"""What is on this machine: the project's files, its variables, and which of them are private."""
