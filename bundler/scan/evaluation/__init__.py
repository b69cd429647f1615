"""Follows a program's source with the job's own arguments, and runs none of it.

That shows whether its parser takes the command, which files it is sure to read, and which models
it loads. A value that the source does not show is `UNKNOWN`, and a test of one takes both branches.
"""
