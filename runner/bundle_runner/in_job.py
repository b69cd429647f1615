"""What `import bundler` gives inside a job, where the laptop's package is not installed."""

from __future__ import annotations

from typing import Any

from bundle_runner.context import Context, context
from bundle_runner.decorated import Direct, refuse_nesting
from bundle_runner.errors import BundleError, JobError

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

barrier = batch = build = du = hold = ship = sweep = refuse_nesting


def remote(function: Any = None, /, **options: object) -> Any:
    return Direct if function is None else Direct(function)


class _AtHomeOnly:
    __init__ = attach = find = refuse_nesting

    def __class_getitem__(cls, item: object) -> type:
        return cls  # For annotations.


Bundle = Executor = Job = Map = Remote = Sweep = _AtHomeOnly
