"""A released path, which other packages' back ends import."""

from bundler.backends.base import *  # noqa: F403
