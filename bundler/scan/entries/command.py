"""Resolves commands as the shell and Python would, down to the Python code that they run."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.calls import env_runners
from bundle_runner.formats.manifest import PROJECT_ALIAS, VENV_ALIAS, JobScript
from bundle_runner.formats.rundir import JUPYTER_RUNNER, NOTEBOOK_RUNNER
from bundle_runner.lazy import regex
from bundle_runner.relocation import relocate
from bundler.config.files import read_text
from bundler.config.resources import Resources
from bundler.project.secrets import has_credential_name
from bundler.project.variables import settings_here
from bundler.scan.declared import Declared
from bundler.scan.entries.command_line import PYTHON, SCRIPT_SUFFIXES, SHELLS, script_text
from bundler.scan.entries.command_needs import (
    CommandNeeds,
    ProgramArgument,
    ProgramFinder,
    find_console_script,
    launcher_for,
    programs_on_path,
)
from bundler.scan.entries.programs import (
    ANCHOR,
    ASSIGNMENT,
    ENTERED,
    LISTED,
    READ,
    SOURCED,
    WRITTEN,
    InlineCode,
    Invocation,
    MainModule,
    Script,
    inner_command,
    is_forced,
    is_optional_setup,
    keyed,
    python_call,
    started_by,
)
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.source.facts import Necessity, Use
from bundler.scan.source.patterns import GAP
from bundler.scan.workspace import Workspace

if TYPE_CHECKING:
    from bundler.scan.entries.shell import Reading
    from bundler.scan.job_scripts.portable import PortableScript

_DEEPEST = 8
_NOTEBOOK_TOOLS = ("nbclient", "ipykernel")
_USES: dict[str, Use] = {WRITTEN: "write", READ: "may read", SOURCED: "may read", LISTED: "list"}
_TAKES_NO_PATH = regex(r"module|ml|conda|sleep|date|seq|srun|mpirun|mpiexec|torchrun|python.*")
_DOTENV_LINE = regex(
    r"""\s* ( (export\s+)? \w+=
        ( '[^'$]*' | "([^"$`\\] | \$\{\w+\})*" | ([^\s"'$`\\~;] | \$\{\w+\})* )
    )? \s* (\#.*)?""",
    re.VERBOSE,
)
_ONLY_WRITE = ("mkdir", "touch", "tee")
_SUBMIT_FOLDERS = ("SLURM_SUBMIT_DIR", "LS_SUBCWD", "SGE_O_WORKDIR")
_ARRAY_INDICES = ("SLURM_ARRAY_TASK_ID", "LSB_JOBINDEX", "SGE_TASK_ID")
_SUBMITTERS = ("sbatch", "bsub", "qsub")
_START_OTHERS = ("xargs", "find", "parallel", "eval", "ssh")
_TEST_RUNNERS = ("unittest", "doctest")
_NAME_REQUIREMENTS = (
    *("--extra", "--all-extras", "--group", "--only-group", "--all-groups", "--with-requirements"),
)
_PIP_CHANGE = regex(
    r"(?:pip[\d.]*|python[\d.]* -m ?pip|uv pip|uv(?= add))"
    r"(?: -\S+)* (install|uninstall|sync|add)(?: |$)"
)
_PLAIN_OPTION = regex(r"-[qvU]+|--(quiet|upgrade|user|no-cache-dir|no-input)")
_PLAIN_REQUIREMENT = regex(r"[A-Za-z][\w-]*(\[[\w,-]+\])?([<>=~!]=?[\w.*]+,?)*")


class CommandResolver:
    """Follows each command to the programs that it starts, and adds what they need to `needs`."""

    def __init__(
        self, workspace: Workspace, findings: Findings, declared: Declared, job: Resources
    ) -> None:
        self.needs = CommandNeeds(programs_on_path(workspace))
        self._workspace, self._findings, self._job = workspace, findings, job
        self.portable: PortableScript | None = None  # The entry, if that is a job script.
        self._keeps_python = False  # True while the entry's job script is being read.
        self._finder = ProgramFinder(workspace, findings, declared, self.needs)
        self._least_depths: dict[Invocation, int] = {}

    def add(self, start: Invocation) -> None:
        """One word is a line for the shell, and several are a program and its arguments."""
        start = replace(start, words=tuple(map(self._anchored, start.words)))
        if len(start.words) == 1 and not re.fullmatch(r"[\w.+-]+", start.words[0]):
            self._add_words(replace(start, words=()))
            self._add_shell(start.words[0], replace(start, words=("bash",)))
        else:
            self._add_words(start)

    def add_job_script(self, start: Invocation, script: JobScript) -> None:
        """As `add`, for the script as the job will run it."""
        from bundler.scan.job_scripts.portable import in_folder, make_portable

        self._keeps_python = True
        start = replace(start, words=tuple(map(self._anchored, start.words)))
        reading = replace(self._reading(start), is_literal=True)
        # A sweep has a command for each point, and they share the script.
        self.portable = self.portable or make_portable(
            self._workspace, self._findings, script, start, reading, self._job
        )
        self.add(in_folder(start, script, self.portable.folder, reading))
        self._keeps_python = False

    def _reading(self, start: Invocation) -> Reading:
        from bundler.scan.entries.shell import Reading

        folder = ANCHOR + str(self._workspace.project.cwd)
        variables = {
            "HOME": "~",
            **(dict.fromkeys(_SUBMIT_FOLDERS, folder) if self._keeps_python else {}),
            **(dict.fromkeys(_ARRAY_INDICES, GAP)),
            **settings_here(),
            **self._job.env,
            **dict(start.settings),
        }
        root = self._workspace.project.root
        return Reading(variables, self._text_of, root, self._keeps_python, anchored=self._anchored)

    def _text_of(self, file: Path) -> str:
        return self._texts.get(file) or script_text(file)

    @property
    def _texts(self) -> Mapping[Path, str]:
        """The shell scripts that the job runs in another form."""
        return self.portable.texts if self.portable else {}

    def _add_shell(self, source: str, start: Invocation, file: Path | None = None) -> None:
        from bundler.scan.entries.shell import read_shell

        if start.depth < _DEEPEST:
            for inner in read_shell(source, start, file, self._reading(start)):
                self._add_words(inner)

    def _anchored(self, text: str) -> str:
        """An absolute path into the project means the job's copy."""
        project = self._workspace.project
        roots = dict.fromkeys((*project.spellings, PROJECT_ALIAS), ANCHOR + str(project.root))
        is_moved = ANCHOR not in text and not self._job.workdir
        return (relocate(text, roots) if is_moved else text).replace(f"{VENV_ALIAS}/bin/", "")

    def _add_words(self, start: Invocation) -> None:
        # A script that calls itself would be read again at each depth, and show nothing new.
        if self._least_depths.get(same := replace(start, depth=0), math.inf) <= start.depth:
            return
        self._least_depths[same] = start.depth
        while start.words and (assignment := ASSIGNMENT.fullmatch(start.words[0])):
            name, value = assignment.groups()
            start = replace(start, words=start.words[1:], settings=(*start.settings, (name, value)))
            start = replace(start, python_path=value) if name == "PYTHONPATH" else start
        self.needs.folders.add(start.cwd)
        self.needs.starts_git |= start.words[:1] == ("git",)
        for key, text in start.settings:
            self.needs.sets_variables |= key.isupper()
            if key == WRITTEN:
                self._finder.written.add(start.place_of(text))
            if key == ENTERED:
                self.needs.entered |= set(filter(None, [start.place_of(text)]))
            if key in ("PYTHONPATH", ENTERED):  # These folders are no data.
                continue
            file = start.place_of(text)
            if key == SOURCED and not file and self._keeps_python and is_optional_setup(text):
                continue
            if key == SOURCED and file and _is_plain_dotenv(file):
                self.needs.dotenv_files.setdefault(file, start.site)
            elif not self.needs.links_venv(text, start) and file not in self._finder.made:
                use = _USES.get(key, "text")
                self.needs.arguments.append(ProgramArgument(key, text, start.site, start.cwd, use))
        if start.words:
            self._add_program(start)

    def _add_program(self, start: Invocation) -> None:
        word, name = start.words[0], os.path.basename(start.words[0])
        is_by_name = word == name or self.needs.links_venv(word, start)
        self._note_submitter(start)
        if (pip := _PIP_CHANGE.match(shlex.join([name, *start.words[1:]]))) and name != "uv":
            self._add_install(start, pip[1])
        elif GAP in word:
            self.needs.computed.append(start.site)
            self._add_arguments(start, start.words, "path")
        elif PYTHON.fullmatch(name):
            if not is_by_name:  # The host's own Python, whose packages are unknown here.
                self.needs.add_host_program(start)
                start = replace(start, need=min(start.need, Necessity.MAYBE))
            elif self._keeps_python and "." in name:  # The job has one Python, by any name.
                self.needs.launchers[name] = b'#!/bin/sh\nexec python "$@"\n'
            self._add_python(start)
        elif name in SHELLS:
            self._add_shell_call(start)
        elif name in env_runners.TOOLS and is_by_name:
            self._add_env_runner(start)
        elif not is_by_name and start.place_of(word):
            self._add_executable(start)
        elif is_by_name and (file := self.needs.on_path.get(name)):
            self._add_executable(replace(start, words=(ANCHOR + str(file), *start.words[1:])))
        else:
            if not (is_by_name and self._finder.add_console_script(start, name)):
                self.needs.add_host_program(start)
            if name in ("make", "gmake"):
                self._add_make(start)
            if name in _ONLY_WRITE and "-a" not in start.words:
                self._add_arguments(start, [w for w in start.words[1:] if w[:1] != "-"], "write")
            elif not (name == "rm" and is_forced(start.words)):  # `rm -f` needs none of its files.
                self._add_launched(start, start.words)

    def _note_submitter(self, start: Invocation) -> None:
        words = start.words if start.words[0] in _START_OTHERS else start.words[:1]
        names = {os.path.basename(word.partition(" ")[0]) for word in words}
        # Python code often has a launcher that this job does not use.
        if self._keeps_python or start.need is Necessity.CERTAIN:
            for name in names.intersection(_SUBMITTERS):
                self.needs.submitters.setdefault(name, start.site)

    def _add_install(self, start: Invocation, action: str) -> None:
        """A job script's plain installs are pinned, since its node may reach no index."""
        self.needs.installs = True
        words = start.words[start.words.index(action) + 1 :]
        names = [word for word in words if not _PLAIN_OPTION.fullmatch(word)]
        if not all(map(_PLAIN_REQUIREMENT.fullmatch, names)):
            self._add_arguments(start, words, "path")
        elif action == "install" and start.need is Necessity.CERTAIN and self._keeps_python:
            excludes = self._workspace.selection.excludes_name
            wanted = (n for n in names if n != "pip" and not excludes(re.split(r"[^\w.-]", n)[0]))
            self.needs.requirements |= dict.fromkeys(wanted, start.site)

    def _add_make(self, start: Invocation) -> None:
        from bundler.scan.entries.makefile import Makefile

        makefile = Makefile.of(start) if start.depth < _DEEPEST else None
        if makefile and not self._workspace.selection.excludes(makefile.file):
            self.needs.files.setdefault(makefile.file, start.site)
            self._finder.made.update(set(makefile.made_files()) - self._workspace.files.tracked)
            for line, inner in makefile.steps():
                self._add_words(replace(inner, words=()))
                self._add_shell(line, replace(inner, words=("sh",)))

    def _add_launched(self, start: Invocation, words: tuple[str, ...]) -> None:
        inner = inner_command(words, lambda word: self._is_program(word, start))
        own = words[1 : len(words) - len(inner) + inner[:1].count("python")]
        if words[0] in ("cp", "mv") and own[1:]:
            self._add_arguments(start, own[-1:], "write")
            own = own[:-1]
        module = self._workspace.finder.find(words[0]) if start.words[0] != words[0] else None
        is_readable = (module and module.travels) or words[0] in self.needs.launchers
        self._add_arguments(start, own, "text" if is_readable else "path")
        if inner:
            self._add_words(started_by(start, words[: len(words) - len(inner) + 1], inner))

    def _is_program(self, word: str, start: Invocation) -> bool:
        if "/" in word:
            return os.path.isfile(file := start.place_of(word) or word) and os.access(file, os.X_OK)
        is_known = PYTHON.fullmatch(word) or word in env_runners.TOOLS or shutil.which(word)
        return bool(is_known or find_console_script(self._workspace, word))

    def _add_python(self, start: Invocation) -> None:
        mode, value, arguments = python_call(start.words[1:])
        if GAP in value and mode != "c":
            self.needs.computed.append(start.site)
            arguments = (value, *arguments)
        elif mode == "m" and value == NOTEBOOK_RUNNER and arguments:
            self.needs.requirements |= dict.fromkeys(_NOTEBOOK_TOOLS, start.site)
            self._add_script(start, arguments[0])
            arguments = arguments[1:]
        elif mode == "m" and value == JUPYTER_RUNNER:
            return
        elif mode == "m":
            self.needs.add_python(MainModule(value), start, start.cwd, arguments)
            self._add_tests(start, arguments if value in _TEST_RUNNERS else ())
            self._add_launched(start, (value, *arguments))
            return
        elif mode == "c" or (value in ("", "-") and start.stdin):
            # What the shell fills in is most often a number, or a part of a string.
            code = (value if mode == "c" else start.stdin or "").replace(GAP, "0")
            is_whole = GAP not in value and "$" not in (start.stdin or "")
            start = start if is_whole else replace(start, need=min(start.need, Necessity.MAYBE))
            self.needs.add_python(
                InlineCode(os.fsencode(code), start.cwd / "python -c"), start, start.cwd
            )
        elif value not in ("", "-"):
            self._add_script(start, value, arguments)
        self._add_arguments(start, arguments)

    def _add_tests(self, start: Invocation, words: Sequence[str]) -> None:
        """A test runner imports the modules that it is given, so their imports are sure."""
        for key, word in keyed(words):
            parts = word.partition("::")[0].removesuffix(".py").replace("/", ".").split(".")
            files = ((start.cwd.joinpath(*parts[:end]), end) for end in range(len(parts), 0, -1))
            found = next(((f, end) for f, end in files if os.path.isfile(f"{f}.py")), None)
            if found and key in ("", "v", "q", "x", "s") and all(map(str.isidentifier, parts)):
                code = f"import {'.'.join(parts[: found[1]])}".encode()
                self.needs.add_python(InlineCode(code, start.cwd / "the tests"), start, start.cwd)

    def _add_script(
        self, start: Invocation, name: str, arguments: tuple[str, ...] | None = None
    ) -> None:
        place = start.place_of(name)
        if place and place.is_dir():
            name = f"{name}/__main__.py"
        file = self._finder.existing(name, start)
        if file and file.suffix == ".ipynb":
            self.needs.files.setdefault(file, start.site)
            from bundler.scan.entries.notebook import notebook_source

            source, is_sure = notebook_source(file, self._workspace.project.show(file))
            start = start if is_sure else replace(start, need=min(start.need, Necessity.MAYBE))
            # Jupyter starts a notebook in its own folder.
            self.needs.add_python(
                InlineCode(source, file), replace(start, cwd=file.parent), file.parent
            )
        elif file:
            self.needs.add_python(Script(file), start, file.parent, arguments)

    def _add_shell_call(self, start: Invocation) -> None:
        options = [word for word in start.words[1:] if re.fullmatch(r"-[a-zA-Z]+|--\w+", word)]
        rest = tuple(word for word in start.words[1:] if word not in ("pipefail", "errexit"))
        while rest and rest[0] in options:
            rest = rest[1:]
        own = "".join(word for word in start.words[1 : len(start.words) - len(rest)])
        prelude = "set -e; " if re.search(r"(?<!-)-\w*e", own) else ""
        if rest and re.search(r"(?<!-)-\w*c", own):
            self._add_shell(prelude + rest[0], replace(start, words=rest[1:] or ("bash",)))
        elif rest and (file := self._finder.existing(rest[0], start)):
            self._add_shell_script(file, replace(start, words=rest), prelude)
        elif start.stdin:
            self._add_shell(prelude + start.stdin, start)

    def _add_shell_script(self, file: Path, start: Invocation, prelude: str = "") -> None:
        self.needs.files.setdefault(file, start.site)
        self._add_arguments(start, start.words[1:])
        inside = replace(start, site=UseSite(GraphNode.file(file), file))
        if (source := self._finder.read_shell_script(file, inside)) is not None:
            self._add_shell(prelude + self._texts.get(file, source), inside, file)

    def _add_executable(self, start: Invocation) -> None:
        file = self._finder.existing(start.words[0], start)
        if file is None or not self._finder.may_start(file, start):
            return
        with open(file, "rb") as stream:
            first = stream.readline(256)
        interpreter = os.fsdecode(first[2:]).split() if first.startswith(b"#!") else ["sh"]
        name = os.path.basename(next((w for w in interpreter if w[-3:] not in ("env", "-S")), ""))
        if PYTHON.fullmatch(name):
            self._add_python(replace(start, words=("python", *start.words)))
        elif name in SHELLS and b"\0" not in first:
            self._add_shell_script(file, start)
        else:
            self.needs.files.setdefault(file, start.site)
            self._add_arguments(start, start.words[1:], "path")
            if b"\0" in first and start.need is Necessity.CERTAIN:
                self._finder.add_binary(file)

    def _add_env_runner(self, start: Invocation) -> None:
        tool = os.path.basename(start.words[0])
        self.needs.launchers[tool] = launcher_for(f"{env_runners.__name__}:main")
        if pip := _PIP_CHANGE.match(shlex.join([tool, *start.words[1:]])):
            self._add_install(start, pip[1])
        elif wrapped := env_runners.unwrap(start.words):
            known = (text for text in wrapped.requirements if GAP not in text)
            self.needs.requirements |= dict.fromkeys(known, start.site)
            own = start.words[: len(start.words) - len(wrapped.command) + 1]
            self._add_requirement_groups(own)
            self._add_words(started_by(start, own, wrapped.command))
        elif start.words[1:2] == ("sync",):
            self._add_requirement_groups(start.words)

    def _add_requirement_groups(self, words: Sequence[str]) -> None:
        for word, following in zip(words, [*words[1:], ""], strict=True):
            option, equals, value = word.partition("=")
            if option in _NAME_REQUIREMENTS and GAP not in (
                value := value if equals else following
            ):
                self.needs.requirement_groups.append((option, value))

    def _add_arguments(self, start: Invocation, words: Sequence[str], use: Use = "text") -> None:
        """The `use` is "path" for a program whose code cannot be read: it may open any word."""
        if use == "path" and not _TAKES_NO_PATH.fullmatch(start.words[0]):
            self.needs.has_unguarded_path |= any(text.startswith(GAP) for _, text in keyed(words))
        for key, text in keyed(words):
            if start.place_of(text) in self._finder.made:
                continue
            self.needs.arguments.append(ProgramArgument(key, text, start.site, start.cwd, use))
            file = start.place_of(text.partition("::")[0])
            if file and file.suffix in SCRIPT_SUFFIXES and os.path.isfile(file):
                self._add_named_script(start, file)

    def _add_named_script(self, start: Invocation, file: Path) -> None:
        """A config in Python, a test, or what a launcher that is not known here is to start."""
        name = ANCHOR + str(file)
        start = replace(
            start, words=("bash", name), need=min(start.need, Necessity.MAYBE), settings=()
        )
        if file.suffix == ".sh":
            self._add_words(replace(start, stdin=None))
        else:
            self._add_script(start, name)
        if file.suffix == ".ipynb" and (
            kernel := self._workspace.finder.installed.get("ipykernel")
        ):
            self.needs.distributions.setdefault(kernel, start.site)


def _is_plain_dotenv(file: Path) -> bool:
    """Whether a shell reads it as python-dotenv does, so that its values can stand for it."""
    if not (has_credential_name(file.name) and file.is_file()):
        return False
    return all(map(_DOTENV_LINE.fullmatch, read_text(file, is_strict=False).splitlines()))
