"""What an evaluation is given, and what it finds. Both are plain data, which can be cached."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from bundle_runner.frozen import frozen


class Source(NamedTuple):
    file: str
    text: bytes
    package: str


class Where(NamedTuple):
    file: str
    line: int


@frozen
class Program:
    """One Python process of a job."""

    modules: Mapping[str, Source]  # The project's. A script is `__main__`.
    cwd: str
    words: tuple[str, ...] | None = None  # `sys.argv[1:]`, with a GAP for what a shell fills in.
    may_get_more: bool = False  # A launcher or a later ship may add arguments.
    is_first: bool = True  # No earlier step of the job may have made a file.
    # If the entry is a function: its module and its name, and each call's arguments.
    function: tuple[str, str] = ("", "")
    calls: tuple[Mapping[int | str, Any], ...] = ()
    has_own_state: bool = False  # It is a bound method, a partial or a callable object.
    other_functions: tuple[str, ...] = ()  # The job may call these. Each is module.qualname.
    fragments: tuple[Source, ...] = ()  # The parts of a script or a notebook that those use.
    live_globals: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By module.


class Surroundings(Protocol):
    """All that an evaluation may ask of this machine."""

    def variable(self, name: str) -> str | None: ...

    def exists(self, path: str) -> bool: ...

    def text_of(self, path: str) -> str | None: ...

    def compose(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """What `scripts/compose.py` answers."""


class Mistake(NamedTuple):
    """A reason why the program's parser will refuse the command."""

    where: Where
    message: str
    hint: str


class LibraryCall(NamedTuple):
    name: str
    args: tuple[Any, ...]  # Each is a Python value, an `External`, or UNKNOWN.
    keywords: dict[str, Any]
    where: Where
    is_sure: bool  # The job makes this very call, and fails if the call does.


class Target(NamedTuple):
    """A `_target_` that Hydra is asked to instantiate."""

    name: str
    where: Where
    is_sure: bool


@dataclass
class Evaluated:
    mistakes: list[Mistake] = field(default_factory=list)
    absent_files: list[tuple[Where, str]] = field(default_factory=list)  # It is sure to read them.
    downloads: list[LibraryCall] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    failure: str = ""  # An error of ours, which ended the evaluation.

    @property
    def may_refuse(self) -> bool:
        return bool(self.mistakes or self.absent_files or self.targets)
