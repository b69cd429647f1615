"""What one file says that it needs, and its outline. Both are plain data, which can be cached."""

from __future__ import annotations

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple

from bundle_runner.formats.manifest import Parameter
from bundle_runner.frozen import frozen
from bundler.scan.source.patterns import PathPattern

_WITHOUT_CHILDREN = {"ctx", "op", "ops", "id", "attr", "arg", "conversion", "kind", "type_comment"}
_PLAIN_TYPES = ("str", "bool", "int", "float", "Path")


class Necessity(IntEnum):
    """How sure it is that a missing module would break the call."""

    NEVER = 0  # In a branch that the job does not take.
    OPTIONAL = 1
    MAYBE = 2
    CERTAIN = 3


# Before Python 3.12, looking up a member of an enum costs as much as a call.
MAYBE, CERTAIN = Necessity.MAYBE, Necessity.CERTAIN


class Import(NamedTuple):
    module: str  # With leading dots if relative.
    names: tuple[str, ...]
    line: int
    owner: str  # The function that holds it, or "" for the module's top level.
    need: Necessity
    why_never: str = ""
    instead_of: tuple[str, ...] = ()  # In `except ImportError`: the modules that were tried.
    is_prefix: bool = False  # `module` is only how the name starts.


Use = Literal[
    "text",  # Any string.
    "path",  # Made by path operations.
    "read",  # Under no `if` or `try`.
    "may read",  # The file may be read or appended to.
    "list",
    "test",  # Only its existence matters.
    "write",
    "mkdir",
    "prepend",  # To `sys.path`.
    "append",  # Likewise.
    "modules",  # A folder whose modules are listed.
    "script",  # A Python file that is run by its path.
]


class PathUse(NamedTuple):
    pattern: PathPattern
    line: int
    use: Use
    is_assigned: bool = False  # Only given a name here; other lines say what is done with it.
    is_base: bool = False  # Assigned, and then made longer.
    key: str = ""  # The variable, parameter or option that it is the value of.
    owner: str = ""  # The function that holds it.
    node: str = ""  # Where its value starts, in the file's `Flows`.


class ProgramStart(NamedTuple):
    """A call that starts a program. Its words have gaps as paths do. One word is a shell line."""

    words: tuple[str, ...]
    line: int
    owner: str
    need: Necessity
    cwd: str
    is_checked: bool  # Its failure raises.


class Mention(NamedTuple):
    text: str
    line: int


@dataclass(repr=False)
class Facts:
    imports: list[Import] = field(default_factory=list)
    paths: list[PathUse] = field(default_factory=list)
    dynamic_imports: list[Mention] = field(default_factory=list)
    dotted_texts: list[Mention] = field(default_factory=list)  # They may be modules' names.
    dynamic_sys_paths: list[Mention] = field(default_factory=list)
    dynamic_code: list[Mention] = field(default_factory=list)  # Calls of `exec`.
    program_starts: list[ProgramStart] = field(default_factory=list)
    variables: list[Mention] = field(default_factory=list)  # Environment variables it reads.
    variables_set: set[str] = field(default_factory=set)
    dotenv_loads: list[Mention] = field(default_factory=list)  # With the file's name, if given.
    metadata_lookups: list[Mention] = field(default_factory=list)
    plugin_groups: list[Mention] = field(default_factory=list)
    # Methods called, engines named and URL schemes: signs of dependencies that no import shows.
    signs: dict[str, int] = field(default_factory=dict)
    calls: dict[str, set[str]] = field(default_factory=dict)  # By owner; those under no `if`.
    aliases: dict[str, str] = field(default_factory=dict)  # What each imported name stands for.
    constants: dict[str, str] = field(default_factory=dict)  # Top-level names that hold a path.
    bound: set[str] = field(default_factory=set)
    patched: set[str] = field(default_factory=set)  # Imported things that it changes: `os.environ`.
    exported: tuple[str, ...] = ()
    probes_by_name: bool = False  # It gives `find_spec` a name that is computed.
    imports_by_name: bool = False  # Through a library, as `logging.config` does.
    makes_names: bool = False  # It may bind names that `bound` lacks.
    changes_folder: bool = False
    reads_computed_path: bool = False  # Under no `if` or `try`.
    depends_on_platform: bool = False  # On another platform, it would take another branch.


