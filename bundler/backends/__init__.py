"""The services that run jobs, one file or folder each. `base` says what a back end is."""
