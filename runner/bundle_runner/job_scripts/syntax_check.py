"""Before queueing: has the host's bash read a job script, without running it."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator, Mapping

from bundle_runner.formats.manifest import SOURCES
from bundle_runner.run import Run
from bundle_runner.venvs.report import CannotRun


def syntax_errors(run: Run, environment: Mapping[str, str]) -> Iterator[CannotRun]:
    manifest = run.manifest
    name = manifest.script.path if manifest.script else ""
    place = os.path.normpath(f"{manifest.cwd}/{name}")
    for source in (each for each in manifest.sources if each.place == place):
        text = (run.code / SOURCES / source.path).read_bytes()
        if manifest.entry.command[0] != "bash" and not re.match(rb"#!.*bash", text):
            return
        # A script may turn extglob on before it uses that.
        command = ["bash", "-n", "-O", "extglob"]
        done = subprocess.run(command, input=text, env=environment, capture_output=True)
        said = re.findall(r"(?m)^bash: \w+ (\d+): (?!warning)(.*)", os.fsdecode(done.stderr))
        for line, error in said[:1] if done.returncode else ():
            # Bash never reads what follows the script's end, where people keep notes.
            before = b"\n".join(text.split(b"\n")[: int(line)])
            if not re.search(rb"(?m)^(exit\b|exec +[^\d\s<>&])", before):
                yield CannotRun(
                    f"{name}:{line} is not valid bash: {error}",
                    "fix that line, or close the quote, `if` or loop that is open before it",
                )
