"""What a bundle's commands need, and finding the file or distribution behind each program."""

from __future__ import annotations

import codecs
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from bundle_runner.calls import env_runners
from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import PROGRAMS
from bundler.project.inventory import TOOLS_OWN, is_environment
from bundler.scan.declared import Declared
from bundler.scan.entries.command_line import LARGEST_SCRIPT, PYTHON, SHELLS, missing_script
from bundler.scan.entries.programs import (
    InlineCode,
    Invocation,
    MainModule,
    PythonProgram,
    Script,
    is_launcher,
)
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.installed import OUR_DISTRIBUTION, Distribution
from bundler.scan.source.facts import Necessity, Use
from bundler.scan.source.patterns import GAP
from bundler.scan.workspace import Workspace

_SHEBANG = b"#!/usr/bin/env python\n"


class ProgramArgument(NamedTuple):
    """A string that a program is given, which may name a file or a module."""

    key: str  # Its option or variable, if any.
    text: str
    site: UseSite
    cwd: Path
    use: Use = "text"


@dataclass(repr=False, eq=False)
class CommandNeeds:
    """All that the commands of one bundle need, gathered as each is resolved."""

    on_path: dict[str, Path]  # The project's own programs that are on PATH, by name.
    programs: list[PythonProgram] = field(default_factory=list)
    arguments: list[ProgramArgument] = field(default_factory=list)
    files: dict[Path, UseSite] = field(default_factory=dict)  # Scripts, notebooks and binaries.
    dotenv_files: dict[Path, UseSite] = field(default_factory=dict)  # A shell sources these.
    executables: set[Path] = field(default_factory=set)  # Started by their own paths.
    folders: set[Path] = field(default_factory=set)
    distributions: dict[Distribution, UseSite] = field(default_factory=dict)
    requirements: dict[str, UseSite] = field(default_factory=dict)  # Whether installed or not.
    requirement_groups: list[tuple[str, str]] = field(default_factory=list)  # As `--extra gpu`.
    launchers: dict[str, bytes] = field(default_factory=dict)
    host_programs: dict[str, UseSite] = field(default_factory=dict)  # Those that are sure to run.
    other_programs: dict[str, UseSite] = field(default_factory=dict)  # Also those that may run.
    venv_links: set[Path] = field(default_factory=set)
    computed: list[UseSite] = field(default_factory=list)  # Where the program itself is computed.
    has_binary: bool = False  # It runs only on this machine's platform.
    starts_git: bool = False
    has_unguarded_path: bool = False  # A program that is no Python gets a wholly computed word.
    sets_variables: bool = False
    entered: set[Path] = field(default_factory=set)  # Folders that `cd` names, and that are absent.
    installs: bool = False
    submitters: dict[str, UseSite] = field(default_factory=dict)  # Programs that queue jobs.

    def add_python(
        self,
        code: Script | MainModule | InlineCode,
        start: Invocation,
        own_folder: Path | None,
        arguments: tuple[str, ...] | None = None,
    ) -> None:
        folders = [start.place_of(text) for text in start.python_path.split(os.pathsep) if text]
        path, need = tuple(filter(None, folders)), start.need_to_succeed
        # A folder that is computed or the host's may hold any module. And a line of code or a
        # module whose failure ends nothing is most often a test of whether it is there.
        if None in folders or not (start.is_fatal or isinstance(code, Script)):
            need = min(need, Necessity.MAYBE)
        program = PythonProgram(code, start.site, need, start.cwd, own_folder, path)
        program = replace(program, arguments=arguments if start.has_exact_words else None)
        program = replace(program, may_get_more=start.may_get_more, is_fatal=start.is_fatal)
        is_first = start.is_first and not start.follows_redirect
        self.programs.append(replace(program, is_first=is_first, made_folders=start.made_folders))

    def add_host_program(self, start: Invocation) -> None:
        word = start.words[0]
        self.other_programs.setdefault(word, start.site)
        # A script may go on past a program that is missing, as it does in a local run.
        is_sure = start.need is Necessity.CERTAIN and not start.has_unknown_programs
        if is_sure and (start.is_fatal or shutil.which(word)):
            self.host_programs.setdefault(word, start.site)

    def links_venv(self, text: str, start: Invocation) -> bool:
        """For `.venv/bin/python` and the like, the job's own venv takes that folder's place."""
        file = start.place_of(text)
        if file is None or file.parent.name != "bin" or not is_environment(file.parent.parent):
            return False
        self.venv_links.add(file.parent.parent)
        return True


