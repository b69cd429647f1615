"""Before queueing: loads the modules that a job script is sure to load."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress

from bundle_runner.job_scripts.host_copies import on_host
from bundle_runner.job_scripts.shell_setup import LOAD_MODULES, module_functions
from bundle_runner.run import Run
from bundle_runner.venvs.report import CannotRun

_SECONDS = 60
_MARK = "@unloadable"
_MOST_OFFERED = 5


def unloadable_modules(run: Run, environment: Mapping[str, str]) -> Iterator[CannotRun]:
    setup = run.manifest.script.setup if run.manifest.script else ()
    lines = [module_functions(run)]
    for number, line in enumerate(setup):
        words = [on_host(word) for word in line.words]
        if any("$" in word for word in words):  # Only the job has that variable.
            break
        if words[0] not in ("module", "ml"):
            lines.append(f"{shlex.join(words)} >/dev/null 2>&1")
            continue
        lines += [
            f"_bundle_unloadable=(); {LOAD_MODULES} {shlex.join(words)} >/dev/null 2>&1",
            'for name in "${_bundle_unloadable[@]}"; do',
            f'  echo "{_MARK} {number} $name"; module -t avail "${{name%%/*}}" 2>&1',
            "done",
        ]
    if not lines[1:]:
        return
    with suppress(subprocess.TimeoutExpired):
        said = subprocess.run(
            ["bash", "-c", "\n".join(lines)],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        ).stdout
        for report in os.fsdecode(said).split(f"{_MARK} ")[1:]:
            place, name, *listed = report.split()
            yield _error(setup[int(place)].where, name, listed)


def _error(where: str, name: str, listed: list[str]) -> CannotRun:
    base = name.partition("/")[0]
    versions = (re.sub(r"\(.*\)$", "", each) for each in listed)
    offered = [each for each in versions if re.fullmatch(rf"{re.escape(base)}/.*[^/:]", each)]
    other = offered[-1] if offered else f"{base}=OTHER"
    has = f" (it has {', '.join(offered[-_MOST_OFFERED:])})" if offered else ""
    return CannotRun(
        f"{where} loads the module {name}, which {os.uname().nodename} cannot load{has}",
        f"load another in its place with --module {other}, or none with --module {base}=",
    )
