"""Finds what the caller's code sets in a library, where that does not reach the job."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType
from typing import NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.lazy import regex
from bundle_runner.values.code import attributes_named
from bundle_runner.values.names import is_users, module_of
from bundler.scan.findings import Site
from bundler.scan.source.patterns import absolute
from bundler.serialize.callers_code import CallersCode, Ran, Scope
from bundler.serialize.code import SourceFile, Sources
from bundler.serialize.computing import named_by
from bundler.serialize.needs import Caution, Needs
from bundler.serialize.statements import bindings_in, conditions_of, in_scope

# In these and in Python's own modules, a setter is known by its name. In any other library, so
# is each call whose value is not used, unless its name says that it only writes or shows something.
_KNOWN_LIBRARIES = (
    *("numpy", "scipy", "pandas", "sklearn", "matplotlib", "seaborn", "torch", "tensorflow"),
    *("keras", "jax", "cv2", "PIL", "ray", "pytest", "networkx", "sympy", "click", "typer"),
)
_SETTERS = regex(
    r"\w*seed\w*|set\w+|tzset|use(_\w+)?|(en|dis)able\w*|update|register\w*|add_type"
    r"|field_size_limit|(basic|dict|file)Config|simplefilter|filterwarnings"
)
_SETTERS_WITH_A_VALUE = regex(
    r"(set|use|enable|disable)_\w+|(manual_)?seed(_\w+)?|configure|init|setup"
)
_OUTPUTS = regex(
    r"(?i)save|write|dump|export|print|echo|show|display|plot|draw|^log|^to_|download|upload"
    r"|close|finish|shutdown|flush|wait|sync|^(run|main|fire|assert\w*|load_dotenv)$"
    r"|^(debug|info|success|warn|warning|error|exception|critical)$"
)
# These reach the job as a variable, as a generator's state, as a setting, or inside an argument.
_TRAVELS = regex(
    r"^(random|numpy|torch|tensorflow|keras|transformers|accelerate|\w*lightning)\.[\w.]*seed"
    r"|^(random|numpy|torch)\.(random\.)?set_?(rng_)?state|^os\.environ|^decimal\."
    r"|^numpy\.(\w*printoptions|seterr$|errstate)|^torch\.(\w+_grad|inference_mode|use_determ)"
    r"|^torch\.set_(default_(dtype|tensor_type)|grad_enabled|float32_matmul|deterministic)"
    r"|matmul\.allow_tf32|cudnn\.(deterministic|benchmark)|set_(floatx|global_policy)|enable_x64"
    r"|^matplotlib\.(rc|style|pyplot)|^seaborn\.|^pandas\.\w*option|^sklearn\.\w*config"
    r"|^mpmath\.(mp\.)?(work)?(dps|prec)|^sys\.(argv|path)|^networkx\.set_"
)
# These choose what is printed or which hardware is used, and change no result.
_HARMLESS = regex(
    r"(?i)logg|verbos|progress|tqdm|printoptions|thread|parallel|start_method|sharing_strategy"
    r"|device|platform|memory_growth|timeout|^torch\.(backends|_dynamo|_inductor|profiler)"
    r"|^(matplotlib\.use|atexit|faulthandler|sys|gc|resource|signal|asyncio|loguru|rich)\b"
    r"|^warnings\.(?!.*'error')|^warnings.*(Deprecat|Future)|detect_anomaly|_converters"
)
_HYDRA_LAUNCHER = "bundle_runner.wrappers.hydra_jobs"
_RESOLVERS = regex(r"omegaconf\..*register\w*_resolver")
_STORES = regex(r"STORE_GLOBAL|LOAD_GLOBAL (STORE_ATTR|LOAD_CONST STORE_SUBSCR)")
_GETTER = regex(r"(\.get\w+)\(\)")
_FILTERS = regex(r"(simplefilter|filterwarnings)$")
_HINT = "set it inside the function too, or in a module that the function imports"


class _Setting(NamedTuple):
    """A statement that sets something in a library."""

    source: SourceFile
    line: int
    name: str  # As it is written.
    text: str  # In full, and with any word that says what is set: `jax.config.update('jax_x')`.

    @property
    def library(self) -> str:
        return self.text.partition(".")[0]


def lost_settings(needs: Needs, modules: Collection[str]) -> Iterator[Caution]:
    """Refuses one that may change the result, and warns of the others. The job has `modules`."""
    if not needs.functions:
        return
    found = [*_settings_of(needs.callers_code), *_of_imports(needs, modules)]
    libraries = {module.partition(".")[0] for module in modules}
    for function in needs.functions if found else ():
        named = named_by(function, attributes_named(function.__code__))
        libraries |= {module_of(each).partition(".")[0] for each in named}
    # Any library's warning may be turned into an error.
    found = [each for each in found if each.library in libraries or "'error'" in each.text]
    if _HYDRA_LAUNCHER in needs.modules:  # It sends the resolvers.
        found = [each for each in found if not _RESOLVERS.match(each.text)]
    repeated = {each.text for each in _of_job(needs)} if found else set()
    for source, line, name, text in found:
        if text not in repeated and name not in needs.workspace.content.exclude:
            message = f"uses {name} in code that does not run in the job"
            if not _HARMLESS.search(text):
                raise BundleError(
                    f"{os.path.relpath(source.file)}:{line} {message}",
                    f"{_HINT}; if the job can do without it, add exclude=[{name!r}]",
                )
            yield Site("", source.file, line), message, _HINT


@functools.lru_cache(1)
def _settings_of(code: CallersCode) -> list[_Setting]:
    return [setting for each in code.ran for setting in _settings_in(each)]


def _of_job(needs: Needs) -> Iterator[_Setting]:
    for code in (function.__code__ for function in needs.functions):
        source = needs.sources.open(code.co_filename)
        if source and (scope := source.functions.get(code.co_firstlineno)):
            for statement in (each for each in ast.walk(scope) if isinstance(each, ast.stmt)):
                yield from _settings_in(Ran(source, scope, statement, True))


def _of_imports(needs: Needs, modules: Iterable[str]) -> list[_Setting]:
    """Those at the top of the project's modules that the script imports, and the job does not."""
    found = _made_on_import(needs.sources, needs.callers_code)
    used = (*modules, *(function.__globals__["__name__"] for function in needs.functions))
    there = _with_imports(needs.sources, used) if found else {}
    return [setting for module, setting in found if module not in there]


