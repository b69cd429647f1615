"""`bundler.Bundle`."""

from __future__ import annotations

import os

from bundler.contents.reader import BundleFile


class Bundle:
    """A bundle's file. Opening one reads its manifest alone."""

    def __init__(self, path: str | os.PathLike[str] | BundleFile) -> None:
        self._file = path if isinstance(path, BundleFile) else BundleFile.open(path)
        self.path, self.manifest = self._file.path, self._file.manifest

    @property
    def id(self) -> str:
        """It names the content."""
        return self._file.id

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[type[Bundle], tuple[str]]:
        return Bundle, (str(self.path),)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"


def file_of(bundle: Bundle) -> BundleFile:
    return bundle._file  # noqa: SLF001 (the one way from the public class to the inner)
