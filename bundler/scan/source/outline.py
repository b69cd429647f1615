"""A module's top-level statements, with the globals that each binds and reads, by libcst."""

from __future__ import annotations

import builtins
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import (
    BuiltinAssignment,
    GlobalScope,
    MetadataWrapper,
    PositionProvider,
    ScopeProvider,
)

from bundle_runner.formats.manifest import Parameter
from bundler.scan.source.facts import Definition, Effect, Outline, Statement, annotated

# Decorators that register nothing and leave the parameters as they are.
_PLAIN_DECORATORS = {
    *("staticmethod", "classmethod", "cache", "lru_cache", "wraps", "overload", "final"),
    *("dataclass", "total_ordering", "no_grad", "inference_mode", "jit", "njit", "remote"),
}
_ALWAYS_DEFINED = {*dir(builtins), "__file__", "__path__", "__class__", "__annotations__"}


def read_outline(source: bytes) -> Outline:
    wrapper = MetadataWrapper(cst.parse_module(source), unsafe_skip_copy=True)
    module, spans = wrapper.module, wrapper.resolve(PositionProvider)
    text = source.splitlines()
    scopes = {scope for scope in wrapper.resolve(ScopeProvider).values() if scope}
    bound: dict[int, set[str]] = defaultdict(set)
    read: dict[int, set[str]] = defaultdict(set)
    undefined: dict[int, set[str]] = defaultdict(set)
    for scope in scopes:
        if isinstance(scope, GlobalScope):
            for assignment in scope.assignments:
                if node := getattr(assignment, "node", None):
                    bound[spans[node].start.line].add(assignment.name.partition(".")[0])
        for access in scope.accesses:
            line = spans[access.node].start.line if access.node in spans else 0
            for referent in access.referents:
                if isinstance(referent.scope, GlobalScope) or type(referent) is BuiltinAssignment:
                    read[line].add(referent.name.partition(".")[0])
            if not access.referents and isinstance(access.node, cst.Name):
                (read if access.is_annotation else undefined)[line].add(access.node.value)

    for number, text_line in enumerate(source.splitlines(), 1):  # As in `df.query("a > @LIMIT")`.
        read[number].update(name.decode() for name in re.findall(rb"@([A-Za-z_]\w*)", text_line))

    def lines(node: cst.CSTNode) -> range:
        first = min(spans[part].start.line for part in (node, *getattr(node, "decorators", ())))
        return range(first, spans[node].end.line + 1)

    def among(table: dict[int, set[str]], node: cst.CSTNode) -> frozenset[str]:
        return frozenset().union(*(table.get(line, ()) for line in lines(node)))

    statements = tuple(
        Statement(
            lines(node),
            among(bound, node),
            among(read, node) | among(undefined, node),
            _effect(node),
            _split_imports(module, node),
            is_marked=b"noqa" in text[lines(node).start - 1],
        )
        for node in module.body
    )
    known = _ALWAYS_DEFINED.union(*bound.values())
    definitions = {
        name: _define(module, node, lines(node), among(read, node))
        for name, node in _definitions(module.body, "")
    }
    missing = sorted((line, n) for line, names in undefined.items() for n in names - known)
    return Outline(statements, definitions, tuple(missing))


def _definitions(
    body: Sequence[cst.CSTNode], prefix: str
) -> Iterator[tuple[str, cst.FunctionDef | cst.ClassDef]]:
    for node in body:
        if isinstance(node, (cst.FunctionDef, cst.ClassDef)):
            yield prefix + node.name.value, node
        if isinstance(node, cst.ClassDef):
            yield from _definitions(node.body.body, f"{prefix}{node.name.value}.")


def _define(
    module: cst.Module, node: cst.FunctionDef | cst.ClassDef, lines: range, reads: frozenset[str]
) -> Definition:
    decorators, options = _decorators(node), tuple(_options(node))
    is_decorated = not set(decorators) <= _PLAIN_DECORATORS
    if isinstance(node, cst.ClassDef):
        has_bases = bool(node.bases)
        return Definition(lines, reads, None, "(...)", decorators, is_decorated, has_bases, options)
    given = node.params

    def parameter(param: cst.Param, kind: str) -> Parameter:
        annotation = module.code_for_node(param.annotation.annotation) if param.annotation else ""
        # `@hydra.main` supplies the config itself.
        required = param.default is None and "*" not in kind and "main" not in decorators
        return annotated(param.name.value, kind, required, annotation, _type_of(param.default))

    groups = {
        "positional": given.posonly_params,
        "either": given.params,
        "*": [given.star_arg] if isinstance(given.star_arg, cst.Param) else [],
        "keyword": given.kwonly_params,
        "**": [given.star_kwarg] if given.star_kwarg else [],
    }
    parameters = tuple(parameter(p, kind) for kind, group in groups.items() for p in group)
    bare = given.visit(_WithoutComments())
    text = " ".join(module.code_for_node(cst.ensure_type(bare, cst.Parameters)).split())
    returns = f" -> {module.code_for_node(node.returns.annotation)}" if node.returns else ""
    signature = f"({text.rstrip(', ')}){returns}"
    return Definition(lines, reads, parameters, signature, decorators, is_decorated, False, options)


