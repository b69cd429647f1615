"""Prints the steps of a build and of a submission as they happen."""

from __future__ import annotations

import sys
import time

import click

from bundler.backends.registry import backend_named
from bundler.cli import console
from bundler.config.units import show_size
from bundler.contents.listing import Contents
from bundler.jobs.job_records import Record
from bundler.launch.request import Progress

_NOTICEABLE_BYTES = 4 << 20


class StepPrinter(Progress):
    """Prints each step of a submission, and keeps the job's record once it is queued."""

    def __init__(self) -> None:
        self.record: Record | None = None
        self._since = time.monotonic()

    def restarted(self) -> StepPrinter:
        self._since = time.monotonic()
        return self

    def built(self, contents: Contents) -> None:
        manifest = contents.manifest
        size = sum(member.size for member in manifest.files)
        console.announce(manifest, size, time.monotonic() - self._since)
        self.restarted()

    def done(self, phase: str, text: str) -> None:
        console.step(phase, text, time.monotonic() - self._since)
        self.restarted()

    def doing(self, text: str) -> None:
        console.step("…", text)

    def sending(self, sent: int, total: int) -> None:
        if sys.stderr.isatty() and total > _NOTICEABLE_BYTES:
            line = f"{'upload':>9}  {show_size(sent)} of {show_size(total)}" if sent < total else ""
            click.echo(f"\r\033[K{line}", nl=False, err=True)

    def warn(self, text: str) -> None:
        console.labelled("warning", text)

    def cached(self, text: str) -> None:
        self.done("cached", text)

    def queued(self, record: Record) -> None:
        self.record = record
        label = backend_named(record.scheduler, record.address).scheduler.capabilities.id_label
        known_as = f" ({label} job {', '.join(record.tickets)})" if label else ""
        known_as = f" (in the hold {record.resources.on})" if record.resources.on else known_as
        self.done("submit", f"job {record.id}{known_as}")
