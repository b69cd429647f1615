"""What one file says that it needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

from bundler.scan.source.patterns import PathPattern


class Necessity(IntEnum):
    """How sure it is that a missing module would break the call."""

    NEVER = 0  # In a branch that the job does not take.
    OPTIONAL = 1
    MAYBE = 2
    CERTAIN = 3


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


@dataclass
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
    imports_by_name: bool = False  # Through a library, as `logging.config` does.
    makes_names: bool = False  # It may bind names that `bound` lacks.
    changes_folder: bool = False
    depends_on_platform: bool = False  # On another platform, it would take another branch.
