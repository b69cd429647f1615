"""What a function can learn about the job that runs it."""

from __future__ import annotations

import functools
import json
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from bundle_runner.errors import BundleError

# In the environment, so that Ray's workers and child processes see it too.
VARIABLE = "BUNDLE_CONTEXT"
PROJECT_VARIABLE = "BUNDLE_PROJECT_DIR"  # The job's copy of the laptop's current folder.
# Names folders that a job's Python searches after site-packages, as it would an editable install.
SITE_PATH_VARIABLE = "BUNDLE_SITE_PATH"
RELOCATIONS_VARIABLE = "BUNDLE_RELOCATIONS"  # As JSON, for the arguments of each call.
# Set for a command, whose own `ray.init()` is to join the job's Ray.
JOIN_RAY_VARIABLE = "BUNDLE_JOIN_RAY"
RAY_POOL_VARIABLE = "BUNDLE_RAY_POOL"  # Makes the function's `multiprocessing.Pool` Ray's.
CALLER_VARIABLE = "BUNDLE_CALLER"  # The id of the process that calls the function.
MPI_VARIABLE = "BUNDLE_MPI"  # Set where a launcher starts that process, and gives it its rank.

_DEFAULTS: list[object] = []  # Handlers of ours that stand for having none.


class Requeue(BaseException):
    """Ends the attempt. Not an `Exception`, so that the function does not catch it."""


@dataclass(frozen=True)
class Context:
    """The running job, as `bundler.context()` describes it to the function."""

    job_id: str
    output_dir: Path  # Where the function starts. `bundle pull` fetches what is written here.
    checkpoint_dir: Path  # Kept from one attempt to the next.
    attempt: int = 0
    task_index: int = 0  # The call's place in a map, a batch or a sweep.
    _warning: str = field(default="", repr=False)  # This file is made to ask for a stop.
    _warn_at: float | None = field(default=None, repr=False)
    _stop_at: float | None = field(default=None, repr=False)

    @property
    def time_left(self) -> float | None:
        """Seconds until this attempt is stopped, if it has a known time limit."""
        return None if self._stop_at is None else max(self._stop_at - time.time(), 0)

    @property
    def should_stop(self) -> bool:
        """Whether the time limit is near, or the job is being preempted. Cheap to ask."""
        _catch_sigterm(self._warning)
        is_late = self._warn_at is not None and time.time() > self._warn_at
        return is_late or _exists(self._warning, int(time.monotonic() * 2))

    def requeue(self) -> NoReturn:
        """Ends this attempt now. The job starts again if `retries` allows."""
        raise Requeue


def context() -> Context:
    """Describes the running job. Outside a job it raises `BundleError`."""
    if VARIABLE not in os.environ:
        raise BundleError(
            "bundler.context() was called outside a job",
            "run the function with `bundle run` or `bundle ship`",
        )
    return _opened(os.environ[VARIABLE])


def context_variable(job: Context) -> dict[str, str]:
    """The environment variable that makes `context()` return this one."""
    return {VARIABLE: json.dumps(vars(job), default=str)}


def warning_time() -> float | None:
    """When the running job's time limit counts as near, if it has one."""
    when: float | None = json.loads(os.environ[VARIABLE])["_warn_at"]
    return when


def was_signalled(only_a_child: bool = False) -> bool:
    """Whether the running job's code has been sent a signal that tells it to stop."""
    from bundle_runner.formats.rundir import (  # `import bundler` should stay quick.
        CHILD_SIGNALLED,
        SIGNALLED,
    )

    return (CHILD_SIGNALLED if only_a_child else SIGNALLED) in os.listdir(task_folder())


def task_folder() -> Path:
    """That of the running job, in its run directory."""
    return Path(json.loads(os.environ[VARIABLE])["_warning"]).parent


def outlive_sigterm_for(name: str) -> None:
    """Preemption sends SIGTERM first. A function that handles this signal must live to get it."""

    def check(number: int, frame: object) -> None:
        if not callable(signal.getsignal(signal.Signals[name])):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    _DEFAULTS.append(check)
    signal.signal(signal.SIGTERM, check)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def mark(file: Path) -> None:
    with suppress(OSError):  # The disk may be full.
        file.touch()


def parse_context(text: str) -> Context:
    fields = json.loads(text)
    folders = {name: Path(fields[name]) for name in ("output_dir", "checkpoint_dir")}
    return Context(**{**fields, **folders})


@functools.lru_cache(1)
def _opened(text: str) -> Context:
    found = parse_context(text)
    found.checkpoint_dir.mkdir(parents=True, exist_ok=True)  # Only now, since few calls use it.
    return found


@functools.lru_cache(1)
def _exists(path: str, moment: int) -> bool:
    """`moment` is there only to expire the cache."""
    return os.path.exists(path)


def _catch_sigterm(warning: str) -> None:
    """Preemption sends every process SIGTERM. One that polls `should_stop` must survive it."""
    is_caller = os.environ.get(CALLER_VARIABLE) == str(os.getpid())
    if not is_caller or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, *_DEFAULTS):
        return

    def note(number: int, frame: object) -> None:
        mark(Path(warning))
        _exists.cache_clear()

    signal.signal(signal.SIGTERM, note)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
