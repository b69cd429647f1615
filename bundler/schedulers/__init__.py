"""Schedulers render a plan and parse replies. They do no I/O."""

from __future__ import annotations

import importlib

from bundle_runner.errors import BundleError
from bundler.schedulers.seams import Scheduler

_CLASSES = {"allocation": "Allocation", "host": "HostScheduler", "slurm": "Slurm"}


def scheduler_named(name: str) -> Scheduler:
    if name not in _CLASSES:
        raise BundleError(f"there is no scheduler {name!r}", "upgrade function-bundler")
    module = importlib.import_module(f"{__name__}.{name}")
    scheduler: Scheduler = getattr(module, _CLASSES[name])()
    return scheduler
