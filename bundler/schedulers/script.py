"""A released path, which other packages' back ends import."""

from bundler.backends.script import *  # noqa: F403
