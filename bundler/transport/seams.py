"""A released path, which other packages' back ends import."""

from bundler.transport.base import *  # noqa: F403
