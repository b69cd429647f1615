"""The edits that make a job script use the job's own files and Python. Each line stays in place."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Container, Iterator, Mapping

from tree_sitter import Node

from bundle_runner.formats.manifest import VENV_ALIAS
from bundle_runner.job_scripts.shell_setup import (
    LOAD_MODULES,
    PATH_START,
    READ_SETUP,
    SKIP,
    TRAP_START,
)
from bundle_runner.lazy import regex
from bundler.scan.entries.command_line import PYTHON
from bundler.scan.entries.programs import ACTIVATION_FILE, STARTUP_FILE
from bundler.scan.entries.shell_syntax import Edit, levels_of, parse_shell, with_edits
from bundler.scan.entries.shell_words import text_of
from bundler.scan.job_scripts.host_copies import is_under, operands_of

# A path as it is written, with its variables, and with any quote that closes before a slash.
_PATH = regex(r"""(?<![\w$/.~}\\])(?!-)(?:\$\w+|\$\{\w+\}|[\w.+@~/-]+|"(?=/))+""")
_VARIABLE = regex(r"\$\{?(\w+)\}?")
_MAKES_VENV = regex(r"(\S*python[\d.]* -m (venv|virtualenv)|virtualenv) ")
_ACTIVATES = regex(
    r"(conda|mamba|micromamba|pyenv) (de)?activate\b|(workon|deactivate)( |$)"
    r"|eval .*(shell[. ]\w* ?hook|shell hook|pyenv (virtualenv-)?init)"
)
_CHANGES_ENVIRONMENT = regex(
    r"(?m)^[^#\n]*(PATH=|PYTHONHOME=|\b_bundle_|(?<![^\s;&|(])(source|\.) \S)"
)
_HAS_SHIM = regex(r"(conda|mamba|micromamba) ")


def expanded(path: str, constants: Mapping[str, str]) -> str:
    """As the commands that are read with `is_literal` have it."""
    return _VARIABLE.sub(lambda m: constants.get(m[1], f"${{{m[1]}}}"), path.replace('"', ""))


def with_copies_replaced(
    text: str,
    aliases: Mapping[str, str],
    constants: Mapping[str, str],
    is_replaced: Callable[[str, str], bool],
) -> str:
    """`aliases` has the job's path for each of the host's. `is_replaced` gets one, and its rest."""

    def replaced(found: re.Match[str]) -> str:
        path = found[0]
        for end in (m.start() for m in re.finditer(r"(?<=.)/|$", path)):
            start = expanded(path[:end], constants).rstrip("/")
            copy = max((each for each in aliases if is_under(start, each)), key=len, default=None)
            if copy is None:
                continue
            is_entered = re.search(
                r"\b(cd|pushd) +\"?$", text[max(found.start() - 9, 0) : found.start()]
            )
            if not (is_entered or is_replaced(copy, expanded(path, constants)[len(copy) :])):
                break
            return aliases[copy] + start[len(copy) :] + _open_quote(path[:end]) + path[end:]
        return path

    return _PATH.sub(replaced, text)


def with_programs_replaced(
    text: str, constants: Mapping[str, str], kept: Container[str], is_ours: Callable[[str], bool]
) -> str:
    """An environment's Python or console script, named by its path, becomes the job's."""

    def replaced(found: re.Match[str]) -> str:
        folder, name = posixpath.split(found[0])
        path = expanded(found[0], constants)
        is_in_bin = posixpath.dirname(path).endswith("/bin") and folder
        if not is_in_bin or path in kept or text[: found.start()][-2:] == "#!":
            return found[0]
        is_python = PYTHON.fullmatch(name)
        if not (is_python or name in ("pip", "pip3") or is_ours(name)):
            return found[0]
        return f"{VENV_ALIAS}/bin/{'python' if is_python else name}{_open_quote(folder)}"

    return _PATH.sub(replaced, text)


def without_new_venvs(text: str) -> str:
    """The job has its venv, and gets a copy of it if it installs anything."""
    return _edited(
        text, lambda node, line: [_before(node, ": ")] if _MAKES_VENV.match(line) else []
    )


