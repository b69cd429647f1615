"""A server with no scheduler, where the runners queue among themselves."""

from __future__ import annotations

from bundler.backends.base import Backend
from bundler.backends.batch.host.scheduler import HostScheduler


class HostBackend(Backend):
    scheduler_type = HostScheduler
