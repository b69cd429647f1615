"""Tells `pull` which outputs are open for writing, since a writer that pauses looks finished."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bundle_runner.formats import records, rundir
from bundle_runner.lazy import regex
from bundle_runner.run import Run
from bundle_runner.supervision.stopping import StopMonitor
from bundle_runner.system.processes import descendants

_LOG_NAMES = regex(r"\.(log|txt|out|err|csv|tsv|jsonl|ndjson|wandb)$|tfevents")
_DOCUMENT_NAMES = regex(r"(json|\.(ipynb|ya?ml|toml|xml|svg|html|pkl|pdf))$")
_REMEMBERED_SECONDS = 600
_RENEWAL_SECONDS = 60  # `pull` ignores an old report, which a killed job may have left.


@contextmanager
def reporting_open_outputs(run: Run, rank: int, monitor: StopMonitor) -> Iterator[None]:
    """The report is renewed at the monitor's polls, and written only when it has changed."""
    reports = [folder / f"{rundir.WRITING}{rank}" for folder in {run.task, run.home}]
    top = os.path.realpath(run.home)
    seen_at: dict[str, float] = {}
    reported: dict[str, bool] = {}
    reported_at = 0.0

    def publish(files: dict[str, bool]) -> None:
        nonlocal reported, reported_at
        with suppress(OSError):  # A failed report must not fail the job.
            for report in reports:
                records.publish(report, records.encode(rundir.Writing(files)))
            reported, reported_at = files, time.monotonic()

    def renew() -> None:
        now = time.monotonic()
        for path, is_log in _open_for_writing(top):
            seen_at[path] = -math.inf if is_log else now  # A log is dropped from the report.
        for path in [path for path, at in seen_at.items() if at < now - _REMEMBERED_SECONDS]:
            del seen_at[path]
        files = {path: at == now for path, at in seen_at.items()}
        if files != reported or (files and now > reported_at + _RENEWAL_SECONDS):
            publish(files)

    publish({})
    monitor.checks.append(renew)
    try:
        yield
    finally:
        monitor.checks.remove(renew)
        for report in reports:
            with suppress(OSError):
                report.unlink()


def _open_for_writing(top: str) -> Iterator[tuple[str, bool]]:
    """Each path below `top`, and whether it is a log. There are none where there is no /proc."""
    for pid in descendants():
        with suppress(OSError):  # The process has ended.
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError, IndexError):  # The file has been closed.
                    path = os.readlink(f"/proc/{pid}/fd/{number}")
                    flags = _flags_of(pid, number) if path.startswith(f"{top}/") else 0
                    if flags & (os.O_WRONLY | os.O_RDWR) and os.path.isfile(path):
                        yield path[len(top) + 1 :], bool(flags & os.O_APPEND) or _is_log(path)


def _flags_of(pid: int, number: str) -> int:
    with open(f"/proc/{pid}/fdinfo/{number}", "rb") as file:
        return int(file.read().partition(b"flags:")[2].split()[0], 8)


def _is_log(path: str) -> bool:
    """A log is of use as far as it is written. Any text counts as one, unless it is a document."""
    if _LOG_NAMES.search(os.path.basename(path)):
        return True
    with open(path, "rb") as file:
        start = file.read(1024)
    return bool(start) and b"\0" not in start and not _DOCUMENT_NAMES.search(path)
