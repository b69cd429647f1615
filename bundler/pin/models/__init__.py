"""Pins the models and data sets that a job downloads, by revision and by hash."""
