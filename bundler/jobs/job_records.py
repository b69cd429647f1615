"""This machine's record of the jobs that it has submitted or found, one file each."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from bundle_runner.errors import BundleError, is_disk_full, warn
from bundle_runner.formats import records, rundir
from bundler.archive.git_state import GitState
from bundler.config.clusters import Address
from bundler.config.folders import state_folder
from bundler.config.resources import Resources
from bundler.jobs.work import StoredWork

FORMAT = 1


@dataclass(frozen=True)
class Submission:
    name: str
    array: rundir.Array
    ticket: str | None = None  # The scheduler's id.


@dataclass(frozen=True)
class Record:
    """All that is needed to find a job again."""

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
    resources: Resources = field(default_factory=Resources)  # As asked, without the defaults.
    work: StoredWork = field(default_factory=StoredWork)
    after: tuple[rundir.Awaited, ...] = ()
    retries: int = 0
    round: int = 0
    submissions: tuple[Submission, ...] = ()  # Of this round.
    submitter: str | None = None  # A host's name and a process id, while that is submitting.
    ended: rundir.State | None = None  # Once known for sure, so that listing needs no login.
    # By task: when it was first found to have left the queue, with its ending unknown.
    doubted: dict[str, float] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)  # As text, by name or position.
    git: GitState | None = None
    code: str | None = None  # The id of the bundle without its arguments.
    stdout_files: int = 0  # One for each node, if a command's stdout is kept out of the log.
    format: int = FORMAT

    @property
    def ticket_owner(self) -> str:
        """The job that the scheduler knows under this one's tickets: itself, or its hold."""
        return self.resources.on or self.id

    @property
    def tasks(self) -> int:
        return self.work.calls.tasks if self.work.calls else 1

    @property
    def tickets(self) -> list[str]:
        return [each.ticket for each in self.submissions if each.ticket]

    @property
    def ticket(self) -> str | None:
        return next(iter(self.tickets), None)

    def task_file(self, name: str, task: int = 0) -> str:
        return f"{self.folder}/{rundir.task_folder(task)}/{name}"

    def log_of(self, task: int) -> str:
        has_own = self.work.calls and self.work.calls.count
        return self.task_file(rundir.LOG, task) if has_own else f"{self.folder}/{rundir.LOG}"

    @property
    def stdout_paths(self) -> list[str]:
        return [self.task_file(f"{rundir.STDOUT}{node}") for node in range(self.stdout_files)]

    def receipt(self, submission: Submission) -> str:
        return f"{self.folder}/{rundir.RECEIPTS}/{submission.name}.json"


def save(record: Record) -> None:
    records.publish(_file(record.id), records.encode(record))


def save_if_possible(record: Record) -> None:
    """For news that the host's run directory has too, which a full disk here must not hold up."""
    try:
        save(record)
    except OSError as error:
        if not is_disk_full(error):
            raise
        warn(f"this machine's disk is full, so {_file(record.id).parent} is not kept up to date")


def forget(record: Record) -> None:
    _file(record.id).unlink(missing_ok=True)


def recorded(job_id: str) -> Record | None:
    """None for a damaged one too, so that the host's copy can replace it."""
    return _load_or_warn(_file(job_id)) if _file(job_id).exists() else None


def all_records() -> list[Record]:
    """The latest first."""
    found = filter(None, map(_load_or_warn, state_folder("jobs").glob("*.json")))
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
        hint = "`bundle jobs` lists them, and with --cluster NAME finds another machine's"
        raise BundleError(f"there is no job {prefix!r}", hint)
    return _load(matches[0])


def parse_record(data: bytes, origin: str) -> Record:
    return records.decode(Record, data, origin, FORMAT)


def _file(job_id: str) -> Path:
    return state_folder("jobs") / f"{job_id}.json"


def _load(file: Path) -> Record:
    try:
        return parse_record(file.read_bytes(), str(file))
    except records.ShapeError as error:
        hint = "`bundle jobs --cluster NAME` finds the job again; or remove that file"
        raise BundleError(error.message, hint) from None


def _load_or_warn(file: Path) -> Record | None:
    try:
        return _load(file)
    except BundleError as error:
        warn(f"job {file.stem} is left out: {error}")
        return None
