"""Replaces `uv run` and similar tools in a job, whose venv is already the project's environment."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

_CONDAS = ("conda", "mamba", "micromamba")
TOOLS = ("uv", "poetry", "pdm", "pipenv", "hatch", "pixi", *_CONDAS)
# The job's venv is made and active, so these have nothing left to do.
_DONE_ALREADY = {
    *("sync", "activate", "deactivate", "init", "shell", "venv"),
    *("install", "create", "update", "remove", "env create", "env update", "env remove"),
}
_TAKE_A_VALUE = {
    *("--with", "--with-requirements", "--with-editable", "--extra", "--group", "--only-group"),
    *("--no-group", "--package", "--project", "--directory", "--python", "-p", "--env-file"),
    *("--index", "--name", "-n", "--prefix", "--cwd", "--environment", "-e", "--manifest-path"),
}
_SET_THE_FOLDER = ("--directory", "--cwd", "--chdir", "--wdir", "-wdir")
_EXIT_NOT_FOUND = 127  # As in a shell.


class Wrapped(NamedTuple):
    """The command that a tool such as `uv run` was asked to start."""

    command: tuple[str, ...]
    requirements: tuple[str, ...]  # From `uv run --with`.


def unwrap(words: Sequence[str]) -> Wrapped | None:
    """The command in `TOOL run [OPTIONS] COMMAND`."""
    if "run" not in words[1:3]:
        return None
    rest, requirements = list(words[words.index("run") + 1 :]), []
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--module"):
        option, equals, value = rest.pop(0).partition("=")
        if option in _TAKE_A_VALUE and not equals and rest:
            value = rest.pop(0)
        if option == "--with":
            requirements.append(value)
    if rest[:1] in (["-m"], ["--module"]):
        rest[0:1] = ["python", "-m"]
    elif rest and rest[0].endswith(".py"):
        rest.insert(0, "python")
    return Wrapped(tuple(rest), tuple(requirements)) if rest else None


def folder_option(words: Sequence[str]) -> str:
    """The folder that a launcher is told to start its command in, or nothing."""
    for option, following in zip(words, [*words[1:], ""]):
        name, equals, value = option.partition("=")
        if name in _SET_THE_FOLDER or (words[0] == "env" and name == "-C"):
            return value if equals else following
    return ""


def main() -> None:
    folder, tool = os.path.split(os.path.abspath(sys.argv[0]))
    words, environment = [tool, *sys.argv[1:]], dict(os.environ)
    if wrapped := unwrap(words):
        os.chdir(folder_option(words[: len(words) - len(wrapped.command) + 1]) or ".")
        words = list(wrapped.command)
    elif skipped := _DONE_ALREADY & {" ".join(words[1:2]), " ".join(words[1:3])}:
        print(f"note: `{tool} {skipped.pop()}` is skipped: the job has its venv", file=sys.stderr)
        return
    else:  # Anything else is for the host's own copy of the tool.
        environment["PATH"] = os.pathsep.join(p for p in os.get_exec_path() if p != folder)
        if words[1:2] == ["pip"] and not shutil.which(tool, path=environment["PATH"]):
            words = words[1:]
    try:
        os.execvpe(words[0], words, environment)
    except FileNotFoundError:
        if tool in _CONDAS and not wrapped:  # Scripts ask it where it is, or print what it has.
            if "--base" in words:
                print(sys.prefix)
            print(f"note: `{' '.join(words)}` is skipped: there is no {tool}", file=sys.stderr)
            return
        print(f"{words[0]}: command not found", file=sys.stderr)
        sys.exit(_EXIT_NOT_FOUND)
