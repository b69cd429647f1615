"""The files that a call has written, and fetching them."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundler.config.project import root_around
from bundler.jobs.job_records import Record, is_of_project
from bundler.transfer.fetch import Output, read_whole
from bundler.transport.agent import Agent
from bundler.transport.base import Store
from bundler.transport.connect import with_reconnect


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
    if not (data := read_whole(store, f"{home}/{rundir.INPUTS}")):
        return  # It has not begun.
    laid_out = rundir.Inputs({}) if checkpoints else rundir.parse(rundir.Inputs, data)
    inputs = laid_out.files
    folder = f"{home}/{rundir.CHECKPOINT if checkpoints else rundir.WORK}"
    listing = store.files_and_links_in if isinstance(store, Agent) else store.files_in
    for file in with_reconnect(functools.partial(listing, folder)):
        if file.link and file.link.startswith(f"{folder}/"):  # Here that folder has another path.
            inside = posixpath.dirname(f"{folder}/{file.path}")
            file = file._replace(link=posixpath.relpath(file.link, inside))
        path, laid = file.path, inputs.get(file.path)
        # Git rewrites the index that was sent, which must never replace the user's own.
        is_input = laid and (laid == file[1:3] or "/.git/" in f"/{path}/")
        if not (is_input or "/__pycache__/" in f"/{path}/" or path in laid_out.links):
            yield Output(f"{folder}/{path}", file._replace(path=prefix + path) if prefix else file)


def default_destination(record: Record, cwd: Path) -> Path:
    """Where the function would have written, had it run here. Outside its project, `cwd`."""
    if is_of_project(record.project, root_around(cwd)):
        cwd = Path(record.project)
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
