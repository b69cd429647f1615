"""A released path, which other packages' back ends import."""

from bundler.backends.batch.host.scheduler import *  # noqa: F403
