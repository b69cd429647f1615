"""Where each library keeps its downloads. The laptop and the job both go by this table."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

# Set if the Hub's client is offline: "found" if it reached no server, "site" if the host says so.
OFFLINE_VARIABLE = "BUNDLE_HUB_OFFLINE"


class Library(NamedTuple):
    distributions: tuple[str, ...]
    # The first variable that is set names the folder, with what follows its `/` added.
    # A job is given the first.
    variables: tuple[str, ...]
    folders: tuple[str, ...]  # Where no variable is set. The library writes to the first.
    groups: str = ""  # A pattern for the subfolders that hold several downloads.
    downloader: str = ""  # The module that connects.
    tries_anyway: bool = False  # It connects even if it has the file, and goes on if that fails.
    rewrites_files: bool = False  # So it gets copies, and no links to the host's store.


LIBRARIES = {
    "hub": Library(
        ("huggingface-hub",),
        ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME/hub", "XDG_CACHE_HOME/huggingface/hub"),
        ("~/.cache/huggingface/hub",),
    ),
    "datasets": Library(
        ("datasets",),
        ("HF_DATASETS_CACHE", "HF_HOME/datasets", "XDG_CACHE_HOME/huggingface/datasets"),
        ("~/.cache/huggingface/datasets",),
    ),
    "torch": Library(
        ("torch", "pytorch"),
        ("TORCH_HOME", "XDG_CACHE_HOME/torch"),
        ("~/.cache/torch",),
        groups=r"hub(/checkpoints)?",
        downloader="torch.hub",
    ),
    "nltk": Library(
        ("nltk",),
        ("NLTK_DATA",),
        (
            "~/nltk_data",
            "VENV/nltk_data",
            "VENV/share/nltk_data",
            "/usr/share/nltk_data",
            "/usr/local/share/nltk_data",
        ),
        groups=r"[^/]+",
        downloader="nltk.downloader",
        tries_anyway=True,
        rewrites_files=True,
    ),
    "tiktoken": Library(
        ("tiktoken",),
        ("TIKTOKEN_CACHE_DIR", "DATA_GYM_CACHE_DIR", "TMPDIR/data-gym-cache"),
        ("/tmp/data-gym-cache",),
        downloader="tiktoken.load",
    ),
    "sklearn": Library(
        ("scikit-learn",),
        ("SCIKIT_LEARN_DATA",),
        ("~/scikit_learn_data",),
        groups=r"openml(/(?!.*\.gz$).*)?",
        downloader="sklearn.datasets",
    ),
    "keras": Library(
        ("keras",),
        ("KERAS_HOME",),
        ("~/.keras",),
        groups=r"datasets|models",
        downloader="keras.src.utils.file_utils",
        rewrites_files=True,
    ),
}


def folders_of(library: Library, environment: Mapping[str, str], venv: str = "") -> list[str]:
    """Where the library looks, with these variables."""
    usual = [each.replace("VENV", venv) for each in library.folders if venv or "VENV" not in each]
    for name, _, inner in (each.partition("/") for each in library.variables):
        if value := environment.get(name):
            named = [os.path.join(each, inner).rstrip("/") for each in value.split(os.pathsep)]
            # Only a library with several folders goes on to its usual ones.
            folders = [*named, *(usual if usual[1:] else ())]
            return list(map(os.path.expanduser, folders))
    return list(map(os.path.expanduser, usual))


def is_group(library: Library, path: str) -> bool:
    return bool(re.fullmatch(library.groups, path))


def download_at(library: Library, path: str) -> str | None:
    """The file or folder that a path inside the library's folder is a part of."""
    parts = path.split("/")
    starts = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
    return next((start for start in starts if not is_group(library, start)), None)


def repository_folder(name: str, kind: str) -> str:
    """The name of a repository's folder in the Hub's cache."""
    return f"{kind}s--{name.replace('/', '--')}"
