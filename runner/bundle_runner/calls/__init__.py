"""Inside the venv: loads the function, calls it, and stores what came of it."""