def _type_of(default: cst.BaseExpression | None) -> str | None:
    match default:
        case cst.Name("None"):
            return "NoneType"
        case cst.Name("True" | "False"):
            return "bool"
        case cst.Float() | cst.UnaryOperation(cst.Minus(), cst.Float()):
            return "float"
        case cst.SimpleString() | cst.ConcatenatedString():
            return "bytes" if isinstance(default.evaluated_value, bytes) else "str"
    return None


class _WithoutComments(cst.CSTTransformer):
    def leave_Comment(self, original_node: cst.Comment, updated_node: cst.Comment) -> cst.Comment:
        return cst.RemoveFromParent()  # type: ignore[return-value]


def _decorators(node: cst.FunctionDef | cst.ClassDef) -> tuple[str, ...]:
    names = (get_full_name_for_node(d.decorator) or "?" for d in node.decorators)
    return tuple(name.rpartition(".")[2] for name in names)


def _options(node: cst.FunctionDef | cst.ClassDef) -> Iterator[tuple[str, str]]:
    """Only their names, since the values may be any expression."""
    for call in (each.decorator for each in node.decorators):
        if isinstance(call, cst.Call):
            for argument in call.args:
                if argument.keyword and not _asks_for_nothing(argument.value):
                    yield get_full_name_for_node(call) or "?", argument.keyword.value


def _asks_for_nothing(value: cst.BaseExpression) -> bool:
    match value:
        case cst.Name("None" | "False") | cst.Integer("0") | cst.SimpleString(raw_value=""):
            return True
        case cst.List([]) | cst.Tuple([]) | cst.Dict([]):
            return True
    return False


def _effect(node: cst.CSTNode) -> Effect:
    # Plain patterns, because importing `libcst.matchers` takes half a second.
    match node:
        case cst.If(test, orelse=None) if _is_main_guard(test):
            return Effect.UNREACHED
        case cst.FunctionDef() | cst.ClassDef() if not set(_decorators(node)) <= _PLAIN_DECORATORS:
            return Effect.ANY
        case cst.ClassDef() if node.bases or node.keywords:
            return Effect.SUBCLASSES
        case cst.Assign() | cst.AnnAssign():
            targets = node.targets if isinstance(node, cst.Assign) else [node.target]
            if any(_holds(target, (cst.Attribute, cst.Subscript)) for target in targets):
                return Effect.ANY
            return Effect.CALLS if node.value and _holds(node.value, (cst.Call,)) else Effect.NONE
        case cst.ImportFrom(cst.Name("__future__")) | cst.ImportFrom(names=cst.ImportStar()):
            return Effect.ANY
        case cst.FunctionDef() | cst.ClassDef() | cst.Import() | cst.ImportFrom() | cst.Pass():
            return Effect.NONE
        case cst.Expr(cst.SimpleString()):
            return Effect.NONE
        case (
            cst.IndentedBlock(body) | cst.SimpleStatementLine(body) | cst.SimpleStatementSuite(body)
        ):
            return max(map(_effect, body), default=Effect.NONE)
        case cst.If() | cst.Else() | cst.Try() | cst.ExceptHandler() | cst.Finally():
            parts = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
            effects = [_effect(part) for part in (*parts, *getattr(node, "handlers", ())) if part]
            tests_by_call = isinstance(node, cst.If) and _holds(node.test, (cst.Call,))
            return max(*effects, Effect.CALLS if tests_by_call else Effect.NONE)
    return Effect.ANY


def _is_main_guard(test: cst.BaseExpression) -> bool:
    match test:
        case cst.Comparison(cst.Name("__name__"), [cst.ComparisonTarget(cst.Equal(), text)]):
            return getattr(text, "evaluated_value", None) == "__main__"
    return False


def _holds(node: cst.CSTNode, kinds: tuple[type[cst.CSTNode], ...]) -> bool:
    return isinstance(node, kinds) or any(_holds(child, kinds) for child in node.children)


def _split_imports(module: cst.Module, node: cst.CSTNode) -> dict[str, str]:
    """For `import a, b`: a statement for each name, so that one can stay without the other."""
    split: dict[str, str] = {}
    match node:
        case cst.SimpleStatementLine([cst.Import([_, _, *_] as aliases)]):
            for alias in aliases:
                name = alias.evaluated_alias or alias.evaluated_name.partition(".")[0]
                code = module.code_for_node(alias.with_changes(comma=cst.MaybeSentinel.DEFAULT))
                split[name] = f"{split[name]}, {code}" if name in split else code
    return split
