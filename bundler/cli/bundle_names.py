"""Wherever a command takes a bundle's file, a job's id or name stands for that job's bundle."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from bundle_runner.errors import BundleError
from bundler.contents.listing import Contents

if TYPE_CHECKING:
    from bundler.jobs.handle import JobHandle

_SWEEP_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
_FILE_SUFFIXES = (".py", ".sh", ".ipynb", ".gz", *_SWEEP_SUFFIXES)  # These cause no login.


def job_named(name: str | os.PathLike[str], cluster: str | None = None) -> JobHandle | None:
    """Returns None for a file, or for what names no job and cannot be the start of an id."""
    text = os.fspath(name)
    if os.path.isfile(text) or ":" in text:
        return None
    from bundler.jobs.finding import find_here_or_at, one_job
    from bundler.jobs.job_records import UnknownJob

    may_be_id = re.fullmatch(r"[0-9a-fA-F]{1,8}(\.\d+)?", text)
    try:
        return one_job(find_here_or_at(text, None if text.endswith(_FILE_SUFFIXES) else cluster))
    except UnknownJob:
        if may_be_id:
            raise
        return None


def is_sweep_file(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).lower().endswith(_SWEEP_SUFFIXES) and os.path.isfile(name)


def open_bundle(name: os.PathLike[str]) -> Contents:
    """Of a job, this fetches every file."""
    return open_contents(name).copied() if job_named(name) else open_contents(name)


def open_contents(name: os.PathLike[str]) -> Contents:
    """Of a job, this fetches only the manifest."""
    job = job_named(name)
    if job is None:
        from bundler.contents.reader import BundleFile

        return BundleFile.open(name)
    from bundler.jobs.past_runs import record_of_call
    from bundler.jobs.stored_bundle import StoredContents

    record = job.record
    with suppress(BundleError):  # A point that has no command of its own has its sweep's bundle.
        record = record_of_call(job)
    return StoredContents.of(job.host, record).as_given()
