"""How a front end hears of a submission as it goes. By default, nothing is said."""

from __future__ import annotations

import warnings

from bundler.jobs.ledger import Record


class Progress:
    def done(self, phase: str, text: str) -> None:
        """A phase has ended."""

    def doing(self, text: str) -> None:
        """Something slow has begun."""

    def sending(self, sent: int, total: int) -> None:
        """In bytes."""

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)

    def queued(self, record: Record) -> None:
        """Called before any signal can interrupt, so that no job goes unaccounted for."""
