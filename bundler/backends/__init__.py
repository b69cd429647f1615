"""The services that run jobs, one folder each. `base` says what a back end is."""