@functools.lru_cache(1)
def _made_on_import(sources: Sources, code: CallersCode) -> list[tuple[str, _Setting]]:
    """Each setting with its module. `code` only expires the cache."""
    scripts = sources.of_script(vars(sys.modules["__main__"]))
    here = _with_imports(sources, (name for each in scripts for name in _imports_of(each, "")))
    return [
        (module, setting)
        for module, source in sorted(here.items())
        for statement in in_scope(source.tree.body)
        for setting in _settings_in(Ran(source, source.tree, statement, False))
        if not _is_guarded(source, statement)
    ]


def _is_guarded(source: SourceFile, statement: ast.stmt) -> bool:
    return any(
        "__name__" in ast.unparse(each) for each in conditions_of(statement, source.tree.body)
    )


def _with_imports(sources: Sources, modules: Iterable[str]) -> dict[str, SourceFile]:
    """Those of the project's loaded modules, with their packages and all that they import."""
    found, pending = {}, list(modules)
    for name in pending:
        module = sys.modules.get(name)
        pending += filter(None, [name.rpartition(".")[0]])
        is_new = module and name not in found and name != "__main__" and is_users(name)
        if module and is_new and (source := sources.open(module.__file__ or "")):
            found[name] = source
            pending += _imports_of(source, module.__package__ or "")
    return found


def _imports_of(source: SourceFile, package: str) -> Iterator[str]:
    return filter(None, (absolute(name, package) for name in source.imports))


