"""Chooses conda packages, where the project needs what only a conda channel has."""
