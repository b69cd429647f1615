"""The files that a call has written, and fetching them."""

from __future__ import annotations

import filecmp
import functools
import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import records, rundir
from bundler.config.folders import state_folder
from bundler.jobs.job_records import Record
from bundler.jobs.tracking.watching import read_file, read_files
from bundler.transport.agent import Agent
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
    laid_out = rundir.Inputs({}) if checkpoints else rundir.parse(rundir.Inputs, data)
    inputs = laid_out.files
    folder = f"{home}/{rundir.CHECKPOINT if checkpoints else rundir.WORK}"
    listing = store.files_and_links_in if isinstance(store, Agent) else store.files_in
    for file in with_reconnect(functools.partial(listing, folder)):
        if file.link and file.link.startswith(f"{folder}/"):  # Here that folder has another path.
            inside = posixpath.dirname(f"{folder}/{file.path}")
            file = file._replace(link=posixpath.relpath(file.link, inside))
        parts = file.path.split("/")
        # Git rewrites the index that was sent, which must never replace the user's own.
        is_clutter = "__pycache__" in parts or (".git" in parts and file.path in inputs)
        if (
            inputs.get(file.path) != file[1:3]
            and not is_clutter
            and file.path not in laid_out.links
        ):
            yield Output(f"{folder}/{file.path}", file._replace(path=prefix + file.path))


def default_destination(record: Record, cwd: Path) -> Path:
    """Where the function would have written, had it run in `cwd`."""
    depth = len(Path(record.cwd).parts)
    return cwd.parents[depth - 1] if depth and cwd.match(record.cwd) else cwd


def matching(outputs: Iterable[Output], patterns: Sequence[str]) -> list[Output]:
    """As in .gitignore: a pattern with no slash matches at any depth, and a folder is whole."""
    if not patterns:
        return list(outputs)
    from pathspec import GitIgnoreSpec

    try:
        wanted = GitIgnoreSpec.from_lines(pattern.removeprefix("./") for pattern in patterns)
    except ValueError as error:
        raise BundleError(f"--only has a bad pattern: {error}", "write it as '*.csv'") from None
    return [output for output in outputs if wanted.match_file(output.file.path)]


def pull(
    store: Store, owner_id: str, outputs: Iterable[Output], folder: Path, force: bool
) -> Iterator[tuple[Path, Verdict]]:
    """A local file is replaced only if it is our own earlier copy, untouched, or with `force`."""
    memo = state_folder("pulls") / f"{owner_id}.json"
    pulled = records.decode(Pulled, memo.read_bytes(), str(memo), 1) if memo.exists() else Pulled()
    wanted: list[_Fetch] = []
    links: list[_Fetch] = []
    try:
        for remote, file in outputs:
            local = file.below(folder)
            before, here = pulled.files.get(str(local), ()), _stamp(local)
            is_ours = bool(here) and before[2:] == here
            if is_ours and before[:2] == file[1:3]:
                yield local, "current"
            else:
                fetch = _Fetch(remote, file, local, not here or is_ours or force, bool(here))
                (links if file.link else wanted).append(fetch)
        for parent in {os.path.dirname(each.local) for each in wanted}:
            os.makedirs(parent, exist_ok=True)
        contents = read_files(store, [(each.remote, each.file.size) for each in wanted])
        written = zip(wanted, map(_write, wanted, contents), strict=True)
        # Links come last, so that nothing is written through one.
        linked = ((each, _link(each)) for each in links if _stays_inside(each, folder))
        for each, verdict in itertools.chain(written, linked):
            if verdict != "kept":
                pulled.files[str(each.local)] = (*each.file[1:3], *_stamp(each.local))
            yield each.local, verdict
    except OSError as error:
        message = f"cannot write {error.filename}: {error.strerror}"
        raise BundleError(message, "pull into another folder with --to") from None
    finally:
        records.publish(memo, records.encode(pulled))


def left_alone(files: Iterable[str], hint: str) -> BundleError:
    return BundleError(f"these differ here, and were left as they are: {', '.join(files)}", hint)


class _Fetch(NamedTuple):
    remote: str
    file: FileInfo
    local: Path
    may_replace: bool
    exists: bool


def _stamp(file: Path) -> tuple[int, ...]:
    """Empty if nothing is there."""
    try:
        status = os.lstat(file)
    except (FileNotFoundError, NotADirectoryError):
        return ()
    return status.st_size, status.st_mtime_ns


def _write(fetch: _Fetch, content: Iterable[bytes]) -> Verdict:
    local, mode = fetch.local, 0o777 if fetch.file.is_executable else 0o666
    # A new file that has arrived whole needs no rename, which costs as much as writing it.
    is_direct = isinstance(content, list) and not fetch.exists
    arriving = str(local) if is_direct else f"{local.parent}/.{os.urandom(6).hex()}.partial"
    descriptor = os.open(arriving, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as output:
            output.writelines(content)
        if is_direct:
            return "fetched"
        if fetch.may_replace:
            os.replace(arriving, local)
            return "fetched"
        is_same = local.is_file() and filecmp.cmp(arriving, local, False)
        os.unlink(arriving)
        return "current" if is_same else "kept"
    except BaseException:
        Path(arriving).unlink(missing_ok=True)
        raise


def _stays_inside(fetch: _Fetch, folder: Path) -> bool:
    """The host chose the target, and a later pull would write through it."""
    ends = (fetch.local.parent, fetch.local.parent / str(fetch.file.link))
    top = os.path.realpath(folder)
    if not (is_inside := all(Path(os.path.realpath(end)).is_relative_to(top) for end in ends)):
        warn(
            f"{fetch.file.path} is not fetched: it links to {fetch.file.link}, outside the outputs"
        )
    return is_inside


def _link(fetch: _Fetch) -> Verdict:
    local, target = fetch.local, str(fetch.file.link)
    if local.is_symlink() and os.readlink(local) == target:
        return "current"
    if not fetch.may_replace or (local.is_dir() and not local.is_symlink()):
        return "kept"
    local.parent.mkdir(parents=True, exist_ok=True)
    local.unlink(missing_ok=True)
    local.symlink_to(target)
    return "fetched"
