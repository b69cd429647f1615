"""The downloads that a traced run used, and that the bundle does not pin."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from bundle_runner.downloads.libraries import LIBRARIES
from bundle_runner.formats.manifest import Manifest, Model
from bundler.pin.models.library_calls import downloads_among, library_folders
from bundler.scan.workspace import Workspace

_IN_SNAPSHOT = r"(.*/(model|dataset)s--([^/]+))/snapshots/([^/]+)/(.+)"
_MOST_NAMED = 3


def cache_folders(workspace: Workspace) -> list[str]:
    return [folder for library in LIBRARIES for folder in library_folders(library, workspace)]


def missed_models(manifest: Manifest, touched: Sequence[str], workspace: Workspace) -> list[str]:
    """Each as `--model` takes it."""
    paths = [path for path in touched if os.path.exists(path)]
    flags = set(_from_hub(manifest, paths, workspace))
    for library in LIBRARIES.keys() - {"hub", "datasets"}:
        names = downloads_among(paths, library, library_folders(library, workspace))
        flags.update(f"{library}:{name}" for name in names)
    pinned, excluded = {model.flag for model in manifest.models}, workspace.content.exclude
    names = (flag for flag in flags - pinned if not any(fnmatchcase(flag, p) for p in excluded))
    return sorted(names)


def _from_hub(manifest: Manifest, paths: Sequence[str], workspace: Workspace) -> Iterator[str]:
    used: dict[Model, set[str]] = defaultdict(set)
    for path in paths:
        found = re.fullmatch(_IN_SNAPSHOT, path)
        # A folder inside the project travels as any other input.
        if found and os.path.isfile(path) and not Path(path).is_relative_to(workspace.project.root):
            folder, kind, name, commit, file = found.groups()
            model = Model(name.replace("--", "/"), "", revision=_revision_of(Path(folder), commit))
            used[replace(model, kind="dataset") if kind == "dataset" else model].add(file)
    for model, files in used.items():
        pinned = [each for each in manifest.models if each.flag == model.flag]
        files -= {file.path for each in pinned for file in each.files}
        # `datasets` reads only the card of a data set that it has converted before.
        is_loaded_whole = model.kind == "dataset" and "README.md" in files
        if not is_loaded_whole and (pinned or len(files) <= _MOST_NAMED):
            yield from (f"{model.flag}:{glob.escape(file)}" for file in files)
        else:
            yield model.flag


def _revision_of(repository: Path, commit: str) -> str:
    references = repository / "refs"
    files = (file for file in references.rglob("*") if file.is_file())
    names = [f.relative_to(references).as_posix() for f in files if f.read_text() == commit]
    return "main" if "main" in names else min(names, default=commit)
