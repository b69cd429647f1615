"""Finds what this process has, and a job would lack or get wrong."""

from __future__ import annotations

import inspect
import math
import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.revive import code_objects
from bundle_runner.supervision.stopping import parse_clock
from bundle_runner.values.classes import functions_behind
from bundle_runner.wrappers.random_generators import find_generators, is_random_generator
from bundler.scan.findings import Site
from bundler.serialize import Arguments
from bundler.serialize.code import Sources
from bundler.serialize.code_uses import names_in_use, names_reseeded
from bundler.serialize.needs import Caution, Needs

_REFLECTION = {"globals", "__subclasses__"}


def refuse_copied_generators(needs: Needs, function: Any, shared: Arguments) -> None:
    """Each job of a map would draw the same numbers from its own copy of a generator."""
    used = names_in_use(needs.functions, function)
    labels = {k: f"the global {k!r}" for k, v in needs.global_values if is_random_generator(v)}
    labels |= {str(k): f"the argument {k!r}" for k, v in shared.items() if is_random_generator(v)}
    for path in find_generators(function, list(shared.values())):
        # A library's object may hold one for its own use, as a fitted model does.
        last = re.search(r"(\w+)(\[[^]]*\])*`$", path)
        if last and last[1] != "items" and last[1] in used:
            labels.setdefault(last[1], repr(last[1]))
    reseeded = names_reseeded(needs.functions)
    for name, label in labels.items():
        if name not in reseeded:
            raise copied_generator(label)


def copied_generator(label: str) -> BundleError:
    return BundleError(
        f"{label} is a random generator, so every job would draw the same numbers from it",
        "make one in the function, seeded from an argument: np.random.default_rng(i)",
    )


def refuse_edited_modules(used: Mapping[CodeType, ModuleType], sources: Sources) -> None:
    """The job imports each file as it is now, and this process runs it as it was."""
    for code, module in used.items():
        # Other loaders, such as pytest's, change the code that they import.
        is_as_written = type(getattr(module, "__loader__", None)) is SourceFileLoader
        file = code.co_filename
        if not (is_as_written and file == module.__file__ and os.path.isfile(file)):
            continue
        source = sources.open_current(file)
        differs = source and not source.has_code_like(code) and code in _code_of(module)
        # A decorator may have rewritten the code of a file that nobody has edited.
        if differs and os.stat(file).st_ctime > time.time() - _age_of_this_process():
            raise BundleError(
                f"{os.path.relpath(file)} has changed since it was imported, "
                f"so the job would run another {code.co_name} than this process does",
                f"call importlib.reload({module.__name__}), or start Python again",
            )


def _code_of(module: ModuleType) -> Iterator[CodeType]:
    """What the module holds now. After a reload, code from before it travels by value."""
    values = list(vars(module).values())
    values += [v for each in values if isinstance(each, type) for v in vars(each).values()]
    for value in values:  # The list grows with what each wrapper wraps.
        for function in functions_behind(value):
            yield from (function.__code__, *code_objects(function.__code__))
        inner = inspect.getattr_static(value, "__wrapped__", None)
        if inner is not None and all(inner is not each for each in values):
            values.append(inner)


def _age_of_this_process() -> float:
    """In seconds, rounded up. Without `ps`, any file may have been edited."""
    with suppress(OSError, subprocess.CalledProcessError):
        elapsed = subprocess.check_output(["ps", "-o", "etime=", "-p", str(os.getpid())], text=True)
        return (parse_clock(elapsed.strip()) or 0) + 1
    return math.inf


def lookups_by_text(needs: Needs) -> Iterator[Caution]:
    if not needs.files:
        return
    for name in sorted(_REFLECTION & needs.script_names):
        message = f"the function uses {name}(), which finds only what it names itself"
        yield Site(""), message, "refer to each definition by name, or move them into a module"
    if {"sys", "modules", "getattr"} <= needs.script_names:
        message = "the function looks names up in sys.modules, which has only what it names itself"
        yield Site(""), message, "refer to each definition by name, or move them into a module"
