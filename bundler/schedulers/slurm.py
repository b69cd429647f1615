"""A released path, which other packages' back ends import."""

from bundler.backends.batch.slurm.scheduler import *  # noqa: F403
