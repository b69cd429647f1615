"""How a front end hears of a submission as it goes. By default, nothing is said."""

from __future__ import annotations

import os
import sys

from bundle_runner.errors import BundleError, warn
from bundler.config.units import describe_notice
from bundler.contents.listing import Contents
from bundler.jobs.job_records import Record


class Progress:
    """Is told of each step of a submission."""

    def built(self, contents: Contents) -> None:
        for notice in contents.manifest.warnings:
            warn(describe_notice(notice))

    def done(self, phase: str, text: str) -> None:
        """A phase has ended."""

    def doing(self, text: str) -> None:
        """Something slow has begun."""

    def sending(self, sent: int, total: int) -> None:
        """In bytes."""

    def warn(self, text: str) -> None:
        warn(text)

    def cached(self, text: str) -> None:
        """Printed by default, since the user must know that a result is reused."""
        print(f"note: from the cache: {text}", file=sys.stderr)

    def confirm(self, question: str) -> bool:
        """Asks the user to agree to a step that costs money."""
        from bundler.backends.rented import AGREEMENT_VARIABLE

        if os.environ.get(AGREEMENT_VARIABLE) == "1":
            return True
        if not (sys.stdin and sys.stdin.isatty()):
            raise BundleError(
                f"{question} There is no terminal to ask on",
                f"set {AGREEMENT_VARIABLE}=1 to agree beforehand",
            )
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def queued(self, record: Record) -> None:
        """Called before any signal can interrupt, so that no job goes unaccounted for."""
