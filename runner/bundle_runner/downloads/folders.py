"""Gives each library a folder with the job's own models, which also takes its other downloads.

Jobs with the same models share one. It links to what the host's own folder holds.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from bundle_runner.downloads.libraries import (
    LIBRARIES,
    OFFLINE_VARIABLE,
    Library,
    folders_of,
    is_group,
    repository_folder,
)
from bundle_runner.errors import HostError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import Member, Model
from bundle_runner.run import Run
from bundle_runner.startup import DOWNLOADS_VARIABLE

# A copy with another time has been changed. `datasets` also converts a file again for each time.
_TIME_OF_COPIES = 1_000_000_000


def download_variables(run: Run, environment: Mapping[str, str]) -> dict[str, str]:
    """Lays out the folders, and returns the variables that name them."""
    variables, used = {}, []
    for name, library in LIBRARIES.items():
        models = [model for model in run.manifest.models if model.library == name]
        if not (models or run.spec.venv or run.has_pin(*library.distributions)):
            continue
        used.append(name)
        hosts = folders_of(library, environment)
        is_in_home = hosts[0].startswith(os.path.join(os.path.expanduser("~"), ""))
        is_chosen = any(each.partition("/")[0] in run.spec.env for each in library.variables)
        if models or (is_in_home and not (is_chosen or run.spec.is_on_laptop)):
            folder = _lay_out(run, name, models)
            _link_downloads(library, Path(hosts[0]), folder)
            variables[library.variables[0]] = os.pathsep.join([str(folder), *hosts[1:]])
    is_sites = "HF_HUB_OFFLINE" not in run.spec.env and not run.spec.is_on_laptop
    if is_sites and environment.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        variables[OFFLINE_VARIABLE] = "site"
    if used:
        folders = {
            name: {**environment, **variables}.get(LIBRARIES[name].variables[0]) for name in used
        }
        settings = {"folders": folders, "manifest": str(run.folder / run.spec.manifest)}
        variables[DOWNLOADS_VARIABLE] = json.dumps(settings | {"is_local": run.spec.is_on_laptop})
    return variables


def blob_of(run: Run, file: Member) -> Path:
    return Path(run.spec.root, rundir.BLOBS, file.sha256)


def _lay_out(run: Run, name: str, models: list[Model]) -> Path:
    contents = [[model.name, model.revision, model.commit, model.files] for model in models]
    folder = Path(run.spec.root, rundir.DOWNLOADS, f"{name}-{records.identify(contents)}")
    # Clean-up reads these: which jobs use it, and when it was last used.
    (run.folder / rundir.DOWNLOADS).mkdir(exist_ok=True)
    (run.folder / rundir.DOWNLOADS / folder.name).touch()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    os.utime(folder)
    for model in models:
        is_copied = LIBRARIES[name].rewrites_files or model.kind == "dataset"
        for file, place in _places(model, folder):
            try:
                _place(blob_of(run, file), file.size, place, is_copied)
            except FileNotFoundError:
                if not run.spec.fetches_models:
                    raise HostError(
                        f"{file.path} of {model.flag} is no longer on the host",
                        "a purge may have taken it: `bundle retry`, or a new ship, sends it again",
                    ) from None
    return folder


def _places(model: Model, folder: Path) -> Iterator[tuple[Member, Path]]:
    if model.library == "hub":
        repository = folder / repository_folder(model.name, model.kind)
        folder = repository / "snapshots" / model.commit
        folder.mkdir(parents=True, exist_ok=True)
        if not (reference := repository / "refs" / model.revision).exists():
            reference.parent.mkdir(parents=True, exist_ok=True)
            records.publish(reference, model.commit.encode())
    return ((file, folder / file.path) for file in model.files)


def _place(blob: Path, size: int, place: Path, is_copied: bool) -> None:
    with suppress(FileNotFoundError):
        status = place.stat()
        is_same = status.st_mtime == _TIME_OF_COPIES if is_copied else place.samefile(blob)
        if status.st_size == size and is_same:
            return
    if blob.stat().st_size != size:
        raise FileNotFoundError(blob)
    place.parent.mkdir(parents=True, exist_ok=True)
    partial = place.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        if is_copied:
            shutil.copyfile(blob, partial)
            os.utime(partial, (_TIME_OF_COPIES, _TIME_OF_COPIES))
        else:
            try:
                os.link(blob, partial)
            except OSError:  # Some cluster file systems have no links between folders.
                partial.symlink_to(blob)
        os.replace(partial, place)
    finally:
        partial.unlink(missing_ok=True)


def _link_downloads(library: Library, hosts: Path, ours: Path, group: str = "") -> None:
    names = os.listdir(hosts / group) if os.access(hosts / group, os.R_OK | os.X_OK) else []
    for name in names:
        path = os.path.join(group, name)
        if is_group(library, path) and (hosts / path).is_dir():
            (ours / path).mkdir(exist_ok=True)
            _link_downloads(library, hosts, ours, path)
        elif not (name.startswith(".") or name.endswith(".lock") or (ours / path).exists()):
            with suppress(OSError):  # Another job is doing the same.
                (ours / path).unlink(missing_ok=True)  # The host's copy has gone, or moved.
                (ours / path).symlink_to(hosts / path)
