"""What pickling a call has shown that the job will need."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from bundle_runner import revive
from bundle_runner.errors import BundleError
from bundle_runner.values.names import submodules
from bundle_runner.values.steps import Step
from bundler.scan.findings import Site
from bundler.scan.workspace import Workspace
from bundler.serialize.bindings import Binding
from bundler.serialize.callers_code import CallersCode, callers_code
from bundler.serialize.callers_writes import CallersWrites, objects_along
from bundler.serialize.code import SourceFile, Sources

Caution = tuple[Site, str, str]  # Where, what, and a hint.


class Refusal(BundleError):
    """A reason to send no pickle, which already names what is wrong."""


@dataclass
class Needs:
    """The modules, source files and values that one pickle refers to."""

    workspace: Workspace
    sources: Sources
    why: str = ""  # The reason that is shown for each module.
    is_trial: bool = False  # The pickle is made only to see whether it can be.
    modules: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # Classes and functions that are named.
    globals: set[str] = field(default_factory=set)  # What closures read of importable modules.
    files: dict[Path, SourceFile] = field(default_factory=dict)
    script_names: set[str] = field(default_factory=set)  # All that the script's code mentions.
    functions: list[FunctionType] = field(default_factory=list)  # The user's functions in reach.
    project_code: dict[CodeType, ModuleType] = field(default_factory=dict)  # The job imports it.
    has_generator: bool = False  # A random generator is among the values.
    array_count: int = 0  # The number of NumPy arrays in the pickle.
    # What shares its memory: arrays by their ids, and torch's storages by their handles.
    views: dict[int, Step] = field(default_factory=dict)
    # By id, with its module and name: each container in reach that the job's import makes too.
    containers: dict[int, tuple[str, str, Any]] = field(default_factory=dict)
    changed_ids: list[int] = field(default_factory=list)  # The id of each value that is sent.
    given: list[object] = field(default_factory=list)  # Arguments in the function's own pickle.
    sent_before: set[int] = field(default_factory=set)  # The ids of globals that were sent earlier.
    bytecode: list[str] = field(default_factory=list)  # What had no source.
    values: list[tuple[str, object]] = field(default_factory=list)  # Globals and cells, by label.
    global_values: list[tuple[str, object]] = field(default_factory=list)  # By name.
    is_sent: dict[str, bool] = field(default_factory=dict)  # For each global, by its full name.
    # Project code that the job will import, with the attribute names that may be looked up on it.
    imported: list[tuple[object, set[str]]] = field(default_factory=list)
    bindings: dict[str, Binding] = field(default_factory=dict)  # By their full names.
    jobs: list[object] = field(default_factory=list)  # Those that stand for their results.
    class_ids: list[str] = field(default_factory=list)  # Of those that the job cannot import.
    cautions: list[Caution] = field(default_factory=list)

    @cached_property
    def script_writes(self) -> ScriptWrites:
        return ScriptWrites(self.sources)

    @cached_property
    def callers_code(self) -> CallersCode:
        return callers_code(self.sources)

    @cached_property
    def callers_writes(self) -> CallersWrites:
        return CallersWrites(self.callers_code)

    def is_script(self, module: str | None) -> bool:
        """Whether the job cannot import this module."""
        if module in ("__main__", "__mp_main__"):
            return True
        is_source = str(getattr(sys.modules.get(module or ""), "__file__", "")).endswith(".py")
        return is_source and self.workspace.finder.find(module or "") is None

    def is_project(self, module: ModuleType | None) -> bool:
        found = self.workspace.finder.find(module.__name__) if module else None
        return found is not None and found.kind == "source"

    def source_of(self, module: ModuleType) -> SourceFile | None:
        return self.sources.open(getattr(module, "__file__", None) or "")

    def watch(self, owner: str, namespace: Mapping[str, object], name: str) -> None:
        self.bindings[f"{owner}.{name}"] = Binding(namespace, name)

    def portable(self, name: str, value: object, what: str = "global") -> object:
        """The value of a global or of a class's attribute, in the form that the job should get."""
        self.values.append((f"the {what} {name!r}", value))
        self.global_values.append((name, value))
        if type(value) is str and (place := self.project_place(value)):
            return Step.of(str, Step.of(revive.project_path, place))
        return value

    def import_module(self, module: ModuleType, attributes: set[str]) -> Step:
        name, inner = submodules(module, attributes)
        for each in (name, *inner):
            self.modules.setdefault(each, self.why)
        self.imported.append((module, attributes))
        return Step.of(revive.import_modules, name, inner)

    def project_place(self, text: str) -> str | None:
        """An absolute path into the project means the same file in the job's copy of it."""
        project = self.workspace.project
        if project.root != Path("/") and Path(text).is_relative_to(project.root):
            return os.path.relpath(text, project.cwd)
        return None

    def include(self, source: SourceFile) -> str:
        self.files[source.file] = source
        return os.path.relpath(source.file, self.workspace.project.cwd)


class ScriptWrites:
    """By the objects' identity, so that no alias hides a change."""

    def __init__(self, sources: Sources) -> None:
        self._namespace = vars(sys.modules["__main__"])
        self._files = sources.of_script(self._namespace)
        self._assigned: dict[int, set[str]] = {}
        self._changed: set[int] = set()
        for source in self._files:
            for write in source.writes:
                along = list(objects_along(self._namespace, source, write.path))
                self._changed.update(map(id, along))
                if len(along) < len(write.path):
                    continue
                if write.attribute:
                    self._assigned.setdefault(id(along[-1]), set()).add(write.attribute)

    def assigned(self, owner: object) -> set[str]:
        """The attributes of a module, a class or a function that the script assigns."""
        return self._assigned.get(id(owner), set())

    def changes(self, value: object) -> bool:
        return id(value) in self._changed
