"""Pickles calls, and gathers what their bundle must hold."""

from __future__ import annotations

import functools
import glob
import itertools
import pickle
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CellType, CodeType, MethodType, ModuleType

from bundle_runner import revive
from bundle_runner.decorated import undecorated
from bundle_runner.errors import BundleError
from bundle_runner.values import process_state
from bundle_runner.values.classes import is_plain
from bundle_runner.values.pickler import PROTOCOL
from bundle_runner.values.settings import changed_settings
from bundle_runner.values.steps import Step
from bundle_runner.wrappers.loops import Split
from bundle_runner.wrappers.random_generators import get_state, is_random_generator
from bundler.project.secrets import secret_named_in, secret_values, token_in
from bundler.scan.entries.command_line import refuse_secrets
from bundler.scan.roots import Extras
from bundler.scan.workspace import Workspace
from bundler.serialize import Arguments, Pieces
from bundler.serialize.bindings import Binding
from bundler.serialize.changed_globals import Change, Reached, changed_globals, own_code
from bundler.serialize.code import SourceFile, Sources
from bundler.serialize.dumping import Pickled, dump, share_memory, share_state
from bundler.serialize.lost_settings import lost_settings
from bundler.serialize.needs import Caution, Needs
from bundler.serialize.script_state import (
    copied_generator,
    lookups_by_text,
    refuse_copied_generators,
    refuse_edited_modules,
)
from bundler.serialize.seeded_generators import current_states, draw_seeds

_CallerState = tuple[process_state.Settings, process_state.Generators]
_MOST_TEXTS = 1000
_NUMBERS = (int, float, bool, type(None))


@dataclass
class Gathered:
    """What all the pickles so far need of their bundle."""

    modules: dict[str, str] = field(default_factory=dict)
    targets: dict[str, str] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    lines: dict[Path, set[int]] = field(default_factory=dict)
    cautions: dict[Caution, None] = field(default_factory=dict)
    is_sent: dict[str, bool] = field(default_factory=dict)  # For each global.
    global_texts: dict[str, str] = field(default_factory=dict)  # Each text with its global's name.
    argument_texts: dict[str, str] = field(default_factory=dict)

    @property
    def marks(self) -> frozenset[object]:
        """The needs as a set. A bundle that was built for a superset can serve these pickles."""
        lines = ((file, line) for file, used in self.lines.items() for line in used)
        texts = ((text,) for text in (*self.global_texts, *self.argument_texts))
        return frozenset([*self.modules, *texts, *lines])

    def __or__(self, other: Gathered) -> Gathered:
        both = Gathered(**{name: mine | vars(other)[name] for name, mine in vars(self).items()})
        for file in self.lines.keys() & other.lines.keys():
            both.lines[file] = self.lines[file] | other.lines[file]
        return both


