"""Absolute paths into earlier runs, in the files that a job gets from them.

In texts, pickles and links they are changed to the job's own. A path in any other file still
leads into the earlier run, so the job must not change its copy of what that path names.
"""
