"""The Python processes of a job, and what each begins by running."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.calls import env_runners
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.source.facts import Facts, Necessity
from bundler.scan.source.patterns import GAP
from bundler.scan.units import Unit

# Stands before an absolute path that the job works out for itself, as from `$PWD` or `__file__`.
# Any other absolute path names a place on the host.
ANCHOR = "\3"
# Keys for the files that a shell itself writes, reads and runs, as after `>`, `<` and `source`.
WRITTEN, READ, SOURCED = ">", "<", "source"
LISTED = "*"  # The key for a pattern that is meant to match all of a folder.
ENTERED = "cd"  # The key for a folder that the shell changes to, and that the project lacks.
# A job script may source these two kinds of file, and the job does not need them.
ACTIVATION_FILE = regex(r"(\b(de)?activate|/(conda|mamba|virtualenvwrapper)\.sh)$")
STARTUP_FILE = regex(r"/\.(bash)?(rc|_?profile)$|^/etc/(profile|bash)|/init/(ba)?sh$")
ASSIGNMENT = regex(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

# These take options, and then a command.
_PREFIXES = {
    *("command", "env", "exec", "nice", "ionice", "nohup", "setsid", "stdbuf", "taskset"),
    *("numactl", "time", "timeout"),
    *("mpiexec", "mpirun", "mpiexec.hydra", "srun", "horovodrun", "xvfb-run", "nsys"),
}
# These take options, and then what Python would: a script, or `-m` and a module.
_PYTHON_LAUNCHERS = {
    *("torchrun", "accelerate", "deepspeed", "ipython", "streamlit", "fabric"),
    *("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch"),
    *("coverage", "kernprof", "scalene", "memory_profiler"),
    *("cProfile", "profile", "pdb", "mpi4py", "mpi4py.futures", "debugpy"),
}
_TAKE_ANY_WORD = ("ipython", "streamlit", "fabric", "scalene")
_ADD_ARGUMENTS = ("torch.distributed.launch", "deepspeed")


@frozen
class Invocation:
    words: tuple[str, ...]  # With a GAP wherever a part is computed.
    site: UseSite
    cwd: Path
    need: Necessity = Necessity.CERTAIN
    python_path: str = ""
    stdin: str | None = None
    # Keys and values that it is given apart from its words: variables, and redirected files.
    settings: tuple[tuple[str, str], ...] = ()
    is_fatal: bool = True  # If it fails, so does the job.
    is_checked: bool = True  # False where Python code starts it and ignores how it ends.
    is_first: bool = True  # No program has run before it, which might have made its files.
    follows_redirect: bool = False  # Its shell has written a file that is no log.
    made_folders: frozenset[str] = frozenset()  # The words that its shell has given to `mkdir`.
    depth: int = 0  # How many shell scripts it lies within.
    has_unknown_programs: bool = False  # A module or an environment may have added to its PATH.
    has_unknown_modules: bool = False  # An earlier command may have built or installed some.
    functions: frozenset[str] = frozenset()  # Those that its shell has exported.
    host_folder: str = ""  # The folder outside the project that its shell has changed to.
    has_exact_words: bool = True  # False if a launcher may keep some of them for itself.
    may_get_more: bool = False  # A launcher may add arguments.

    @property
    def need_to_succeed(self) -> Necessity:
        is_sure = self.is_checked and not self.has_unknown_modules
        return self.need if is_sure else min(self.need, Necessity.MAYBE)

    def place_of(self, text: str) -> Path | None:
        return place_of(text, self.cwd)


def is_optional_setup(name: str) -> bool:
    return bool(ACTIVATION_FILE.search(name) or STARTUP_FILE.search(name))


def place_of(text: str, cwd: Path) -> Path | None:
    """Returns None for a path that is computed, or is the host's."""
    if not text or GAP in text or "\0" in text or text.startswith(("/", "~")):
        return None
    return Path(os.path.normpath(cwd / text.removeprefix(ANCHOR)))


@frozen
class Script:
    file: Path


@frozen
class MainModule:
    """After `python -m`."""

    name: str


@frozen
class InlineCode:
    """After `python -c`, behind a console script, or in a notebook's cells."""

    source: bytes
    file: Path  # Where its problems are said to be. Only a notebook's exists.


@frozen
class PythonProgram:
    code: Script | MainModule | InlineCode
    site: UseSite
    need: Necessity
    cwd: Path
    own_folder: Path | None  # What Python itself puts first in `sys.path`.
    python_path: tuple[Path, ...]
    arguments: tuple[str, ...] | None = None  # Its `sys.argv[1:]`. None is unknown.
    may_get_more: bool = False  # As in `Invocation`, and so are the rest.
    is_fatal: bool = False
    is_first: bool = False
    made_folders: frozenset[str] = frozenset()


