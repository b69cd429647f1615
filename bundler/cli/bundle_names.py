"""Wherever a command takes a bundle's file, a job's id stands for that job's bundle."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from bundler.archive.reader import BundleFile

if TYPE_CHECKING:
    from bundler.jobs.handle import JobHandle


def job_named(name: str | os.PathLike[str]) -> JobHandle | None:
    """None for what is a file, or cannot be the start of an id."""
    if not re.fullmatch(r"[0-9a-fA-F]{1,8}", os.fspath(name)) or os.path.isfile(name):
        return None
    from bundler.jobs.finding import find_job
    from bundler.jobs.handle import JobHandle

    return JobHandle(*find_job(os.fspath(name)))


def open_bundle(name: os.PathLike[str], needs_files: bool = True) -> BundleFile:
    """Without `needs_files`, only a job's manifest is fetched."""
    job = job_named(name)
    if job is None:
        return BundleFile.open(name)
    from bundler.jobs.stored_bundle import described_bundle, fetched_bundle

    return fetched_bundle(job) if needs_files else described_bundle(job)
