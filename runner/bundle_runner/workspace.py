"""Lays out a call's own working folder like the project."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from bundle_runner import records, rundir
from bundle_runner.manifest import SOURCES
from bundle_runner.run import Run


def lay_out(run: Run) -> None:
    for folder in (run.work / run.manifest.cwd, run.call / rundir.CHECKPOINT, *run.import_roots):
        folder.mkdir(parents=True, exist_ok=True)
    executable = {file.path for file in run.manifest.files if file.executable}
    mounts = {run.work / run.manifest.cwd / name: path for name, path in run.spec.mounts.items()}
    hidden = {Path(os.path.normpath(link)) for link in mounts}
    inputs: dict[str, tuple[int, ...]] = {}
    for source in run.manifest.sources:
        copy = run.work / source.place
        if hidden.intersection((copy, *copy.parents)):
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        # Copied, never linked: the function may write to it, and the code is shared between jobs.
        shutil.copyfile(run.code / SOURCES / source.path, copy)
        if SOURCES + source.path in executable:
            copy.chmod(0o755)
        status = copy.stat()
        inputs[source.place] = (status.st_size, status.st_mtime_ns)
    for link, host_path in mounts.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.expanduser(host_path))
    for name in run.manifest.folders:
        (run.work / name).mkdir(parents=True, exist_ok=True)
    records.publish(run.call / rundir.INPUTS, records.encode(rundir.Inputs(inputs)))
