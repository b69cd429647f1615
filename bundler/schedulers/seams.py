"""A released path, which other packages' back ends import."""

from bundler.backends.scheduler import *  # noqa: F403
from bundler.backends.scheduler import SchedulerJobId

Ticket = SchedulerJobId
