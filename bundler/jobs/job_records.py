"""This machine's record of the jobs that it has submitted or found, one file each."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import field
from pathlib import Path
from typing import Any, NamedTuple

from bundle_runner.errors import BundleError, is_disk_full, warn
from bundle_runner.formats import records, rundir
from bundle_runner.frozen import frozen
from bundler.config.clusters import Address
from bundler.config.files import cache_folder, state_folder
from bundler.config.project import Content, root_around
from bundler.config.resources import Resources
from bundler.contents.listing import GitState

FORMAT = 1


class UnknownJob(BundleError):
    """This machine has no job or sweep of that id or name."""


@frozen
class Work:
    """What a job does with its bundle. With nothing set, it runs the bundle's entry once."""

    calls: rundir.Calls | None = None  # Those of a map, a batch, a sweep or an Executor's worker.
    throttle: int | None = None
    whole_array: str | None = None  # If it goes on with one task of an earlier job's array.
    homes: tuple[str, ...] = ()  # A sweep's folder for each call.
    point_commands: tuple[str, ...] = ()  # For each of those, if the sweep is of a command.
    point_names: tuple[str, ...] = ()
    has_injected: bool = False  # The points' commands lack the words that `inject` fills in.
    after_points: tuple[rundir.AwaitedPoint, ...] = ()
    command: tuple[str, ...] = ()  # It is run among the bundle's files.
    terminal: bool = False  # A shell is opened among the bundle's files.
    import_only: bool = False  # The entry is loaded, and not run.
    has_overrides: bool = False  # Some of the bundle's arguments are replaced.
    log_copy: str | None = None  # A further file on the host that gets the log.
    hold_seconds: int | None = None  # The job is a hold, which ends when it is idle this long.
    script: rundir.ScriptOptions | None = None  # Of a job script that expects a scheduler.

    @property
    def is_map(self) -> bool:
        """Whether it has many calls that are all known beforehand."""
        return bool(self.calls and self.calls.count)

    @property
    def is_worker(self) -> bool:
        """Whether it makes an Executor's calls as they arrive."""
        return bool(self.calls and not self.calls.count)

    @property
    def is_single(self) -> bool:
        """Whether it is one call or one command."""
        return not (self.calls or self.terminal or self.import_only or self.hold_seconds)

    @property
    def is_notebook(self) -> bool:
        return rundir.JUPYTER_RUNNER in self.command


@frozen
class Submission:
    name: str
    array: rundir.Array
    ticket: str | None = None  # The scheduler's id.


@frozen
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
    work: Work = field(default_factory=Work)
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
    content: Content | None = None  # The flags that its bundle was built with, if they are known.
    repeats: str | None = None  # The job whose bundle it was shipped with.
    # By these two, another machine finds `project` in its own clone.
    project_name: str = ""
    subfolder: str = "."
    format: int = FORMAT

    @property
    def ticket_owner(self) -> str:
        """The job that the scheduler knows under this one's tickets: itself, or its hold."""
        return self.resources.on or self.id

    @property
    def has_several_folders(self) -> bool:
        return self.tasks > 1 or self.keeps_calls_apart

    @property
    def keeps_calls_apart(self) -> bool:
        return bool(self.work.calls and self.work.calls.are_apart)

    @property
    def tasks(self) -> int:
        return self.work.calls.tasks if self.work.calls else 1

    @property
    def tickets(self) -> list[str]:
        return [each.ticket for each in self.submissions if each.ticket]

    @property
    def ticket(self) -> str | None:
        return next(iter(self.tickets), None)

    @property
    def indices(self) -> Sequence[int]:
        """The number that names each call: its index in an `--array`, or else its place."""
        if self.resources.array:
            return rundir.parse_array(self.resources.array).indices
        return range((self.work.calls.count or sys.maxsize) if self.work.calls else 0)

    def name_of(self, call: int | None) -> str:
        return self.id if call is None else f"{self.id}.{self.indices[call]}"

    def point_name(self, call: int) -> str:
        names = self.work.point_names
        return names[call] if names else os.path.basename(self.work.homes[call])

    def task_file(self, name: str, task: int = 0) -> str:
        return f"{self.folder}/{rundir.task_folder(task)}/{name}"

    def log_of(self, task: int) -> str:
        return (
            self.task_file(rundir.LOG, task) if self.work.is_map else f"{self.folder}/{rundir.LOG}"
        )

    @property
    def stdout_paths(self) -> list[str]:
        return [self.task_file(f"{rundir.STDOUT}{node}") for node in range(self.stdout_files)]

    def receipt(self, submission: Submission) -> str:
        return f"{self.folder}/{rundir.RECEIPTS}/{submission.name}.json"


def save(record: Record) -> None:
    records.publish(_file(record.id), records.encode(record))


def save_if_possible(record: Record) -> None:
    """Ignores a full disk here. It is for changes that the host's run directory shows too."""
    try:
        save(record)
    except OSError as error:
        if not is_disk_full(error):
            raise
        warn(f"this machine's disk is full, so {_file(record.id).parent} is not kept up to date")


def forget(record: Record) -> None:
    forget_pulls(record.id)
    _file(record.id).unlink(missing_ok=True)


def forget_pulls(owner_id: str) -> None:
    """The pulled files are now the only copies, so no other job's pull may replace them."""
    for memo in state_folder("pulls").glob(f"{owner_id}*.json"):
        memo.unlink(missing_ok=True)


def recorded(job_id: str) -> Record | None:
    """Returns None for a damaged record too, so that the host's copy can replace it."""
    return _load_or_warn(_file(job_id)) if _file(job_id).exists() else None


