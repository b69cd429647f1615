"""Programs that only start another one, and where on their command lines that one stands."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

PYTHON = re.compile(r"python(3(\.\d+)?)?")
SHELLS = ("bash", "sh", "dash", "zsh")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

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
