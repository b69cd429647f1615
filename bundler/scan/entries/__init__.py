"""What a bundle runs: a function, or a command resolved as the shell and Python would."""