def with_folder_named(text: str, line: int, name: str) -> str:
    """`cp -r OLD/name TO` makes `TO/name`, and must do so from the job's copy too."""

    def edits(node: Node, _: str) -> list[Edit]:
        words = [node.children[0], *node.children_by_field_name("argument")]
        operands = [w for w in words if text_of(w) in operands_of([text_of(w) for w in words])]
        if node.start_point.row + 1 != line or len(operands) != 2:
            return []
        return [_after(operands[0], "/."), _after(operands[1], f"/{shlex.quote(name)}")]

    return _edited(text, edits)


def with_setup_made_safe(text: str) -> str:
    """The script's environment need not exist, and its modules go through the runner."""

    def edits(node: Node, line: str) -> list[Edit]:
        name = node.child_by_field_name("name") or node
        sourced = re.match(r"(?:source|\.) (\S+)", line)
        file = re.sub(r"[\"']", "", sourced[1]) if sourced else ""
        if _ACTIVATES.match(line) or ACTIVATION_FILE.search(file):
            is_conda = re.match(r"(conda|\w*mamba|(source|\.) \S*?) ?activate \S", line)
            prefix = f"; export CONDA_PREFIX=${{CONDA_PREFIX:-{VENV_ALIAS}}}" if is_conda else ""
            return [_before(node, "{ "), _after(node, f" || :{prefix}; }} 2>/dev/null")]
        if line.startswith(": ") and _MAKES_VENV.match(line, 2):
            return [(name.start_byte, name.end_byte, SKIP)]
        if STARTUP_FILE.search(file):
            return [_before(node, "{ "), _after(node, " || :; }")]
        if text_of(name) in ("module", "ml"):
            return [_before(name, f"{LOAD_MODULES} ")]
        if _HAS_SHIM.match(line):  # Conda's own shell function would hide the job's `conda`.
            return [_before(name, "command ")]
        arguments = node.children_by_field_name("argument")
        if re.fullmatch(r"(?s)trap .+ DEBUG", line):
            action = arguments[text_of(arguments[0]) == "--"]
            is_reset = text_of(action) == "-"
            return [(action.start_byte, action.start_byte + is_reset, TRAP_START)]
        flags = (n for n in arguments if text_of(n) == "--user")
        return [(n.start_byte, n.end_byte, "") for n in flags if re.search(r"pip\S* install", line)]

    return _edited(_edited(text, _own_path_edits), edits)


def with_setup_read_first(text: str) -> str:
    """`sh` reads no setup by itself, so a script that may change its Python does that first."""
    source, root = parse_shell(os.fsencode(text))
    first = next((n for n in root.named_children if n.type != "comment"), None)
    if first is None or not _CHANGES_ENVIRONMENT.search(text):
        return text
    return os.fsdecode(with_edits(source, [_before(first, READ_SETUP)]))


def _own_path_edits(node: Node, line: str) -> list[Edit]:
    """`PATH=… python` is looked up after the setup has had its turn, and so is `env PATH=…`."""
    words = (n for n in node.children if n.type == "variable_assignment" or line.startswith("env "))
    ends = (n.start_byte + len("PATH=") for n in words if text_of(n).startswith("PATH="))
    return [(end, end, PATH_START) for end in ends]


def _open_quote(removed: str) -> str:
    return '"' * (removed.count('"') % 2)


def _before(node: Node, text: str) -> Edit:
    return node.start_byte, node.start_byte, text


def _after(node: Node, text: str) -> Edit:
    return node.end_byte, node.end_byte, text


def _edited(text: str, edits_of: Callable[[Node, str], list[Edit]]) -> str:
    """`edits_of` gets each command, and its words from the program's name on."""
    source, root = parse_shell(os.fsencode(text))
    edits = []
    for node in _commands_in(root):
        words = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        edits += edits_of(node, " ".join(map(text_of, words)))
    return os.fsdecode(with_edits(source, edits)) if edits else text


def _commands_in(root: Node) -> Iterator[Node]:
    nodes = (node for level in levels_of(root) for node in level)
    return (node for node in nodes if node.type == "command" and not node.has_error)
