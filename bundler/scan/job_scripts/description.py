"""What the manifest says of a job script: its modules, and what it expects to find on the host."""

from __future__ import annotations

import ast
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats.manifest import HostInput, JobScript, SetupLine
from bundle_runner.lazy import regex
from bundler.scan.data.collect import Collector
from bundler.scan.data.matcher import roles_of
from bundler.scan.data.mentions import Origin, PathMention
from bundler.scan.entries.command_line import PYTHON
from bundler.scan.entries.programs import ANCHOR, Invocation, is_optional_setup, keyed
from bundler.scan.graph import UseSite
from bundler.scan.job_scripts.host_copies import (
    COPIERS,
    FILE_TOOLS,
    OF_THE_JOB,
    OF_THE_NODE,
    command_of,
    is_host_path,
    is_under,
    operands_of,
    path_in,
)
from bundler.scan.job_scripts.portable import CONTAINERS, PortableScript
from bundler.scan.layout import is_below
from bundler.scan.processes import Processes
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP, GAPS, before_gaps

_MOST_ABSENT = 500
_SETS_UP = ("module", "ml", "dcsrsoft", "source", "conda", "mamba", "micromamba", "eval", ":")
_JOB_ID = regex(r"SLURM_JOB_?ID")
# A program may well go without the file that such an option names, or make it.
_OPTIONAL_KEY = regex(r"resume|ckpt|checkpoint|cache|init|pretrain|out|log|save|tmp|result")
_CHECKS_OR_MAKES = r"exists|is_?(file|dir)|ma?ke?dir|download"
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.For, ast.While, ast.Match)


def described(
    script: JobScript,
    portable: PortableScript,
    processes: Processes,
    collector: Collector,
    base: Path,
) -> JobScript:
    """`base` is the folder that the job's working folder stands for."""
    findings = collector.data.findings
    given = (
        word for step in portable.steps for word in (*step.words, *dict(step.settings).values())
    )
    in_code = (os.fsdecode(unit.source) for unit in processes.units)
    inputs, outputs = _absent(portable, processes, collector) if portable.copies else ([], [])
    return replace(
        script,
        uses_job_id=any(map(_JOB_ID.search, (*given, *in_code))),
        folder=portable.folder,
        setup=tuple(
            SetupLine(words, findings.locate(step.site) or "the command")
            for step, words in _setup_lines(portable.steps)
        ),
        host_copies={path: _place(folder, base) for path, folder in portable.copies.items()},
        absent_inputs=tuple(_place(path, base) for path in inputs),
        absent_outputs=tuple(_place(path, base) for path in outputs),
    )


def sure_inputs(
    portable: PortableScript, processes: Processes, collector: Collector
) -> Iterator[HostInput]:
    """The host's paths that are read before any program could have made them."""
    workspace, findings = collector.data.workspace, collector.data.findings
    written = [str(before_gaps(path)) for path in collector.path_notes.written]
    found = [*_of_commands(portable.steps, processes, collector), *_of_code(processes, collector)]
    for path, site in dict(reversed(found)).items():
        is_made = (
            OF_THE_JOB.search(path)
            or OF_THE_NODE.match(path)
            or any(is_under(path, each) for each in written)
        )
        spellings = {path, re.sub(r"\$\{(\w+)\}", r"$\1", path)}
        is_excluded = not spellings.isdisjoint(workspace.content.exclude)
        is_excluded |= workspace.selection.matches_exclude(Path(os.path.expanduser(path)))
        is_sent = workspace.selection.is_data(Path(os.path.expanduser(path)))
        if is_host_path(path) and not (
            is_made or is_excluded or is_sent or path.startswith("/dev/")
        ):
            yield HostInput(path, path, findings.locate(site) or "the command", is_on_laptop=False)


def _place(path: Path, base: Path) -> str:
    return path.relative_to(base).as_posix()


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


def _of_commands(
    steps: Sequence[Invocation], processes: Processes, collector: Collector
) -> Iterator[tuple[str, UseSite]]:
    named: list[str] = []  # An earlier command may have made, or tested for, any of these.
    for step in steps:
        words = command_of(step)
        read = _read_by(step, words, processes, collector) if step.need is Necessity.CERTAIN else ()
        for path in (path_in(step, word) for word in read):
            if not any(is_under(path, each) or is_under(each, path) for each in named):
                yield path, step.site
        if words and words[0] not in (*FILE_TOOLS, *_SETS_UP):
            return
        files = [value for key, value in step.settings if not key.isidentifier()]
        if words and words[0] in ("mkdir", "touch", "tar", "unzip", *COPIERS):
            files += operands_of(words)[-1 if words[0] in COPIERS else 0 :]
        named += (path_in(step, file) for file in files if file)


