"""What a job asks of its host: imports and programs to try first, input, and files' times."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from bundle_runner.formats.manifest import HostInput, HostProgram, SureImport, Variable
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.scan.data.collect import Collector
from bundler.scan.data.reporting import host_inputs
from bundler.scan.entries.command_line import LARGEST_SCRIPT
from bundler.scan.entries.programs import MainModule, PythonProgram
from bundler.scan.findings import Findings
from bundler.scan.graph import UseSite
from bundler.scan.imports import Walk
from bundler.scan.processes import Processes, Reach
from bundler.scan.source.facts import Necessity

_OURS = ("bundler", "bundle_runner", "__main__", "__future__")
Commands = Sequence[Sequence[str]]

_TIMES_IN_PYTHON = regex(rb"t_?[mc]time")
_TIMES_IN_SHELL = regex(rb"t_?[mc]time|ls -\w*t|-[no]t |-newer|-mtime")
_STDIN_IN_PYTHON = regex(rb"stdin|input\(|fileinput|open\(0|FileType|click\.File")
_STDIN_IN_SHELL = regex(rb"stdin|\b(read|mapfile|readarray)\b|\s-(\s|$)|^python[\d.]*$")
_SIGNS_OF_SUBMITTING = (b"sbatch", b"submitit", b"simple_slurm")
_EXECUTOR = regex(rb"(Slurm|Auto)Executor\((?![^)]*cluster=(?!.slurm))")
_READ_NO_INPUT = regex(
    r"mkdir|rm|cp|mv|ln|ls|touch|chmod|date|hostname|sleep|env|dirname|basename|realpath|git"
    r"|nvidia-smi|module|ml|conda|srun|mpirun|mpiexec|time|timeout|nohup|nice|seq|nproc|uname"
)


@frozen
class HostNeeds:
    """What a job needs of its host and of the laptop's state, beside files and distributions."""

    is_portable: bool  # The files would be the same, and would run, on any platform.
    sure_imports: tuple[SureImport, ...]
    programs: tuple[HostProgram, ...]
    other_programs: tuple[str, ...]  # All that it may start, and that nothing installed supplies.
    venv_links: tuple[str, ...]
    variables: tuple[Variable, ...]
    inputs: tuple[HostInput, ...]
    reads_stdin: bool
    reads_times: bool  # The project's code or scripts ask when a file was changed.
    installs: bool
    submitters: tuple[HostProgram, ...]
    may_submit: bool


def host_needs(
    processes: Processes,
    collector: Collector,
    reach: Reach,
    commands: Commands,
    base: Path,
    has_compiled: bool,
) -> HostNeeds:
    """`base` is the folder that the job's working folder stands for."""
    needs, findings = processes.commands, collector.data.findings
    has_branches = any(unit.facts.depends_on_platform for unit in processes.units)
    programs = needs.host_programs.items()
    is_allowed = collector.data.workspace.selection.excludes_name("sbatch")
    may_submit = not is_allowed and _may_submit(processes, commands)
    submitters = needs.submitters | (dict(_sure_executors(processes)) if may_submit else {})
    return HostNeeds(
        is_portable=not (has_compiled or needs.has_binary or has_branches),
        sure_imports=_sure_imports(processes, findings),
        programs=tuple(HostProgram(n, findings.locate(at) or "the command") for n, at in programs),
        other_programs=tuple(needs.other_programs),
        venv_links=tuple(sorted(link.relative_to(base).as_posix() for link in needs.venv_links)),
        variables=collector.variables.listed(base),
        inputs=host_inputs(collector, reach),
        reads_stdin=_reads_stdin(processes, commands),
        reads_times=_reads_times(processes, commands),
        installs=needs.installs,
        submitters=tuple(
            HostProgram(name, findings.locate(site) or "the command")
            for name, site in submitters.items()
            if not is_allowed
        ),
        may_submit=may_submit,
    )


def _may_submit(processes: Processes, commands: Commands) -> bool:
    texts = (*(unit.source for unit in processes.units), *_shell_texts(processes, commands))
    return any(word in text for text in texts for word in _SIGNS_OF_SUBMITTING)


