"""What the manifest says of a job script: its modules, and what it expects to find on the host."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats.manifest import HostInput, JobScript, SetupLine
from bundle_runner.lazy import regex
from bundler.scan.data.collect import Collector
from bundler.scan.entries.programs import ANCHOR, Invocation
from bundler.scan.job_scripts.host_copies import (
    command_of,
    is_host_path,
)
from bundler.scan.job_scripts.named_paths import named_paths
from bundler.scan.job_scripts.portable import PortableScript
from bundler.scan.job_scripts.sure_inputs import sure_inputs
from bundler.scan.processes import Processes
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP

_JOB_ID = regex(r"SLURM_JOB_?ID")


class ScriptNeeds:
    def __init__(
        self,
        script: JobScript,
        portable: PortableScript,
        processes: Processes,
        collector: Collector,
    ) -> None:
        self._script, self._portable = script, portable
        self._processes, self._collector = processes, collector
        self.paths = named_paths(portable, processes, collector)

    def described(self, base: Path) -> JobScript:
        """`base` is the folder that the job's working folder stands for."""
        portable, locate = self._portable, self._collector.data.findings.locate
        given = (w for step in portable.steps for w in (*step.words, *dict(step.settings).values()))
        in_code = (os.fsdecode(unit.source) for unit in self._processes.units)

        def places(paths: Iterable[Path]) -> tuple[str, ...]:
            return tuple(p.relative_to(base).as_posix() for p in paths if p.is_relative_to(base))

        return replace(
            self._script,
            uses_job_id=any(map(_JOB_ID.search, (*given, *in_code))),
            folder=portable.folder,
            setup=tuple(
                SetupLine(words, locate(step.site) or "the command")
                for step, words in _setup_lines(portable.steps)
            ),
            host_copies=dict(zip(portable.copies, places(portable.copies.values()), strict=True)),
            unnamed_copies=portable.unnamed_copies,
            absent_inputs=places(self.paths.linked),
            absent_outputs=places(self.paths.outputs),
            compared_inputs=places(self.paths.compared),
        )

    def sure_inputs(self) -> Iterator[HostInput]:
        return sure_inputs(self._portable, self._processes, self._collector)


def _setup_lines(steps: Sequence[Invocation]) -> list[tuple[Invocation, tuple[str, ...]]]:
    """Up to the last that loads a module. One that is unsure ends them, as the rest may need it."""
    lines = []
    for step in steps:
        words = command_of(step)
        if "MODULEPATH" in dict(step.settings):
            words = ("export", f"MODULEPATH={dict(step.settings)['MODULEPATH']}")
        is_hosts_file = (
            words[:1] == ("source",) and is_host_path(words[1]) and "activate" not in words[1]
        )
        if not (words[:1] in (("module",), ("ml",), ("dcsrsoft",), ("export",)) or is_hosts_file):
            continue
        is_known = not any(GAP in word or ANCHOR in word for word in words)
        if step.need is not Necessity.CERTAIN or not is_known:
            break
        lines.append((step, words))
    while lines and lines[-1][1][0] not in ("module", "ml"):
        lines.pop()
    return lines
