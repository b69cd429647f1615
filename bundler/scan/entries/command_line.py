"""From a command as it was typed to a bundle's entry."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import Directive, Entry, JobScript
from bundle_runner.formats.rundir import NOTEBOOK_RUNNER
from bundle_runner.lazy import regex
from bundler.config.files import read_text
from bundler.config.project import Project
from bundler.project.secrets import looks_secret, secret_named_in, secret_values, token_in

if TYPE_CHECKING:
    from bundler.scan.workspace import Workspace

PYTHON = regex(r"python(3(\.\d+)?)?")
SCRIPT_SUFFIXES = (".py", ".ipynb", ".sh")
SHELLS = ("bash", "sh", "dash", "zsh")  # Those whose scripts can be read.
LARGEST_SCRIPT = 1 << 20
_ANY_SHELL = (*SHELLS, "ksh", "csh", "tcsh")
_PLAIN_OPTION = regex(r"-[abd-ln-z]+|--[a-z]+")  # Of a shell or Python, without -c and -m.
_HEADER = regex(r"(?m)^#(SBATCH|BSUB|(\$|SLURM| ?(PBS|OAR|COBALT|PJM|MSUB|flux):?)\s+--?[A-Za-z])")
# These look only at what stands before a comment.
_SETS_UP = regex(r"(?m)^[^#\n]*?(\b(module|ml|source|conda|spack) |\bPATH=|^\s*\. )")
_USES_SLURM = regex(r"(?m)^[^#\n]*?(\bSLURM_|\bsrun\b)")
_REQUEUES = regex(r"(?m)^[^#\n]*?\bscontrol requeue")
_USES_OWN_LOG = regex(r"(?m)^[^#\n]*?\bslurm-\S*\.out")
_CONTROLS_TASKS = regex(r"(?m)^[^#\n]*?\b(scancel|scontrol (?!show))[^#\n]*SLURM_ARRAY_TASK_ID")
_ACTIVATION = regex(
    r"(?m)^[^#\n]*?(?:(?:\b(?:conda|mamba|micromamba|source|pyenv) +(?:\S*/bin/)?activate|\bworkon)"
    r" +(?!base\b)([^\s;&|#-][^\s;&|]*)|(?:\bsource|(?<!\S)\.) +(\S+)/bin/activate\b"
    r"|(?<![^\s=])(?!/usr/|/bin/)(\S+)/bin/python)"
)
# `--key value` or `key=value`. The value is no option, and no variable for the shell to fill in.
_OPTION_WITH_VALUE = regex(r"""(--[\w.-]+(?= )|[\w.-]+(?==))[ =]["']?([^\s"'$-][^\s"']*)""")


def command_entry(workspace: Workspace, words: Sequence[str]) -> Entry:
    if not words or not words[0].strip() or any("\0" in word for word in words):
        raise BundleError("the command is empty, or holds a NUL", "write it as: python train.py")
    refuse_secrets(words, workspace.project.variables)
    words, _ = _without_sbatch(words, workspace.project.cwd)
    is_script = _is_script(workspace.project.cwd, words[0])
    typed = [_script_path(workspace.project, words[0]) if is_script else words[0], *words[1:]]
    typed = _without_local_paths(workspace, typed)
    command = _run_by(typed, workspace.project.cwd) if is_script else typed
    name = shlex.join(typed) if typed[1:] else typed[0]
    return Entry(name, "", None, kind="command", command=tuple(command))


def is_script_name(text: str) -> bool:
    has_suffix = text.endswith(SCRIPT_SUFFIXES) and (":" not in text or os.path.isfile(text))
    return has_suffix or _is_job_script(Path(text))


def job_script_of(words: Sequence[str], project: Project) -> JobScript | None:
    """What the text of the command's script shows. The scan fills in the rest."""
    if not words or not words[0].strip() or any("\0" in word for word in words):
        return None
    words, given = _without_sbatch(words, project.cwd)
    path = "" if any(each.name == "wrap" for each in given) else _script_in(words, project)
    if path is None:
        return None
    text = _text_of(project.cwd / path) if path else words[-1]
    header = given
    if path and _HEADER.search(text):
        from bundler.config.headers import directives_in

        header = (*directives_in(text, path), *given)
    is_python = bool(PYTHON.fullmatch(_interpreter_of(path, text)[0]))
    if is_python and not header:
        return None
    activation = None if is_python else _ACTIVATION.search(text)
    return JobScript(
        path,
        header,
        uses_slurm=bool(_USES_SLURM.search(text)),
        requeues_itself=bool(_REQUEUES.search(text)),
        uses_own_log=bool(_USES_OWN_LOG.search(text)),
        controls_tasks=bool(_CONTROLS_TASKS.search(text)),
        environment=activation and next(filter(None, activation.groups())).strip("\"'"),
    )


