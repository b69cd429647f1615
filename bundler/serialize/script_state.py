"""Warns of what a script has set up, and the job will lack since the script does not run there."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

from bundle_runner.lazy import regex
from bundle_runner.wrappers.random_generators import is_random_generator
from bundler.scan.findings import Site
from bundler.serialize.code import SourceFile
from bundler.serialize.needs import Caution, Needs
from bundler.serialize.statements import in_scope, writes_in

_SETS_STATE = regex(r"seed|onfig|^set_|^use$|^add_\w+er$|^add_constructor|^register|filter")
_REFLECTION = {"globals", "__subclasses__"}


def copied_generators(needs: Needs) -> Iterator[Caution]:
    for name, value in needs.global_values:
        if is_random_generator(value):
            message = (
                f"the global {name!r} is a random generator, "
                "so every job draws the same numbers from it"
            )
            yield Site(""), message, "make one in the function, seeded from an argument"


def edited_since_import(needs: Needs, module: ModuleType, code: CodeType) -> Iterator[Caution]:
    """Other loaders, such as pytest's, change the code that they import."""
    is_as_written = type(getattr(module, "__loader__", None)) is SourceFileLoader
    if is_as_written and code.co_filename == module.__file__ and needs.is_project(module):
        source = needs.source_of(module)
        if source and not source.has_code_like(code):
            message = "has changed since it was imported, and the job runs the file as it is now"
            yield Site("", source.file), message, "reload the module, to run the same code here"


def lost_script_state(needs: Needs) -> Iterator[Caution]:
    if not needs.files:
        return
    for name in sorted(_REFLECTION & needs.script_names):
        message = f"the function uses {name}(), which finds only what it names itself"
        yield Site(""), message, "refer to each definition by name, or move them into a module"
    if {"sys", "modules", "getattr"} <= needs.script_names:
        message = "the function looks names up in sys.modules, which has only what it names itself"
        yield Site(""), message, "refer to each definition by name, or move them into a module"
    cells = needs.sources.of_script({})
    for source in {source.file: source for source in (*needs.files.values(), *cells)}.values():
        for statement in in_scope(source.tree.body):
            if statement.lineno not in source.used and (what := _lost(needs, source, statement)):
                message = f"{what[0]} at the top level, which does not run in the job"
                yield Site("", source.file, statement.lineno), message, what[1]


def _lost(needs: Needs, source: SourceFile, statement: ast.stmt) -> tuple[str, str] | None:
    """What it does, and a hint."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        name = ast.unparse(statement.value.func)
        first, last = name.partition(".")[0], name.rpartition(".")[2]
        affects_function = first in needs.script_names or (first == last and "seed" in last)
        if affects_function and _SETS_STATE.search(last):
            return f"calls {name}()", "call it in the function"
    targets = (each for each in getattr(statement, "targets", ()) if not isinstance(each, ast.Name))
    for write in (write for target in targets for write in writes_in(target)):
        module = next(needs.script_writes.objects_along(source, write.path), None)
        if isinstance(module, ModuleType) and not needs.is_project(module):
            path = (*write.path, write.attribute) if write.attribute else write.path
            # Nearly every function uses `os` or `sys` for something else.
            used = path[: 2 if module.__name__ in ("os", "sys") else 1]
            is_variable = path[1:2] == ("environ",)  # Variables travel with the job.
            if needs.script_names.issuperset(used) and not is_variable:
                return f"changes {'.'.join(path)}", "change it in the function"
    return None
