"""Lays out a call's own working folder like the project."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.errors import HostError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import SOURCES
from bundle_runner.mlflow_paths import holds_paths
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.data_checks import check_data
from bundle_runner.supervision.laptop_paths import adopt_mlflow_file, relocated_text
from bundle_runner.supervision.node import first_and_more, say
from bundle_runner.supervision.reused_files import (
    Inheritance,
    earlier_runs,
    inheritance_of,
    removed_by_job,
)

if TYPE_CHECKING:
    from bundle_runner.supervision.resuming import ResumedRun

HASH_DIGITS = 24


def open_home(run: Run) -> None:
    """Makes the task's folders and, for one task of several, sends output to its own log."""
    run.task.mkdir(parents=True, exist_ok=True)
    run.home.mkdir(parents=True, exist_ok=True)
    if run.spec.homes:
        for name in (rundir.WORK, rundir.CHECKPOINT, rundir.LOG):
            with suppress(FileExistsError):
                (run.task / name).symlink_to(run.home / name)
    if run.spec.calls and run.spec.calls.count:
        log = os.open(run.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)


@contextmanager
def copying_log(run: Run, ticket: str | None) -> Iterator[None]:
    """The copy is a link while the log grows, and then a file that outlasts the run directory."""
    log = run.log
    name = re.sub(
        "%([jA%])", lambda m: "%" if m[1] == "%" else ticket or run.spec.id, run.spec.log_copy or ""
    )
    copy = run.cwd / os.path.expanduser(name)
    if name and not os.path.lexists(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.symlink_to(log)
    try:
        yield
    finally:
        if name and (copy.is_symlink() or copy.is_file()):  # It may be /dev/null.
            # On a full disk the link stays, which is no reason to fail the job.
            with suppress(OSError), records.replacing(copy) as file, open(log, "rb") as original:
                shutil.copyfileobj(original, file)


def lay_out(run: Run, venv: Path, generated: Iterable[tuple[str, bytes]]) -> None:
    """On a later attempt, what the function has written stays."""
    check_data(run)
    before = read_if_there(rundir.Inputs, run.work.parent / rundir.INPUTS)
    folders = [run.work / run.manifest.cwd, run.home / rundir.CHECKPOINT, *run.import_roots]
    data = {run.work / place for place in run.spec.data}
    for folder in (each for each in folders if data.isdisjoint((each, *each.parents))):
        folder.mkdir(parents=True, exist_ok=True)
    earlier = inheritance_of(run, is_first=before is None)
    resumed = None if before else _resumed_run(run)
    mounts, empty_folders = _mounts_and_folders(run, earlier)
    hidden = {Path(os.path.normpath(link)) for link in mounts}
    for place in (*earlier.files, *earlier.links):
        if hidden.intersection((run.work / place, *(run.work / place).parents)):
            message = f"an earlier job brings {place}, which --data or --mount would hide"
            raise HostError(message, "leave that folder out of them, or have it written elsewhere")
    linked = hidden | {run.work / place for place in earlier.links}
    removed = _removed_earlier(run, before, resumed)
    originals = {
        source.place: run.code / SOURCES / source.path
        for source in run.manifest.sources
        if source.place not in removed
    }
    files = {
        place: original
        for place, original in (originals | earlier.files).items()
        if linked.isdisjoint((run.work / place, *(run.work / place).parents))
    }
    # A run that was resumed is read only once, so what came from it stays as it is.
    passed_on = set(before.inherited if before and not earlier.files else ())
    kept = {
        place: laid
        for place, laid in (before.files if before else {}).items()
        if laid == rundir.RESUMED or place in passed_on
    }
    if before:
        _remove_dropped(run, before, files.keys() | kept.keys())
    files = {place: original for place, original in files.items() if place not in kept}
    times = resumed.unchanged_times() if resumed else {}
    inputs = kept | _copy_files(run, venv, files, earlier, before, times)
    for place, content in generated:
        (run.work / place).parent.mkdir(parents=True, exist_ok=True)
        records.publish(run.work / place, content)
        inputs[place] = rundir.stamp(run.work / place)
    links = {run.work / place: str(venv) for place in run.manifest.venv_links}
    for place, target in earlier.links.items():
        (run.work / place).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (run.work / place).symlink_to(target)
    for link, host_path in (links | mounts).items():
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink():
            link.unlink()
        link.symlink_to(os.path.expanduser(host_path))
    for name in (*empty_folders, *earlier.folders):
        if not any(f"{name}/".startswith(f"{place}/") for place in run.spec.data):
            (run.work / name).mkdir(parents=True, exist_ok=True)
    hashes = dict(before.hashes) if before else {}
    if resumed:
        resumed.copy_checkpoints()
        hashes = resumed.sent_hashes()
        for folder in (run.work / place for place in resumed.empty_folders()):
            if linked.isdisjoint((folder, *folder.parents)) and not os.path.lexists(folder):
                folder.mkdir(parents=True)
    hashes = {place: digest for place, digest in hashes.items() if place in inputs}
    ours = tuple(os.path.relpath(link, run.work) for link in links | mounts)
    inherited = tuple(sorted(earlier.files.keys() - earlier.resumed | passed_on))
    hashes |= _hashes_of_data(run)
    homes = resumed.homes() if resumed else before.resumed if before else ()
    record = rundir.Inputs(
        files=inputs,
        inherited=inherited,
        links=ours,
        project=run.manifest.project,
        hashes=hashes,
        removed=removed,
        has_copies=True,
        resumed=homes,
        earlier={},
    )
    if run.has_earlier_files:
        record = _with_saved_paths(run, earlier, record, before, files)
    # A point's home outlasts the run directory, so it gets a copy.
    for folder in {run.inputs_file.parent, run.work.parent}:
        records.publish(folder / rundir.INPUTS, records.encode(record))


def _resumed_run(run: Run) -> ResumedRun | None:
    if not (resumed := [each for each in earlier_runs(run) if each.checkpoint]):
        return None
    from bundle_runner.supervision.resuming import ResumedRun

    return ResumedRun(run, resumed[0])


def _with_saved_paths(
    run: Run,
    earlier: Inheritance,
    inputs: rundir.Inputs,
    before: rundir.Inputs | None,
    copied: Iterable[str],
) -> rundir.Inputs:
    from bundle_runner.supervision.saved_paths.relocating import relocate_saved_paths

    if before:  # The run that is resumed is not read again.
        found = ("earlier", "reachable", "relocated")
        inputs = replace(inputs, **{name: getattr(before, name) for name in found})
        # An earlier attempt may have rewritten some.
        copied = (p for p in copied if inputs.files[p] == rundir.stamp(run.work / p))
    return relocate_saved_paths(run, earlier, inputs, set(copied))


def _removed_earlier(
    run: Run, before: rundir.Inputs | None, resumed: ResumedRun | None
) -> dict[str, str]:
    """What a resumed run has moved away stays away, unless the laptop's file has changed."""
    if not resumed:
        return before.removed if before and before.resumed else {}
    hashes = _hashes_of_data(run)
    removed = {p: digest for p, digest in resumed.removed().items() if hashes.get(p) == digest}
    if removed:
        say(
            f"note: the earlier run has removed {first_and_more(removed)}, so this one goes without"
        )
    return removed


def _mounts_and_folders(run: Run, earlier: Inheritance) -> tuple[dict[Path, str], list[str]]:
    """The links to the host's data, and the folders that the job gets even if they are empty."""
    mounts = {run.work / run.manifest.cwd / name: path for name, path in run.spec.mounts.items()}
    mounts |= {run.work / place: path for place, path in run.spec.data.items()}
    if not (run.script and run.script.host_copies):
        return mounts, list(run.manifest.folders)
    from bundle_runner.job_scripts.host_copies import folders_to_make, inputs_to_link

    taken = [*mounts, *(run.work / place for place in (*earlier.files, *earlier.links))]
    for place, path in inputs_to_link(run).items():
        link = run.work / place
        is_taken = any(each.is_relative_to(link) for each in taken)
        if not is_taken and (link.is_symlink() or not link.exists()):
            say(f"note: the project has no {place}, so the job uses {path}")
            mounts[link] = path
    return mounts, [*run.manifest.folders, *folders_to_make(run)]


def _copy_files(
    run: Run,
    venv: Path,
    files: Mapping[str, Path],
    earlier: Inheritance,
    before: rundir.Inputs | None,
    times: Mapping[str, int],
) -> dict[str, tuple[int, ...]]:
    """Returns the stamp of each. `times` are those that some bundled files are to have."""
    executable = {run.code / file.path for file in run.manifest.files if file.executable}
    # The files' times are set a second apart, since some file systems keep no finer times.
    ages = {place: age for age, place in enumerate(reversed(run.manifest.time_order), 1)}
    now, relocated, inherited = time.time(), set(run.manifest.relocated), earlier.files
    inputs: dict[str, tuple[int, ...]] = {}
    for place in sorted(files, key=lambda place: -ages.get(place, 0)):
        original, copy = files[place], run.work / place
        laid = before.files.get(place) if before else None
        if laid and copy.exists() and laid != rundir.stamp(copy):
            inputs[place] = laid
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if before:  # An inherited file may have become a link to its original.
            copy.unlink(missing_ok=True)
        # Copied, never linked: the function may write to it, and the code is shared between jobs.
        shutil.copyfile(original, copy)
        if place in relocated and place not in inherited:
            text = relocated_text(os.fsdecode(copy.read_bytes()), run, venv if run.script else None)
            copy.write_bytes(os.fsencode(text))
        if place in inherited or place in times:
            modified = original.stat().st_mtime_ns if place in inherited else times[place]
            os.utime(copy, ns=(time.time_ns(), modified))
        if holds_paths(place):
            adopt_mlflow_file(run, place, inherited.get(place))
        if place in ages and place not in inherited and place not in times:
            os.utime(copy, (now, now - ages[place]))
        if original in executable or (place in inherited and os.access(original, os.X_OK)):
            copy.chmod(0o755)
        inputs[place] = rundir.RESUMED if place in earlier.resumed else rundir.stamp(copy)
    return inputs


def _hashes_of_data(run: Run) -> dict[str, str]:
    """With these, `pull` knows a local file for the one that travelled, and may replace it."""
    hashes, relocated = run.manifest.source_hashes, set(run.manifest.relocated)
    return {
        source.place: hashes[source.place][:HASH_DIGITS]
        for source in run.manifest.sources
        if not source.module and source.place not in relocated
    }


def _remove_dropped(run: Run, before: rundir.Inputs, files: Container[str]) -> None:
    """Removes the unchanged inputs that an earlier bundle had, and this one lacks."""
    for place, laid in before.files.items():
        with suppress(FileNotFoundError):
            if place not in files and laid == rundir.stamp(run.work / place):
                (run.work / place).unlink()


def remove_unchanged_copies(home: Path) -> None:
    """Of the bundle's files, in a working folder that is done with. The host has the originals."""
    inputs = read_if_there(rundir.Inputs, home / rundir.INPUTS)
    if inputs is None:
        return
    work = (home / rundir.WORK).resolve()
    tidied = replace(inputs, removed=removed_by_job(work, inputs), has_copies=False)
    try:
        records.publish(home / rundir.INPUTS, records.encode(tidied))
    except OSError:  # The disk is full. Without that record, the copies must stay.
        return
    # An output may be a link to one of them.
    linked = {
        os.path.realpath(path)
        for folder, subfolders, names in os.walk(work)
        for path in (os.path.join(folder, name) for name in (*subfolders, *names))
        if os.path.islink(path)
    }
    for place in inputs.files.keys() - set(inputs.inherited):
        with suppress(OSError):
            copy = (work / place).resolve()
            is_linked = not linked.isdisjoint(map(str, (copy, *copy.parents)))
            if not is_linked and rundir.stamp(copy) == inputs.files[place]:
                (work / place).unlink()
