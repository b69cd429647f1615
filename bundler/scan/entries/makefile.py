"""The shell lines that `make` may run. The text is read, since even `make -n` runs programs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from bundle_runner.lazy import regex
from bundler.config.files import read_text
from bundler.scan.entries.programs import ANCHOR, READ, Invocation
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP

_NAMES = ("GNUmakefile", "makefile", "Makefile")
_FOLDER_OPTIONS, _FILE_OPTIONS = ("-C", "--directory"), ("-f", "--file", "--makefile")
_ASSIGNMENT = regex(r"(?:export\s+)?([\w.-]+)\s*([:?+]*)=\s*(.*)")
# It does not match `goal: NAME = 1`, which sets a variable.
_RULE = regex(r"([^:]+)::?(?!:|\s*[\w.-]+\s*[:?+]*=)([^;]*)(?:;(.*))?")
_REFERENCE = regex(r"\$(?:\(([^()]*)\)|\{([^{}]*)\}|([^({]))")
_UNKNOWN = "${UNKNOWN}"  # The shell's reader takes it for a computed part.
_DOLLAR = "\4"  # Stands for `$$` until all else is expanded.
_COMPILED = ("c", "cc", "cpp", "cu", "f", "F", "f90", "F90")
_DEEPEST = 8
_LONGEST_LINE = 1 << 16


@dataclass
class _Rule:
    prerequisites: list[str]
    recipe: list[tuple[int, str]] = field(default_factory=list)  # With each line's number.


@dataclass
class Makefile:
    """Functions, includes and pattern recipes are not followed. Both branches of `if` are read."""

    file: Path
    start: Invocation  # In the folder that make works in.
    goals: list[str]
    variables: dict[str, str]
    rules: dict[str, list[_Rule]] = field(default_factory=dict)

    @classmethod
    def of(cls, start: Invocation) -> Makefile | None:
        """The one that this call of `make` reads, if the project has it."""
        options, goals, given = _arguments(start.words[1:])
        folder = start.place_of(next(filter(None, map(options.get, _FOLDER_OPTIONS)), "."))
        if folder is None:
            return None
        start = replace(start, cwd=folder, need=min(start.need, Necessity.MAYBE), settings=())
        names = [options[option] for option in _FILE_OPTIONS if option in options] or _NAMES
        files = filter(None, map(start.place_of, names))
        file = next(filter(os.path.isfile, files), None)
        if file is None:
            return None
        makefile = cls(
            file,
            start,
            goals,
            {"MAKE": "make", "RM": "rm -f", "CURDIR": ANCHOR + str(folder), **given},
        )
        makefile._read(frozenset(given))
        return makefile

    @cached_property
    def targets(self) -> list[str]:
        """The goals, and all that they depend on."""
        default = self.variables.get(".DEFAULT_GOAL", "").split()
        default = default or [name for name in self.rules if name[0] != "." and "%" not in name][:1]
        targets = list(self.goals or default)
        seen = set(targets)
        for target in targets:
            targets += [name for name in self._prerequisites(target) if name not in seen]
            seen.update(self._prerequisites(target))
        return targets

    def made_files(self) -> Iterator[Path]:
        """Those that it makes from others, so that a copy of them could be stale."""
        for target in self.targets:
            file = self.start.place_of(target)
            if file and not os.path.isdir(file) and self._is_made(target):
                yield file

    def _is_made(self, target: str) -> bool:
        if _has_recipe(self.rules.get(target, ())):
            return bool(self._prerequisites(target))
        for pattern, source in self._patterns:
            stem = re.fullmatch("(.+)".join(map(re.escape, pattern.split("%", 1))), target)
            if stem and os.path.isfile(self.start.cwd / source.replace("%", stem[1])):
                return True
        return False

    @cached_property
    def _patterns(self) -> list[tuple[str, str]]:
        """Of each pattern rule, its target and its first prerequisite."""
        own = (name for name, rules in self.rules.items() if "%" in name and _has_recipe(rules))
        pairs = [(name, source) for name in own for source in self._prerequisites(name)[:1]]
        return pairs + [("%.o", f"%.{suffix}") for suffix in _COMPILED]

    def steps(self) -> Iterator[tuple[str, Invocation]]:
        """Each line of the targets' recipes. None is sure to run."""
        node = GraphNode.file(self.file)
        sources = tuple((READ, target) for target in self.targets if target not in self.rules)
        yield "", replace(self.start, site=UseSite(node, self.file), settings=sources)
        for target in self.targets:
            needed = self._prerequisites(target)
            automatic = {"@": target, "<": "".join(needed[:1]), "^": " ".join(needed)}
            for number, line in (
                each for rule in self.rules.get(target, ()) for each in rule.recipe
            ):
                text = self._expanded(line, automatic).lstrip("@-+ \t").replace(GAP, _UNKNOWN)
                yield text, replace(self.start, site=UseSite(node, self.file, number))

    def _prerequisites(self, target: str) -> list[str]:
        rules = self.rules.get(target, ())
        return list(dict.fromkeys(name for rule in rules for name in rule.prerequisites))

    def _read(self, overridden: frozenset[str]) -> None:
        rule = _Rule([])
        for number, line in _joined_lines(read_text(self.file, is_strict=False)):
            text = line.partition("#")[0].strip()
            if line.startswith("\t"):
                rule.recipe.append((number, line))
            elif assignment := _ASSIGNMENT.fullmatch(text):
                name, operator, value = assignment.groups()
                before = self.variables.get(name)
                if name not in overridden and not (operator == "?" and before is not None):
                    value = self._expanded(value, {}) if ":" in operator else value
                    self.variables[name] = (
                        f"{before} {value}" if operator == "+" and before else value
                    )
            elif header := _RULE.fullmatch(self._expanded(text, {})):
                rule = _Rule(header[2].replace("|", " ").split(), [(number, header[3] or "")])
                for target in header[1].split():
                    self.rules.setdefault(target, []).append(rule)

    def _expanded(self, text: str, automatic: dict[str, str]) -> str:
        known = {**self.variables, **automatic, "$": _DOLLAR}
        room = 0

        def value_of(reference: re.Match[str]) -> str:
            nonlocal room
            value = known.get("".join(reference.groups("")), GAP)
            room -= len(value)
            return value if room > 0 else GAP

        for _ in range(_DEEPEST):
            room = _LONGEST_LINE
            text = _REFERENCE.sub(value_of, text)[:_LONGEST_LINE]
        return text.replace(_DOLLAR, "$")


def _has_recipe(rules: Iterable[_Rule]) -> bool:
    return any(line for rule in rules for _, line in rule.recipe)


def _arguments(words: Sequence[str]) -> tuple[dict[str, str], list[str], dict[str, str]]:
    """The options that say where the file is, the goals, and the variables."""
    options, goals, variables = {}, [], {}
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        if name in (*_FOLDER_OPTIONS, *_FILE_OPTIONS):
            options[name] = value if equals else next(rest, "")
        elif word.startswith(("-C", "-f")):
            options[word[:2]] = word[2:]
        elif equals and not word.startswith("-"):
            variables[name] = value
        elif not (word.startswith("-") or word.isdecimal()):  # The second: as in `-j 4`.
            goals.append(word)
    return options, goals, variables


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    number = 1
    for line in re.split(r"(?<!\\)\n", text):
        yield number, line.replace("\\\n", " ")
        number += line.count("\n") + 1
