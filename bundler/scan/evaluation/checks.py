"""Evaluates each program of a scan, and reports what is sure to fail."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from types import FunctionType, ModuleType
from typing import Any

from bundle_runner.errors import suggest
from bundle_runner.formats.manifest import Entry
from bundle_runner.lazy import regex
from bundler.scan.data.configs import follow_target
from bundler.scan.entries.programs import ANCHOR, InlineCode, MainModule, PythonProgram
from bundler.scan.evaluation.program import Evaluated, LibraryCall, Program, Source, Target, Where
from bundler.scan.evaluation.running import Evaluations
from bundler.scan.evaluation.values import CONSTANTS, UNKNOWN, External, Imported
from bundler.scan.findings import Severity
from bundler.scan.graph import UseSite
from bundler.scan.imports import Walk
from bundler.scan.model_libraries import loader_of
from bundler.scan.processes import Processes
from bundler.scan.roots import Extras
from bundler.scan.source.facts import Necessity
from bundler.scan.source.patterns import GAP
from bundler.scan.units import Unit

_MOST_PROGRAMS = 100
_MOST_ITEMS = 200
# After any of these, a parser may not get the command's words.
_CHANGES_ARGV = regex(
    rb"sys\.argv\s*(\[[^\n]*\])?\s*\+?=[^=]|del sys\.argv|[(,]\s*['\"](sys\.)?argv['\"]"
    rb"|sys\.argv\.(pop|remove|append|insert|extend|clear)|ArgumentParser\.\w+\s*=[^=]"
    rb"|(import|from) (kivy|gi|petsc4py|slepc4py|ROOT)\b"
)


@dataclasses.dataclass
class Checker:
    processes: Processes
    extras: Extras
    loads_models: bool
    may_read: bool  # A file that the job is sure to read may be absent.
    downloads: list[tuple[LibraryCall, UseSite]] = dataclasses.field(default_factory=list)

    def check(self, entry: Entry) -> None:
        with Evaluations(self.processes.workspace, self.extras.job.env) as evaluations:
            for walk, program, started in list(self._programs(entry)):
                found = evaluations.evaluate(program, self.loads_models, self.may_read)
                self._report(found, entry, walk, started)

    def _programs(self, entry: Entry) -> Iterator[tuple[Walk, Program, PythonProgram | None]]:
        processes, may_get_more = self.processes, not self.extras.is_for_job
        if not entry.command:
            yield processes.main_walk(), self._function(entry, processes.main_walk()), None
        shapes = set()
        for number, started in enumerate(dict.fromkeys(processes.commands.programs)):
            # Of a large sweep, the points that differ only in a number are alike.
            shape = (started.code, re.sub(r"[\d.]+", "0", repr(started.arguments)))
            walk = processes.walk_of(started)
            main = _main_of(started, walk)
            if main and (number < _MOST_PROGRAMS or shape not in shapes):
                shapes.add(shape)
                modules = {**_modules_of(walk), "__main__": _source_of(main)}
                words = started.arguments
                if words is None or any(_CHANGES_ARGV.search(s.text) for s in modules.values()):
                    words = None
                else:
                    words = tuple(word.replace(ANCHOR, "") for word in words)
                more = may_get_more or started.may_get_more
                yield (
                    walk,
                    Program(modules, str(started.cwd), words, more, started.is_first),
                    started,
                )

    def _function(self, entry: Entry, walk: Walk) -> Program:
        extras, modules = self.extras, _modules_of(walk)
        is_script = entry.module not in modules
        calls = extras.planned_calls[:_MOST_PROGRAMS] or (extras.arguments,)
        return Program(
            modules,
            str(walk.workspace.project.cwd),
            may_get_more=not (extras.is_whole_call or extras.planned_calls),
            function=("__main__" if is_script else entry.module, entry.qualname),
            calls=tuple({key: _simplified(value) for key, value in each.items()} for each in calls),
            has_own_state=extras.has_own_state,
            other_functions=tuple(sorted((*extras.names, *extras.targets))),
            fragments=tuple(Source(str(f.file), f.source, "") for f in extras.fragments),
            live_globals={
                n: _globals_of(n, modules) for n in ("__main__", *modules) if extras.is_live
            },
        )

    def _report(
        self, found: Evaluated, entry: Entry, walk: Walk, started: PythonProgram | None
    ) -> None:
        need = started.need if started else Necessity.CERTAIN
        is_fatal = need is Necessity.CERTAIN and (
            started.is_fatal if started else self.extras.is_called
        )
        # Another step may have made what is absent here, and so may the host.
        job, is_first = self.extras.job, started is None or started.is_first
        is_alone = is_fatal and is_first and not (job.workdir or self.extras.has_inputs)
        findings, units = walk.findings, walk.units.values()
        nodes = {str(unit.file): unit for unit in units}

        def site(where: Where) -> UseSite:
            return nodes[where.file].site(where.line) if where.file in nodes else findings.root

        if found.failure:
            message = f"is checked only as far as {found.failure}"
            findings.report("note", "command", findings.root, message, "please report this")
        severity: Severity = "error" if is_fatal else "warning"
        for where, message, hint in found.mistakes if need >= Necessity.MAYBE else ():
            findings.report(severity, "command", site(where), message, hint)
        # A ship of the bundle may give the function other arguments, and so other paths.
        is_final = started or self.extras.is_for_job or not entry.parameters
        if is_alone and is_final and not any(unit.facts.changes_folder for unit in units):
            made = "/".join(started.made_folders if started else ())
            for where, path in found.absent_files:
                if GAP not in made and os.path.basename(path) not in made.split("/"):
                    _report_absent(Path(path), site(where), walk)
        for target in dict.fromkeys(found.targets):
            _check_target(
                target._replace(is_sure=target.is_sure and is_fatal), site(target.where), walk
            )
        for call in found.downloads if need >= Necessity.MAYBE else ():
            call = call._replace(is_sure=call.is_sure and is_alone)
            if (loader := loader_of(call.name)) and loader.kind == "package":
                _require_package(call, site(call.where), walk)
            else:
                self.downloads.append((call, site(call.where)))


def _main_of(started: PythonProgram, walk: Walk) -> Unit | None:
    code, mains = started.code, (u for u in walk.units.values() if u.kind in ("main", "inline"))
    if isinstance(code, MainModule):
        names = (code.name, f"{code.name}.__main__")
        return next((unit for unit in mains if unit.module and unit.module.name in names), None)
    source = code.source if isinstance(code, InlineCode) else None
    return next((u for u in mains if u.file == code.file and source in (None, u.source)), None)


def _source_of(unit: Unit) -> Source:
    return Source(str(unit.file), unit.source, unit.module.package if unit.module else "")


def _modules_of(walk: Walk) -> dict[str, Source]:
    units = (unit for unit in walk.units.values() if unit.kind == "module")
    return {unit.module.name: _source_of(unit) for unit in units if unit.module}


def _globals_of(module: str, own_modules: Container[str]) -> dict[str, Any]:
    """The values that a module has now. A script's also stand for its imports."""
    found = {}
    for name, value in list(vars(sys.modules[module]).items()) if module in sys.modules else ():
        origin = _origin_of(value)
        if origin and module == "__main__" and origin[0] != "__main__":
            is_own = origin[0] in own_modules
            found[name] = Imported(*origin) if is_own else External(".".join(filter(None, origin)))
        elif not (name.startswith("_") or callable(value) or origin):
            # A module's other objects, such as its parser, are taken as its source makes them.
            simple = _simplified(value)
            found |= {name: simple} if simple is not UNKNOWN or module == "__main__" else {}
    return found


