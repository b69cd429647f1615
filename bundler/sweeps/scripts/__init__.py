"""Programs that are started with the project's Python, which has its libraries."""
