"""This machine's record of the jobs that it has submitted, one file each."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from bundle_runner import records, rundir
from bundle_runner.errors import BundleError
from bundler.config.clusters import Address
from bundler.config.folders import state_folder

FORMAT = 1


@dataclass(frozen=True)
class Record:
    id: str
    entry: str
    bundle: str
    submitted: float
    address: Address
    host_python: str | None
    scheduler: str
    folder: str  # The run directory, on the host.
    project: str  # The folder that it was shipped from, here.
    cwd: str  # That folder's place inside the working folder.
    ticket: str | None = None  # The scheduler's id.
    ended: rundir.State | None = None  # Once known for sure, so that listing needs no login.
    format: int = FORMAT

    def call_file(self, name: str) -> str:
        return f"{self.folder}/{rundir.FIRST_CALL}/{name}"


def save(record: Record) -> None:
    records.publish(_file(record.id), records.encode(record))


def forget(record: Record) -> None:
    _file(record.id).unlink(missing_ok=True)


def all_records() -> list[Record]:
    """The latest first."""
    found = map(_load, state_folder("jobs").glob("*.json"))
    return sorted(found, key=lambda record: -record.submitted)


def find_record(prefix: str | None) -> Record:
    """With no prefix, the latest."""
    if prefix is None:
        for record in all_records():
            return record
        raise BundleError("no job has been submitted yet", "start one with `bundle ship`")
    files = state_folder("jobs").glob("*.json")
    matches = sorted(file for file in files if prefix and file.stem.startswith(prefix.lower()))
    if len(matches) > 1:
        ids = ", ".join(file.stem for file in matches)
        raise BundleError(f"{prefix!r} is the start of several jobs: {ids}", "give more of the id")
    if not matches:
        raise BundleError(f"there is no job {prefix!r}", "`bundle jobs` lists them")
    return _load(matches[0])


def _file(job_id: str) -> Path:
    return state_folder("jobs") / f"{job_id}.json"


def _load(file: Path) -> Record:
    try:
        return records.decode(Record, file.read_bytes(), str(file), FORMAT)
    except records.ShapeError as error:
        raise BundleError(
            error.message, "remove that file; the job's own are on its host"
        ) from None
