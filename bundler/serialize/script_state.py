"""Warns of what a script has set up, and the job will lack since the script does not run there."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from bundle_runner.wrappers.random_generators import is_random_generator
from bundler.scan.findings import Site
from bundler.serialize.needs import Caution, Needs
from bundler.serialize.statements import in_scope

_SETS_STATE = re.compile(r"seed|onfig|^set_|^use$|^add_\w+er$|^add_constructor|^register|filter")
_REFLECTION = {"globals", "__subclasses__"}


def copied_generators(needs: Needs) -> Iterator[Caution]:
    for name, value in needs.global_values:
        if is_random_generator(value):
            message = (
                f"the global {name!r} is a random generator, "
                "so every job draws the same numbers from it"
            )
            yield Site(""), message, "make one in the function, seeded from an argument"


def lost_script_state(needs: Needs) -> Iterator[Caution]:
    if not needs.files:
        return
    for name in sorted(_REFLECTION & needs.script_names):
        message = f"the function uses {name}(), which finds only what it names itself"
        yield Site(""), message, "refer to each definition by name, or move them into a module"
    cells = needs.sources.of_script({})
    for source in {source.file: source for source in (*needs.files.values(), *cells)}.values():
        for statement in in_scope(source.tree.body):
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
                name = ast.unparse(statement.value.func)
                first, last = name.partition(".")[0], name.rpartition(".")[2]
                affects_function = first in needs.script_names or (first == last and "seed" in last)
                if (
                    affects_function
                    and _SETS_STATE.search(last)
                    and statement.lineno not in source.used
                ):
                    message = f"calls {name}() at the top level, which does not run in the job"
                    yield (
                        Site("", source.file, statement.lineno),
                        message,
                        "call it in the function",
                    )
