"""What the mere text of a job's code and shell scripts suggests that it may do."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from bundler.scan.entries.programs import MainModule, PythonProgram
from bundler.scan.processes import Processes

Commands = Sequence[Sequence[str]]

_LARGEST_SCRIPT = 1 << 20
_TIMES_IN_PYTHON = re.compile(rb"t_?[mc]time")
_TIMES_IN_SHELL = re.compile(rb"t_?[mc]time|ls -\w*t|-[no]t |-newer|-mtime")
_STDIN_IN_PYTHON = re.compile(rb"stdin|input\(|fileinput|open\(0|FileType|click\.File")
_STDIN_IN_SHELL = re.compile(rb"stdin|\b(read|mapfile|readarray)\b|\s-(\s|$)|^python[\d.]*$")
_READ_NO_INPUT = re.compile(
    r"mkdir|rm|cp|mv|ln|ls|touch|chmod|date|hostname|sleep|env|dirname|basename|realpath|git"
    r"|nvidia-smi|module|ml|conda|srun|mpirun|mpiexec|time|timeout|nohup|nice|seq|nproc|uname"
)


def reads_times(processes: Processes, commands: Commands) -> bool:
    """Whether the job seems to ask when a file was changed."""
    in_python = any(_TIMES_IN_PYTHON.search(unit.source) for unit in processes.units)
    return in_python or any(map(_TIMES_IN_SHELL.search, _shell_texts(processes, commands)))


def reads_stdin(processes: Processes, commands: Commands) -> bool:
    resolved = processes.commands
    return bool(commands) and (
        any(not _READ_NO_INPUT.fullmatch(name) for name in resolved.other_programs)
        or bool(resolved.has_binary or resolved.computed or resolved.distributions)
        or any(_STDIN_IN_PYTHON.search(unit.source) for unit in processes.units)
        or any(map(_STDIN_IN_SHELL.search, _shell_texts(processes, commands)))
        or any(_is_installed_module(each, processes) for each in resolved.programs)
    )


def _is_installed_module(program: PythonProgram, processes: Processes) -> bool:
    """Whether the program is a library's module, as in `python -m json.tool`, and so not read."""
    if not isinstance(program.code, MainModule):
        return False
    module = processes.main_walk().workspace.finder.find(program.code.name)
    return not (module and module.travels)


def _shell_texts(processes: Processes, commands: Commands) -> Iterator[bytes]:
    yield from (os.fsencode(" ".join(words)) for words in commands)
    for file in processes.commands.files:
        if file.suffix != ".ipynb" and file.stat().st_size < _LARGEST_SCRIPT:
            yield file.read_bytes()
