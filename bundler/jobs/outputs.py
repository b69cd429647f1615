"""The files that a call has written, and fetching them."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundler.config.project import root_around
from bundler.config.units import counted, printable, show_size
from bundler.jobs.job_records import Record, is_of_project
from bundler.jobs.tracker import Tracker
from bundler.transfer.fetch import Output, read_file
from bundler.transport.agent import Agent
from bundler.transport.base import Span, Store
from bundler.transport.connect import with_reconnect

MOST_LISTED = 10


def list_outputs(
    store: Store,
    tracker: Tracker,
    tasks: Iterable[int],
    call: int | None = None,
    checkpoints: bool = False,
) -> Iterator[Output]:
    """Where there are several working folders, each one's files are put under its name."""
    record = tracker.record
    homes = record.work.homes
    for task in tasks:
        # Each folder is named after its call, or else after its task.
        owners = {0: task} if checkpoints else tracker.owners.get(task, {0: task})
        for number, owner in owners.items():
            if checkpoints or not record.keeps_calls_apart or call in (None, owner):
                name = posixpath.basename(homes[task]) if homes else f"job-{owner}"
                prefix = f"{name}/" if record.has_several_folders or homes else ""
                home = record.task_file("", task).rstrip("/")
                yield from outputs_in(store, home, prefix, checkpoints, number)


def outputs_in(
    store: Store, home: str, prefix: str, checkpoints: bool, number: int = 0
) -> Iterator[Output]:
    """`home` is a task's folder or a point's, and `number` picks one of its working folders."""
    own = f"{home}/{rundir.numbered_folder(number)}".rstrip("/")
    if not (data := b"".join(read_file(store, Span(f"{own}/{rundir.INPUTS}", is_awaited=True)))):
        return  # It has not begun.
    laid_out = rundir.Inputs({}) if checkpoints else rundir.parse(rundir.Inputs, data)
    inputs = laid_out.files
    folder = f"{own}/{rundir.CHECKPOINT if checkpoints else rundir.WORK}"
    listing = store.files_and_links_in if isinstance(store, Agent) else store.files_in
    for file in with_reconnect(functools.partial(listing, folder)):
        if file.link and file.link.startswith(f"{folder}/"):  # Here that folder has another path.
            inside = posixpath.dirname(f"{folder}/{file.path}")
            file = file._replace(link=posixpath.relpath(file.link, inside))
        path, laid = file.path, inputs.get(file.path)
        # Git rewrites the index that was sent, which must never replace the user's own.
        is_input = laid and (laid == file[1:3] or "/.git/" in f"/{path}/")
        if not (is_input or "/__pycache__/" in f"/{path}/" or path in laid_out.links):
            placed = file._replace(path=prefix + path) if prefix else file
            yield Output(f"{folder}/{path}", placed, laid_out.hashes.get(path), home)


def default_destination(record: Record, cwd: Path) -> Path:
    """Where the function would have written, had it run here. Outside its project, `cwd`."""
    if is_of_project(record.project, root_around(cwd)):
        cwd = Path(record.project)
    depth = len(Path(record.cwd).parts)
    return cwd.parents[depth - 1] if depth and cwd.match(record.cwd) else cwd


def describe_outputs(outputs: Sequence[Output]) -> list[str]:
    """Their number and size, and then a line for each of the first few."""
    files = [each.file for each in outputs]
    lines = [f"{counted(len(files), 'file')}, {show_size(sum(file.size for file in files))}"]
    lines += [f"{printable(file.path)} ({show_size(file.size)})" for file in files[:MOST_LISTED]]
    return [*lines, f"and {len(files) - MOST_LISTED:,} more"] if files[MOST_LISTED:] else lines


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
