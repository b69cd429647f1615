"""The host's side: makes the venv, starts Ray and calls the function.

This package travels in every bundle as `runner.pyz`. It runs on Python 3.9, and keeps to the
standard library until it is inside the job's venv. It also defines the stored formats, which the
laptop's side imports from here.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python of a job.
if TYPE_CHECKING:
    from typing import Any


class _ZipFallback:
    """Finds in the zip what a scratch purge has taken from its copy."""

    @staticmethod
    def find_spec(name: str, *where: object) -> "Any":
        top, *packages = name.split(".")[:-1] or [""]
        if top != __name__:
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [os.path.join(_in_zip, *packages)])


# Python compiles a zip's modules at every start, and a folder's only once. So every Python of a
# job imports from the unzipped copy that `bootstrap.py` has linked beside the zip.
_in_zip = __path__[0]
_unzipped = f"{os.path.dirname(_in_zip)}.d/{__name__}"
if os.path.isdir(_unzipped):
    __path__.insert(0, _unzipped)
    sys.meta_path.append(_ZipFallback)
    _was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    __import__("bundle_runner.system.bytecode")
    sys.dont_write_bytecode = _was_off