def _sure_executors(processes: Processes) -> Iterator[tuple[str, UseSite]]:
    """Where the job is sure to make one of submitit's executors for Slurm."""
    for walk in processes.walks:
        for unit in walk.units.values():
            made = b"submitit" in unit.source and _EXECUTOR.search(unit.source)
            for owner, called in unit.facts.calls.items() if made else {}.items():
                is_made = any(_EXECUTOR.match(f"{n.rpartition('.')[2]}(".encode()) for n in called)
                is_sure = processes.certainty(walk).of(unit.node, owner) is Necessity.CERTAIN
                if made and is_made and is_sure:
                    yield "submitit", unit.site(unit.source.count(b"\n", 0, made.start()) + 1)


def _sure_imports(processes: Processes, findings: Findings) -> tuple[SureImport, ...]:
    found: dict[tuple[str, tuple[str, ...]], SureImport] = {}
    for walk in processes.walks:
        certainty = processes.certainty(walk)
        patched = {name for unit in walk.units.values() for name in unit.facts.patched}
        may_swap = "sys.modules" in patched or any(
            u.facts.dynamic_sys_paths for u in walk.units.values()
        )
        is_set_up = bool(patched or may_swap or processes.commands.sets_variables)
        for unit in walk.units.values():
            if certainty.of(unit.node, "") is Necessity.CERTAIN:
                for each in unit.facts.imports:
                    is_sure = certainty.of(unit.node, each.owner, each.need) is Necessity.CERTAIN
                    if is_sure and not each.is_prefix and _is_from_outside(each.module, walk):
                        # The project may add the very name that is then imported.
                        is_changed = may_swap or each.module in patched or "*" in each.names
                        module = each.module.partition(".")[0] if may_swap else each.module
                        names, where = (
                            () if is_changed else each.names,
                            findings.locate(unit.site(each.line)),
                        )
                        found.setdefault(
                            (module, names), SureImport(module, names, where, is_set_up)
                        )
    return tuple(found.values())


def _is_from_outside(name: str, walk: Walk) -> bool:
    top, workspace = name.partition(".")[0], walk.workspace
    if not top or top in _OURS or workspace.selection.excludes_name(name):
        return False
    lineage = workspace.finder.lineage(name)
    owners = (module.distribution.key for module in lineage if module.distribution)
    if any(map(workspace.selection.excludes_name, owners)) or any(m.travels for m in lineage):
        return False
    # A namespace may be the project's. One that is not installed comes from a declared requirement.
    return not lineage or lineage[-1].kind != "namespace"


def _reads_times(processes: Processes, commands: Commands) -> bool:
    """Whether the job seems to ask when a file was changed."""
    in_python = any(_TIMES_IN_PYTHON.search(unit.source) for unit in processes.units)
    return in_python or any(map(_TIMES_IN_SHELL.search, _shell_texts(processes, commands)))


def _reads_stdin(processes: Processes, commands: Commands) -> bool:
    resolved = processes.commands
    return bool(commands) and (
        any(not _READ_NO_INPUT.fullmatch(name) for name in resolved.other_programs)
        or bool(resolved.has_binary or resolved.computed or resolved.distributions)
        or any(_STDIN_IN_PYTHON.search(unit.source) for unit in processes.units)
        or any(map(_STDIN_IN_SHELL.search, _shell_texts(processes, commands)))
        or any(_is_installed_module(each, processes) for each in resolved.programs)
    )


def _is_installed_module(program: PythonProgram, processes: Processes) -> bool:
    """Whether the program is a library's module, as in `python -m json.tool`, and so not read."""
    if not isinstance(program.code, MainModule):
        return False
    module = processes.main_walk().workspace.finder.find(program.code.name)
    return not (module and module.travels)


def _shell_texts(processes: Processes, commands: Commands) -> Iterator[bytes]:
    yield from (os.fsencode(" ".join(words)) for words in commands)
    for file in processes.commands.files:
        if file.suffix != ".ipynb" and file.stat().st_size < LARGEST_SCRIPT:
            yield file.read_bytes()
