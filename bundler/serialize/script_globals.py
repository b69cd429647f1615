"""Gives a script's globals in the form that the job gets them: as values, or imported again."""

from __future__ import annotations

import keyword
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

from bundle_runner import revive
from bundle_runner.values.classes import is_plain
from bundle_runner.values.code import attributes_named, globals_read
from bundle_runner.values.names import is_loaded
from bundle_runner.values.steps import Step
from bundler.serialize import module_globals
from bundler.serialize.needs import Needs
from bundler.serialize.statements import words_in

Namespace = dict[str, Any]

_LOOK_UP_BY_TEXT = {"eval", "exec", "globals"}
_HOLD_SETTINGS = {("mpmath", "mp"), ("matplotlib", "rcParams")}  # Their values travel as settings.


class ScriptGlobals:
    """Records each global in `needs` as it goes."""

    def __init__(self, needs: Needs, can_be_pickled: Callable[[object], bool]) -> None:
        self._needs, self._can_be_pickled = needs, can_be_pickled

    def values(self, namespace: Namespace, names: Iterable[str], code: CodeType) -> Namespace:
        """Those of `names`, and those that the code's strings may look up."""
        attributes = attributes_named(code)
        self._needs.script_names |= attributes
        possible = self.optional_values(namespace, list(_named_in_strings(code, attributes)))
        return possible | self._values(namespace, names, attributes)

    def optional_values(self, namespace: Namespace, words: list[str]) -> Namespace:
        """A word in a string may not be meant as a name, so none is a reason to refuse."""
        present = (word for word in dict.fromkeys(words) if word in namespace)
        names = [name for name in present if self._can_be_pickled(namespace[name])]
        return self._values(namespace, names, set(words))

    def _values(
        self, namespace: Namespace, names: Iterable[str], attributes: set[str]
    ) -> Namespace:
        needs, module = self._needs, namespace.get("__name__", "__main__")
        values = {}
        for name in names:
            needs.watch(module, namespace, name)
            if name in namespace and name not in ("__builtins__", "__name__"):
                values[name] = self._value(namespace, name, attributes)
                needs.is_sent[f"{module}.{name}"] = self._is_sent(values[name])
        return values

    def _is_sent(self, value: object) -> bool:
        if isinstance(value, Step):
            return value.function not in (revive.imported, revive.import_modules)
        is_code = module_globals.is_definition(value)
        return not is_code or module_globals.is_scripts_code(self._needs, value)

    def _value(self, namespace: Namespace, name: str, attributes: set[str]) -> object:
        needs, value = self._needs, namespace[name]
        if type(value) is getattr(types, "LazyImportType", None):  # As the first use would do.
            value = namespace[name] = value.resolve()
        if isinstance(value, ModuleType) and is_loaded(value):
            return needs.import_module(value, attributes)
        if not module_globals.is_definition(value):
            origin = module_globals.origin_of(namespace, needs.sources.of_script(namespace), name)
            if origin and self._is_imported_again(value, *origin):
                module, original = origin
                needs.modules.setdefault(module.__name__, needs.why)
                needs.names.add(f"{module.__name__}.{original}")
                return Step.of(revive.imported, module.__name__, original)
        return needs.portable(name, value)

    def _is_imported_again(self, value: object, module: ModuleType, name: str) -> bool:
        needs = self._needs
        if needs.is_script(module.__name__):
            return False
        if not needs.is_project(module):
            library = module.__name__.partition(".")[0]
            if (library, name) in _HOLD_SETTINGS:
                return True
            is_changed = (
                needs.script_writes.changes(value) and library not in sys.stdlib_module_names
            )
            is_data = is_plain(value) or type(value) in module_globals.CONTAINERS
            return not ((is_data or is_changed) and self._can_be_pickled(value))
        is_constant = is_plain(value) and not module_globals.is_mutable(value)
        if is_constant and not module_globals.depends_on_machine(needs, module, name):
            return False  # The job can do without the module.
        needs.modules.setdefault(module.__name__, needs.why)
        needs.imported.append((module, {name}))
        return not (
            module_globals.must_be_sent(needs, module, name) and self._can_be_pickled(value)
        )


def names_quoted_in(hints: Iterable[object]) -> list[str]:
    """Of `"Node"`, `list["Node"]` and `Optional["Node"]`, which `get_type_hints` looks up later."""
    names: list[str] = []
    for hint in hints:
        text = hint if isinstance(hint, str) else getattr(hint, "__forward_arg__", None)
        inner = getattr(hint, "__args__", ())
        if isinstance(text, str):
            parts = re.split("['\"]", re.sub(r"Literal\[.*?\]", "Literal", text))
            names += [word for part in parts if not _is_prose(part) for word in words_in(part)]
        elif isinstance(inner, tuple) and not repr(hint).startswith("typing.Literal["):
            names += names_quoted_in(inner)
    return list(dict.fromkeys(names))


def _named_in_strings(code: CodeType, attributes: set[str]) -> Iterator[str]:
    constants = (c for inner in (code, *revive.code_objects(code)) for c in inner.co_consts)
    flat = (c for each in constants for c in (each if type(each) is tuple else [each]))
    text = " ".join(c for c in flat if isinstance(c, str) and not _is_prose(c))
    if _LOOK_UP_BY_TEXT.intersection(globals_read(code)) or {"sys", "modules"} <= attributes:
        yield from words_in(text)
    elif {"query", "eval"} & attributes:  # pandas looks `@name` up among its caller's globals.
        yield from re.findall(r"@(\w+)", text)


def _is_prose(text: str) -> bool:
    """As a docstring is: in code, only a keyword can stand between two names."""
    pairs = re.findall(r"(?=\b([a-z]\w*) +([a-z]\w*))", text, re.IGNORECASE)
    return any(not any(map(keyword.iskeyword, pair)) for pair in pairs)