def _read_by(
    step: Invocation, words: Sequence[str], processes: Processes, collector: Collector
) -> Iterator[str]:
    program, operands = words[0] if words else "", operands_of(words)
    if program in ("<", "cat", "cd") or (
        program == "source" and not is_optional_setup(operands[0])
    ):
        yield from operands
    elif program in ("cp", "rsync", "mv") and "-t" not in words:
        yield from (word for word in operands[:-1] if ":" not in word)
    elif program in ("tar", "unzip"):
        is_unpacking = program == "unzip" or re.match(r"-?\w*x", "".join(words[1:2]))
        yield from [w for w in operands if re.search(r"\.(zip|tar|t?gz)$", w)][: bool(is_unpacking)]
    elif program and program not in (*FILE_TOOLS, *_SETS_UP):
        is_contained = any(posixpath.basename(word) in CONTAINERS for word in words)
        yield from (word for word in words if word.endswith(".sif") and "pull" not in words)
        if any(PYTHON.fullmatch(posixpath.basename(word)) for word in words) and not is_contained:
            yield from [word for word in words if word.endswith(".py") and is_host_path(word)][:1]
            yield from (
                t for key, t in keyed(words[1:]) if _is_read(key, t, step, processes, collector)
            )


def _is_read(
    key: str, text: str, step: Invocation, processes: Processes, collector: Collector
) -> bool:
    if not (key and is_host_path(text)) or _OPTIONAL_KEY.search(key):
        return False
    roles = roles_of(PathMention(text, Origin.COMMAND, step.site, step.cwd, key), collector.roles)
    name = re.escape(key.rpartition(".")[2])
    tested = re.compile(rf"({_CHECKS_OR_MAKES}).*{name}|{name}.*({_CHECKS_OR_MAKES})".encode())
    is_tested = any(tested.search(unit.source) for unit in processes.units)
    return "read" in roles and "write" not in roles and not is_tested


def _of_code(processes: Processes, collector: Collector) -> Iterator[tuple[str, UseSite]]:
    """The paths that the script's first Python program opens, under no condition."""
    for mention, path in collector.path_notes.on_host:
        if mention.origin is not Origin.CODE or mention.use != "read" or GAPS.search(str(path)):
            continue
        for walk in processes.walks[:1] if len(processes.commands.programs) == 1 else ():
            unit = walk.units.get(mention.site.node)
            line = mention.site.line or 0
            owners = [each.owner for each in unit.facts.paths if each.line == line] if unit else []
            is_run = unit and owners and processes.certainty(walk).of(unit.node, owners[0])
            if unit and is_run is Necessity.CERTAIN and not _is_in_branch(unit.source, line):
                is_in_home = mention.text.startswith("~") and path.is_relative_to(Path.home())
                yield (
                    f"~/{path.relative_to(Path.home())}" if is_in_home else str(path),
                    mention.site,
                )


def _is_in_branch(source: bytes, line: int) -> bool:
    return any(
        isinstance(node, _BRANCHES)
        and node.lineno <= line <= (node.end_lineno or line)
        and not (isinstance(node, ast.If) and "__name__ ==" in ast.unparse(node.test))
        for node in ast.walk(ast.parse(source))
    )


def _absent(
    portable: PortableScript, processes: Processes, collector: Collector
) -> tuple[list[Path], list[Path]]:
    """Of the paths that the job names and the project lacks: those it may read, and its outputs."""
    notes, tops = collector.path_notes, set(portable.copies.values())
    named = [*notes.lacking, *((match.mention, match.pattern) for match in collector.matches)]
    inputs, outputs = set(processes.commands.entered), set(map(before_gaps, notes.written))
    for mention, pattern in named:
        path = before_gaps(pattern)
        path = next((p for p in (path, *path.parents) if not re.search(r"[*?[]", str(p))), path)
        (outputs if "write" in roles_of(mention, collector.roles) else inputs).add(path)
    outputs = {path for path in outputs if any(top in path.parents for top in tops)}
    linked = set()
    for path in (each for each in inputs if any(top in each.parents for top in tops)):
        # A folder is linked whole, unless the job also writes into it.
        absent = [p for p in (*reversed(path.parents), path) if not p.exists()]
        unwritten = (p for p in absent if not any(is_below(output, p) for output in outputs))
        if (first := next(unwritten, None)) and not any(is_below(first, each) for each in outputs):
            linked.add(first)
        elif path.is_dir() and path not in outputs and all(map(_is_placeholder, path.iterdir())):
            linked.add(path / "*")
    wanted = (p for p in linked if p.suffix not in (".py", ".sh") and len(p.name) < 200)
    return sorted(wanted)[:_MOST_ABSENT], sorted(p for p in outputs if not p.exists())[
        :_MOST_ABSENT
    ]


def _is_placeholder(file: Path) -> bool:
    """Git keeps an empty folder only with such a file in it."""
    return file.name.startswith((".", "README"))