class Packer:
    """Pickles functions and arguments, and gathers what their bundle must hold."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._sources = workspace, Sources(workspace.project)
        self._files: dict[Path, SourceFile] = {}
        self._secrets = secret_values(workspace.project.variables)
        self.gathered = Gathered()
        self.jobs: dict[int, object] = {}  # Those whose results are among the values.
        self.class_ids: dict[str, None] = {}
        self.bindings: dict[str, Binding] = {}  # The globals that the pickles have read.
        self.reached: Reached = {}  # Code among the arguments: `function` sends its globals too.
        self._restored: set[str] = set()
        self._project_code: dict[CodeType, ModuleType] = {}
        self._is_for_many = False
        self._shared: Arguments = {}  # What all calls are given, if a random generator is in it.
        self._generators: dict[int, tuple[object, int]] = {}  # By id: those that calls were given.
        self.kept_sources: dict[str, bytes] = {}  # By module, to send in place of its file.
        self.has_initializer = False  # It may give each process generators of its own.

    def arguments(self, arguments: Arguments, is_one_of_many: bool = False) -> Pieces:
        """For one call of many, a string is recorded only if it names a file."""
        self._is_for_many |= is_one_of_many
        state = _caller_state(draw_seeds()) if is_one_of_many else None
        pieces, pickled = self._arguments(arguments, is_one_of_many, state)
        if pickled and is_one_of_many:
            self._refuse_repeated_generator(arguments)
        return pieces

    def _refuse_repeated_generator(self, arguments: Arguments) -> None:
        """At home, the second call would go on from where the first has left it."""
        given = {id(v): (k, v) for k, v in arguments.items() if is_random_generator(v)}
        for key, generator in given.values():
            state = generator, hash(get_state(generator))
            if self._generators.get(id(generator)) == state:
                raise copied_generator(f"the argument {key!r}, which an earlier call had too,")
            self._generators[id(generator)] = state

    def function(self, function: Callable[..., object], is_entry: bool = False) -> Pieces | None:
        """An entry that is imported by name needs a pickle only if globals have changed."""
        pickled = self._function(function, is_entry)
        return pickled.pieces if pickled else None

    def whole_call(
        self,
        function: Callable[..., object],
        is_entry: bool,
        arguments: Arguments,
        generators: process_state.Generators | None,
    ) -> tuple[Pieces | None, Pieces]:
        """Objects that the arguments share with the function's globals stay shared.

        By default the call gets the random generators as they are now.
        """
        state = _caller_state(current_states() if generators is None else generators)
        pieces, given = self._arguments(arguments, False, state)
        held = given.pickler.memo.copy() if given else {}
        pickled = self._function(function, is_entry, held)
        if (
            pickled
            and given
            and (share_state(pickled, given, held) or share_memory(pickled, given))
        ):
            pickled = self._function(function, is_entry, held, arguments)
            pieces = self._with_state(state, Step.of(revive.shared_arguments))
        return pickled.pieces if pickled else None, pieces

    def _arguments(
        self, arguments: Arguments, is_one_of_many: bool, state: _CallerState | None
    ) -> tuple[Pieces, Pickled | None]:
        if all(type(value) in _NUMBERS for value in arguments.values()):
            return self._with_state(state, arguments), None
        labelled = [(f"the argument {key!r}", value) for key, value in arguments.items()]

        def prepare(needs: Needs) -> object:
            needs.values += labelled
            return _starting_from(state, arguments)

        why = "the arguments hold one of its objects"
        pickled = dump(self._workspace, self._sources, why, prepare)
        needs = pickled.needs
        self._gather(needs, len(labelled))
        self.reached |= own_code(needs)
        if needs.has_generator and not is_one_of_many:
            self._shared = arguments
        for label, value in labelled:
            for text in _texts(value):
                name = self._relative(text)
                if not is_one_of_many or next(glob.iglob(name), None):
                    self.gathered.argument_texts[name] = label
        return pickled.pieces, pickled

    def _with_state(self, state: _CallerState | None, plain: object) -> Pieces:
        """A setting may be a function, as pandas's `float_format` is."""
        value = _starting_from(state, plain)
        if is_plain(changed_settings(), depth=6):
            return [memoryview(pickle.dumps(value, PROTOCOL))]
        pickled = dump(self._workspace, self._sources, "a setting holds it", lambda _: value)
        self._gather(pickled.needs, 0)
        return pickled.pieces

    def _function(
        self,
        function: Callable[..., object],
        is_entry: bool,
        given: Container[int] = (),
        arguments: Arguments | None = None,
    ) -> Pickled | None:
        """`given` has the ids of what the arguments hold. Any `arguments` join this pickle."""
        changes: list[Change] = []

        def prepare(needs: Needs) -> object:
            def values() -> tuple[object]:
                changes[:] = changed_globals(needs, self._restored, given)
                return ([(c.module, c.name, c.portable(needs)) for c in changes],)

            def rebound() -> tuple[object]:
                return ([f"{c.module}.{c.name}" for c in changes if c.is_rebound],)

            needs.imported += self.reached.values()
            needs.given += (arguments or {}).values()
            if is_entry:
                needs.imported.append((function, set()))
            needs.values.append(("the function", function))
            # The changes come second, since pickling the function shows which modules it uses.
            loading = Step.of(
                revive.restore_globals,
                None if is_entry else function,
                Step(revive.first, values),
                Step(revive.first, rebound),
                arguments,
            )
            return _under_settings(loading)

        pickled = dump(self._workspace, self._sources, "the function uses it", prepare)
        if any((change.module, change.name) == ("sys", "argv") for change in changes):
            refuse_secrets(sys.argv or [""], self._workspace.project.variables, "sys.argv")
        self._restored.update(f"{change.module}.{change.name}" for change in changes)
        self._gather(pickled.needs, 0)
        # What a method's object or a partial holds is an argument too.
        held = filter(glob.glob, map(self._relative, _texts(undecorated(function))))
        self.gathered.argument_texts |= dict.fromkeys(held, "the function")
        # The shares of a loop are meant to start alike.
        is_copied = self._is_for_many and not (isinstance(function, Split) or self.has_initializer)
        if is_copied and (pickled.needs.has_generator or self._shared):
            refuse_copied_generators(pickled.needs, function, self._shared)
        return pickled if changes or not is_entry else None

    def call(
        self, function: Callable[..., object], given: Arguments
    ) -> tuple[Pieces | None, Pieces]:
        """One of many calls, each with a function of its own."""
        self.reached = {}
        arguments = self.arguments(given, is_one_of_many=True)
        return self.function(function), arguments

    def gather_config(self, leaves: list[tuple[str, object]]) -> None:
        """A config's `_target_` strings are imports, and any other text in it may be a path."""
        needs = Needs(self._workspace, self._sources)
        needs.values += [(f"the config's {key}", value) for key, value in leaves]
        self._refuse_secrets(needs)
        for key, value in leaves:
            if not isinstance(value, str) or "${" in value:
                continue
            if key.rpartition(".")[2] == "_target_":
                self.gathered.targets.setdefault(value, f"the config's {key} names it")
            else:
                self.gathered.global_texts |= dict.fromkeys(map(self._relative, _texts(value)), key)

    def extras(self) -> Extras:
        read = {c: m for c, m in self._project_code.items() if m.__name__ not in self.kept_sources}
        refuse_edited_modules(read, self._sources)
        found = self.gathered
        return Extras(
            modules=dict(found.modules),
            sources=self.kept_sources,
            targets=dict(found.targets),
            names=frozenset(found.names),
            globals=frozenset(found.globals),
            fragments=tuple(self._files[file].fragment() for file in found.lines),
            cautions=tuple(found.cautions),
            global_texts=dict(sorted(found.global_texts.items())),
            argument_texts=dict(found.argument_texts),
        )

    def start_from(self, earlier: Gathered) -> None:
        self.gathered = earlier | Gathered()
        for file, source in self._files.items():
            source.used = set(earlier.lines.get(file, ()))

    def _gather(self, needs: Needs, first_global: int) -> None:
        self._refuse_secrets(needs)
        found = self.gathered
        found.modules |= {k: v for k, v in needs.modules.items() if k not in found.modules}
        found.names |= needs.names
        found.globals |= needs.globals
        found.lines |= {file: set(source.used) for file, source in needs.files.items()}
        found.cautions |= dict.fromkeys(
            (*needs.cautions, *lookups_by_text(needs), *lost_settings(needs, found.modules))
        )
        found.is_sent |= needs.is_sent
        values = needs.values[first_global:]
        for label, value in values:
            name = label.split()[-1].strip("'")
            found.global_texts |= dict.fromkeys(map(self._relative, _texts(value)), name)
        self._files |= needs.files
        self._project_code |= needs.project_code
        self.bindings |= needs.bindings
        self.class_ids |= dict.fromkeys(needs.class_ids)
        self.jobs |= {id(job): job for job in needs.jobs}

    def _refuse_secrets(self, needs: Needs) -> None:
        for label, value in needs.values:
            text = "\n".join(map(str, _texts(value)))
            name = secret_named_in(text, self._secrets)
            if what := f"the value of {name}" if name else token_in(text):
                name = name or "NAME"
                raise BundleError(
                    f"{label} holds {what}, and a bundle must hold no secret",
                    f"read os.environ[{name!r}] inside the function, and ship with --secret {name}",
                )

    def _relative(self, text: str | Path) -> str:
        project = self._workspace.project
        inside = project.inner_path(Path(text))
        # The dot marks it as a path, where a bare word may be anything.
        is_path = inside or (isinstance(text, Path) and not text.is_absolute())
        return f"./{project.show(inside) if inside else text}" if is_path else str(text)


