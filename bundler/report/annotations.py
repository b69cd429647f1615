"""Findings as GitHub's workflow commands, which show on the lines of a pull request."""

from __future__ import annotations

from pathlib import PurePosixPath

from bundle_runner.formats.manifest import Notice
from bundler.report.text import printable


def annotation(level: str, notice: Notice, folder: PurePosixPath) -> str:
    """`folder` is where the project lies in the repository."""
    properties = {
        "title": notice.code,
        "file": notice.file and folder / notice.file,
        "line": notice.line,
    }
    given = ",".join(f"{key}={_property(str(value))}" for key, value in properties.items() if value)
    return (
        f"::{level} {given}::{'%0A'.join(map(_data, filter(None, (notice.message, notice.hint))))}"
    )


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
