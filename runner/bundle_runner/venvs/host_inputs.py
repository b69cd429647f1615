"""Checks that the host has the paths outside the project that the job reads."""

from __future__ import annotations

import glob
import os
import shlex
from collections.abc import Iterator

from bundle_runner.errors import BundleError
from bundle_runner.run import Run


def missing_inputs(run: Run, is_queued: bool = True) -> Iterator[BundleError]:
    header = run.script.header if run.script else ()
    # Before the queue, a job that it waits for may have yet to write what only the host has.
    is_early = not is_queued and (run.spec.after or any(d.name == "dependency" for d in header))
    for each in run.manifest.host_inputs:
        pattern = each.pattern if each.is_on_laptop else os.path.expandvars(each.pattern)
        if not each.is_on_laptop and (is_early or "$" in pattern or not run.script):
            continue
        if not next(glob.iglob(os.path.expanduser(pattern), recursive=True), None):
            word = (
                f"~/{shlex.quote(each.path[2:])}" if each.path[0] == "~" else shlex.quote(each.path)
            )
            yield BundleError(
                f"{each.where} reads {pattern}, which {os.uname().nodename} does not have",
                f"send it with --data {word}, or go without it with --exclude {word}"
                if each.is_on_laptop
                else f"correct that path; if only the job makes or sees it, add --exclude {word}",
            )
