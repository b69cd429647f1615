"""`--slim`: only what the function can reach of its own file."""