class ProgramFinder:
    """Finds what a command's word starts, and reports a program that could not run in the job."""

    def __init__(
        self, workspace: Workspace, findings: Findings, declared: Declared, needs: CommandNeeds
    ) -> None:
        self._workspace, self._findings, self._needs = workspace, findings, needs
        self._declared = {each.key for each in declared.offered}
        self.written: set[Path | None] = set()  # The files that earlier commands write.
        # make's products. Code keeps no file times, so make could take a stale copy for current.
        self.made: set[Path] = set()

    def existing(self, name: str, start: Invocation) -> Path | None:
        """Returns the project's file of that name, or None if it is the host's or missing."""
        file = start.place_of(name)
        if file in self.made:
            return None
        if file and os.path.isfile(file):
            return None if self._workspace.selection.excludes(file) else file
        if re.search(f"[*?{GAP}]", name):
            self._needs.computed.append(start.site)
            return None
        if file is None or file in self.written or self._workspace.selection.excludes(file):
            return None
        if start.need_to_succeed is Necessity.CERTAIN:
            shown = self._workspace.project.show(file)
            message, hint = missing_script(shown, file)
            message = f"starts {shown}, which does not exist here" if start.site.file else message
            if start.is_first:
                self._findings.report("error", "missing-file", start.site, message, hint)
            else:
                hint = f"if an earlier step makes it, say so with --exclude {shown}"
                self._findings.report("warning", "missing-file", start.site, message, hint)
        return None

    def read_shell_script(self, file: Path, start: Invocation) -> str | None:
        """Returns None if bash could not run the script."""
        with open(file, "rb") as stream:
            source = stream.read(LARGEST_SCRIPT + 1)
        if len(source) > LARGEST_SCRIPT:
            raise BundleError(
                f"the shell script {file.name} is over 1 MiB, which is the limit",
                "move its data into a file of its own, or split it into several scripts",
            )
        is_wide = source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        faults = {
            "is in UTF-16": is_wide,
            "has Windows line ends": b"\r\n" in source,
            "has a NUL near its start": b"\0" in source[:80],
        }
        if (what := next(filter(faults.get, faults), None)) and start.need is Necessity.CERTAIN:
            message, hint = f"{what}, which bash cannot run", "save it as UTF-8 with LF line ends"
            self._findings.report("error", "line-ends", start.site, message, hint)
            return None
        return os.fsdecode(source)

    def may_start(self, file: Path, start: Invocation) -> bool:
        """Refuses a file that is not executable, unless an earlier command may `chmod` it."""
        self._needs.executables.add(file)
        if os.access(file, os.X_OK) or start.need is not Necessity.CERTAIN or not start.is_first:
            return True
        shown = self._workspace.project.show(file)
        starts = "starts" if start.site.file else "the command starts"
        message = f"{starts} {shown}, which is not executable"
        self._findings.report("error", "not-executable", start.site, message, f"chmod +x {shown}")
        return False

    def add_binary(self, file: Path) -> None:
        here, target = self._workspace.environment.machine.platform, self._workspace.target.platform
        with open(file, "rb") as stream:
            is_for_linux = stream.read(4) == b"\x7fELF"
        # One for Linux on a Mac has been built for the cluster.
        if is_for_linux == here.startswith("linux"):
            self._needs.has_binary = True
            if here != target:
                message = f"is compiled for {here}, and the bundle is for {target}"
                hint = f"build it in the job, as in -- 'make && ./{file.name}'"
                self._findings.report(
                    "error", "foreign-program", UseSite(GraphNode.file(file), file), message, hint
                )

    def add_console_script(self, start: Invocation, name: str) -> bool:
        """Says whether the job's environment will have it."""
        if name == "jupyter" and start.words[1:]:  # It only starts `jupyter-SUBCOMMAND`.
            self.add_console_script(start, f"jupyter-{start.words[1]}")
        script = find_console_script(self._workspace, name)
        if script is None:
            is_declared = (
                canonicalize_name(name) in self._declared and start.need is Necessity.CERTAIN
            )
            if is_declared and not self._workspace.finder.installed.get(name):
                self._needs.requirements[name] = start.site
                return True
            return False
        if self._workspace.selection.excludes_name(
            script.distribution.key if script.distribution else name
        ):
            return False
        if script.distribution:
            self._needs.distributions.setdefault(script.distribution, start.site)
        if script.source and script.needs_launcher:
            self._needs.launchers[name] = script.source
            code = InlineCode(script.source, start.cwd / f"the {name} command")
            self._needs.add_python(code, start, None, start.words[1:])
        return True


