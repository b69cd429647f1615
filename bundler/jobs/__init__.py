"""Jobs: planning one, submitting it, and finding out what came of it."""
