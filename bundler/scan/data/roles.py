"""What the project's code does with a value, followed through all the files that it passes."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from bundler.scan.source.flows import ARGV, Flows, Role
from bundler.scan.source.parser import Parser
from bundler.scan.units import Unit

# Names such as `path` and `value` connect all of a large project, and then say nothing.
_MOST_STEPS = 60
_MOST_FILES = 30

Start = tuple[Path | None, str]  # A node of `Flows`, with its file if it is local to that.


class Roles:
    """A file's flows are read only once a value may reach it, which few do."""

    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self._units: dict[Path, list[Unit]] = {}
        self._flows: dict[Path, list[Flows]] = {}
        self._users: dict[str, list[Path]] = {}
        self._known: dict[tuple[Start, ...], frozenset[Role]] = {}

    def add(self, units: Iterable[Unit]) -> None:
        for unit in units:
            if all(unit.source != known.source for known in self._units.get(unit.file, ())):
                self._units.setdefault(unit.file, []).append(unit)
                self._flows.pop(unit.file, None)
                self._users.clear()
                self._known.clear()

    def of_expression(self, file: Path, node: str) -> frozenset[Role]:
        return self._reached((file if node.startswith("@") else None, node))

    def of_setting(self, key: str, is_argument: bool) -> frozenset[Role]:
        """The roles of an option, a variable or a config's key. A bare word is in `sys.argv`."""
        name = key.rpartition(".")[2]
        is_named = name and (self._users_of(name) or self._users_of(name.replace("_", "-")))
        if is_argument and not is_named:
            return self._reached((None, ARGV))
        return self._reached((None, name), (None, f"#{name}")) if name else frozenset()

    def _reached(self, *starts: Start) -> frozenset[Role]:
        if starts not in self._known:
            roles: set[Role] = set()
            seen, pending = set(starts), deque(starts)
            files = {file for file, _ in starts if file}
            while pending and "read" not in roles and len(seen) - len(pending) < _MOST_STEPS:
                own_roles, following = self._step(*pending.popleft(), files)
                roles |= own_roles
                pending += sorted(following - seen, key=str)
                seen |= following
            if pending:  # The search was cut short, so the value may go anywhere.
                roles.add("pass")
            self._known[starts] = frozenset(roles)
        return self._known[starts]

    def _step(self, home: Path | None, node: str, files: set[Path]) -> tuple[set[Role], set[Start]]:
        """Follows the value one step, and adds to `files` those that it may enter."""
        roles: set[Role] = set()
        following: set[Start] = set()
        library_roles: set[Role] = set()
        function, _, slot = node.removesuffix("()").partition("#")
        is_defined = False
        users = [home] if home else self._users_of(function or slot)
        if len(files.union(users)) > _MOST_FILES:
            users = [file for file in users if file in files or self._defines(file, function, node)]
            users = users[:_MOST_FILES]
        files.update(users)
        for file in users:
            for flows in self._flows_of(file):
                roles |= flows.roles.get(node, set())
                targets = flows.edges.get(node, ())
                following |= {(file if each[:1] == "@" else None, each) for each in targets}
                library_roles.update(filter(None, [flows.library_roles.get(node)]))
                is_defined |= function in flows.defined and bool(targets)
        if library_roles and not is_defined:
            roles |= library_roles
            if not slot.isdigit():  # A keyword may become an attribute, as in a dataclass.
                following.add((None, slot))
        return roles, following

    def _defines(self, file: Path, function: str, node: str) -> bool:
        """Whether the file defines the function that the node is an argument of."""
        headers = [f"{kind} {function}(".encode(errors="replace") for kind in ("def", "class")]
        sources = (unit.source for unit in self._units.get(file, ()))
        return "#" in node and any(header in source for source in sources for header in headers)

    def _users_of(self, name: str) -> list[Path]:
        """The files whose text holds the name."""
        if name not in self._users:
            word = name.encode(errors="replace")
            whole = re.compile(re.escape(word) + rb"\b")
            self._users[name] = [
                file
                for file, units in self._units.items()
                for unit in units
                if word in unit.source and whole.search(unit.source)
            ]
        return self._users[name]

    def _flows_of(self, file: Path) -> list[Flows]:
        if file not in self._flows:
            self._flows[file] = list(self._read(self._units.get(file, ())))
        return self._flows[file]

    def _read(self, units: Iterable[Unit]) -> Iterator[Flows]:
        for unit in units:
            with suppress(SyntaxError):  # The walk reports a syntax error.
                yield self._parser.flows(unit.source, unit.facts.aliases)
