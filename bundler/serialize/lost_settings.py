"""Finds what a script sets in a library, by code that does not run in the job."""

from __future__ import annotations

import ast
import math
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundle_runner.values.code import attributes_named
from bundler.scan.findings import Site
from bundler.serialize.code import SourceFile
from bundler.serialize.computing import module_of, named_by
from bundler.serialize.needs import Caution, Needs
from bundler.serialize.statements import conditions_of, in_scope

_SETTERS = regex(
    r"\w*seed\w*|set_\w+|setlocale|use|update|register\w*|add_(constructor|representer)"
    r"|(basic|dict|file)Config|simplefilter|filterwarnings"
)
# These reach the job as a variable, as a global generator's state, or as one of the settings.
_TRAVELS = regex(
    r"^(random|numpy|torch|tensorflow|keras|transformers|accelerate|\w*lightning)\.[\w.]*seed"
    r"|^(numpy|torch)\.(random\.)?set_(rng_)?state|^numpy\.set_printoptions|^os\.environ"
    r"|^torch\.set_(default_(dtype|tensor_type)|grad_enabled|float32_matmul|deterministic)"
    r"|matmul\.allow_tf32|cudnn\.deterministic|set_(floatx|global_policy)|jax_enable_x64"
    r"|rcParams|style\.use|pyplot\.set_cmap|^seaborn\.set|^pandas\.(set_option|options)"
    r"|^sklearn\.set_config|^mpmath\.mp\.(dps|prec)|^sys\.(argv|path)"
)
# These choose what is printed or which hardware is used, and change no result.
_HARMLESS = regex(
    r"(?i)logg|verbos|progress|printoptions|thread|start_method|sharing_strategy|device|platform"
    r"|memory_growth|^(torch\.(backends|_dynamo|_inductor)|matplotlib\.use|atexit|faulthandler)"
    r"|^sys\.|^warnings\.(?!.*'error')|^warnings.*(Deprecat|Future)|detect_anomaly|_converters"
)
_NAMED_BY_ARGUMENT = ("config.update", "simplefilter", "filterwarnings")
_HINT = "set it inside the function too, or in a module that the function imports"


class _Setting(NamedTuple):
    """A statement that sets something in a library."""

    source: SourceFile
    scope: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
    statement: ast.stmt
    name: str  # As it is written.
    text: str  # In full, as `jax.config.update('jax_debug_nans', 1)`.


def lost_settings(needs: Needs) -> Iterator[Caution]:
    """Refuses one that has run and may change the result. Each of the others gets a warning."""
    scripts = needs.sources.of_script(vars(sys.modules["__main__"])) if needs.functions else ()
    sources = {source.file: source for source in (*needs.files.values(), *scripts)}.values()
    found = [each for source in sources for each in _settings_in(needs, source)]
    if not found:
        return
    names, libraries = set(), set()
    for function in needs.functions:
        names |= (own := attributes_named(function.__code__))
        libraries |= {module_of(each).partition(".")[0] for each in named_by(function, own)}
    for each in found:
        # Any library's warning may be turned into an error.
        is_used = each.text.partition(".")[0] in libraries or "'error'" in each.text
        # One that the job's functions name is set there too.
        if is_used and each.name.rpartition(".")[2] not in names:
            file, line = each.source.file, each.statement.lineno
            message = f"uses {each.name} in code that does not run in the job"
            if not _HARMLESS.search(each.text) and _has_surely_run(each):
                raise BundleError(f"{os.path.relpath(file)}:{line} {message}", _HINT)
            yield Site("", file, line), message, _HINT


def _has_surely_run(setting: _Setting) -> bool:
    """Whether only `if __name__ == ...` is around it, and its scope has got past its line."""
    source, scope, statement, *_ = setting
    place = getattr(scope, "name", "<module>"), str(source.file)
    lines = (
        line
        for frame, line in traceback.walk_stack(None)
        if (frame.f_code.co_name, os.path.abspath(frame.f_code.co_filename)) == place
    )
    # A notebook's cell that is not running has run. A function may never have been called.
    reached = next(lines, math.inf if scope is source.tree else 0)
    conditions = map(ast.unparse, conditions_of(statement, scope.body))
    return statement.lineno < reached and all("__name__" in each for each in conditions)


def _settings_in(needs: Needs, source: SourceFile) -> Iterator[_Setting]:
    for scope in (source.tree, *source.functions.values()):
        for statement in in_scope(scope.body):
            name = _target_of(statement)
            first = name.partition(".")[0]
            meaning = source.aliases.get(first, "")
            library = sys.modules.get(meaning.partition(".")[0])
            if library and "(" not in name and not needs.is_project(library):
                written = ast.unparse(statement) if name.endswith(_NAMED_BY_ARGUMENT) else name
                text = meaning + written.removeprefix(first)
                if not _TRAVELS.search(text):
                    yield _Setting(source, scope, statement, name, text)


def _target_of(statement: ast.stmt) -> str:
    """The setter that it calls, or the attribute that it assigns. It is empty for any other."""
    match statement:
        case ast.Expr(ast.Call(func=called)):
            name = ast.unparse(called)
            return name if _SETTERS.fullmatch(name.rpartition(".")[2]) else ""
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target]):
            return ast.unparse(target).partition("[")[0]
    return ""