def all_records() -> list[Record]:
    """Returns every job's record, the latest first."""
    found = filter(None, map(_load_or_warn, state_folder("jobs").glob("*.json")))
    return sorted(found, key=lambda record: -record.submitted)


class Summary(NamedTuple):
    """Enough of a record to choose among thousands without reading them."""

    id: str
    submitted: float
    has_ended: bool
    cluster: str
    project: str
    name: str | None
    has_points: bool
    stamp: str  # The size and time of the record's file when it was read.


def summaries() -> list[Summary]:
    """Returns one for every job, the latest first. Only records that have changed are read."""
    index, kept, found = cache_folder("jobs") / "summaries-2.json", {}, []
    with suppress(OSError, ValueError, TypeError):
        kept = {row[0]: Summary._make(row) for row in json.loads(index.read_bytes())}
    is_changed = False
    for entry in os.scandir(state_folder("jobs")):
        with suppress(FileNotFoundError):  # Another command has just removed it.
            job_id, status = entry.name.removesuffix(".json"), entry.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns}"
            if job_id in kept and kept[job_id].stamp == stamp:
                found.append(kept[job_id])
            elif job_id != entry.name and (record := _load_or_warn(Path(entry))):
                own = (record.submitted, bool(record.ended), record.address.name, record.project)
                names = (record.resources.name, bool(record.work.homes))
                found.append(Summary(job_id, *own, *names, stamp))
                is_changed = True
    if is_changed:
        with suppress(OSError):  # On a full disk, the next listing only takes longer.
            records.publish(index, json.dumps(found).encode())
    return sorted(found, key=lambda summary: -summary.submitted)


def records_of(chosen: Iterable[Summary]) -> list[Record]:
    return list(filter(None, (recorded(summary.id) for summary in chosen)))


def last_record(cluster: str | None = None) -> Record:
    """This project's job that was submitted last, or that has since answered from the cache."""
    root = root_around(Path.cwd())
    known = [each for each in summaries() if cluster in (None, each.cluster)]
    if last := next((each for each in known if is_of_project(each.project, root)), None):
        hit = _last_hit_file(root)
        hit_id = hit.read_text() if hit.exists() and hit.stat().st_mtime > last.submitted else None
        return _load(_file(next((each.id for each in known if each.id == hit_id), last.id)))
    if not known:
        message = f"{cluster} has no job" if cluster else "no job has been submitted yet"
        raise BundleError(message, "start one with `bundle ship`")
    hint = f"name one: the last was {known[0].id}, from {known[0].project}"
    raise BundleError(f"the project in {root} has no job", hint)


def named_here(name: str, cluster: str | None = None) -> Summary | None:
    """This project's latest job of that name."""
    root = root_around(Path.cwd())
    named = (job for job in summaries() if job.name == name and cluster in (None, job.cluster))
    return next((job for job in named if is_of_project(job.project, root)), None)


def is_of_project(folder: str, root: Path) -> bool:
    """`folder` is where a job was shipped from. A project inside another is one of its own."""
    return Path(folder).is_relative_to(root) and root_around(Path(folder)) == root


def note_cache_hit(record: Record, root: Path) -> None:
    records.publish(_last_hit_file(root), record.id.encode())


def _last_hit_file(root: Path) -> Path:
    return cache_folder("last-hits") / records.identify(str(root))


def find_record(prefix: str) -> Record:
    files = state_folder("jobs").glob("*.json")
    matches = sorted(file for file in files if prefix and file.stem.startswith(prefix.lower()))
    if len(matches) > 1:
        ids = ", ".join(file.stem for file in matches)
        raise BundleError(f"{prefix!r} is the start of several jobs: {ids}", "give more of the id")
    if not matches:
        hint = "`bundle jobs` lists them, and with --cluster NAME finds another machine's"
        raise UnknownJob(f"there is no job {prefix!r}", hint)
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


def origin_of(record: Record, call: int | None = None) -> dict[str, object]:
    """What a job was given, as JSON can hold it."""
    asked = vars(record.resources).items()
    return {
        "entry": record.entry,
        "command": list(record.work.command),
        "arguments": record.arguments,
        "name": record.resources.name,
        "resources": {name: value for name, value in asked if value not in (None, (), {})},
        "bundle": record.bundle,
        "commit": record.git.commit if record.git else None,
        "dirty": record.git.is_dirty if record.git else None,
        "cluster": record.address.name,
        "project": record.project,
        "submitted": record.submitted,
        **earlier_runs(record, call),
    }


def earlier_runs(record: Record, call: int | None) -> dict[str, Any]:
    """The ids of the jobs, and the names of the points, that a job or its call came from."""
    points = [
        each for each in record.work.after_points if call is None or each.for_task in (None, call)
    ]
    # With points, it also waits for whichever jobs run them, which the user has not named.
    jobs = [each for each in record.after if each.must_succeed or each.gives_files or not points]
    runs = [(each.job, each.gives_files, bool(each.checkpoint)) for each in jobs]
    for point in points:
        # A resumed point keeps its name, so the earlier one is named by its job.
        job_id, _, task = (point.task or "//").rsplit("/", 3)[-3:]
        name = f"{job_id}.{task}" if point.is_resumed and task else point.name
        runs.append((name, point.gives_files, point.is_resumed))
    inputs = dict.fromkeys(name for name, gives, is_resumed in runs if gives and not is_resumed)
    return {
        "resumes": next((name for name, _, is_resumed in runs if is_resumed), None),
        "repeats": record.repeats,
        "inputs_from": list(inputs),
        "after": list(dict.fromkeys(n for n, gives, _ in runs if not gives and n not in inputs)),
    }