class ConsoleScript(NamedTuple):
    """A program that a distribution installs, or that the project declares."""

    distribution: Distribution | None  # None where the project declares it and is not installed.
    source: bytes | None  # None for a compiled program.

    @property
    def needs_launcher(self) -> bool:
        """A pinned distribution installs its own."""
        return self.distribution is None or bool(self.distribution.local_source)


def find_console_script(workspace: Workspace, name: str) -> ConsoleScript | None:
    installed = [each for each in workspace.finder.installed if each.key != OUR_DISTRIBUTION]
    program = workspace.environment.programs / name
    if program.is_file():
        # Trying the likeliest first saves reading the others' records.
        installed.sort(key=lambda each: not each.key.startswith(name[:4].lower()))
        for distribution in installed:
            if name in distribution.scripts:
                return ConsoleScript(distribution, launcher_for(distribution.scripts[name]))
            if distribution.installs_program(name):
                with open(program, "rb") as file:
                    first = file.readline(4096)
                    is_python = first.startswith(b"#!") and b"python" in first
                    return ConsoleScript(
                        distribution, _SHEBANG + file.read() if is_python else None
                    )
    conda = workspace.finder.installed.conda
    if package := conda and conda.supplier_of(name):
        return ConsoleScript(workspace.finder.installed.distribution_for(package), None)
    target = _declared_scripts(workspace).get(name)
    return ConsoleScript(None, launcher_for(target)) if isinstance(target, str) else None


def launcher_for(target: str) -> bytes:
    """As an installer writes for the entry point `module:function`."""
    module, _, function = (part.strip() for part in target.partition(":"))
    lines = ["import sys", f"from {module} import {function.partition('.')[0]}"]
    lines += ['if __name__ == "__main__":', f"    sys.exit({function}())"]
    return _SHEBANG + "".join(f"{line}\n" for line in lines).encode()


def _declared_scripts(workspace: Workspace) -> dict[str, object]:
    pyproject = workspace.project.pyproject
    poetry = pyproject.get("tool", {}).get("poetry", {})
    return {**poetry.get("scripts", {}), **pyproject.get("project", {}).get("scripts", {})}


def programs_on_path(workspace: Workspace) -> dict[str, Path]:
    root, programs = workspace.project.root, {}
    for folder in (Path(os.path.abspath(each)) for each in os.get_exec_path() if each):
        if folder.is_relative_to(root) and folder.is_dir() and _is_own(folder, workspace):
            for file in (each for each in folder.iterdir() if not _is_supplied_by_job(each.name)):
                if os.path.abspath(shutil.which(file.name) or "") == str(file):
                    programs[file.name] = file
    return programs


def launcher_of(place: str) -> bytes:
    """For the job's PATH. The program stays in its place, which it may use to find its files."""
    path = shlex.quote(os.path.relpath(place, PROGRAMS))
    return os.fsencode(f'#!/bin/sh\nexec "${{0%/*}}"/{path} "$@"\n')


def _is_supplied_by_job(name: str) -> bool:
    """A wrapper of such a program is for this machine, and would hide the job's own."""
    return bool(
        PYTHON.fullmatch(name) or name in (*SHELLS, *env_runners.TOOLS) or is_launcher(name)
    )


def _is_own(folder: Path, workspace: Workspace) -> bool:
    root = workspace.project.root
    inside = (each for each in (folder, *folder.parents) if each.is_relative_to(root))
    is_installed = any(each.name in TOOLS_OWN or is_environment(each) for each in inside)
    return not (is_installed or workspace.files.is_shared_folder)
