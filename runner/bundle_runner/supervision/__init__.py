"""Outside the venv: sets a node up, starts Ray and the call, and records how they ended."""