def _origin_of(value: object) -> tuple[str, str] | None:
    """The module and the name of a module, a class or a function."""
    if issubclass(type(value), ModuleType):
        return vars(value).get("__name__", ""), ""
    if issubclass(type(value), (type, FunctionType)):
        return str(value.__module__), getattr(value, "__name__", "")
    return None


def _simplified(value: Any, depth: int = 0) -> Any:
    """A live value as plain data, with UNKNOWN for the parts that are not."""
    if isinstance(value, PurePath):
        return PurePosixPath(value)
    if type(value) is argparse.Namespace or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", UNKNOWN)
    if type(value) in (dict, list, tuple) and len(value) <= _MOST_ITEMS and depth < 5:
        if type(value) is not dict:
            return type(value)(_simplified(item, depth + 1) for item in value)
        if all(type(key) in (str, int) for key in value):
            return {key: _simplified(item, depth + 1) for key, item in value.items()}
    is_long = isinstance(value, (str, bytes)) and len(value) > 4096
    is_unresolved = type(value) is str and "${" in value  # OmegaConf fills it in later.
    return value if type(value) in CONSTANTS and not (is_long or is_unresolved) else UNKNOWN


def _report_absent(file: Path, site: UseSite, walk: Walk) -> None:
    workspace, project = walk.workspace, walk.findings.project
    if file.is_relative_to(project.root) and not workspace.selection.matches_exclude(file):
        shown = project.show(file)
        folder = next(each for each in file.parents if os.path.isdir(each))
        lacking, rest = file.relative_to(folder).parts[0], file.relative_to(folder).parts[1:]
        near = [project.show(folder.joinpath(name, *rest)) for name in _names_like(lacking, folder)]
        otherwise = f"if --mount or an earlier job supplies it, say so with --exclude {shown}"
        hint = suggest(
            shown, filter(lambda each: os.path.exists(project.cwd / each), near), otherwise
        )
        walk.findings.absent_file = file
        walk.findings.report(
            "error", "missing-file", site, f"reads {shown}, which does not exist here", hint
        )


