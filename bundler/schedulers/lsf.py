"""A released path, which other packages' back ends import."""

from bundler.backends.batch.lsf.scheduler import *  # noqa: F403
