"""Stops a job when it looks for something that the laptop has and the job lacks.

Every Python of the job loads `hooks` as it starts, so these modules import next to nothing.
"""

# Holds the lines of a `checks.Settings`. Without it there is no guard.
VARIABLE = "BUNDLE_GUARD"
SAVED_PATH_HINT = "that run has saved an absolute path to its own folder; make it relative"
