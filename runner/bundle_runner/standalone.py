"""Runs a bundle that was unpacked by hand, on a host with nothing of ours."""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import CALL, FUNCTION, MANIFEST, parse_manifest
from bundle_runner.run import Run
from bundle_runner.supervision.supervise import supervise


def run_unpacked(folder: Path) -> int:
    run = _new_run(folder)
    print(f"running {run.manifest.entry.name} in {run.cwd}", file=sys.stderr)
    exit_code = supervise(run)
    if exit_code == 0:
        if not run.spec.command:
            print(
                rundir.parse(rundir.ResultView, (run.task / rundir.RESULT_VIEW).read_bytes()).text
            )
        return 0
    failure = rundir.parse(rundir.Outcome, (run.task / rundir.OUTCOME).read_bytes()).failure
    if failure and failure.traceback:
        print(failure.traceback, end="", file=sys.stderr)
    elif failure:
        print(f"error: {BundleError(failure.message, failure.hint)}", file=sys.stderr)
    return exit_code


def _new_run(folder: Path) -> Run:
    if not (folder / MANIFEST).is_file():
        raise BundleError(f"{folder} has no {MANIFEST}", "unpack the whole bundle with `tar xf`")
    manifest_bytes = (folder / MANIFEST).read_bytes()
    manifest = parse_manifest(manifest_bytes)
    if manifest.script and manifest.script.header:
        message = f"{manifest.script.header[0].where} asks a scheduler for its resources"
        raise BundleError(message, "start this bundle with `bundle run` or `bundle ship`")
    home = os.environ.get("BUNDLE_HOME")
    root = Path(home, "host").absolute() if home else Path.home() / ".bundle"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / "runs").mkdir(exist_ok=True)
    run_folder = Path(tempfile.mkdtemp(prefix="", dir=root / "runs"))
    spec = rundir.RunSpec(
        id=run_folder.name,
        root=str(root),
        code=str(folder),
        arguments=(str(folder / CALL),),
        function=str(folder / FUNCTION) if (folder / FUNCTION).exists() else None,
        command=manifest.entry.command,
        ray=manifest.uses_ray,
        fetches_models=True,
        data={each.place: _data_beside(folder, each.path) for each in manifest.data},
    )
    records.publish(run_folder / MANIFEST, manifest_bytes)
    records.publish(run_folder / rundir.SPEC, records.encode(spec))
    return Run.open(run_folder)


def _data_beside(folder: Path, path: str) -> str:
    path = os.path.expanduser(path)
    if not (folder / path).exists():
        raise BundleError(f"the bundle's --data {path} is not in it", f"put it at {folder / path}")
    return str(folder / path)
