"""Inside the venv: the trials of a search over a command, each in its own working folder."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundle_runner.context import JOIN_RAY_VARIABLE, Context, context_variable
from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundle_runner.frozen import frozen
from bundle_runner.scripts.metric_files import read_run
from bundle_runner.supervision.workspace import remove_unchanged_copies
from bundle_runner.wrappers.tuning import Search

_READING_SECONDS = 2


@frozen
class CommandTrials:
    words: Callable[[Path, Mapping[str, object]], tuple[str, ...]]
    patterns: tuple[str, ...]
    search: Search
    home: Path  # The point's folder. Nothing runs in its own working folder.
    job: Context

    def run(self, trial: Path, sample: Mapping[str, object]) -> dict[str, Any]:
        self._lay_out(trial)
        old, new = (str(folder / rundir.WORK) for folder in (self.home, trial))
        cwd = Path(str(self.job.output_dir).replace(old, new))
        # The import path, the guard and the relocations all name the working folder.
        variables = {name: value.replace(old, new) for name, value in os.environ.items()}
        own = replace(self.job, output_dir=cwd, checkpoint_dir=trial / rundir.CHECKPOINT)
        variables |= context_variable(own) | {JOIN_RAY_VARIABLE: "1"}
        words = self.words(trial, sample)
        line = shlex.join(words) if words[1:] else words[0]
        with open(trial / rundir.LOG, "ab") as log:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                ["bash", "-c", line], cwd=cwd, env=variables, start_new_session=True, **streams
            )
        try:
            status = self._wait(process, trial)
        finally:  # Tune stops a poor trial by an exception from `report`.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            remove_unchanged_copies(trial)
        if status:
            end = (trial / rundir.LOG).read_bytes()[-2000:].decode(errors="replace")
            raise BundleError(f"`{line}` exited with status {status}:\n{end.rstrip()}")
        found = read_run(str(trial), list(self.patterns), True, 0)
        if not found["values"]:
            reason = "; ".join(found["problems"]) or f"it wrote no {' or '.join(self.patterns)}"
            raise BundleError(f"`{line}` gave no metrics: {reason}", "check the sweep's `metrics`")
        return dict(found["values"])

    def _lay_out(self, trial: Path) -> None:
        inputs = rundir.parse(rundir.Inputs, (self.home / rundir.INPUTS).read_bytes())
        shutil.copytree(self.home / rundir.WORK, trial / rundir.WORK, symlinks=True)
        # Inherited files stay with the point, so the trial's copies are removed like any others.
        records.publish(trial / rundir.INPUTS, records.encode(replace(inputs, inherited=())))

    def _wait(self, process: subprocess.Popen[bytes], trial: Path) -> int:
        """A scheduler is told each value that the command logs, so that it can stop it early."""
        if not self.search.scheduler:
            return process.wait()
        from ray import tune

        told, metric = 0, self.search.metric
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_READING_SECONDS)
            found = read_run(str(trial), list(self.patterns), False, None)
            _, points = found["curves"].get(metric, ("", []))
            for _, value in points[told:]:
                tune.report({metric: value})
            told = max(told, len(points))
        return process.returncode
