"""`--cache`: finds an earlier job that was given exactly the same, and has not failed."""

from __future__ import annotations

import hmac
import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import journal, records, rundir
from bundle_runner.formats.manifest import CALL, FUNCTION
from bundler.archive.reader import BundleFile, members
from bundler.config.folders import state_folder
from bundler.config.resources import Resources, flag_of
from bundler.jobs import job_records
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record
from bundler.jobs.request import KnownCall, Request
from bundler.jobs.submitting.staging import pickled_overrides, secrets_of
from bundler.jobs.work import StoredWork
from bundler.serialize.fingerprint import fingerprint

FORMAT = 1
# Whatever is not listed is part of the key, so a new option can cost a hit, but not spoil one.
_HARMLESS = ("time", "mem", "name", "account", "qos", "retries", "escalate", "signal", "on")
_HARMLESS_SWITCHES = ("cache", "preflight", "rebuild_env")
_OF_THE_HOST = ("mounts", "workdir", "venv")
_ONLY_DESCRIBE = ("id", "files", "arguments", "graph", "left_out", "warnings", "notes", "globals")
_PLACE_IN_MAP = b"task_index"


@dataclass(frozen=True)
class CacheKey:
    """What a job was given: all that its calls share, and then what each has by itself."""

    shared: str
    calls: tuple[str, ...] = ()
    asked: str = ""  # The resources that the job was first queued with.
    format: int = FORMAT

    def remember(self, record: Record) -> None:
        self.folder.mkdir(exist_ok=True)
        stored = replace(self, asked=_deciding(record.resources))
        records.publish(self.folder / f"{record.id}.json", records.encode(stored))

    @property
    def folder(self) -> Path:
        return state_folder("cached") / self.shared


def key_of(bundle: BundleFile, request: Request) -> CacheKey:
    cluster, manifest = request.cluster, bundle.manifest
    resources = cluster.complete(request.resources)
    unseen = [name for name in _OF_THE_HOST if getattr(resources, name)]
    for name in unseen + ["image"] * ("://" not in (resources.image or "://")):
        message = f"--cache cannot tell whether what {flag_of(name)} names has changed"
        raise BundleError(message, "leave one of the two out; --data is tracked by its content")
    files, knows_its_place = [], False
    for member, chunks in members(bundle, checked=False):
        digest = member.sha256
        if member.path in (CALL, FUNCTION):
            digest = fingerprint(io.BytesIO(b"".join(chunks)))
        elif request.orders and member.path.endswith(".py"):
            knows_its_place |= _PLACE_IN_MAP in b"".join(chunks)
        files.append([member.path, digest, member.executable])
    work = StoredWork.of(request.work)
    parts = [
        {name: value for name, value in vars(manifest).items() if name not in _ONLY_DESCRIBE},
        files,
        [work.command, bool(work.calls), fingerprint(io.BytesIO(pickled_overrides(request)))],
        _deciding(resources),
        _sealed(secrets_of(request)),
        [request.address, cluster.root, cluster.runs_root, cluster.setup, cluster.python],
        [cluster.index_url, cluster.find_links],
        [[each.record.id, each.call, each.gives_files] for each in request.after],
    ]
    calls = (
        records.identify([list(_fingerprints(order)), number if knows_its_place else None])
        for number, order in enumerate(request.orders)
    )
    return CacheKey(records.identify(parts), tuple(calls))


def look_up(key: CacheKey) -> tuple[JobHandle | None, dict[int, KnownCall]]:
    """A job that answers it whole, now or when it ends. Or else the calls that are answered."""
    known: dict[int, KnownCall] = {}
    for job, calls in _earlier_jobs(key):
        missing = {call for number, call in enumerate(key.calls) if number not in known}
        if calls != key.calls and missing.isdisjoint(calls):
            continue
        status = job.look()
        has_failed_call = any(e.state != "succeeded" for e in job.tracker.entries.values())
        is_going = not (status.has_ended or job.tracker.was_cancelled or has_failed_call)
        if calls == key.calls and (is_going or status.state == "succeeded") and _is_whole(job):
            return job, {}
        successes = _successes(job, calls)
        known |= {n: successes[c] for n, c in enumerate(key.calls) if c in successes}
    return None, known


def _deciding(resources: Resources) -> str:
    """A digest of those that could change a result."""
    harmless = (*_HARMLESS, *_HARMLESS_SWITCHES)
    return records.identify({k: v for k, v in vars(resources).items() if k not in harmless})


def _earlier_jobs(key: CacheKey) -> Iterator[tuple[JobHandle, tuple[str, ...]]]:
    """The latest first."""
    for file in sorted(key.folder.glob("*.json"), key=lambda file: -file.stat().st_mtime):
        record = job_records.recorded(file.stem)
        if record is None:
            file.unlink(missing_ok=True)
            continue
        with suppress(records.ShapeError):
            earlier = records.decode(CacheKey, file.read_bytes(), str(file), FORMAT)
            if _deciding(record.resources) == earlier.asked:  # A retry may have changed them.
                yield JobHandle(record), earlier.calls


def _is_whole(job: JobHandle) -> bool:
    """A scratch purge may have taken a result, and left the outcome."""
    record, tracker = job.record, job.tracker
    paths = [
        record.task_file(entry.file, tracker.task_of(call))
        for call, entry in tracker.entries.items()
        if entry.file
    ]
    if tracker.has_ended and not record.work.calls:
        paths += [record.task_file(name) for name in (rundir.RESULT, rundir.RESULT_VIEW)]
    return not paths or None not in job.host.sizes(paths)


def _successes(job: JobHandle, calls: tuple[str, ...]) -> dict[str, KnownCall]:
    return {
        calls[call]: KnownCall(entry, job.record.task_file("", job.tracker.task_of(call))[:-1])
        for call, entry in (job.tracker.entries.items() if calls and _is_whole(job) else ())
        if entry.state == "succeeded"
    }


def _fingerprints(orders: bytes) -> Iterator[str]:
    stream = io.BytesIO(orders)
    while line := stream.readline():
        order = rundir.parse(journal.Order, line)
        for size in (order.function_size, order.size):
            yield fingerprint(io.BytesIO(stream.read(size))) if size else ""


def _sealed(secrets: dict[str, str]) -> str:
    """With a random key, so that a short secret cannot be guessed from a folder's name."""
    if not secrets:
        return ""
    file = state_folder("cached") / "key"
    if not file.exists():
        records.publish(file, os.urandom(32))
    return hmac.new(
        file.read_bytes(), json.dumps(secrets, sort_keys=True).encode(), "sha256"
    ).hexdigest()
