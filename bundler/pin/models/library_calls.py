"""Asks a library what a call downloads, by repeating the call with the project's Python."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bundle_runner.downloads.libraries import LIBRARIES, download_at, folders_of
from bundler.scan.evaluation.program import LibraryCall
from bundler.scan.evaluation.values import External
from bundler.scan.model_libraries import Loader
from bundler.scan.workspace import Workspace

_SCRIPT = Path(__file__).with_name("scripts") / "repeat_call.py"
_OWN_FOLDER = ("model_dir", "download_dir", "data_home", "cache_dir")
_MOST_SECONDS = 3600
Answer = dict[str, Any]


def downloads_nothing(call: LibraryCall, loader: Loader) -> bool:
    """Or only into a folder that the code names, which travels as any other input does."""
    given = call.keywords
    if loader.kind == "cache" and any(given.get(key) for key in _OWN_FOLDER):
        return True
    if call.name.startswith(("torchvision", "timm")):
        first = (*call.args, None)[call.name.startswith("timm") or "get_model" in call.name]
        return not (
            first or any(given.get(k) for k in ("pretrained", "weights", "weights_backbone"))
        )
    is_bare = call.name == "nltk.download" and not (call.args or "info_or_id" in given)
    return is_bare or given.get("source") == "local" or given.get("weights", "") is None


def repeat(call: LibraryCall, loader: Loader, workspace: Workspace) -> Answer | None:
    """What `scripts/repeat_call.py` prints. Returns None if it cannot be asked."""
    top = call.name.partition(".")[0]
    module = workspace.finder.find(top)
    keywords = {key: value for key, value in call.keywords.items() if key != "cache_dir"}
    args = list(call.args) if loader.argument else []
    if first := next(
        (keywords.pop(k) for k in ("url", "info_or_id", "repo_or_dir") if k in keywords), None
    ):
        args.insert(0, first)
    if not (module and module.distribution and module.kind == "installed"):
        return None
    folders = [] if loader.kind == "lookup" else library_folders(loader.library, workspace)
    try:
        request = {"name": call.name, "args": args, "keywords": keywords, "folders": folders}
        text = json.dumps(request, default=lambda value: _stored(value, top))
    except LookupError:
        return None
    python = workspace.environment.python

    def ask() -> Answer:
        variables = os.environ | ({} if folders else {"HF_HUB_OFFLINE": "1"})
        with tempfile.TemporaryDirectory() as empty:
            how: Any = {"cwd": empty, "env": variables, "timeout": _MOST_SECONDS}
            done = subprocess.run(
                [python, "-I", _SCRIPT], input=text, text=True, capture_output=True, **how
            )
        return dict(json.loads(done.stdout or '{"error": "its process has crashed"}'))

    def holds(answer: Answer) -> bool:
        return not answer.get("error") and all(map(os.path.exists, answer.get("paths", ())))

    key = repr([text, python, module.distribution.version]).encode()
    return workspace.parser.remembered(key, "repeated", ask, holds)


def _stored(value: object, library: str) -> object:
    """Only the library's own constants are passed on, such as `ResNet18_Weights.DEFAULT`."""
    if not isinstance(value, External) or "(" in value.name or value.name.split(".")[0] != library:
        raise LookupError
    return {"$": value.name}


def library_folders(library: str, workspace: Workspace) -> list[str]:
    venv = str(workspace.environment.programs.parent)
    return folders_of(LIBRARIES[library], workspace.project.variables, venv)


def downloads_among(paths: Iterable[str], library: str, folders: list[str]) -> Iterator[str]:
    """The names of the downloads that these files are parts of."""
    for path in paths:
        for folder in (each for each in folders if path.startswith(f"{each}/")):
            if name := download_at(LIBRARIES[library], os.path.relpath(path, folder)):
                yield name
