"""From `mod:func` to the function's definition, without importing anything."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import Entry, Parameter
from bundle_runner.frozen import frozen
from bundler.scan.modules.finder import Module
from bundler.scan.source.facts import Definition, Effect, Outline
from bundler.scan.source.patterns import absolute
from bundler.scan.workspace import Workspace

_FORMS = "name it as mod:func, pkg.mod:Class.method or path/to/file.py:func"
_MOST_REEXPORTS = 20


@frozen
class Target:
    """A function as the user names it: its module, and its qualified name there."""

    module: str
    qualname: str
    root: Path | None = None  # For a target given as a file: the folder that it is imported from.


def parse_target(text: str, cwd: Path) -> Target:
    place, _, qualname = text.rpartition(":")
    if not place or not all(map(str.isidentifier, qualname.split("."))):
        raise BundleError(f"{text!r} does not name a function", _FORMS)
    if not place.endswith(".py") and "/" not in place:
        if not all(place.split(".")):
            raise BundleError(f"{place!r} is not a module's name", _FORMS)
        return Target(place, qualname)
    file = Path(os.path.normpath(cwd / os.path.expanduser(place)))
    if not file.is_file() or file.suffix != ".py":
        nearby = [str(Path(place).with_name(other.name)) for other in file.parent.glob("*.py")]
        raise BundleError(f"there is no Python file {place}", suggest(place, nearby, _FORMS))
    if "." in file.stem:
        raise BundleError(f"{place} cannot be imported", "leave no dot in its name but that of .py")
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    return Target(".".join(parts), qualname, root)


def find_entry(workspace: Workspace, target: Target) -> Entry:
    name = f"{target.module}:{target.qualname}"
    module = workspace.finder.find(target.module)
    if module is None:
        raise _unknown_module(workspace, target.module)
    described = _describe(workspace, module, target.qualname, _MOST_REEXPORTS)
    return replace(described, name=name)


def outline_of(workspace: Workspace, module: Module) -> Outline:
    assert module.file
    try:
        source = module.file.read_bytes()
        workspace.parser.facts(source, bool(module.folders))  # Python's syntax errors are clearer.
        return workspace.parser.outline(source)
    except SyntaxError as error:
        where = f"{workspace.project.show(module.file)}:{error.lineno or 1}"
        raise BundleError(f"{where} {syntax_message(error)}", syntax_hint(workspace)) from None


def syntax_message(error: SyntaxError) -> str:
    text = f"\n  | {error.text.strip()}" if error.text else ""
    return f"has a syntax error: {error.msg}{text}"


def syntax_hint(workspace: Workspace) -> str:
    return f"fix that line; it must be valid in Python {workspace.target.python}"


def _describe(workspace: Workspace, module: Module, qualname: str, hops_left: int) -> Entry:
    opaque = Entry("", "(...)", None)
    if module.kind == "namespace":
        inside = list(workspace.finder.submodules(module.folders))
        hint = f"name a module in it, as {module.name}.{inside[0]}:{qualname}" if inside else _FORMS
        raise BundleError(f"{module.name} is a folder with no __init__.py", hint)
    if not module.file or module.file.suffix != ".py" or not hops_left:
        return opaque
    outline = outline_of(workspace, module)
    facts = workspace.parser.facts(module.file.read_bytes(), bool(module.folders))
    head, dot, rest = qualname.partition(".")
    bindings = [statement for statement in outline.statements if head in statement.binds]
    definition = outline.definitions.get(head)
    # The last binding counts: after `fit = wrap(fit)`, the signature is unknown.
    if definition and bindings and bindings[-1].lines == definition.lines:
        entry = _defined_here(module, outline, qualname)
        unapplied = _remote_options(outline.definitions.get(qualname), facts.aliases)
        return replace(entry, unapplied=unapplied)
    if len(bindings) == 1 and head in facts.aliases:
        home, _, original = (absolute(facts.aliases[head], module.package) or "").rpartition(".")
        if home and not workspace.finder.find(f"{home}.{original}"):
            found = workspace.finder.find(home)
            if found and found.kind == "source":
                return _describe(workspace, found, original + dot + rest, hops_left - 1)
    if bindings and _is_only_in_main_block(outline, head):
        raise BundleError(
            f'{module.name} defines {head!r} only under `if __name__ == "__main__":`',
            "move it to the top level of the file",
        )
    if bindings or facts.makes_names:
        return opaque
    raise _unknown_function(module, outline, qualname)


def _is_only_in_main_block(outline: Outline, name: str) -> bool:
    return all(s.effect is Effect.UNREACHED for s in outline.statements if name in s.binds)


def _defined_here(module: Module, outline: Outline, qualname: str) -> Entry:
    owner_name = qualname.rpartition(".")[0]
    definition, owner = outline.definitions.get(qualname), outline.definitions.get(owner_name)
    if definition is None:
        if owner and (owner.has_bases or owner.is_decorated or owner.parameters is not None):
            return Entry("", "(...)", None, kind="method" if owner.has_bases else "function")
        raise _unknown_function(module, outline, qualname)
    bound = {name for statement in outline.statements for name in statement.binds}
    entry = Entry(
        "",
        definition.signature,
        definition.parameters,
        definition.is_decorated,
        reads=tuple(sorted(definition.reads & bound)),
    )
    if owner is None or entry.parameters is None or "staticmethod" in definition.decorators:
        return entry
    entry = replace(entry, parameters=_without_self(definition))
    if "classmethod" in definition.decorators:
        return entry
    init = outline.definitions.get(f"{owner_name}.__init__")
    if init and (needed := [p.name for p in _without_self(init) if p.required]):
        raise BundleError(
            f"{qualname} needs an instance, and {owner_name}() needs {', '.join(needed)}",
            "write a function that makes the instance, or pass a bound method to bundler.build",
        )
    return replace(entry, kind="method")


def _remote_options(definition: Definition | None, aliases: Mapping[str, str]) -> tuple[str, ...]:
    names = set()
    if definition:
        for decorator, keyword in definition.options:
            head, dot, rest = decorator.partition(".")
            if aliases.get(head, head) + dot + rest == "bundler.remote":
                names.add(keyword)
    return tuple(sorted(names))


def _without_self(method: Definition) -> tuple[Parameter, ...]:
    parameters = method.parameters or ()
    return parameters if parameters and parameters[0].kind == "*" else parameters[1:]


def _unknown_module(workspace: Workspace, name: str) -> BundleError:
    parent_name = name.rpartition(".")[0]
    parent = workspace.finder.find(parent_name) if parent_name else None
    if parent:
        known = [f"{parent_name}.{stem}" for stem in workspace.finder.submodules(parent.folders)]
    else:
        known = [
            stem + name[len(name.partition(".")[0]) :] for stem in workspace.finder.local_names()
        ]
    hint = suggest(name, known, "run this in the project's folder, or give path/to/file.py:func")
    return BundleError(f"there is no module {name!r} in {workspace.project.cwd}", hint)


def _unknown_function(module: Module, outline: Outline, qualname: str) -> BundleError:
    known = list(outline.definitions)
    otherwise = f"it defines {', '.join(known[:12])}" if known else "it defines no function"
    return BundleError(
        f"{module.name} has no function {qualname!r}", suggest(qualname, known, otherwise)
    )
