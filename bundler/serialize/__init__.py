"""Pickles arguments and live functions, and learns from doing so what the job will need."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from bundle_runner.formats import rundir


Arguments = dict[Any, object]  # By position or by keyword.
Pieces = list[memoryview]  # Together they are one pickle.


class Origin(NamedTuple):
    """What a later job must load, to unpickle an earlier one's result."""

    function: object  # Only where it travelled by value.
    modules: tuple[str, ...]
    class_ids: tuple[str, ...] = ()  # Of the script's classes that the job was given.


class ResultReference(NamedTuple):
    """What a Job's `__result_reference__` gives the pickler."""

    job_id: str
    folder: str
    calls: rundir.Calls | None
    call: int | None
    origin: Origin