def script_text(file: Path) -> str:
    """As the words of a command line are held, so that any locale can encode it again."""
    text = read_text(file, is_strict=False, keeps_returns=True)  # A string may hold one.
    return os.fsdecode(text.encode(errors="surrogateescape"))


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


def _without_sbatch(words: Sequence[str], cwd: Path) -> tuple[Sequence[str], tuple[Directive, ...]]:
    """Splits `sbatch OPTIONS SCRIPT ARGUMENTS` into the script's command and the options."""
    if words[0] != "sbatch":
        return words, ()
    from bundler.config.headers.sbatch import COMMAND_LINE, read_options

    options, others = read_options([(COMMAND_LINE, word) for word in words[1:]])
    rest = [word for _, word in others]
    wrapped = [each.value or "" for each in options if each.name == "wrap"]
    if bool(wrapped) == bool(rest):
        raise BundleError("sbatch needs a script, or else --wrap", "write -- sbatch job.sh")
    if wrapped:
        return ["bash", "-c", wrapped[-1]], tuple(options)
    if not os.path.isfile(cwd / rest[0]):
        raise BundleError(*missing_script(rest[0], cwd / rest[0]))
    return rest if _is_script(cwd, rest[0]) else ["bash", *rest], tuple(options)


def _script_in(words: Sequence[str], project: Project) -> str | None:
    """The project's file that the command starts, if it starts one."""
    if _is_script(project.cwd, words[0]):
        path = _script_path(project, words[0])
    elif words[0] in _ANY_SHELL or PYTHON.fullmatch(words[0]):
        path = next((word for word in words[1:] if not _PLAIN_OPTION.fullmatch(word)), "")
    else:
        return None
    is_ours = not os.path.isabs(path) or project.inner_path(Path(path))
    is_text = os.path.isfile(project.cwd / path) and not path.endswith(".ipynb")
    return path if is_ours and is_text else None


def _is_script(cwd: Path, first: str) -> bool:
    """One word with a space in it is a shell line, unless a file has that very name."""
    if not first.endswith(SCRIPT_SUFFIXES):
        # Such a name may also be a program's: one on the PATH, or at a path that the host has too.
        is_program = shutil.which(first) and ("/" not in first or os.path.isabs(first))
        return not is_program and _is_job_script(cwd / first)
    if os.path.isfile(cwd / first):
        return True
    # Otherwise it may be a program of the host's, or one that a distribution installs.
    return " " not in first and not os.path.isabs(first) and not shutil.which(first)


def _is_job_script(file: Path) -> bool:
    text = _text_of(file)
    is_for_shell = text.startswith("#!") and _interpreter_of("", text)[0] in _ANY_SHELL
    return is_for_shell or bool(text.lstrip()[:1] == "#" and _HEADER.search(text))


def _text_of(file: Path) -> str:
    """Returns nothing for what cannot be a script, such as a bundle."""
    is_small = os.path.isfile(file) and file.stat().st_size <= LARGEST_SCRIPT
    return script_text(file) if is_small and os.access(file, os.R_OK) else ""


def _interpreter_of(path: str, text: str) -> list[str]:
    """The program that runs a script, with the options of its `#!` line."""
    words = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    while words and (os.path.basename(words[0]) == "env" or words[0] == "-S"):
        words.pop(0)
    name = os.path.basename(words[0]) if words else "bash"
    if path.endswith(".py") or (PYTHON.fullmatch(name) and not path.endswith(".sh")):
        return ["python"]
    # Most clusters' `sh` is bash, and their users' scripts rely on that.
    is_bash = name in ("sh", "dash") or (path.endswith(".sh") and name not in _ANY_SHELL)
    return ["bash" if is_bash else name, *(word for word in words[1:2] if word.startswith("-"))]


def _script_path(project: Project, name: str) -> str:
    return project.show(Path(name)) if os.path.isabs(name) else name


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
    if words[0].endswith(".ipynb"):
        return ["python", "-m", NOTEBOOK_RUNNER, *words]
    text = "" if words[0].endswith(".py") else _text_of(cwd / words[0])
    interpreter = _interpreter_of(words[0], text)
    sets_up = interpreter[0] != "python" and _SETS_UP.search(text)
    if sets_up and interpreter[0] in _ANY_SHELL and interpreter[0] != "bash":
        line = text.count("\n", 0, sets_up.start()) + 1
        raise BundleError(
            f"{words[0]}:{line} changes the environment, and only bash can be kept to the job's "
            f"Python after that; this is a script for {interpreter[0]}",
            "start it with #!/bin/bash, or move its modules to --module",
        )
    is_started = words[0].startswith("./") and os.access(cwd / words[0], os.X_OK)
    if is_started and interpreter[0] != "python" and not sets_up:
        return words if words[1:] else [shlex.quote(words[0])]
    return [*interpreter, *words]
