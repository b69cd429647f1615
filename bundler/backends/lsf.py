"""A released path, which other packages' back ends import."""

from bundler.backends.batch.lsf import *  # noqa: F403
