"""Bundle a Python function with all that it needs, and run it on a cluster.

Only the names in `__all__` are public. Each is loaded on first use, so importing this is cheap.
"""

from __future__ import annotations

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from bundle_runner.context import context
    from bundle_runner.errors import BundleError, JobError
    from bundler.api.building import build
    from bundler.api.shipping import ship
    from bundler.archive.reader import Bundle
    from bundler.jobs.job import Job

__all__ = ["Bundle", "BundleError", "Job", "JobError", "build", "context", "ship"]

_HOMES = {
    "Bundle": "bundler.archive.reader",
    "BundleError": "bundle_runner.errors",
    "Job": "bundler.jobs.job",
    "JobError": "bundle_runner.errors",
    "build": "bundler.api.building",
    "context": "bundle_runner.context",
    "ship": "bundler.api.shipping",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bundler' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
