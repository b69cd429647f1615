"""Finds what a host no longer needs. What a queued or running job uses always stays.

The agent is sent this text for the daily clean-up, so it keeps to Python 3.6, and repeats the names
in `formats/rundir.py`.
"""

import json
import os
import posixpath
import re
from contextlib import suppress
from typing import Any, Callable, Collection, Dict, Iterator, List, NamedTuple, Optional, Set

RUNS_ELSEWHERE = "elsewhere"
SPEC, MANIFEST, PREPARE_SCRIPT, JOB_SCRIPT = "run.json", "manifest.json", "prepare.sh", "job.sh"
CANCELLED, STARTED, OUTCOME = "CANCELLED", "STARTED", "outcome.json"
TASKS, INBOXES, VENVS, DATA, SPARE = "calls", "inbox", "venvs", "data", "spare"
DOWNLOADS = "downloads"
UV_CACHE, CONDA_CACHE = "bundle-uv-cache", "bundle-conda-cache"

_SUBMISSION_SECONDS = 6 * 3600  # No upload and install takes longer.
_LEASE_SECONDS = 60
_LARGEST_KEPT = 10_000_000
_MANIFESTS_AT_ONCE = 50

# `root` may be a folder that the user also works in, so only names that we could have made count.
_OUR_FILES = (
    r"(code/|data/|downloads/[a-z]+-)[0-9a-f]{32}|blobs/[0-9a-f]{64}(\.[0-9a-f]{12}\.partial)?"
)
_OUR_VENVS = r"([0-9a-f]{16})/([0-9a-f]{8}|LEASE)"


class Files(NamedTuple):
    """How the host's files are reached, from there or from the laptop."""

    times: Callable[[str, str], Dict[str, float]]  # Of the paths in a folder that match a glob.
    read: Callable[[List[str]], List[Optional[bytes]]]


class _Run(NamedTuple):
    folder: str
    changed: float
    was_queued: bool
    has_ended: bool
    venvs: List[str]
    downloads: List[str]


def clean_up(server: Any, root: str, runs: str, seconds: float, found_at: int) -> None:
    """Runs on the host. `server` is the agent's."""

    def times(folder: str, pattern: str) -> Dict[str, float]:
        return {path: at / 1e9 for path, _, at in server.do_match(folder, pattern)["files"]}

    def read(paths: List[str]) -> List[Optional[bytes]]:
        return [server.do_read(path, 0, -1, False).get("data") for path in paths]

    garbage = unused_paths(Files(times, read), root, runs, found_at / 1e9, seconds)
    server.do_remove_unused(garbage, found_at)


def unused_paths(
    files: Files,
    root: str,
    runs_root: str,
    now: float,
    seconds: float,
    runs_too: bool = False,
    ended: Collection[str] = (),
) -> List[str]:
    """Those unused for that long. `ended` names the folders of jobs that went without a trace."""
    runs = [r for folder in _run_folders(files, root, runs_root) for r in _runs_in(files, folder)]
    abandoned = [r for r in runs if not r.was_queued and r.changed < now - _SUBMISSION_SECONDS]
    over = [run for run in runs if run.has_ended or run.folder in ended]
    active = {run.folder: run for run in runs}
    for run in (*abandoned, *over):
        active.pop(run.folder, None)

    garbage = {
        f"{root}/{path}"
        for pattern in ("code/*", "blobs/*", f"{DATA}/*", f"{DOWNLOADS}/*")
        for path, modified in files.times(root, pattern).items()
        if re.fullmatch(_OUR_FILES, path) and modified < now - seconds
    }
    venvs_in_use = {name for run in active.values() for name in run.venvs}
    garbage.update(_unused_venvs(files, root, venvs_in_use, now, seconds))
    garbage.update(run.folder for run in abandoned)
    if runs_too:
        for run in over:
            if posixpath.dirname(run.folder) == runs_root and run.changed < now - seconds:
                garbage.add(run.folder)
    garbage.difference_update(_paths_used_by(list(active), files))
    garbage.difference_update(f"{root}/{path}" for run in active.values() for path in run.downloads)
    staying = [run.folder for run in runs if run.folder not in garbage]
    kept = set(map(posixpath.basename, staying))
    spares = files.times(root, f"{SPARE}/{'[0-9a-f]' * 8}")
    garbage.update(f"{root}/{path}" for path in spares if posixpath.basename(path) not in kept)
    if any(path.startswith(f"{root}/blobs/") for path in garbage):
        needed = (*_sources_of(staying, files), *_models_of(list(active), files))
        garbage.difference_update(f"{root}/blobs/{each}" for each in needed)
    return sorted(garbage)


