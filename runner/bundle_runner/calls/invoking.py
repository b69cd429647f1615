"""Inside the venv: loads a function and its arguments, and calls it."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import os
from typing import Any

from bundle_runner.calls import ray_driver
from bundle_runner.calls.child_processes import Place, load
from bundle_runner.context import RELOCATIONS_VARIABLE
from bundle_runner.relocation import relocate_value
from bundle_runner.run import Run

Arguments = dict[Any, object]  # By position or by keyword.


def entry_function(run: Run) -> Any:
    entry = run.manifest.entry
    # Loading this also gives globals the values that they had on the laptop.
    pickled = load(run.spec.function) if run.spec.function else None
    if entry.kind == "pickled":
        return pickled
    return imported(
        entry.module, entry.qualname, entry.kind == "method" and not run.spec.import_only
    )


def imported(module: str, qualname: str, on_instance: bool) -> Any:
    *path, name = qualname.split(".")
    owner: Any = functools.reduce(getattr, path, importlib.import_module(module))
    return getattr(owner() if on_instance else owner, name)


def stored_arguments(run: Run) -> Arguments:
    return {key: value for path in run.spec.arguments for key, value in load(path).items()}


def entry_pickles(run: Run) -> tuple[list[Place], list[Place]]:
    """Those of the function, and those of its arguments."""
    functions = [(run.spec.function, 0)] if run.spec.function else []
    return functions, [(path, 0) for path in run.spec.arguments]


def invoke(function: Any, arguments: Arguments) -> object:
    if paths := _relocations():
        arguments = relocate_value(arguments, paths)
    positional = [arguments[index] for index in range(len(arguments)) if index in arguments]
    named = {name: value for name, value in arguments.items() if isinstance(name, str)}
    value = ray_driver.callable_form(function)(*positional, **named)
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    return list(value) if inspect.isgenerator(value) else value


@functools.cache
def _relocations() -> dict[str, str]:
    return dict(json.loads(os.environ.get(RELOCATIONS_VARIABLE, "{}")))


def call_on_each(function: Any, rows: list[tuple[object, ...]]) -> list[Any]:
    return [invoke(function, dict(enumerate(row))) for row in rows]