def _caller_state(generators: process_state.Generators) -> _CallerState | None:
    settings = changed_settings()
    return (settings, generators) if settings or generators else None


def _starting_from(state: _CallerState | None, value: object) -> object:
    """What loads as `value`, and gives the call that state."""
    if state is None:
        return _under_settings(value)
    settings = Step.of(process_state.apply_settings, state[0])
    return Step.of(process_state.starting_from, settings, state[1], value)


def _under_settings(value: object) -> object:
    """What loads as `value`, once the libraries' settings are as they are here."""
    if settings := changed_settings():
        return Step.of(revive.last, Step.of(process_state.apply_settings, settings), value)
    return value


def _texts(value: object, depth: int = 3) -> Iterator[str | Path]:
    """The short strings and paths in a value, down to `depth` levels."""
    if isinstance(value, (str, Path)):
        if len(text := str(value)) < 4096 and text and "\0" not in text:
            yield value
    elif isinstance(value, CellType):
        yield from _texts(value.cell_contents if value != CellType() else None, depth)
    elif isinstance(value, MethodType):
        yield from _texts(value.__self__, depth)
    elif isinstance(value, functools.partial):
        yield from _texts((value.func, *value.args, *value.keywords.values()), depth)
    elif depth and isinstance(value, (list, tuple, set, dict)):
        items = value.values() if isinstance(value, dict) else value
        inner = (
            text
            for item in itertools.islice(items, _MOST_TEXTS)
            for text in _texts(item, depth - 1)
        )
        yield from itertools.islice(inner, _MOST_TEXTS)
    elif depth and not callable(value) and not isinstance(value, ModuleType):
        yield from _texts(getattr(value, "__dict__", None), depth - 1)
