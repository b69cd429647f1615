"""Makes `runner.pyz` from the runner's sources."""

from __future__ import annotations

import functools
import io
import zipfile
from pathlib import Path

import bundle_runner

_PLACES = {
    "bootstrap.py": "__main__.py",
    "in_job.py": "bundler/__init__.py",
    "at_start.py": "sitecustomize.py",
}


@functools.cache
def runner_zip() -> bytes:
    runner = Path(bundle_runner.__file__).parent
    files = {
        _PLACES.get(file.name, file.relative_to(runner.parent).as_posix()): file
        for file in runner.rglob("*.py")
        if file.parent.name != "scripts"
    }
    # A user's module may import these, and so must find them in the job.
    top = Path(__file__).parents[2]
    files |= {f.relative_to(top).as_posix(): f for f in top.glob("bundler/compat/**/*.py")}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name].read_bytes())
    return buffer.getvalue()