def _run_folders(files: Files, root: str, runs_root: str) -> Set[str]:
    signs = files.times(root, f"{RUNS_ELSEWHERE}/{'[0-9a-f]' * 32}")
    others = filter(None, files.read([f"{root}/{sign}" for sign in signs]))
    return {runs_root, f"{root}/runs", *map(os.fsdecode, others)}


def _runs_in(files: Files, folder: str) -> Iterator[_Run]:
    started, outcomes = f"{TASKS}/*/{STARTED}", f"{TASKS}/*/{OUTCOME}"
    inboxes, venvs, downloads = f"{INBOXES}/*", f"{VENVS}/*", f"{DOWNLOADS}/*"
    marks = (SPEC, PREPARE_SCRIPT, JOB_SCRIPT, CANCELLED, started, outcomes)
    jobs: Dict[str, Dict[str, Dict[str, float]]] = {}
    for pattern in (*marks, inboxes, venvs, downloads):
        for path, modified in files.times(folder, f"*/{pattern}").items():
            jobs.setdefault(path.partition("/")[0], {}).setdefault(pattern, {})[path] = modified
    for job, found in jobs.items():
        tasks = len(found.get(inboxes, ())) or 1
        if SPEC in found and found.keys() & {PREPARE_SCRIPT, started}:
            yield _Run(
                folder=f"{folder}/{job}",
                changed=max(max(times.values()) for times in found.values()),
                was_queued=bool(found.keys() & {JOB_SCRIPT, started}),
                has_ended=CANCELLED in found or len(found.get(outcomes, ())) >= tasks,
                venvs=list(map(posixpath.basename, found.get(venvs, ()))),
                downloads=[path.partition("/")[2] for path in found.get(downloads, ())],
            )


def _paths_used_by(folders: List[str], files: Files) -> Iterator[str]:
    for data in filter(None, files.read([f"{folder}/{SPEC}" for folder in folders])):
        with suppress(ValueError, KeyError, TypeError):  # No runner can read it either.
            spec = json.loads(data)
            packages, versions = spec.get("packages", {}), f"{spec['root']}/{DATA}/"
            yield from filter(None, (spec["code"], spec.get("function"), *spec["arguments"]))
            yield from filter(None, map(packages.get, ("uploaded", "private", "conda")))
            yield posixpath.dirname(packages.get("pip") or "")
            for path in spec.get("data", {}).values():
                yield versions + path[len(versions) :].partition("/")[0]
            yield from (awaited["folder"] for awaited in spec.get("after", ()))


def _sources_of(folders: List[str], files: Files) -> Iterator[str]:
    """The hashes of what lasts as long as a run does: all of its bundle but large data."""
    for start in range(0, len(folders), _MANIFESTS_AT_ONCE):
        paths = [f"{folder}/{MANIFEST}" for folder in folders[start : start + _MANIFESTS_AT_ONCE]]
        for data in set(filter(None, files.read(paths))):
            with suppress(ValueError, KeyError, TypeError):  # A damaged one keeps nothing.
                for file in json.loads(data)["files"]:
                    path, is_small = file["path"], file["size"] <= _LARGEST_KEPT
                    if is_small or path.startswith("calls/") or path.endswith(".py"):
                        yield file["sha256"]


def _models_of(folders: List[str], files: Files) -> Iterator[str]:
    for data in set(filter(None, files.read([f"{folder}/{MANIFEST}" for folder in folders]))):
        with suppress(ValueError, KeyError, TypeError):
            for model in json.loads(data).get("models", ()):
                yield from (file["sha256"] for file in model["files"])


def _unused_venvs(
    files: Files, root: str, in_use: Set[str], now: float, seconds: float
) -> List[str]:
    keys: Dict[str, Dict[str, float]] = {}
    for path, modified in files.times(f"{root}/envs", "*/*").items():
        ours = re.fullmatch(_OUR_VENVS, path)
        if ours:
            keys.setdefault(ours.group(1), {})[ours.group(2)] = now - modified
    building = [k for k, ages in keys.items() if ages.pop("LEASE", _LEASE_SECONDS) < _LEASE_SECONDS]
    garbage: List[str] = []
    for key, ages in keys.items():
        old = [
            f"{key}/{name}" for name, age in ages.items() if age > seconds and name not in in_use
        ]
        if key not in building:
            garbage += [f"{root}/envs/{name}" for name in ([key] if len(old) == len(ages) else old)]
    # A venv's files are links to those in the caches, so only removing both frees the space.
    if garbage and not building:
        caches = (name for name in (UV_CACHE, CONDA_CACHE) if files.times(root, name))
        garbage += [f"{root}/{name}" for name in caches]
    return garbage
