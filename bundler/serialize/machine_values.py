"""Finds what a statement asks of the machine that runs it, by resolving the names that it reads."""

from __future__ import annotations

import ast
import enum
import sys
from collections.abc import Iterable
from types import ModuleType

from bundler.scan.source.patterns import absolute, dotted
from bundler.serialize.code import SourceFile
from bundler.serialize.needs import Needs
from bundler.serialize.statements import FUNCTIONS, IMPORTS, conditions_of


class Reads(enum.IntEnum):
    """What a value is worked out from. A later one outweighs those before it."""

    NOTHING = 0
    LOCATION = 1  # Where the project and the current folder are.
    HOST = 2  # Its hardware, its variables, or the process itself.
    THIS_RUN = 3  # The command line, the clock or chance, which the job cannot repeat.

    @property
    def is_machine(self) -> bool:
        return self in (Reads.LOCATION, Reads.HOST)


_LOCATION = ("os.getcwd", "os.path.abspath", "os.path.realpath", "pathlib.Path.cwd")
_HOST = (
    *("os.environ", "os.getenv", "os.getpid", "os.getlogin", "os.uname", "os.sched_getaffinity"),
    *("os.path.expanduser", "os.path.expandvars", "pathlib.Path.home", "shutil.which"),
    *("sys.platform", "sys.executable", "sys.prefix", "socket.gethostname", "socket.getfqdn"),
    *("platform", "platformdirs", "tempfile", "getpass", "psutil", "sysconfig", "mpi4py"),
    *("torch.cuda", "torch.accelerator", "torch.distributed", "tensorflow.config"),
    *("jax.devices", "jax.local_devices", "jax.default_backend", "bundler.context"),
)
_THIS_RUN = (
    *("sys.argv", "random", "numpy.random", "secrets", "uuid", "time", "os.urandom"),
    *("datetime.datetime.now", "datetime.datetime.today", "datetime.date.today"),
    *("torch.rand", "torch.randn", "torch.randint", "torch.randperm"),
)
# Of any imported module.
_HOST_FUNCTIONS = ("is_available", "device_count", "cpu_count", "get_context")
_METHODS = {
    **dict.fromkeys(("resolve", "absolute"), Reads.LOCATION),
    **dict.fromkeys(("parse_args", "parse_known_args"), Reads.THIS_RUN),
    "expanduser": Reads.HOST,
}


class MachineReader:
    """Follows globals to their statements, also into the project's other modules."""

    def __init__(self, needs: Needs, follows_calls: bool) -> None:
        self._needs, self._follows_calls = needs, follows_calls
        self._seen: set[tuple[int, str]] = set()

    def of_global(self, module: ModuleType, source: SourceFile, name: str) -> Reads:
        if (id(source), name) in self._seen:
            return Reads.NOTHING
        self._seen.add((id(source), name))
        skipped = IMPORTS if self._follows_calls else (*IMPORTS, *FUNCTIONS)
        bound_by = [each for each in source.bindings.get(name, ()) if not isinstance(each, skipped)]
        # These count too: `if cuda.is_available(): DEVICE = ...`.
        conditions = [test for each in bound_by for test in conditions_of(each, source.tree.body)]
        return self.of_nodes(module, source, [*bound_by, *conditions])

    def of_nodes(self, module: ModuleType, source: SourceFile, nodes: Iterable[ast.AST]) -> Reads:
        return max((self._of(module, source, node) for node in nodes), default=Reads.NOTHING)

    def _of(self, module: ModuleType, source: SourceFile, node: ast.AST) -> Reads:
        inner, own = list(ast.iter_child_nodes(node)), Reads.NOTHING
        match node:
            case ast.Name("__file__"):
                return Reads.LOCATION
            case ast.Name(ctx=ast.Load()) | ast.Attribute() if written := dotted(node, {}):
                root = written.partition(".")[0]
                if root not in source.aliases:
                    return self.of_global(module, source, root)
                meaning = absolute(dotted(node, source.aliases), module.__package__ or "")
                return self._of_import(meaning or "")
            case ast.Call(func=ast.Attribute(attr=method), args=[]):
                own = _METHODS.get(method, Reads.NOTHING)
            case ast.ClassDef() if not self._follows_calls:
                inner = [part for part in inner if not isinstance(part, FUNCTIONS)]
        return max(own, self.of_nodes(module, source, inner))

    def _of_import(self, name: str) -> Reads:
        parts = name.split(".")
        starts = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        for start, attribute in reversed(list(zip(starts, parts[1:], strict=False))):
            module = sys.modules.get(start)
            if module and self._needs.is_project(module):
                source = self._needs.source_of(module)
                if source and attribute in source.aliases:
                    return self._of_alias(module, source, attribute)
                return self.of_global(module, source, attribute) if source else Reads.NOTHING
        if any(start in _THIS_RUN for start in starts):
            return Reads.THIS_RUN
        if parts[-1] in _HOST_FUNCTIONS or any(start in _HOST for start in starts):
            return Reads.HOST
        return Reads.LOCATION if name in _LOCATION else Reads.NOTHING

    def _of_alias(self, module: ModuleType, source: SourceFile, name: str) -> Reads:
        if (id(source), name) in self._seen:
            return Reads.NOTHING
        self._seen.add((id(source), name))
        return self._of(module, source, ast.Name(name, ast.Load()))
