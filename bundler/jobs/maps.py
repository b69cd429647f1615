"""A map of no calls. Stored pickles name this module."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from bundler.jobs.job import Map

T = TypeVar("T")


class EmptyMap(Map[T]):
    """Of no calls, for which nothing was submitted."""

    id = ""

    def __init__(self) -> None:
        self._result = ([],)

    def status(self) -> Any:
        return "succeeded"

    def cancel(self) -> bool:
        return False

    def pull(self, *args: Any, **options: Any) -> list[Path]:
        return []

    def remove(self, *args: Any, **options: Any) -> None:
        """Nothing is on the host."""

    def retry(self, **resources: Any) -> None:
        """There is nothing to repeat."""

    def __len__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<Map of no calls>"

    def __reduce__(self) -> Any:
        return EmptyMap, ()

    def logs(self, follow: bool = False, tail: int | None = None) -> Any:
        return iter(()) if follow else ""

    def __result_reference__(self) -> None:
        return None

    def _endings(self, timeout: float | None) -> Iterator[int]:
        return iter(())
