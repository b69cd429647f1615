"""The files that a call has written, and fetching them."""

from __future__ import annotations

import fnmatch
import functools
import glob
import posixpath
import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from bundle_runner.errors import BundleError, HostError, warn
from bundle_runner.formats import rundir
from bundler.config.project import root_around
from bundler.config.units import counted, first_few, printable, show_size
from bundler.jobs.job_records import Record, is_of_project
from bundler.jobs.tracker import Tracker
from bundler.transfer.fetch import Output, read_file, read_whole
from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo, Span, Store
from bundler.transport.connect import with_reconnect

MOST_LISTED = 10
_LONGEST_PAUSE, _HIDDEN_PAUSE = 30, 2


def list_outputs(
    store: Store,
    tracker: Tracker,
    tasks: Iterable[int],
    call: int | None = None,
    checkpoints: bool = False,
) -> Iterator[Output]:
    """Where there are several working folders, each one's files are put under its name."""
    record = tracker.record
    if record.resources.array and not checkpoints:
        found = _merged(record, dict(_by_owner(store, tracker, sorted(tracker.begun), None, False)))
        yield from (output for owner, output in found if call in (None, owner))
        return
    homes = record.work.homes
    for owner, outputs in _by_owner(store, tracker, tasks, call, checkpoints):
        name = record.point_name(tracker.task_of(owner)) if homes else f"job-{owner}"
        has_folder = record.has_several_folders or homes
        yield from (moved_into(name, output) for output in outputs) if has_folder else outputs


def _by_owner(
    store: Store, tracker: Tracker, tasks: Iterable[int], call: int | None, checkpoints: bool
) -> Iterator[tuple[int, Iterable[Output]]]:
    """Each working folder's files, with the number of its call, or else of its task."""
    record = tracker.record
    logs = _log_names(record.work.script)
    for task in tasks:
        owners = {0: task} if checkpoints else tracker.owners.get(task, {0: task})
        for number, owner in owners.items():
            if checkpoints or not record.keeps_calls_apart or call in (None, owner):
                home = record.task_file("", task).rstrip("/")
                found = outputs_in(store, home, checkpoints, number)
                if record.work.homes:
                    found = outputs_of_point(store, record.work.homes[task], checkpoints)
                yield owner, (_marked(output, logs) for output in found) if logs else found


def _merged(record: Record, by_call: Mapping[int, Iterable[Output]]) -> list[tuple[int, Output]]:
    """An array's tasks share one folder here. A name that several wrote goes in each one's own."""
    found = [(call, output) for call, outputs in by_call.items() for output in outputs]
    writers = Counter(output.file.path for _, output in found if not output.file.may_be_folder)
    folders = {str(folder) for path in writers for folder in PurePosixPath(path).parents}
    clashing = {path for path, count in writers.items() if count > 1 or path in folders}
    if clashing:
        more = f" and {len(clashing) - 1:,} more" if len(clashing) > 1 else ""
        name = printable(min(clashing))
        warn(f"several tasks wrote {name}{more}, so each task's own is in task-INDEX/")
    return [
        (
            call,
            moved_into(f"task-{record.indices[call]}", output)._replace(
                moved_from=output.file.path
            ),
        )
        if output.file.path in clashing
        else (call, output)
        for call, output in found
    ]


def moved_into(folder: str, output: Output) -> Output:
    return output._replace(file=output.file._replace(path=f"{folder}/{output.file.path}"))


def _log_names(script: rundir.ScriptOptions | None) -> list[str]:
    """Patterns for the files that a job script's header sends its output to."""
    patterns = filter(None, (script.output, script.error) if script else ())
    return [re.sub(r"%[0-9]*.", "*", glob.escape(posixpath.basename(each))) for each in patterns]


def _marked(output: Output, logs: Sequence[str]) -> Output:
    name = posixpath.basename(output.file.path)
    return output._replace(is_log=any(fnmatch.fnmatchcase(name, each) for each in logs))


def ask_ahead_for_outputs(agent: Agent, home: str, folder: str, *more: Span) -> None:
    """Makes one round trip for listing the outputs in `folder`, and for reading `more`."""
    spans = [_inputs_beside(folder), Span(f"{home}/{rundir.BACKUP_RECORD}", is_awaited=True), *more]
    agent.ask_ahead(spans, (folder, home, rundir.WRITING_FILES))


