"""The Slurm allocation that this process is already inside."""

from __future__ import annotations

from bundler.backends.base import Backend
from bundler.backends.batch.allocation.scheduler import AllocationScheduler


class AllocationBackend(Backend):
    scheduler_type = AllocationScheduler
