"""What differs between two bundles, including all that `inspect --json` leaves out."""

from __future__ import annotations

import ast
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from bundle_runner.formats import manifest as layout
from bundle_runner.formats import records
from bundle_runner.formats.manifest import SOURCES, Manifest, Member
from bundler.config.units import show_size
from bundler.contents.listing import Contents
from bundler.report.diff import (
    PICKLED_VALUES,
    UNEXPLAINED,
    Change,
    Difference,
    Section,
    compare,
    differing,
)
from bundler.report.document import document_of

_LONGEST_VALUE = 100

# A field or a member that is in neither of these sets, such as a new one, is always listed.
# These are listed in full under another name.
_COVERED = {
    *("entry.name", "entry.signature", "python", "platform", "cwd", "indexes", "files"),
    *("requirements", "arguments"),
    *(layout.REQUIREMENTS, layout.PYTHON_VERSION, layout.RUNNER, layout.CALL),
}
# These change with almost any edit. Beside other changes they are only named.
_DERIVED = {
    *("entry.parameters", "entry.reads", "sources", "runtime.always", "runtime.ray"),
    *("portable", "pickled_names", "sure_imports", "graph", "left_out", "warnings", "notes"),
    *("conda", "models"),
}


def compare_bundles(first: Contents, second: Contents) -> Difference:
    old, new = first.manifest, second.manifest
    difference = compare(document_of(old), document_of(new))
    changes = [
        change
        for change in difference.changes
        if (change.section, change.name) not in (UNEXPLAINED, PICKLED_VALUES)
    ]
    changes += _pickled_values(old, new, changes)
    listed = {(change.section, change.name) for change in changes}
    changes += [c for c in _pin_roles(old, new) if (c.section, c.name) not in listed]
    changes += _modes(old, new)
    rest = [*_members(old, new), *_fields(old, new), *_unknown_fields(first, second)]
    changes += [change for change in rest if change.name not in _COVERED | _DERIVED]
    if not changes:
        return replace(difference, changes=tuple(rest) or difference.changes)
    changes.sort(key=lambda change: get_args(Section).index(change.section))
    also = tuple(change.name for change in rest if change.name in _DERIVED)
    return replace(difference, changes=tuple(changes), also_changed=also)


def _pickled_values(old: Manifest, new: Manifest, changes: list[Change]) -> list[Change]:
    """One pickle holds all the arguments, so any whose summary is partial may have changed."""
    before, after = (
        next((file.sha256[:8] for file in side.files if file.path == layout.CALL), None)
        for side in (old, new)
    )
    unchanged = set(old.arguments) & set(new.arguments)
    is_explained = any(change.section == "arguments" for change in changes) and all(
        _is_whole(argument.summary) for argument in unchanged
    )
    if before == after or is_explained:
        return []
    return [Change("arguments", "changed", PICKLED_VALUES[1], before, after)]


def _is_whole(summary: str) -> bool:
    try:
        ast.literal_eval(summary)
    except (ValueError, SyntaxError):
        return False
    return "..." not in summary


def _pin_roles(old: Manifest, new: Manifest) -> Iterator[Change]:
    before, after = (
        {
            pin.name: ("direct" if pin.direct else "indirect")
            + (", optional" if pin.optional else "")
            for pin in side.requirements
            if not pin.from_conda
        }
        for side in (old, new)
    )
    return differing("pins", before, after, str)


def _modes(old: Manifest, new: Manifest) -> Iterator[Change]:
    before, after = (
        {
            file.path.removeprefix(SOURCES): "executable" if file.executable else "not executable"
            for file in side.files
            if file.path.startswith(SOURCES)
        }
        for side in (old, new)
    )
    # Its own section, so that a file that was also edited does not get its patch twice.
    return (c for c in differing("bundle", before, after, str) if c.kind == "changed")


def _members(old: Manifest, new: Manifest) -> Iterator[Change]:
    """Those that are no file of the project: wheels, the pickled function and its globals."""

    def others(side: Manifest) -> dict[str, Member]:
        sources = {SOURCES + source.path for source in side.sources}
        return {file.path: file for file in side.files if file.path not in sources}

    def show(file: Member) -> str:
        return f"{show_size(file.size)} ({file.sha256[:8]})"

    return differing("bundle", others(old), others(new), show)


def _fields(old: Any, new: Any, prefix: str = "") -> Iterator[Change]:
    for field in dataclasses.fields(old):
        name, before, after = prefix + field.name, *(getattr(s, field.name) for s in (old, new))
        if before == after or name == "id":
            continue
        if dataclasses.is_dataclass(before) and type(before) is type(after):
            yield from _fields(before, after, f"{name}.")
        elif isinstance(before, tuple) and isinstance(after, tuple):
            yield _items_changed(name, before, after)
        else:
            yield Change("bundle", "changed", name, _show(before), _show(after))


def _unknown_fields(old: Contents, new: Contents) -> Iterator[Change]:
    """Those that a later version wrote."""
    known = {field.name for field in dataclasses.fields(old.manifest)}
    before, after = (
        {name: value for name, value in json.loads(side.raw_manifest).items() if name not in known}
        for side in (old, new)
    )
    return differing("bundle", before, after, _show)


def _items_changed(name: str, before: tuple[object, ...], after: tuple[object, ...]) -> Change:
    """Shows the items that only one side has, or all of them if only their order differs."""
    old, new = ([records.encode(item).decode() for item in side] for side in (before, after))
    shared = set() if set(old) == set(new) else set(old) & set(new)
    gone, come = (", ".join(item for item in side if item not in shared) for side in (old, new))
    kind: Any = "changed" if gone and come else "removed" if gone else "added"
    return Change("bundle", kind, name, _cut(gone) or None, _cut(come) or None)


def _show(value: object) -> str:
    return _cut(value if isinstance(value, str) else records.encode(value).decode())


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