def _settings_in(ran: Ran) -> Iterator[_Setting]:
    source, scope, statement, _ = ran
    candidates = dict(_candidates(ran))
    for node in dict.fromkeys([*candidates, *_calls_with_arguments(statement)]):
        # What a getter returns is the library's own object. Any other call makes a new one.
        written = ast.unparse(node.func if isinstance(node, ast.Call) else node)
        name, bracket, key = _GETTER.sub(r"\1", written).partition("[")
        first = name.partition(".")[0]
        meaning = source.aliases.get(first) or _held_in(first, source, scope)
        library, dotted = meaning.partition(".")[0], meaning + name.removeprefix(first)
        if "(" in name or library not in sys.modules or library == "bundler" or is_users(library):
            continue
        is_standard, function = library in sys.stdlib_module_names, dotted.rpartition(".")[2]
        is_known = is_standard or library in _KNOWN_LIBRARIES or first not in source.aliases
        is_setting = not is_known and isinstance(node, ast.Call) and _assigns_a_global(dotted)
        if node in candidates:
            is_sure = not is_standard if isinstance(statement, ast.With) else candidates[node]
            is_named = bool(_SETTERS.fullmatch(function))
            is_setting |= is_sure or is_named or not (is_known or _OUTPUTS.search(function))
        if is_setting:
            text = dotted + bracket + key + _what_is_set(node)
            if not _TRAVELS.search(text):
                yield _Setting(source, statement.lineno, name, text)


def _calls_with_arguments(statement: ast.stmt) -> Iterator[ast.Call]:
    own = (each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr))
    nodes = (node for each in own for node in ast.walk(each))
    return (node for node in nodes if isinstance(node, ast.Call) and (node.args or node.keywords))


def _assigns_a_global(dotted: str) -> bool:
    """Whether that function sets a global, its attribute, or its item under a fixed key."""
    library, *path = dotted.split(".")
    function: object = sys.modules[library]
    for name in path:
        function = inspect.getattr_static(function, name, None)
    if not isinstance(function, FunctionType):
        return False
    return bool(_STORES.search(" ".join(step.opname for step in dis.get_instructions(function))))


def _candidates(ran: Ran) -> list[tuple[ast.expr, bool]]:
    """Each call or target that may set something, and whether it is sure to."""
    match ran.statement:
        case ast.Expr(ast.Call() as call):
            return [(call, False)]
        case ast.Assign([ast.Attribute() | ast.Subscript() as target]):
            return [(target, True)]
        case ast.AugAssign(ast.Attribute() | ast.Subscript() as target):
            return [(target, True)]
        case ast.Assign(value=ast.Call(ast.Attribute(attr=name) | ast.Name(name)) as call):
            return [(call, True)] if _SETTERS_WITH_A_VALUE.fullmatch(name) else []
        case ast.With(items) if ran.is_running:
            return [(item.context_expr, True) for item in items if not item.optional_vars]
    return []


def _what_is_set(node: ast.expr) -> str:
    """The word that comes before a setter's value. A warnings filter has all its arguments."""
    match node:
        case ast.Call(args=given, keywords=named) if _FILTERS.search(ast.unparse(node.func)):
            return f"({', '.join(map(ast.unparse, (*given, *named)))})"
        case ast.Call(args=[ast.Constant(str(word)), _, *_]):
            return f"({word!r})"
    return ""


def _held_in(variable: str, source: SourceFile, scope: Scope) -> str:
    """The dotted name of a library's object, after `options = library.get_options()`."""
    bound_by = bindings_in(scope.body).get(variable) or source.bindings.get(variable, [])
    if len(bound_by) == 1 and isinstance(bound_by[0], ast.Assign):
        first, dot, rest = _GETTER.sub(r"\1", ast.unparse(bound_by[0].value)).partition(".")
        if first in source.aliases and rest.replace(".", "").isidentifier():
            return source.aliases[first] + dot + rest
    return ""
