"""Importing this stops Python from keeping a `.pyc` that a full disk has cut short.

Before 3.12.8 it keeps one, and every later import of that module fails. A venv gets a copy of this
file, so it must import nothing of ours.
"""

import os
from importlib.machinery import SourceFileLoader

_set_data = SourceFileLoader.set_data


def _set_whole_data(
    loader: SourceFileLoader, path: str, data: bytes, *, _mode: int = 0o666
) -> None:
    _set_data(loader, path, data, _mode=_mode)
    try:  # Importing contextlib would slow the start of every Python.
        if os.path.getsize(path) != len(data):
            os.unlink(path)
    except OSError:
        pass


setattr(SourceFileLoader, "set_data", _set_whole_data)  # noqa: B010
