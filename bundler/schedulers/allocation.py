"""A released path, which other packages' back ends import."""

from bundler.backends.batch.allocation.scheduler import *  # noqa: F403
from bundler.backends.batch.allocation.scheduler import AllocationScheduler

Allocation = AllocationScheduler
