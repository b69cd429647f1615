"""The supervisor's side of the guard: turning it on, and the outcome of a job that it stopped."""

from __future__ import annotations

import os
from pathlib import Path

from bundle_runner import guard
from bundle_runner.formats import records, rundir
from bundle_runner.formats.rundir import Failure, Outcome
from bundle_runner.run import Run
from bundle_runner.system.shared_files import read_if_listed


def guard_variable(run: Run, venv: Path) -> dict[str, str]:
    spec = run.spec
    if not spec.is_guarded:
        return {}
    work = str(run.work)
    lines = (
        str(run.folder / rundir.left_out_file(run.manifest.id)),
        str(_stop_file(run)),
        work,
        os.path.normpath(f"{work}/{run.manifest.cwd}"),
        "" if spec.homes else str(run.task),  # All that is in a point's folder is its output.
        run.manifest.project,
        spec.laptop_root,
        "visible" if spec.is_on_laptop else "",
        "" if spec.venv or run.manifest.installs else str(venv),
        str(_write_code_places(run)) if run.script and not spec.workdir else "",
        str(run.work.parent / rundir.EARLIER_RUNS) if run.has_earlier_files else "",
    )
    return {guard.VARIABLE: "\n".join(lines)}


def _write_code_places(run: Run) -> Path:
    """The file also has the host's folders that `--exclude` names, each after a `!`."""
    places = [each.place for each in run.manifest.sources if each.place.endswith(".py")]
    lines = [*places, *(f"!{folder}" for folder in run.excluded_host_folders)]
    records.publish(file := run.task / rundir.CODE_PLACES, os.fsencode("\n".join(lines)))
    return file


def guard_outcome(run: Run) -> Outcome | None:
    """Returns None unless a process of the task has been stopped."""
    written = read_if_listed(_stop_file(run)) if run.spec.is_guarded else None
    if not written:
        return None
    what, hint, *_ = os.fsdecode(written).split("\0")
    return Outcome("failed", Failure("environment", what, hint=hint))


def forget_stop(run: Run) -> None:
    """Clears the record of a stop, before the task's next call or attempt."""
    _stop_file(run).unlink(missing_ok=True)


def _stop_file(run: Run) -> Path:
    return run.task / rundir.GUARD_STOP
