"""Reads the text files that people write, however their editor saved them."""

from __future__ import annotations

import codecs
import io
import os
import sys
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}", "check the path") from None
    # PowerShell's `>` writes UTF-16, and Notepad may add a byte order mark.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BundleError(f"{path}:{line} is not UTF-8", "save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    """A file that is not there reads as empty."""
    return parse_toml(read_text(path), str(path)) if path.is_file() else {}


def parse_toml(text: str, origin: str) -> dict[str, Any]:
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

    lines = parse_stream(io.StringIO(read_text(file, "surrogateescape")))
    pairs = [(line.key, line.value) for line in lines if line.key]
    values = resolve_variables(pairs, override=False)
    # The values are decoded as `os.environ` would hold them, whatever the locale.
    raw = {k: v.encode(errors="surrogateescape") for k, v in values.items() if v is not None}
    return {name: os.fsdecode(value) for name, value in raw.items()}
