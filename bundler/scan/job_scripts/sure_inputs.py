"""The paths on the host that a job script is sure to read."""

from __future__ import annotations

import ast
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bundle_runner.formats.manifest import HostInput
from bundle_runner.lazy import regex
from bundler.scan.data.collect import Collector
from bundler.scan.data.matcher import roles_of
from bundler.scan.data.mentions import Origin, PathMention
from bundler.scan.entries.command_line import PYTHON
from bundler.scan.entries.programs import Invocation, is_optional_setup, keyed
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
from bundler.scan.processes import Processes
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAPS, before_gaps

_SETS_UP = ("module", "ml", "dcsrsoft", "source", "conda", "mamba", "micromamba", "eval", ":")
# A program may well go without the file that such an option names, or make it.
_OPTIONAL_KEY = regex(r"resume|ckpt|checkpoint|cache|init|pretrain|out|log|save|tmp|result")
_CHECKS_OR_MAKES = r"exists|is_?(file|dir)|ma?ke?dir|download"
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Try, ast.For, ast.While, ast.Match)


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
