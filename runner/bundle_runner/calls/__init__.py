"""Inside the venv: loads the function, calls it, and stores the outcome."""
