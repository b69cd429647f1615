"""What is stored, and read by both sides: the manifest, the run directory and the journal."""
