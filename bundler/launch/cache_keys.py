"""The keys of `--cache`: a digest of all that a job was given, and the jobs that had each."""

from __future__ import annotations

import functools
import glob
import hmac
import io
import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import journal, records, rundir
from bundle_runner.formats.manifest import CALL, FUNCTION
from bundle_runner.frozen import frozen
from bundler.config.files import state_folder
from bundler.config.resources import flag_of
from bundler.launch.request import JobDescription
from bundler.serialize.fingerprint import fingerprint
from bundler.transport.base import Host
from bundler.transport.connect import with_reconnect

FORMAT = 1
# Whatever is not listed is part of the key, so a new option never gives a stale result.
_LIMITS = ("time", "mem", "account", "qos", "retries", "escalate", "signal", "on")
_IGNORED_OPTIONS = (*_LIMITS, "name")
_IGNORED_SWITCHES = ("cache", "preflight", "rebuild_env", "pull", "metrics")
_HOST_PATHS = ("mounts", "workdir", "venv")
_IGNORED_FIELDS = (
    "id",
    "files",
    "arguments",
    "graph",
    "left_out",
    "warnings",
    "notes",
    "globals",
    "host_inputs",
)
_TASK_INDEX = b"task_index"


@frozen
class CacheKey:
    """What a job was given: all that its calls share, and then what each has by itself."""

    shared: str
    calls: tuple[str, ...] = ()
    conditions: str = ""  # The part of `shared` that a retry could change.
    limits: str = ""  # A digest of the options in `_LIMITS`, which cannot change a result.
    format: int = FORMAT

    def remember(self, job_id: str) -> None:
        folder = state_folder("cached") / self.shared
        folder.mkdir(exist_ok=True)
        records.publish(folder / f"{job_id}.json", records.encode(self))


def stored_keys(pattern: str) -> Iterator[tuple[Path, CacheKey]]:
    """Yields the latest key first. `pattern` is a glob for SHARED/JOB."""
    files = state_folder("cached").glob(f"{pattern}.json")
    for file in sorted(files, key=lambda file: -file.stat().st_mtime):
        with suppress(records.ShapeError):
            yield file, records.decode(CacheKey, file.read_bytes(), str(file), FORMAT)


def forget_if_changed(job_id: str, job: JobDescription) -> None:
    """Removes a job's key if its retry gets other variables or resources."""
    for file, key in stored_keys(f"*/{job_id}"):
        if key.conditions != _conditions(job):
            file.unlink()


def key_of(job: JobDescription) -> CacheKey:
    cluster, manifest, resources, inputs = job.cluster, job.manifest, job.resources, job.inputs
    untracked = [name for name in _HOST_PATHS if getattr(resources, name)]
    if resources.image and "://" not in resources.image:  # A file on the host.
        untracked.append("image")
    if untracked:
        message = f"--cache cannot tell whether what {flag_of(untracked[0])} names has changed"
        raise BundleError(message, "leave one of the two out; --data is tracked by its content")
    files = []
    reads_task_index = any(_TASK_INDEX in orders for orders in inputs.orders.pickled)
    for member, chunks in job.contents.files():
        digest = member.sha256
        if member.path in (CALL, FUNCTION):
            pickled = b"".join(chunks)
            digest = fingerprint(io.BytesIO(pickled))
            reads_task_index |= _TASK_INDEX in pickled  # Code with no source is in the pickle.
        elif inputs.orders.pickled and member.path.endswith(".py"):
            reads_task_index |= _TASK_INDEX in b"".join(chunks)
        files.append([member.path, digest, member.executable])
    work, calls = job.work, [list(_fingerprints(o)) for o in inputs.orders.pickled]
    parts = [
        {name: value for name, value in vars(manifest).items() if name not in _IGNORED_FIELDS},
        files,
        [
            work.command,
            bool(work.calls),
            inputs.overrides and fingerprint(io.BytesIO(inputs.overrides)),
        ],
        [records.digest(inputs.stdin or b""), job.splits_output],
        conditions := _conditions(job),
        [job.site.address, cluster.root, cluster.runs_root],
        [digests for orders in calls for call, digests in orders if call == journal.INITIALIZER],
        list(_dependencies(job)),
        _stamps_of_host_inputs(job),
    ]
    own, seen = [], Counter[str]()
    for call, digests in (each for orders in calls for each in orders):
        if call != journal.INITIALIZER:
            key = records.identify([digests, call if reads_task_index else None])
            # Equal calls may be repeats of a random experiment, so each has a result of its own.
            own.append(f"{key}-{seen[key]}" if seen[key] else key)
            seen[key] += 1
    limits = records.identify([getattr(resources, name) for name in _LIMITS])
    return CacheKey(records.identify(parts), tuple(own), conditions, limits)


def _dependencies(job: JobDescription) -> Iterator[list[object]]:
    for each in job.after:
        # A job that has failed gives other files once it is retried.
        more = (
            [each.checkpoint, each.record.round]
            if each.gives_files and not each.must_succeed
            else []
        )
        yield [each.record.id, each.call, each.gives_files, *more]
    if points := job.work.after_points:
        from bundler.jobs.sweep_records import latest_calls

        calls = latest_calls(job.cluster.name, [point.home for point in points])
        yield [points, sorted({(record.id, record.round) for record, _ in calls.values()})]


def _stamps_of_host_inputs(job: JobDescription) -> list[object]:
    """The size and time of each file outside the project that the job is known to read."""
    host, inputs = job.site.host, job.manifest.host_inputs
    paths = with_reconnect(lambda: host.resolve([each.path for each in inputs])) if inputs else []
    return [with_reconnect(functools.partial(_stamps_at, host, path)) for path in paths]


def _stamps_at(host: Host, path: str) -> object:
    folder, name = posixpath.split(path)
    return host.files_in(path) or host.matching(folder, glob.escape(name))


def _conditions(job: JobDescription) -> str:
    cluster, ignored = job.cluster, (*_IGNORED_OPTIONS, *_IGNORED_SWITCHES)
    resources = vars(job.resources)
    deciding = {name: value for name, value in resources.items() if name not in ignored}
    profile = [cluster.setup, cluster.python, cluster.index_url, cluster.find_links]
    return records.identify([deciding, profile, _digest_of_secrets(job.secrets)])


def _fingerprints(orders: bytes) -> Iterator[tuple[int | None, list[str]]]:
    """Each call's number, with the fingerprints of its function and its arguments."""
    stream = io.BytesIO(orders)
    while line := stream.readline():
        order = rundir.parse(journal.Order, line)
        pickles = (stream.read(size) for size in (order.function_size, order.size))
        yield order.call, [fingerprint(io.BytesIO(data)) if data else "" for data in pickles]


def _digest_of_secrets(secrets: dict[str, str]) -> str:
    """A random key keeps a short secret from being guessed from a folder's name."""
    if not secrets:
        return ""
    file = state_folder("cached") / "key"
    if not file.exists():
        records.publish(file, os.urandom(32))
    return hmac.new(
        file.read_bytes(), json.dumps(secrets, sort_keys=True).encode(), "sha256"
    ).hexdigest()