class Place(NamedTuple):
    owner: str = ""
    enclosing_class: str = ""
    need: Necessity = Necessity.CERTAIN
    why_never: str = ""
    instead_of: tuple[str, ...] = ()
    is_guarded: bool = False  # An `except` here may deal with a missing file or program.

    def at_most(self, need: Necessity) -> Place:
        owner, enclosing_class, own, why_never, instead_of, is_guarded = self
        if own <= need:
            return self
        return Place(owner, enclosing_class, need, why_never, instead_of, is_guarded)


class Visitor:
    """Calls `on_Name` for an `ast.Name`, and so on. Other nodes have their children visited."""

    # By exact type: `ast.NodeVisitor` looks each method up by name, which doubles the time.
    handlers: ClassVar[dict[type, Callable[[Any, Any], None]]]

    def __init_subclass__(cls) -> None:
        names = [name[3:] for name in dir(cls) if name.startswith("on_")]
        own = {getattr(ast, n): getattr(cls, f"on_{n}") for n in names if hasattr(ast, n)}
        cls.handlers = defaultdict(lambda: cls.visit_children, own)

    def visit(self, node: ast.AST) -> None:
        self.handlers[type(node)](self, node)

    def visit_all(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            self.handlers[type(node)](self, node)

    def visit_children(self, node: Any) -> None:
        for name in _child_fields(node.__class__):
            child = getattr(node, name, None)
            if type(child) is list:
                self.visit_all(child)
            elif child is not None:
                self.handlers[type(child)](self, child)


@functools.cache
def _child_fields(kind: type) -> tuple[str, ...]:
    return tuple(name for name in getattr(kind, "_fields", ()) if name not in _WITHOUT_CHILDREN)


class Effect(IntEnum):
    """What running a statement may do, beyond binding its names."""

    UNREACHED = -1  # It does not run on import.
    NONE = 0
    SUBCLASSES = 1  # A base class may keep a register of them.
    CALLS = 2  # It may change the things that it reads.
    ANY = 3


@frozen
class Statement:
    lines: range
    binds: frozenset[str]
    reads: frozenset[str]
    effect: Effect
    aliases: dict[str, str]  # Of an `import a, b`, by the name bound.
    is_marked: bool  # For the linter, as people do with an import made for its effect.


@frozen
class Definition:
    lines: range
    reads: frozenset[str]
    parameters: tuple[Parameter, ...] | None  # None for a class.
    signature: str
    decorators: tuple[str, ...]
    is_decorated: bool  # By something that may change its parameters.
    has_bases: bool
    options: tuple[tuple[str, str], ...]  # A decorator's dotted name, and one of its keywords.


@frozen
class Outline:
    statements: tuple[Statement, ...]
    definitions: dict[str, Definition]  # By qualified name.
    undefined: tuple[tuple[int, str], ...]  # Lines and names that nothing binds.


def annotated(
    name: str, kind: Any, required: bool, annotation: str, default_type: Any
) -> Parameter:
    """With the annotation's type, if it is a single plain one, with or without None.

    `default_type` is the name of the default's class, if that is known.
    """
    bare = re.sub(r"""['"\s]|\b(typing|t|pathlib(\._local)?)\.""", "", annotation)
    bare = re.sub(r"^Annotated\[(\w+(?:\[.*?\])?(?:\|\w+)*),.*\]$", r"\1", bare)
    bare = re.sub(r"^Optional\[(.*)\]$", r"\1|None", bare)
    members = set(re.split(r"[|,]", re.sub(r"^Union\[(.*)\]$", r"\1", bare)))
    plain: Any = next((each for each in _PLAIN_TYPES if members - {"None"} == {each}), None)
    takes_none = bool(plain) and (default_type == "NoneType" or "None" in members)
    uses_default = not annotation and default_type in ("str", "bool", "float")
    return Parameter(
        name, kind, required, plain, takes_none, default_type if uses_default else None
    )
