"""Where things are kept on this machine. `BUNDLE_HOME` moves all but the user's config."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import platformdirs

_APP = "bundle"


def config_file() -> Path:
    chosen = os.environ.get("BUNDLE_CONFIG")
    if chosen:
        return Path(chosen).expanduser()
    # ~/.config on macOS too, so that one line of the docs serves everyone.
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", _APP, "config.toml")


def state_folder(name: str) -> Path:
    return _made(_moved("state") or platformdirs.user_state_path(_APP), name)


def cache_folder(name: str) -> Path:
    return _made(_moved("cache") or platformdirs.user_cache_path(_APP), name)


def local_root() -> Path:
    """The `root` of the cluster named `local`."""
    return _moved("host") or Path.home() / ".bundle"


def _moved(name: str) -> Path | None:
    home = os.environ.get("BUNDLE_HOME")
    return Path(home, name).expanduser().absolute() if home else None


def _made(parent: Path, name: str) -> Path:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (parent / name).mkdir(exist_ok=True)
    return parent / name


def is_shared_folder(folder: Path) -> bool:
    """Whether a script there lies among unrelated files, as it does in the home folder."""
    personal = [Path.home() / name for name in ("Desktop", "Documents", "Downloads")]
    return folder in (Path.home(), *Path.home().parents, Path(tempfile.gettempdir()), *personal)
