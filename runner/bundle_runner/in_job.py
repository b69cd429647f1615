"""What `import bundler` gives inside a job, where the laptop's package is not installed."""

from __future__ import annotations

from typing import NoReturn

from bundle_runner.context import context
from bundle_runner.errors import BundleError, JobError

__all__ = ["Bundle", "BundleError", "Job", "JobError", "build", "context", "ship"]


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise BundleError(
        "a job cannot build or submit other jobs",
        'move the call under `if __name__ == "__main__":`, or into a function that stays at home',
    )


build = ship = _refuse


class Bundle:
    __init__ = _refuse


class Job:
    __init__ = attach = _refuse