def start_program(walk: Walk, program: PythonProgram) -> None:
    match program.code:
        case Script(file):
            _add_main(walk, program, Unit(GraphNode.file(file), file, file.read_bytes(), Facts()))
        case InlineCode(source, file):
            # Two lines after `-c` have one name, and must not be taken for each other.
            twins = [u for u in walk.units.values() if u.file == file and u.source != source]
            count = f" ({len(twins) + 1})" if twins else ""
            node = GraphNode.file(file) if file.is_file() else GraphNode("code", file.name + count)
            _add_main(walk, program, Unit(node, file, source, Facts(), kind="inline"))
        case MainModule(name):
            _start_module(walk, program, name)


def _start_module(walk: Walk, program: PythonProgram, name: str) -> None:
    finder, node = walk.workspace.finder, GraphNode("code", f"python -m {name}")
    module = finder.find(name)
    if module and module.folders and module.kind != "installed":
        module = finder.find(name := f"{name}.__main__")
    walk.starts[node] = max(program.need, walk.starts.get(node, Necessity.NEVER))
    walk.findings.link(program.site, node, "runs it")
    site = program.site._replace(node=node)
    if not (module and module.file and module.kind == "source"):
        walk.require(name, site, f"imports {name}")
        return
    if module.package:
        walk.require(module.package, site, f"imports {module.package}")
    unit = Unit(GraphNode.file(module.file), module.file, module.file.read_bytes(), Facts(), module)
    _add_main(walk, program, unit)


def _add_main(walk: Walk, program: PythonProgram, unit: Unit) -> None:
    walk.starts[unit.node] = max(program.need, walk.starts.get(unit.node, Necessity.NEVER))
    walk.findings.link(program.site, unit.node, "runs it")
    if unit.node in walk.units:
        return
    unit.kind = "inline" if unit.kind == "inline" else "main"
    try:
        unit.facts = walk.workspace.parser.facts(unit.source, is_main=True)
    except SyntaxError as error:
        unit.error = error
    walk.add_unit(unit)


def inner_command(words: Sequence[str], is_program: Callable[[str], bool]) -> tuple[str, ...]:
    """What a launcher starts: the first word that can be run. So no table of options is needed."""
    name = os.path.basename(words[0])
    for index, word in enumerate(words[1:], 1):
        rest = tuple(words[index:])
        if name in _PYTHON_LAUNCHERS:
            if word in ("-m", "--module"):
                start = next((i for i, w in enumerate(rest) if _is_module_name(w)), len(rest))
                return ("python", "-m", *rest[start:])
            if word.endswith(".py") and not word.startswith("-"):
                return ("python", *rest)
        elif name in _PREFIXES and not word.startswith("-"):
            is_value = words[index - 1] in ("-u", "-p", "-J", "-A", "-x", "-v", "-C")
            if not is_value and ((name == "env" and ASSIGNMENT.match(word)) or is_program(word)):
                return rest
    return ()


def is_launcher(name: str) -> bool:
    return name in _PREFIXES or name in _PYTHON_LAUNCHERS


def _is_module_name(word: str) -> bool:
    return all(map(str.isidentifier, word.split(".")))


def is_forced(words: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-[a-zA-Z]*f[a-zA-Z]*|--force", word) for word in words)


def started_by(start: Invocation, launcher: Sequence[str], inner: tuple[str, ...]) -> Invocation:
    """The launcher may have been told to change the folder first."""
    folder = start.place_of(env_runners.folder_option(launcher)) or start.cwd
    name = os.path.basename(launcher[0])
    return replace(
        start,
        words=inner,
        settings=(),
        cwd=folder if folder.is_dir() else start.cwd,
        # MPI's launchers take the words after a `:` as another program.
        has_exact_words=start.has_exact_words and name not in _TAKE_ANY_WORD and ":" not in inner,
        may_get_more=start.may_get_more or name in _ADD_ARGUMENTS,
    )


def python_call(words: tuple[str, ...]) -> tuple[str, str, tuple[str, ...]]:
    """The mode ("m", "c", or "" for a script), what it runs, and the arguments of that."""
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        option = re.fullmatch(r"-[a-zA-Z]*?([mcWX])(.*)", rest.pop(0), re.DOTALL)
        value = option[2] or (rest.pop(0) if rest else "") if option else ""
        if option and option[1] in "mc":
            return option[1], value, tuple(rest)
    return "", rest[0] if rest else "", tuple(rest[1:])


def keyed(words: Sequence[str]) -> Iterator[tuple[str, str]]:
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
