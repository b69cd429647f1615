"""What the project's Python could import, and from where."""
