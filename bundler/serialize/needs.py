"""What pickling a call has shown that the job will need."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from bundle_runner import revive
from bundler.scan.workspace import Workspace
from bundler.serialize import code as tracing
from bundler.serialize.code import SourceFile, Sources


class Step:
    """A call that loading the pickle makes. Its arguments may be worked out late."""

    def __init__(
        self, function: Callable[..., object], arguments: Callable[[], tuple[Any, ...]]
    ) -> None:
        self.function, self.arguments = function, arguments


_UNBOUND = object()


class Binding:
    """A global or a class's attribute, with the object that it named when it was read."""

    def __init__(self, namespace: Mapping[str, object], name: str) -> None:
        self._namespace, self._name, self.value = namespace, name, namespace.get(name, _UNBOUND)

    def holds(self) -> bool:
        return self._namespace.get(self._name, _UNBOUND) is self.value


@dataclass
class Needs:
    """The modules, source files and values that one pickle refers to."""

    workspace: Workspace
    sources: Sources
    why: str = ""  # The reason that is shown for each module.
    modules: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # Classes and functions that are named.
    globals: set[str] = field(default_factory=set)  # What closures read of importable modules.
    files: dict[Path, SourceFile] = field(default_factory=dict)
    script_names: set[str] = field(default_factory=set)  # All that the script's code mentions.
    bytecode: list[str] = field(default_factory=list)  # What had no source.
    values: list[tuple[str, object]] = field(default_factory=list)  # Globals and cells, by label.
    global_values: list[tuple[str, object]] = field(default_factory=list)  # By name.
    # Project code that the job will import, with the attribute names that may be looked up on it.
    imported: list[tuple[object, set[str]]] = field(default_factory=list)
    bindings: dict[str, Binding] = field(default_factory=dict)  # By their full names.
    jobs: list[object] = field(default_factory=list)  # Those that stand for their results.

    def is_script(self, module: str | None) -> bool:
        """Whether the job cannot import this module."""
        if module in ("__main__", "__mp_main__"):
            return True
        is_source = str(getattr(sys.modules.get(module or ""), "__file__", "")).endswith(".py")
        return is_source and self.workspace.finder.find(module or "") is None

    def globals_for(
        self, namespace: dict[str, Any], names: Iterable[str], code: CodeType
    ) -> dict[str, object]:
        values: dict[str, object] = {}
        self.script_names.update(tracing.attributes_named(code))
        # pandas looks the `@name` in a query up among its caller's globals.
        texts = (c for inner in (code, *revive.code_objects(code)) for c in inner.co_consts)
        queried = re.findall(r"@(\w+)", " ".join(text for text in texts if isinstance(text, str)))
        for name in (*names, *(queried if {"query", "eval"} & self.script_names else ())):
            self.watch(namespace.get("__name__", ""), namespace, name)
            if name in namespace and name not in ("__builtins__", "__name__"):
                values[name] = self.portable(name, namespace[name], code)
        return values

    def watch(self, owner: str, namespace: Mapping[str, object], name: str) -> None:
        self.bindings[f"{owner}.{name}"] = Binding(namespace, name)

    def portable(self, name: str, value: object, code: CodeType | None = None) -> object:
        """A global's value, in the form that the job should get."""
        self.values.append((f"the global {name!r}", value))
        self.global_values.append((name, value))
        if isinstance(value, ModuleType) and code:
            arguments = self.module_arguments(value, tracing.attributes_named(code))
            return Step(revive.import_modules, lambda: arguments)
        if isinstance(value, str) and (place := self.project_place(value)):
            return Step(str, lambda: (Step(revive.project_path, lambda: (place,)),))
        return value

    def module_arguments(
        self, module: ModuleType, attributes: set[str]
    ) -> tuple[str, tuple[str, ...]]:
        names = [module.__name__]
        for name in names:
            inner = (f"{name}.{attribute}" for attribute in sorted(attributes))
            names += [n for n in inner if getattr(sys.modules.get(n), "__name__", None) == n]
        for name in names:
            self.modules.setdefault(name, self.why)
        self.imported.append((module, attributes))
        return names[0], tuple(names[1:])

    def project_place(self, text: str) -> str | None:
        """An absolute path into the project means the same file in the job's copy of it."""
        project = self.workspace.project
        if project.root != Path("/") and Path(text).is_relative_to(project.root):
            return os.path.relpath(text, project.cwd)
        return None

    def include(self, source: SourceFile) -> str:
        self.files[source.file] = source
        return os.path.relpath(source.file, self.workspace.project.cwd)

    def namespace(self, module: str) -> Step:
        return Step(revive.namespace, lambda: (module, self.is_script(module)))
