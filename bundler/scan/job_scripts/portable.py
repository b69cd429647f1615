"""A job script as the job will run it: on the job's copy of the project, with the job's Python."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats.manifest import PROJECT_ALIAS, JobScript
from bundle_runner.frozen import frozen
from bundler.config.resources import Resources
from bundler.scan.entries.command_line import LARGEST_SCRIPT, PYTHON, SHELLS
from bundler.scan.entries.command_needs import find_console_script
from bundler.scan.entries.programs import ANCHOR, Invocation, place_of
from bundler.scan.entries.shell import Reading, read_shell
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.job_scripts import rewriting
from bundler.scan.job_scripts.host_copies import (
    FILE_TOOLS,
    HostCopy,
    command_of,
    find_host_copies,
    is_host_path,
    is_under,
    path_in,
)
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP
from bundler.scan.workspace import Workspace

CONTAINERS = (
    "apptainer",
    "singularity",
    "docker",
    "podman",
    "enroot",
    "shifter",
    "sarus",
    "ch-run",
)
_DEEPEST = 4  # The most scripts that start one another.


@frozen
class PortableScript:
    file: Path
    interpreter: str
    texts: dict[Path, str]  # Each of its shell scripts, with the job's own paths.
    copies: dict[str, Path]  # The host's copies of the project, and their folders here.
    unnamed_copies: tuple[str, ...]
    folder: str | None  # Where the header has it start, as the job is to read that.
    steps: list[Invocation]  # Its commands, with the host's variables by name.

    def changed_files(self) -> Iterator[tuple[Path, bytes]]:
        for file, text in self.texts.items():
            if self.interpreter not in ("zsh", "ksh", "csh", "tcsh"):
                text = rewriting.with_setup_made_safe(text)
                text = text if file == self.file else rewriting.with_setup_read_first(text)
            if (content := os.fsencode(text)) != file.read_bytes():
                yield file, content


def make_portable(
    workspace: Workspace,
    findings: Findings,
    script: JobScript,
    start: Invocation,
    reading: Reading,
    job: Resources,
) -> PortableScript:
    project, folder = workspace.project, None if job.workdir else _header_folder(script)
    near = list(dict.fromkeys([project.cwd, (project.cwd / script.path).parent, project.root]))
    before = _Steps(workspace, reading, {})
    steps = before.of(in_folder(start, script, folder, reading), script)
    copies = [] if job.workdir else find_host_copies(steps, workspace, near)
    folders = {copy.path: copy.folder for copy in copies if copy.folder and script.path}
    edit = _Editor(workspace, steps, copies, folders, reading.variables, script)
    texts = {file: edit.of_script(file, text) for file, text in before.texts.items()}
    folder = folder and edit.of_paths(f"cd {folder}").removeprefix("cd ")
    start = in_folder(start, script, folder, reading)
    steps = _Steps(workspace, reading, texts).of(start, script)
    left = [copy for copy in copies if copy.path not in folders]
    left = left or (find_host_copies(steps, workspace, near) if copies else [])
    for copy in left:
        findings.report(
            "error",
            "host-copy",
            copy.step.site,
            f"runs the code in {copy.path}, which may be the cluster's copy of the project",
            'name the script from the job\'s own folder, as "$SLURM_SUBMIT_DIR"/train.py; '
            f"or, to run that code, add --exclude '{copy.path}'",
        )
    for copy in copies if not left else ():
        name = project.show(folders[copy.path])
        message = (
            f"{copy.path} means the job's own copy of {'the project' if name == '.' else name}"
        )
        findings.report("note", "host-copy", copy.step.site, message)
    file = Path(os.path.normpath(project.cwd / script.path))
    _note_late_header(findings, file, texts.get(file, ""))
    unnamed = tuple(copy.path for copy in copies if not copy.has_projects_name)
    return PortableScript(file, start.words[0], texts, folders, unnamed, folder, steps)


def _note_late_header(findings: Findings, file: Path, text: str) -> None:
    command = re.search(r"(?m)^[ \t]*[^#\s]", text)
    if late := command and re.compile(r"(?m)^#(SBATCH|BSUB)").search(text, command.start()):
        site = UseSite(GraphNode.file(file), file, text.count("\n", 0, late.start()) + 1)
        message = (
            f"is a #{late[1]} line after the first command, where {late[1].lower()} reads none"
        )
        findings.report("note", "late-header", site, message, "move it above that command")


def _header_folder(script: JobScript) -> str | None:
    return next((each.value for each in reversed(script.header) if each.name == "chdir"), None)


def in_folder(
    start: Invocation, script: JobScript, folder: str | None, reading: Reading
) -> Invocation:
    if not folder:
        return start
    whole = ANCHOR + os.path.normpath(start.cwd / script.path)
    start = replace(start, words=tuple(whole if w == script.path else w for w in start.words))
    place = place_of(reading.anchored(folder), start.cwd)
    if place and place.is_dir():
        return replace(start, cwd=place)
    return replace(start, host_folder=folder, need=min(start.need, Necessity.MAYBE))


class _Steps:
    """Lists the commands of a job script, and of the project's scripts that it sources or runs."""

    def __init__(self, workspace: Workspace, reading: Reading, texts: Mapping[Path, str]) -> None:
        self.texts, self._workspace = dict(texts), workspace
        self._original, self._reading = reading.text_of, replace(reading, text_of=self._text_of)

    def of(self, start: Invocation, script: JobScript) -> list[Invocation]:
        if not script.path:
            return self._of_text(start.words[-1], replace(start, words=("bash",)), None)
        file = Path(os.path.normpath(self._workspace.project.cwd / script.path))
        words = start.words if start.words[1:] else (script.path,)
        position = next((n for n, w in enumerate(words) if start.place_of(w) == file), 0)
        if position and words[0] not in (*SHELLS, "ksh", "csh", "tcsh"):
            return [start]
        return self._of_file(file, replace(start, words=words[position:]))

    def _text_of(self, file: Path) -> str:
        if file not in self.texts and self._is_own(file):
            self.texts[file] = self._original(file)
        return self.texts.get(file) or self._original(file)

    def _is_own(self, file: Path) -> bool:
        selection, inventory = self._workspace.selection, self._workspace.files
        return inventory.owns(file) and not selection.excludes(file) and file.name[:4] != ".env"

    def _of_file(self, file: Path, start: Invocation) -> list[Invocation]:
        if file.stat().st_size > LARGEST_SCRIPT:
            return []
        inside = replace(start, site=UseSite(GraphNode.file(file), file))
        return self._of_text(self._text_of(file), inside, file)

    def _of_text(self, text: str, start: Invocation, file: Path | None) -> list[Invocation]:
        steps = []
        for step in read_shell(text, start, file, self._reading):
            steps.append(step)
            words = command_of(step)
            if (
                words
                and words[0] not in (*FILE_TOOLS, "source", "sbatch")
                and step.depth < _DEEPEST
            ):
                steps += self._of_inner_shell(step, words)
        return steps

    def _of_inner_shell(self, step: Invocation, words: tuple[str, ...]) -> list[Invocation]:
        if any(posixpath.basename(word) in CONTAINERS for word in words):
            return []
        for position, word in enumerate(words):
            if word == "-c" and words[position - 1] in SHELLS and words[position + 1 :]:
                return self._of_text(words[position + 1], replace(step, words=("bash",)), None)
            file = step.place_of(word)
            if word.endswith(".sh") and file and os.path.isfile(file) and self._is_own(file):
                return self._of_file(file, replace(step, words=words[position:]))
        return []


