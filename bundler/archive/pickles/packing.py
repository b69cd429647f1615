"""Pickles a call, and says in the user's terms what could not go in."""

from __future__ import annotations

import itertools
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CellType, ModuleType, SimpleNamespace
from typing import IO, cast

from bundle_runner import revive
from bundle_runner.errors import BundleError
from bundle_runner.manifest import CALL, FUNCTION
from bundler.archive.arguments import Arguments
from bundler.archive.pickles.changed_globals import changed_globals
from bundler.archive.pickles.code import Sources
from bundler.archive.pickles.needs import Needs, Step
from bundler.archive.pickles.pickler import SourcePickler, obstacle
from bundler.archive.pickles.script_state import lost_script_state
from bundler.archive.writer import Payload
from bundler.config.machine import this_machine
from bundler.scan.seeds import Extras
from bundler.scan.workspace import Workspace

_SECRET_NAME = re.compile(r"PASSWORD|PASSWD|SECRET|TOKEN$|(API|ACCESS|PRIVATE)_?KEY$")
_MOST_TEXTS = 1000


def pack_call(
    workspace: Workspace,
    function: Callable[..., object] | None,
    is_importable: bool,
    arguments: Arguments,
) -> tuple[list[Payload], Extras]:
    """`function` is None for a target that was only named, and so has no live values."""
    needs = Needs(workspace, Sources(workspace.project), "the arguments hold one of its objects")
    labelled = [(f"the argument {key!r}", value) for key, value in arguments.items()]
    needs.values += labelled
    payloads = [Payload.of(CALL, _dump(arguments, needs))]
    if function is not None:
        needs.why = "the function uses it"
        payloads += _pack_function(function, is_importable, needs)
    _refuse_secrets(needs)
    _refuse_foreign_bytecode(needs)
    of_globals = (text for _, value in needs.values[len(labelled) :] for text in _texts(value))
    # A Path into the project is moved to the job's copy of it; a string stays as it is.
    of_arguments = {
        _near(text, workspace) if isinstance(text, Path) else text: label
        for label, value in labelled
        for text in _texts(value)
    }
    return payloads, Extras(
        modules=needs.modules,
        names=frozenset(needs.names),
        globals=frozenset(needs.globals),
        fragments=tuple(source.fragment() for source in needs.files.values()),
        cautions=tuple(lost_script_state(needs)),
        global_texts=tuple(sorted({_near(text, workspace) for text in of_globals})),
        argument_texts=of_arguments,
    )


def _pack_function(
    function: Callable[..., object], is_importable: bool, needs: Needs
) -> list[Payload]:
    restored: list[tuple[str, str, object]] = []

    def find_changes() -> tuple[object]:
        for module, name, value in changed_globals(needs):
            restored.append((module, name, needs.portable(f"the global {name!r}", value)))
        return (restored,)

    if is_importable:
        needs.imported.append((function, set()))
    needs.values.append(("the function", function))
    # The changes come second, since pickling the function is what shows which modules it uses.
    arguments = (None if is_importable else function, Step(list, find_changes))
    pieces = _dump(Step(revive.restore_globals, lambda: arguments), needs)
    return [Payload.of(FUNCTION, pieces)] if restored or not is_importable else []


def _dump(value: object, needs: Needs) -> list[memoryview]:
    """An array's piece is a view of its own memory, so it is not copied until it is written."""
    pieces: list[memoryview] = []
    sink = SimpleNamespace(write=lambda data: pieces.append(pickle.PickleBuffer(data).raw()))
    try:
        SourcePickler(cast(IO[bytes], sink), needs).dump(value)
    except Exception as error:
        raise _blame(error, needs) from None
    return pieces


def _blame(error: Exception, needs: Needs) -> BundleError:
    label = "the call"
    # The last to be met is the deepest, and so the most telling.
    for candidate, value in reversed(needs.values):
        if found := obstacle(value, needs):
            label, error = candidate, found
            break
    reason = error.message if isinstance(error, BundleError) else str(error)
    return BundleError(
        f"{label} cannot be pickled: {reason}",
        "pass plain data or a path instead, and make the object inside the function",
    )


def _refuse_secrets(needs: Needs) -> None:
    variables = needs.workspace.project.variables
    secrets = {
        value: name
        for name, value in variables.items()
        if len(value) >= 8 and (_SECRET_NAME.search(name) or re.search(r"://[^/@]+:[^/@]+@", value))
    }
    for label, value in needs.values if secrets else ():
        texts = [str(text) for text in _texts(value)]
        for name in (name for secret, name in secrets.items() if any(secret in t for t in texts)):
            raise BundleError(
                f"{label} holds the value of {name}, and a bundle must hold no secret",
                f"read os.environ[{name!r}] inside the function, and ship with --secret {name}",
            )


def _refuse_foreign_bytecode(needs: Needs) -> None:
    here, there = this_machine().python, needs.workspace.target.python
    if needs.bytecode and here != there:
        raise BundleError(
            f"{needs.bytecode[0]} has no source, and its bytecode is for Python {here}, "
            f"while the bundle is for Python {there}",
            f"define it at the top level of a file, or build with python={here!r}",
        )


def _texts(value: object, depth: int = 3) -> Iterator[str | Path]:
    """The short strings and paths in a value, near its surface."""
    if isinstance(value, (str, Path)):
        if len(text := str(value)) < 4096 and text and "\0" not in text:
            yield value
    elif isinstance(value, CellType):
        yield from _texts(value.cell_contents if value != CellType() else None, depth)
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


def _near(text: str | Path, workspace: Workspace) -> str:
    project = workspace.project
    return project.show(Path(text)) if Path(text).is_relative_to(project.root) else str(text)
