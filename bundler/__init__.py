"""Bundle a Python function with all that it needs, and run it on a cluster.

Only the names in `__all__` are public. Each is loaded on first use, so importing this is cheap.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from bundle_runner.context import Context, context
    from bundle_runner.errors import BundleError, JobError
    from bundler.api.batches import barrier, batch
    from bundler.api.building import Bundle, build
    from bundler.api.executor import Executor
    from bundler.api.remote import Remote, remote
    from bundler.api.shipping import du, hold, ship
    from bundler.api.sweep import Sweep, sweep
    from bundler.jobs.job import Job, Map

__all__ = [
    "Bundle",
    "BundleError",
    "Context",
    "Executor",
    "Job",
    "JobError",
    "Map",
    "Remote",
    "Sweep",
    "barrier",
    "batch",
    "build",
    "context",
    "du",
    "hold",
    "remote",
    "ship",
    "sweep",
]

_HOMES = {
    "Bundle": "bundler.api.building",
    "BundleError": "bundle_runner.errors",
    "Context": "bundle_runner.context",
    "Executor": "bundler.api.executor",
    "Job": "bundler.jobs.job",
    "JobError": "bundle_runner.errors",
    "Map": "bundler.jobs.job",
    "Remote": "bundler.api.remote",
    "Sweep": "bundler.api.sweep",
    "barrier": "bundler.api.batches",
    "batch": "bundler.api.batches",
    "build": "bundler.api.building",
    "context": "bundle_runner.context",
    "du": "bundler.api.shipping",
    "hold": "bundler.api.shipping",
    "remote": "bundler.api.remote",
    "ship": "bundler.api.shipping",
    "sweep": "bundler.api.sweep",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bundler' has no attribute {name!r}")
        importlib.import_module("bundle_runner.errors").refuse_windows()
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