def _inputs_beside(folder: str) -> Span:
    return Span(f"{posixpath.dirname(folder)}/{rundir.INPUTS}", is_awaited=True)


def outputs_in(store: Store, home: str, checkpoints: bool, number: int = 0) -> Iterator[Output]:
    """`home` is a task's folder or a point's, and `number` picks one of its working folders."""
    own = f"{home}/{rundir.numbered_folder(number)}".rstrip("/")
    folder = f"{own}/{rundir.CHECKPOINT if checkpoints else rundir.WORK}"
    if isinstance(store, Agent):
        with_reconnect(functools.partial(ask_ahead_for_outputs, store, home, folder))
    data = b"".join(read_file(store, _inputs_beside(folder)))
    if not data and _backed_up(store, home):  # A later job has removed it.
        data = read_whole(store, f"{home}/{rundir.BACKUP}/{rundir.INPUTS}")
    if not data:
        return  # It has not begun.
    laid_out = rundir.Inputs({}) if checkpoints else rundir.parse(rundir.Inputs, data)
    inputs = laid_out.files
    for remote, file in _files_in(store, home, folder):
        path, laid = file.path, inputs.get(file.path)
        # Git rewrites the index that was sent, which must never replace the user's own.
        is_input = laid and (laid == file[1:3] or "/.git/" in f"/{path}/")
        if not (is_input or "/__pycache__/" in f"/{path}/" or path in laid_out.links):
            yield Output(remote, file, laid_out.hashes.get(path), home)


def outputs_of_point(store: Store, home: str, checkpoints: bool) -> Iterator[Output]:
    """With what it has written into its own folder, which `inject` or Hydra names to it."""
    in_work = list(outputs_in(store, home, checkpoints))
    yield from in_work
    tops = [] if checkpoints else with_reconnect(lambda: store.matching(home, "*"))
    has_own = bool(rundir.outputs_of_point(top.path for top in tops))
    may_have_lost_own = not (has_own or checkpoints) and _backed_up(store, home)
    files = list(_files_in(store, home, home)) if has_own or may_have_lost_own else []
    own = set(rundir.outputs_of_point({file.path.partition("/")[0] for _, file in files}))
    taken = {output.file.path for output in in_work}
    for remote, file in files:
        if file.path.partition("/")[0] in own:
            output = Output(remote, file, home=home)
            yield moved_into("point-folder", output) if file.path in taken else output


def _files_in(store: Store, home: str, folder: str) -> Iterator[tuple[str, FileInfo]]:
    """Yields each file with its path on the host, which is the backup's if it has changed."""
    listing = store.files_and_links_in if isinstance(store, Agent) else store.files_in
    backed_up = _backed_up(store, home)
    files = {f.path: (folder, f) for f in with_reconnect(functools.partial(listing, folder))}
    if backed_up:
        inside = folder.removeprefix(home)
        backup, stamps = f"{home}/{rundir.BACKUP}{inside}", backed_up.files
        # A hidden file is kept, so that callers wait for it.
        unchanged = {
            path: (folder, file)
            for path, (_, file) in files.items()
            if file.is_hidden or stamps.get(f"{inside}/{path}"[1:], ())[:2] == file[1:3]
        }
        copies = with_reconnect(functools.partial(listing, backup))
        files = {file.path: (backup, file) for file in copies} | unchanged
    for path, (top, file) in files.items():
        yield f"{top}/{path}", _with_relative_link(file, folder)


def _backed_up(store: Store, home: str) -> rundir.BackedUp | None:
    span = Span(f"{home}/{rundir.BACKUP_RECORD}", is_awaited=True)
    if not (isinstance(store, Agent) and (data := b"".join(read_file(store, span)))):
        return None
    record = rundir.parse(rundir.BackedUp, data)
    data = read_whole(store, f"{home}/{rundir.INPUTS}")
    return record if record.is_of(rundir.parse(rundir.Inputs, data) if data else None) else None


def with_backup(output: Output) -> tuple[str, str]:
    """Its path in the run's folder, and the one that its copy has if the run has a backup."""
    inside = output.remote.removeprefix(f"{output.home}/").removeprefix(f"{rundir.BACKUP}/")
    return f"{output.home}/{inside}", f"{output.home}/{rundir.BACKUP}/{inside}"


def _with_relative_link(file: FileInfo, folder: str) -> FileInfo:
    """A link into the folder becomes relative, since the pulled copy has another path."""
    if not (file.link and file.link.startswith(f"{folder}/")):
        return file
    inside = posixpath.dirname(f"{folder}/{file.path}")
    return file._replace(link=posixpath.relpath(file.link, inside))