class _Editor:
    def __init__(
        self,
        workspace: Workspace,
        steps: Sequence[Invocation],
        copies: Sequence[HostCopy],
        folders: Mapping[str, Path],
        variables: Mapping[str, str],
        script: JobScript,
    ) -> None:
        self._workspace, self._copies, self._folders = workspace, copies, dict(folders)
        # After `cd /scratch`, the copy in /scratch/proj is spelled `proj`.
        for above in {posixpath.normpath(step.host_folder or ".") for step in steps}:
            inside = (path for path in folders if path != above and is_under(path, above))
            self._folders |= {path[len(above) + 1 :]: folders[path] for path in inside}
        # A script that is not for a scheduler may make a venv for a tool, which then stays.
        self._is_for_scheduler = bool(script.header or script.uses_slurm)
        self._constants = _constants(steps, variables)
        self._kept = {word for step in steps for word in self._programs_to_keep(step)}

    def of_script(self, file: Path, text: str) -> str:
        for copy in self._copies:
            if copy.copied_by and copy.copied_by.site.file == file:
                line, name = copy.copied_by.site.line or 0, posixpath.basename(copy.path)
                text = rewriting.with_folder_named(text, line, name)
        text = rewriting.without_new_venvs(text) if self._is_for_scheduler else text
        text = rewriting.with_programs_replaced(text, self._constants, self._kept, self._is_pinned)
        return self.of_paths(text)

    def of_paths(self, text: str) -> str:
        root = self._workspace.project.root
        aliases = {
            path: posixpath.normpath(f"{PROJECT_ALIAS}/{os.path.relpath(folder, root)}")
            for path, folder in self._folders.items()
        }
        return rewriting.with_copies_replaced(text, aliases, self._constants, self._is_replaced)

    def _is_replaced(self, copy: str, rest: str) -> bool:
        """A user's home holds much beside the project, so there only the project's names count."""
        if is_host_path(copy) and not re.fullmatch(
            r"~|.*/\$\{USER\}|\$\{\w+\}|/[^/]+(/[^/]+)?", copy
        ):
            return True
        first = rest.strip("/").partition("/")[0]
        return (
            (self._folders[copy] / first).exists() if first else is_host_path(copy) and copy != "~"
        )

    def _is_pinned(self, name: str) -> bool:
        script = find_console_script(self._workspace, name)
        return bool(script and script.source)

    def _programs_to_keep(self, step: Invocation) -> Iterator[str]:
        """Those in a container, in the project's own venv, and those that run the host's code."""
        words = command_of(step)
        is_contained = any(posixpath.basename(word) in CONTAINERS for word in words)
        script = next((path_in(step, word) for word in words if word.endswith(".py")), "")
        is_hosts = is_host_path(script) and not any(is_under(script, c) for c in self._folders)
        is_hosts &= not self._workspace.files.named(posixpath.basename(script))
        for word in words:
            is_python = PYTHON.fullmatch(posixpath.basename(word))
            is_own = not self._is_for_scheduler or os.path.exists(step.place_of(word) or "")
            if is_contained or (is_own and not is_host_path(word)) or (is_hosts and is_python):
                yield word


def _constants(steps: Sequence[Invocation], variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that have one value throughout the script."""
    values: dict[str, set[str]] = {}
    for name, value in (setting for step in steps for setting in step.settings):
        values.setdefault(name, set()).add(value)
    known = {name: {value} for name, value in variables.items()} | values
    single = {name: value for name, (value, *others) in known.items() if not others}
    return {
        name: value
        for name, value in single.items()
        if GAP not in value and ANCHOR not in value and f"${{{name}}}" not in value
    }
