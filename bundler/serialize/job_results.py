"""A Job among the arguments stands for its result, which the later job reads on the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from bundle_runner.formats import rundir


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
