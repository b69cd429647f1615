"""The files that a call has written, and fetching them."""

from __future__ import annotations

import filecmp
import functools
import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundler.config.folders import state_folder
from bundler.jobs.job_records import Record
from bundler.jobs.tracking.watching import read_file
from bundler.transport.base import FileInfo, Span, Store
from bundler.transport.connect import with_reconnect

Verdict = Literal["fetched", "current", "kept"]


@dataclass(frozen=True)
class Pulled:
    """For each file that was fetched: its size and time there, then its size and time here."""

    files: dict[str, tuple[int, ...]] = field(default_factory=dict)
    format: int = 1


class Output(NamedTuple):
    """A file that a job has written."""

    remote: str
    file: FileInfo  # With its place among the outputs.


def list_outputs(
    store: Store,
    record: Record,
    tasks: Iterable[int],
    checkpoints: bool = False,
    apart: bool = True,
) -> Iterator[Output]:
    """Where there are several tasks, `apart` gives each a folder of its own among them."""
    for task in tasks:
        name = posixpath.basename(record.work.homes[task]) if record.work.homes else f"job-{task}"
        prefix = f"{name}/" if apart and (record.tasks > 1 or record.work.homes) else ""
        home = f"{record.folder}/{rundir.task_folder(task)}"
        yield from outputs_in(store, home, prefix, checkpoints)


def outputs_in(store: Store, home: str, prefix: str, checkpoints: bool) -> Iterator[Output]:
    """`home` is a task's folder or a point's."""
    if not (data := b"".join(read_file(store, Span(f"{home}/{rundir.INPUTS}")))):
        return  # It has not begun.
    inputs = {} if checkpoints else rundir.parse(rundir.Inputs, data).files
    folder = f"{home}/{rundir.CHECKPOINT if checkpoints else rundir.WORK}"
    for file in with_reconnect(functools.partial(store.files_in, folder)):
        parts = file.path.split("/")
        # Git rewrites the index that was sent, which must never replace the user's own.
        is_clutter = "__pycache__" in parts or (".git" in parts and file.path in inputs)
        if inputs.get(file.path) != file[1:3] and not is_clutter:
            yield Output(f"{folder}/{file.path}", file._replace(path=prefix + file.path))


def default_destination(record: Record, cwd: Path) -> Path:
    """Where the function would have written, had it run in `cwd`."""
    depth = len(Path(record.cwd).parts)
    return cwd.parents[depth - 1] if depth and cwd.match(record.cwd) else cwd


def pull(
    store: Store, owner_id: str, outputs: Iterable[Output], folder: Path, force: bool
) -> Iterator[tuple[Path, Verdict]]:
    """A local file is replaced only if it is our own earlier copy, untouched, or with `force`."""
    memo = state_folder("pulls") / f"{owner_id}.json"
    pulled = records.decode(Pulled, memo.read_bytes(), str(memo), 1) if memo.exists() else Pulled()
    try:
        for remote, file in outputs:
            local = file.below(folder)
            before = pulled.files.get(str(local), ())
            is_ours = local.exists() and before[2:] == rundir.stamp(local)
            if is_ours and before[:2] == file[1:3]:
                yield local, "current"
                continue
            verdict = _fetch(store, remote, local, may_replace=force or is_ours)
            if verdict == "fetched" and file.is_executable:
                local.chmod(local.stat().st_mode | 0o100)
            if verdict != "kept":
                pulled.files[str(local)] = (*file[1:3], *rundir.stamp(local))
            yield local, verdict
    except OSError as error:
        message = f"cannot write {error.filename}: {error.strerror}"
        raise BundleError(message, "pull into another folder with --to") from None
    finally:
        records.publish(memo, records.encode(pulled))


def left_alone(files: Iterable[str], hint: str) -> BundleError:
    return BundleError(f"these differ here, and were left as they are: {', '.join(files)}", hint)


def _fetch(store: Store, remote: str, local: Path, may_replace: bool) -> Verdict:
    local.parent.mkdir(parents=True, exist_ok=True)
    arriving = local.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with open(arriving, "wb") as output:
            output.writelines(read_file(store, Span(remote)))
        if os.path.lexists(local) and not may_replace:
            return "current" if local.is_file() and filecmp.cmp(arriving, local, False) else "kept"
        os.replace(arriving, local)
        return "fetched"
    finally:
        arriving.unlink(missing_ok=True)
