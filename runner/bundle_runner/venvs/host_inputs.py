"""Checks that the host has the paths outside the project that the job reads."""

from __future__ import annotations

import glob
import os
import shlex
from collections.abc import Iterator

from bundle_runner.errors import BundleError
from bundle_runner.run import Run


def missing_inputs(run: Run) -> Iterator[BundleError]:
    for each in run.manifest.host_inputs:
        if not next(glob.iglob(os.path.expanduser(each.pattern), recursive=True), None):
            word = (
                f"~/{shlex.quote(each.path[2:])}" if each.path[0] == "~" else shlex.quote(each.path)
            )
            yield BundleError(
                f"{each.where} reads {each.pattern}, which {os.uname().nodename} does not have",
                f"send it with --data {word}, or go without it with --exclude {word}",
            )