def default_destination(record: Record, cwd: Path) -> Path:
    """Where the function would have written, had it run here. Outside its project, `cwd`."""
    if is_of_project(record.project, root_around(cwd)):
        cwd = Path(record.project)
    depth = len(Path(record.cwd).parts)
    return cwd.parents[depth - 1] if depth and cwd.match(record.cwd) else cwd


def folder_name(name: str) -> str:
    """A job's name may hold anything that can be printed."""
    return re.sub(r"^\.|/", "_", name).encode()[:200].decode(errors="ignore")


def describe_outputs(outputs: Sequence[Output]) -> list[str]:
    """Their number and size, and then a line for each of the first few."""
    files = [each.file for each in outputs if not each.file.is_hidden]
    total = f"{counted(len(files), 'file')}, {show_size(sum(file.size for file in files))}"
    lines = [total if len(files) == len(outputs) else f"at least {total}"]
    lines += [f"{printable(file.path)} ({show_size(file.size)})" for file in files[:MOST_LISTED]]
    return [*lines, f"and {len(files) - MOST_LISTED:,} more"] if files[MOST_LISTED:] else lines


def wait_for_outputs(
    listing: Callable[[], Iterable[Output]],
    only: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
) -> list[Output]:
    """Lists the matching outputs until NFS hides none. If time runs out, some are still hidden."""
    deadline, has_warned = time.monotonic() + rundir.STALE_SECONDS, False
    while True:
        listed = list(listing())
        found = matching((each for each in listed if not each.file.may_be_folder), only, exclude)
        # A hidden folder may hold a match, whatever its own name.
        found += [each for each in listed if each.file.may_be_folder]
        hidden = [each for each in found if each.file.is_hidden]
        if not hidden or time.monotonic() > deadline:
            return found
        if not has_warned:
            warn(f"waiting up to {rundir.STALE_SECONDS} s for {describe_hidden(hidden)}")
            has_warned = True
        time.sleep(_HIDDEN_PAUSE)


def require_visible(outputs: list[Output]) -> list[Output]:
    """Returns the outputs, or raises HostError if NFS hides any."""
    if hidden := [each for each in outputs if each.file.is_hidden]:
        raise HostError(f"cannot open {describe_hidden(hidden)}", "try again in a minute")
    return outputs


def describe_hidden(hidden: Sequence[Output]) -> str:
    names = first_few([printable(posixpath.normpath(each.remote)) for each in hidden])
    return f"{names}, which the host lists but NFS has cached as missing"


def matching(
    outputs: Iterable[Output],
    only: str | Sequence[str],
    exclude: str | Sequence[str] = (),
    at_any_depth: bool = True,
) -> list[Output]:
    """As in .gitignore, so a folder is whole. `at_any_depth` applies to patterns with a slash."""
    if only:
        is_wanted = _matcher(only, "--only", at_any_depth)
        outputs = (output for output in outputs if is_wanted(output.file.path))
    if exclude:
        is_excluded = _matcher(exclude, "--exclude", at_any_depth)
        outputs = (output for output in outputs if not is_excluded(output.file.path))
    return list(outputs)


def _matcher(given: str | Sequence[str], flag: str, at_any_depth: bool) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec

    patterns = [each.removeprefix("./") for each in ([given] if isinstance(given, str) else given)]
    if at_any_depth:  # Paths also start with the job's own folder, or with a point's name.
        patterns = [re.sub(r"^(!?)(?=[^!/].*/.)", r"\1**/", each) for each in patterns]
    try:
        return GitIgnoreSpec.from_lines(patterns).match_file
    except ValueError as error:
        raise BundleError(f"{flag} has a bad pattern: {error}", "write it as '*.csv'") from None


def pulling_rounds(has_ended: Callable[[], bool] | None) -> Iterator[bool]:
    """Yields whether the next pull is the last. With None for `has_ended`, the first is."""
    started = time.monotonic()
    while has_ended and not has_ended():
        before = time.monotonic()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The last pull gives those that still hold.
            yield False
        now = time.monotonic()
        # Listing a job's files is work for the shared disk, so it takes a small share of the time.
        time.sleep(max(min(1 + (now - started) / 10, _LONGEST_PAUSE), min(4 * (now - before), 300)))
    yield True
