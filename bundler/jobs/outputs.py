"""The files that a call has written, and fetching them."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bundle_runner import records, rundir
from bundle_runner.errors import BundleError, HostError
from bundler.archive.validation import is_inside
from bundler.config.folders import state_folder
from bundler.jobs.ledger import Record
from bundler.jobs.watching import read_file
from bundler.transport.seams import FileInfo, Span, Store

Verdict = Literal["fetched", "current", "kept"]


@dataclass(frozen=True)
class Pulled:
    """For each file that was fetched: its size and time there, then its size and time here."""

    files: dict[str, tuple[int, ...]] = field(default_factory=dict)
    format: int = 1


def list_outputs(store: Store, record: Record) -> list[FileInfo]:
    data = b"".join(read_file(store, Span(record.call_file(rundir.INPUTS))))
    if not data:
        return []
    inputs = rundir.parse(rundir.Inputs, data).files
    return [
        file
        for file in store.files_in(record.call_file(rundir.WORK))
        if inputs.get(file.path) != file[1:] and "__pycache__" not in file.path.split("/")
    ]


def default_destination(record: Record, cwd: Path) -> Path:
    """Where the function would have written, had it run in `cwd`."""
    depth = len(Path(record.cwd).parts)
    return cwd.parents[depth - 1] if depth and cwd.match(record.cwd) else cwd


def pull(store: Store, record: Record, folder: Path, force: bool) -> Iterator[tuple[Path, Verdict]]:
    """A local file is replaced only if it is our own earlier copy, untouched, or with `force`."""
    memo = state_folder("pulls") / f"{record.id}.json"
    pulled = records.decode(Pulled, memo.read_bytes(), str(memo), 1) if memo.exists() else Pulled()
    try:
        for file in list_outputs(store, record):
            if not is_inside(file.path):
                raise HostError(f"the host names {file.path!r}, which is outside the job's folder")
            local = folder / file.path
            before = pulled.files.get(str(local), ())
            is_ours = local.exists() and before[2:] == _stamp(local)
            if is_ours and before[:2] == file[1:]:
                yield local, "current"
                continue
            remote = f"{record.call_file(rundir.WORK)}/{file.path}"
            verdict = _fetch(store, remote, local, may_replace=force or is_ours)
            if verdict != "kept":
                pulled.files[str(local)] = (*file[1:], *_stamp(local))
            yield local, verdict
    except OSError as error:
        message = f"cannot write {error.filename}: {error.strerror}"
        raise BundleError(message, "pull into another folder with --to") from None
    finally:
        records.publish(memo, records.encode(pulled))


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


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
