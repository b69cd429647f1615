"""Readers of the files in which pip, uv, Poetry and PDM keep a project's requirements."""
