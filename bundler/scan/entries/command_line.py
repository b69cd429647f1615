"""From a command as it was typed to a bundle's entry."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import Entry
from bundle_runner.formats.rundir import NOTEBOOK_RUNNER
from bundle_runner.lazy import regex
from bundler.project.secrets import looks_secret, secret_named_in, secret_values, token_in

if TYPE_CHECKING:
    from bundler.scan.workspace import Workspace

PYTHON = regex(r"python(3(\.\d+)?)?")
SCRIPT_SUFFIXES = (".py", ".ipynb", ".sh")
# `--key value` or `key=value`. The value is no option, and no variable for the shell to fill in.
_OPTION_WITH_VALUE = regex(r"""(--[\w.-]+(?= )|[\w.-]+(?==))[ =]["']?([^\s"'$-][^\s"']*)""")


def command_entry(workspace: Workspace, words: Sequence[str]) -> Entry:
    if not words or not words[0].strip() or any("\0" in word for word in words):
        raise BundleError("the command is empty, or holds a NUL", "write it as: python train.py")
    refuse_secrets(words, workspace.project.variables)
    is_script = _is_script(workspace, words)
    typed = [_script_path(workspace, words[0]) if is_script else words[0], *words[1:]]
    typed = _without_local_paths(workspace, typed)
    command = _run_by(typed, workspace.project.cwd) if is_script else typed
    name = shlex.join(typed) if typed[1:] else typed[0]
    return Entry(name, "", None, kind="command", command=tuple(command))


def is_script_name(text: str) -> bool:
    return text.endswith(SCRIPT_SUFFIXES) and (":" not in text or os.path.isfile(text))


def refuse_secrets(
    words: Sequence[str], variables: Mapping[str, str], holder: str = "the command"
) -> None:
    line = " ".join(words)
    known = secret_named_in(line, secret_values(variables))
    found = [*filter(None, [token_in(line)])]
    for key, value in _OPTION_WITH_VALUE.findall(shlex.join(words) if words[1:] else line):
        if looks_secret(key, value):
            found.append(f"a value for {key}")
    if known or found:
        what, name = (f"the value of {known}", known) if known else (found[0], "NAME")
        raise BundleError(
            f"{holder} holds {what}, and neither a bundle nor a job's record may hold a secret",
            f"ship with --secret {name}, and have the program read that variable",
        )


def missing_script(name: str, file: Path) -> tuple[str, str]:
    """A message and its hint."""
    nearby = [str(Path(name).with_name(f.name)) for f in file.parent.glob(f"*{file.suffix}")]
    otherwise = "run this in the folder that you start it from at home"
    return f"there is no file {name}", suggest(name, nearby, otherwise)


def _is_script(workspace: Workspace, words: Sequence[str]) -> bool:
    """One word with a space in it is a shell line, unless a file has that very name."""
    first, cwd = words[0], workspace.project.cwd
    if not first.endswith(SCRIPT_SUFFIXES):
        return False
    if os.path.isfile(cwd / first):
        return True
    # Otherwise it may be a program of the host's, or one that a distribution installs.
    return " " not in first and not os.path.isabs(first) and not shutil.which(first)


def _script_path(workspace: Workspace, name: str) -> str:
    return workspace.project.show(Path(name)) if os.path.isabs(name) else name


def _without_local_paths(workspace: Workspace, words: list[str]) -> list[str]:
    """The job has its own Python, and its own copy of the project's scripts."""
    project, environment = workspace.project, workspace.environment
    versioned = f"python{environment.machine.python}"

    def local(word: str) -> str:
        path = Path(word)
        if os.path.isabs(word) and path.parent == environment.programs and words[1:]:
            return "python" if PYTHON.fullmatch(path.name) else path.name
        is_ours = os.path.isabs(word) and path.is_relative_to(project.root)
        return project.show(path) if is_ours and word.endswith(SCRIPT_SUFFIXES) else word

    return ["python" if words[0] == versioned else local(words[0]), *map(local, words[1:])]


def _run_by(words: list[str], cwd: Path) -> list[str]:
    if (
        words[0].endswith(".sh")
        and words[0].startswith("./")
        and os.access(cwd / words[0], os.X_OK)
    ):
        return words if words[1:] else [shlex.quote(words[0])]
    if words[0].endswith(".ipynb"):
        return ["python", "-m", NOTEBOOK_RUNNER, *words]
    return ["python" if words[0].endswith(".py") else "bash", *words]
