"""SSH through paramiko, behaving as the user's own `ssh` would."""
