"""Wherever a command takes a bundle's file, a job's id stands for that job's bundle."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from bundler.contents.listing import Contents

if TYPE_CHECKING:
    from bundler.jobs.handle import JobHandle


def job_named(name: str | os.PathLike[str]) -> JobHandle | None:
    """Returns None for what is a file, or cannot be the start of an id."""
    if not re.fullmatch(r"[0-9a-fA-F]{1,8}", os.fspath(name)) or os.path.isfile(name):
        return None
    from bundler.jobs.finding import find_job
    from bundler.jobs.handle import JobHandle

    return JobHandle(*find_job(os.fspath(name)))


def open_bundle(name: os.PathLike[str]) -> Contents:
    """Of a job, this fetches every file."""
    return open_contents(name).copied() if job_named(name) else open_contents(name)


def open_contents(name: os.PathLike[str]) -> Contents:
    """Of a job, this fetches only the manifest."""
    job = job_named(name)
    if job is None:
        from bundler.contents.reader import BundleFile

        return BundleFile.open(name)
    from bundler.jobs.stored_bundle import StoredContents

    return StoredContents.of(job.host, job.record).as_given()
