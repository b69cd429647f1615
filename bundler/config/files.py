"""Where things are kept on this machine, and how the files that people write are read."""

from __future__ import annotations

import codecs
import fcntl
import io
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from bundle_runner.errors import BundleError

_APP = "bundle"

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_text(path: Path, is_strict: bool = True, keeps_returns: bool = False) -> str:
    """Without `is_strict`, bytes that are not text are kept as surrogates, as in a file's name."""
    try:
        data = path.read_bytes()
        # PowerShell's `>` writes UTF-16, and Notepad may add a byte order mark.
        text = data.decode(
            "utf-16" if data[:2] in _WIDE_MARKS else "utf-8-sig",
            "strict" if is_strict else "surrogateescape",
        )
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}", "check the path") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BundleError(f"{path}:{line} is not UTF-8", "save the file as UTF-8") from None
    text = text.replace("\r\n", "\n")
    return text if keeps_returns and "\n" in text else text.replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    """A file that is not there reads as empty."""
    return parse_toml(read_text(path), str(path)) if path.is_file() else {}


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BundleError(
            f"{origin} is not valid TOML: {error}",
            'fix that line; text needs plain quotes, as in time = "2h"',
        ) from None


def read_variables(*folders: Path) -> dict[str, str]:
    """The environment, over the `.env` files of `folders`. `os.environ` is left as it is."""
    variables: dict[str, str] = {}
    for folder in reversed(folders):
        if (folder / ".env").is_file():
            variables.update(read_dotenv(folder / ".env"))
    return variables | dict(os.environ)


def read_dotenv(file: Path) -> dict[str, str]:
    """As python-dotenv reads it. Lines that it cannot parse, such as a shell's, are skipped."""
    from dotenv.main import resolve_variables
    from dotenv.parser import parse_stream

    lines = parse_stream(io.StringIO(read_text(file, is_strict=False)))
    pairs = [(line.key, line.value) for line in lines if line.key]
    values = resolve_variables(pairs, override=False)
    # The values are decoded as `os.environ` would hold them, whatever the locale.
    raw = {k: v.encode(errors="surrogateescape") for k, v in values.items() if v is not None}
    return {name: os.fsdecode(value) for name, value in raw.items()}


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


@contextmanager
def locked(
    name: str, most_seconds: float = math.inf, on_wait: Callable[[], None] | None = None
) -> Iterator[None]:
    """Lets one command on this machine at a time go on. After `most_seconds`, it goes on anyway."""
    deadline = time.monotonic() + most_seconds
    with open(state_folder("locks") / name, "wb") as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if on_wait:
                    on_wait()
                on_wait = None
                time.sleep(0.02)
            except OSError:  # This file system has no locks.
                break
        yield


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