def _names_like(name: str, folder: Path) -> Sequence[str]:
    import difflib

    names = (each for each in os.listdir(folder)[:10_000] if not each.endswith(".py"))
    return difflib.get_close_matches(name, names, cutoff=0.75)


def _require_package(call: LibraryCall, site: UseSite, walk: Walk) -> None:
    """A spaCy model is a package, unless its name is a folder's."""
    name, workspace = next(iter(call.args), call.keywords.get("name")), walk.workspace
    if not (isinstance(name, str) and name.isidentifier()):
        return
    if workspace.finder.find(name):
        walk.require(name, site, "loads it as a model", Necessity.MAYBE)
    elif re.fullmatch(r"[a-z]{2,3}_\w+_(sm|md|lg|trf)", name) and not os.path.exists(
        workspace.project.cwd / name
    ):
        # A requirement may supply it.
        walk.require(
            name,
            site,
            "loads it as a model",
            Necessity.CERTAIN if call.is_sure else Necessity.MAYBE,
        )


def _check_target(target: Target, site: UseSite, walk: Walk) -> None:
    finder, parts = walk.workspace.finder, target.name.split(".")
    prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    module = next(filter(None, map(finder.find, prefixes)), None)
    if module is None:
        need = Necessity.CERTAIN if target.is_sure else Necessity.MAYBE
        follow_target(walk, target.name, site, "instantiates it", need)
        return
    name = next(iter(parts[module.name.count(".") + 1 :]), None)
    known = set(finder.submodules(module.folders))
    if name is None or module.kind in ("provided", "extension"):
        return
    if module.file:
        if module.file.suffix != ".py":
            return
        with suppress(SyntaxError, OSError):
            source = module.file.read_bytes()
            facts = walk.workspace.parser.facts(source, bool(module.folders))
            # A library may bind names in ways of its own.
            is_plain = not (facts.makes_names or re.search(rb"sys\.modules|__dict__|lazy", source))
            known |= facts.bound if is_plain else {name}
    if name not in known and (module.file or module.travels or module.kind == "namespace"):
        message = f"instantiates the _target_ {target.name}, and {module.name} has no {name}"
        hint = suggest(name, known, "correct it in the config")
        walk.findings.report(
            "error" if target.is_sure else "warning", "command", site, message, hint
        )
