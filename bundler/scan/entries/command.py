"""Resolves commands as the shell and Python would, down to the Python code that they run."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from bundle_runner.calls import env_runners
from bundle_runner.formats.rundir import JUPYTER_RUNNER, NOTEBOOK_RUNNER
from bundle_runner.relocation import relocate
from bundler.config.files import read_text
from bundler.project.inventory import is_environment
from bundler.project.secrets import has_credential_name
from bundler.project.variables import settings_here
from bundler.scan.entries.command_line import SCRIPT_SUFFIXES, missing_script
from bundler.scan.entries.console_scripts import find_console_script, launcher_for, programs_on_path
from bundler.scan.entries.notebook import notebook_source
from bundler.scan.entries.programs import (
    ANCHOR,
    ASSIGNMENT,
    PYTHON,
    READ,
    SHELLS,
    SOURCED,
    WRITTEN,
    InlineCode,
    Invocation,
    MainModule,
    PythonProgram,
    Script,
    inner_command,
)
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.modules.installed import Distribution
from bundler.scan.source.facts import Necessity, Use
from bundler.scan.source.patterns import GAP
from bundler.scan.workspace import Workspace

_DEEPEST = 8
_LARGEST_SHELL_SCRIPT = 1 << 20
_NOTEBOOK_TOOLS = ("nbclient", "ipykernel")
_USES: dict[str, Use] = {WRITTEN: "write", READ: "may read", SOURCED: "may read"}
_TAKES_NO_PATH = re.compile(r"module|ml|conda|sleep|date|seq|srun|mpirun|mpiexec|torchrun|python.*")
_DOTENV_LINE = re.compile(
    r"""\s* ( (export\s+)? \w+=
        ( '[^'$]*' | "([^"$`\\] | \$\{\w+\})*" | ([^\s"'$`\\~;] | \$\{\w+\})* )
    )? \s* (\#.*)?""",
    re.VERBOSE,
)
_ONLY_WRITE = ("mkdir", "touch", "tee")


class ProgramArgument(NamedTuple):
    """A string that a program is given, which may name a file or a module."""

    key: str  # Its option or variable, if any.
    text: str
    site: UseSite
    cwd: Path
    use: Use = "text"


@dataclass
class CommandResolver:
    """All that the commands of one bundle need, gathered as each is resolved."""

    workspace: Workspace
    findings: Findings
    declared: frozenset[str]  # The project's dependencies, installed or not.
    given_variables: Mapping[str, str]
    is_in_copy: bool  # The job works in its own copy of the project, and not in `--workdir`.
    programs: list[PythonProgram] = field(default_factory=list)
    arguments: list[ProgramArgument] = field(default_factory=list)
    files: dict[Path, UseSite] = field(
        default_factory=dict
    )  # Shell scripts, notebooks and binaries.
    dotenv_files: dict[Path, UseSite] = field(default_factory=dict)  # A shell sources these.
    executables: set[Path] = field(default_factory=set)  # Started by their own paths.
    folders: set[Path] = field(default_factory=set)
    distributions: dict[Distribution, UseSite] = field(default_factory=dict)
    requirements: dict[str, UseSite] = field(default_factory=dict)  # Whether installed or not.
    launchers: dict[str, bytes] = field(default_factory=dict)
    host_programs: dict[str, UseSite] = field(default_factory=dict)  # Those that are sure to run.
    other_programs: dict[str, UseSite] = field(default_factory=dict)  # Also those that may run.
    venv_links: set[Path] = field(default_factory=set)
    computed: list[UseSite] = field(default_factory=list)  # Where the program itself is computed.
    has_binary: bool = False  # It runs only on this machine's platform.
    starts_git: bool = False
    has_unguarded_path: bool = False  # A program that is no Python gets a wholly computed word.
    sets_variables: bool = False
    _written: set[Path | None] = field(default_factory=set)
    # make's products. Code keeps no file times, so make could take a stale copy for current.
    _made: set[Path] = field(default_factory=set)
    _seen: set[Invocation] = field(default_factory=set)

    @cached_property
    def on_path(self) -> dict[str, Path]:
        return programs_on_path(self.workspace)

    def add(self, start: Invocation) -> None:
        """One word is a line for the shell, and several are a program and its arguments."""
        start = replace(start, words=tuple(map(self._anchored, start.words)))
        if len(start.words) == 1 and not re.fullmatch(r"[\w.+-]+", start.words[0]):
            self._add_words(replace(start, words=()))
            self._add_shell(start.words[0], replace(start, words=("bash",)))
        else:
            self._add_words(start)

    def _add_shell(self, source: str, start: Invocation, file: Path | None = None) -> None:
        from bundler.scan.entries.shell import read_shell

        if start.depth < _DEEPEST:
            variables = {
                "HOME": "~",
                **settings_here(),
                **self.given_variables,
                **dict(start.settings),
            }
            for inner in read_shell(self._anchored(source), start, file, variables):
                self._add_words(inner)

    def _anchored(self, text: str) -> str:
        """An absolute path into the project means the job's copy."""
        project = self.workspace.project
        roots = dict.fromkeys(project.spellings, ANCHOR + str(project.root))
        return relocate(text, roots) if ANCHOR not in text and self.is_in_copy else text

    def _add_words(self, start: Invocation) -> None:
        if start in self._seen:
            return
        self._seen.add(start)
        while start.words and (assignment := ASSIGNMENT.fullmatch(start.words[0])):
            name, value = assignment.groups()
            start = replace(start, words=start.words[1:], settings=(*start.settings, (name, value)))
            start = replace(start, python_path=value) if name == "PYTHONPATH" else start
        self.folders.add(start.cwd)
        self.starts_git |= start.words[:1] == ("git",)
        for key, text in start.settings:
            self.sets_variables |= key.isupper()
            if key == WRITTEN:
                self._written.add(start.place_of(text))
            if key == "PYTHONPATH":  # Its folders are searched, and are no data.
                continue
            file = start.place_of(text)
            if key == SOURCED and file and _is_plain_dotenv(file):
                self.dotenv_files.setdefault(file, start.site)
            elif not self._links_venv(text, start) and file not in self._made:
                use = _USES.get(key, "text")
                self.arguments.append(ProgramArgument(key, text, start.site, start.cwd, use))
        if start.words:
            self._add_program(start)

    def _add_program(self, start: Invocation) -> None:
        word, name = start.words[0], os.path.basename(start.words[0])
        is_by_name = word == name or self._links_venv(word, start)
        if GAP in word:
            self.computed.append(start.site)
            self._add_arguments(start, start.words, "path")
        elif PYTHON.fullmatch(name):
            if not is_by_name:  # The host's own Python, whose packages are unknown here.
                self._add_host_program(start)
                start = replace(start, need=min(start.need, Necessity.MAYBE))
            self._add_python(start)
        elif name in SHELLS:
            self._add_shell_call(start)
        elif name in env_runners.TOOLS and is_by_name:
            self._add_env_runner(start)
        elif not is_by_name and start.place_of(word):
            self._add_executable(start)
        elif is_by_name and (file := self.on_path.get(name)):
            self._add_executable(replace(start, words=(ANCHOR + str(file), *start.words[1:])))
        else:
            if not (is_by_name and self._add_console_script(start, name)):
                self._add_host_program(start)
            if name in ("make", "gmake"):
                self._add_make(start)
            if name in _ONLY_WRITE and "-a" not in start.words:
                self._add_arguments(start, [w for w in start.words[1:] if w[:1] != "-"], "write")
            elif not (name == "rm" and _is_forced(start.words)):  # `rm -f` needs none of its files.
                self._add_launched(start, start.words)

    def _add_make(self, start: Invocation) -> None:
        from bundler.scan.entries.makefile import Makefile

        makefile = Makefile.of(start) if start.depth < _DEEPEST else None
        if makefile and not self.workspace.selection.excludes(makefile.file):
            self.files.setdefault(makefile.file, start.site)
            self._made.update(set(makefile.made_files()) - self.workspace.files.tracked)
            for line, inner in makefile.steps():
                self._add_words(replace(inner, words=()))
                self._add_shell(line, replace(inner, words=("sh",)))

    def _add_launched(self, start: Invocation, words: tuple[str, ...]) -> None:
        inner = inner_command(words, lambda word: self._is_program(word, start))
        own = words[1 : len(words) - len(inner) + inner[:1].count("python")]
        if words[0] in ("cp", "mv") and own[1:]:
            self._add_arguments(start, own[-1:], "write")
            own = own[:-1]
        module = self.workspace.finder.find(words[0]) if start.words[0] != words[0] else None
        is_readable = (module and module.travels) or words[0] in self.launchers
        self._add_arguments(start, own, "text" if is_readable else "path")
        if inner:
            self._add_words(_started_by(start, words[: len(words) - len(inner) + 1], inner))

    def _is_program(self, word: str, start: Invocation) -> bool:
        if "/" in word:
            return os.path.isfile(file := start.place_of(word) or word) and os.access(file, os.X_OK)
        is_known = PYTHON.fullmatch(word) or word in env_runners.TOOLS or shutil.which(word)
        return bool(is_known or find_console_script(self.workspace, word))

    def _add_python(self, start: Invocation) -> None:
        mode, value, arguments = _python_call(start.words[1:])
        if GAP in value and mode != "c":
            self.computed.append(start.site)
            arguments = (value, *arguments)
        elif mode == "m" and value == NOTEBOOK_RUNNER and arguments:
            self.requirements |= dict.fromkeys(_NOTEBOOK_TOOLS, start.site)
            self._add_script(start, arguments[0])
            arguments = arguments[1:]
        elif mode == "m" and value == JUPYTER_RUNNER:
            return
        elif mode == "m":
            self._run(MainModule(value), start, start.cwd)
            self._add_launched(start, (value, *arguments))
            return
        elif mode == "c" or (value in ("", "-") and start.stdin):
            # What the shell fills in is most often a number, or a part of a string.
            code = (value if mode == "c" else start.stdin or "").replace(GAP, "0")
            is_whole = GAP not in value and "$" not in (start.stdin or "")
            start = start if is_whole else replace(start, need=min(start.need, Necessity.MAYBE))
            self._run(InlineCode(os.fsencode(code), start.cwd / "python -c"), start, start.cwd)
        elif value not in ("", "-"):
            self._add_script(start, value)
        self._add_arguments(start, arguments)

    def _add_script(self, start: Invocation, name: str) -> None:
        place = start.place_of(name)
        if place and place.is_dir():
            name = f"{name}/__main__.py"
        file = self._existing(name, start)
        if file and file.suffix == ".ipynb":
            self.files.setdefault(file, start.site)
            source, is_sure = notebook_source(file, self.workspace.project.show(file))
            start = start if is_sure else replace(start, need=min(start.need, Necessity.MAYBE))
            # Jupyter starts a notebook in its own folder.
            self._run(InlineCode(source, file), replace(start, cwd=file.parent), file.parent)
        elif file:
            self._run(Script(file), start, file.parent)

    def _add_shell_call(self, start: Invocation) -> None:
        options = [word for word in start.words[1:] if re.fullmatch(r"-[a-zA-Z]+|--\w+", word)]
        rest = tuple(word for word in start.words[1:] if word not in ("pipefail", "errexit"))
        while rest and rest[0] in options:
            rest = rest[1:]
        own = "".join(word for word in start.words[1 : len(start.words) - len(rest)])
        prelude = "set -e; " if re.search(r"(?<!-)-\w*e", own) else ""
        if rest and re.search(r"(?<!-)-\w*c", own):
            self._add_shell(prelude + rest[0], replace(start, words=rest[1:] or ("bash",)))
        elif rest and (file := self._existing(rest[0], start)):
            self._add_shell_script(file, replace(start, words=rest), prelude)
        elif start.stdin:
            self._add_shell(prelude + start.stdin, start)

    def _add_shell_script(self, file: Path, start: Invocation, prelude: str = "") -> None:
        self.files.setdefault(file, start.site)
        self._add_arguments(start, start.words[1:])
        with open(file, "rb") as stream:
            source = stream.read(_LARGEST_SHELL_SCRIPT)
        if b"\r\n" in source and start.need is Necessity.CERTAIN:
            message, hint = (
                "has Windows line ends, which bash cannot run",
                "save it with LF line ends",
            )
            self.findings.report(
                "error", "line-ends", UseSite(GraphNode.file(file), file), message, hint
            )
        else:
            inside = replace(start, site=UseSite(GraphNode.file(file), file))
            self._add_shell(prelude + os.fsdecode(source), inside, file)

    def _add_executable(self, start: Invocation) -> None:
        file = self._existing(start.words[0], start)
        if file is None:
            return
        with open(file, "rb") as stream:
            first = stream.readline(256)
        interpreter = os.fsdecode(first[2:]).split() if first.startswith(b"#!") else ["sh"]
        name = os.path.basename(next((w for w in interpreter if w[-3:] not in ("env", "-S")), ""))
        self.executables.add(file)
        if not os.access(file, os.X_OK) and start.need is Necessity.CERTAIN and start.is_first:
            shown = self.workspace.project.show(file)
            starts = "starts" if start.site.file else "the command starts"
            message = f"{starts} {shown}, which is not executable"
            self.findings.report(
                "error", "not-executable", start.site, message, f"chmod +x {shown}"
            )
        elif PYTHON.fullmatch(name):
            self._add_python(replace(start, words=("python", *start.words)))
        elif name in SHELLS and b"\0" not in first:
            self._add_shell_script(file, start)
        else:
            self.files.setdefault(file, start.site)
            self._add_arguments(start, start.words[1:], "path")
            if b"\0" in first and start.need is Necessity.CERTAIN:
                self._add_binary(file)

    def _add_binary(self, file: Path) -> None:
        here, target = self.workspace.environment.machine.platform, self.workspace.target.platform
        with open(file, "rb") as stream:
            is_for_linux = stream.read(4) == b"\x7fELF"
        # One for Linux on a Mac has been built for the cluster.
        if is_for_linux == here.startswith("linux"):
            self.has_binary = True
            if here != target:
                message = f"is compiled for {here}, and the bundle is for {target}"
                hint = f"build it in the job, as in -- 'make && ./{file.name}'"
                self.findings.report(
                    "error", "foreign-program", UseSite(GraphNode.file(file), file), message, hint
                )

    def _add_env_runner(self, start: Invocation) -> None:
        tool = os.path.basename(start.words[0])
        self.launchers[tool] = launcher_for(f"{env_runners.__name__}:main")
        if wrapped := env_runners.unwrap(start.words):
            known = (text for text in wrapped.requirements if GAP not in text)
            self.requirements |= dict.fromkeys(known, start.site)
            own = start.words[: len(start.words) - len(wrapped.command) + 1]
            self._add_words(_started_by(start, own, wrapped.command))

    def _add_console_script(self, start: Invocation, name: str) -> bool:
        """Says whether the job's environment will have it."""
        if name == "jupyter" and start.words[1:]:  # It only starts `jupyter-SUBCOMMAND`.
            self._add_console_script(start, f"jupyter-{start.words[1]}")
        script = find_console_script(self.workspace, name)
        if script is None:
            is_declared = (
                canonicalize_name(name) in self.declared and start.need is Necessity.CERTAIN
            )
            if is_declared and not self.workspace.finder.installed.get(name):
                self.requirements[name] = start.site
                return True
            return False
        if self.workspace.selection.excludes_name(
            script.distribution.key if script.distribution else name
        ):
            return False
        if script.distribution:
            self.distributions.setdefault(script.distribution, start.site)
        if script.source and script.needs_launcher:
            self.launchers[name] = script.source
            self._run(InlineCode(script.source, start.cwd / f"the {name} command"), start, None)
        return True

    def _add_host_program(self, start: Invocation) -> None:
        word = start.words[0]
        self.other_programs.setdefault(word, start.site)
        # A script may go on past a program that is missing, as it does in a local run.
        if start.need is Necessity.CERTAIN and (start.is_fatal or shutil.which(word)):
            self.host_programs.setdefault(word, start.site)

    def _add_arguments(self, start: Invocation, words: Sequence[str], use: Use = "text") -> None:
        """The `use` is "path" for a program whose code cannot be read: it may open any word."""
        if use == "path" and not _TAKES_NO_PATH.fullmatch(start.words[0]):
            self.has_unguarded_path |= any(text.startswith(GAP) for _, text in _keyed(words))
        for key, text in _keyed(words):
            if start.place_of(text) in self._made:
                continue
            self.arguments.append(ProgramArgument(key, text, start.site, start.cwd, use))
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
        if file.suffix == ".ipynb" and (kernel := self.workspace.finder.installed.get("ipykernel")):
            self.distributions.setdefault(kernel, start.site)

    def _run(
        self, code: Script | MainModule | InlineCode, start: Invocation, own_folder: Path | None
    ) -> None:
        folders = [start.place_of(text) for text in start.python_path.split(os.pathsep) if text]
        path, need = tuple(filter(None, folders)), start.need_to_succeed
        # A folder that is computed or the host's may hold any module. And a line of code or a
        # module whose failure ends nothing is most often a test of whether it is there.
        if None in folders or not (start.is_fatal or isinstance(code, Script)):
            need = min(need, Necessity.MAYBE)
        program = PythonProgram(code, start.site, need, start.cwd, own_folder, path)
        self.programs.append(program)

    def _existing(self, name: str, start: Invocation) -> Path | None:
        """The project's file of that name. None for one of the host's, or one that is missing."""
        file = start.place_of(name)
        if file in self._made:
            return None
        if file and os.path.isfile(file):
            return None if self.workspace.selection.excludes(file) else file
        if re.search(f"[*?{GAP}]", name):
            self.computed.append(start.site)
            return None
        if file is None or file in self._written or self.workspace.selection.excludes(file):
            return None
        if start.need_to_succeed is Necessity.CERTAIN:
            shown = self.workspace.project.show(file)
            message, hint = missing_script(shown, file)
            message = f"starts {shown}, which does not exist here" if start.site.file else message
            if start.is_first:
                self.findings.report("error", "missing-file", start.site, message, hint)
            else:
                hint = f"if an earlier step makes it, say so with --exclude {shown}"
                self.findings.report("warning", "missing-file", start.site, message, hint)
        return None

    def _links_venv(self, text: str, start: Invocation) -> bool:
        """For `.venv/bin/python` and the like, the job's own venv takes that folder's place."""
        file = start.place_of(text)
        if file is None or file.parent.name != "bin" or not is_environment(file.parent.parent):
            return False
        self.venv_links.add(file.parent.parent)
        return True


def _is_plain_dotenv(file: Path) -> bool:
    """Whether a shell reads it as python-dotenv does, so that its values can stand for it."""
    if not (has_credential_name(file.name) and file.is_file()):
        return False
    return all(map(_DOTENV_LINE.fullmatch, read_text(file, is_strict=False).splitlines()))


def _is_forced(words: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-[a-zA-Z]*f[a-zA-Z]*|--force", word) for word in words)


def _started_by(start: Invocation, launcher: Sequence[str], inner: tuple[str, ...]) -> Invocation:
    """The launcher may have been told to change the folder first."""
    folder = start.place_of(env_runners.folder_option(launcher)) or start.cwd
    return replace(start, words=inner, settings=(), cwd=folder if folder.is_dir() else start.cwd)


def _python_call(words: tuple[str, ...]) -> tuple[str, str, tuple[str, ...]]:
    """The mode ("m", "c", or "" for a script), what it runs, and the arguments of that."""
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        option = re.fullmatch(r"-[a-zA-Z]*?([mcWX])(.*)", rest.pop(0), re.DOTALL)
        value = option[2] or (rest.pop(0) if rest else "") if option else ""
        if option and option[1] in "mc":
            return option[1], value, tuple(rest)
    return "", rest[0] if rest else "", tuple(rest[1:])


def _keyed(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Values with their options, from `--key value`, `--key=value` and `key=value`."""
    option = ""
    for word in words:
        key, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[-+~]*[\w.@/-]+", key):
            yield key.lstrip("-+~").replace("-", "_"), value
            if "/" in key:  # It may be one path, as `store/epoch=3.ckpt`.
                yield option, word
            option = ""
        elif re.match(r"--?[a-zA-Z]", word):
            option = word.lstrip("-").replace("-", "_")
            yield option, ""
        else:
            yield option, word
            option = ""
