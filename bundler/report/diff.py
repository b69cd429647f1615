"""What differs between two bundles, as data, text or Markdown."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

from bundle_runner.formats.manifest import SOURCES, CondaPin, Pin
from bundle_runner.frozen import frozen
from bundle_runner.venvs.conda import CONDA_FORGE
from bundler.config.units import printable, show_size
from bundler.contents.listing import Contents
from bundler.report.document import InspectDocument
from bundler.report.text import describe_model

T = TypeVar("T")
Section = Literal["bundle", "files", "pins", "models", "arguments"]

# The section and the name of a change that only a hash shows.
PICKLED_VALUES = ("arguments", "pickled values")
UNEXPLAINED = ("bundle", "manifest")

_LARGEST_PATCHED = 1 << 20
_SIGNS = {"added": "+", "removed": "-", "changed": "~"}


@frozen
class Change:
    section: Section
    kind: Literal["added", "removed", "changed"]
    name: str
    before: str | None
    after: str | None
    patch: str | None = None

    @property
    def summary(self) -> str:
        return " → ".join(filter(None, (self.before, self.after)))


@frozen
class Difference:
    same: bool
    rebuilds_venv: bool
    changes: tuple[Change, ...]
    also_changed: tuple[str, ...] = ()  # Fields of the manifest that follow from the changes.


def compare(old: InspectDocument, new: InspectDocument) -> Difference:
    """As far as two documents can tell, which is all that a snapshot allows."""

    def both(
        section: Section,
        table: Callable[[InspectDocument], Mapping[str, T]],
        show: Callable[[T], str],
    ) -> Iterator[Change]:
        return differing(section, table(old), table(new), show)

    changes = [
        *both("bundle", _settings, str),
        *both("files", lambda d: {s.path: s for s in d.sources}, lambda s: show_size(s.size)),
        *_pins(old, new),
        *both("pins", _conda_pins, _show_conda_pin),
        *both("models", _models, str),
        *both("arguments", lambda d: {a.name: a.summary for a in d.arguments}, str),
    ]
    if old.ids.call != new.ids.call and all(change.section != "arguments" for change in changes):
        changes.append(
            Change("arguments", "changed", PICKLED_VALUES[1], old.ids.call[:8], new.ids.call[:8])
        )
    if old.id != new.id and not changes:
        changes.append(Change("bundle", "changed", UNEXPLAINED[1], old.id[:8], new.id[:8]))
    # Two jobs may have had one bundle, and other arguments.
    is_same = (old.id, old.entry, old.arguments) == (new.id, new.entry, new.arguments)
    return Difference(is_same, old.ids.environment != new.ids.environment, tuple(changes))


def differing(
    section: Section, before: Mapping[str, T], after: Mapping[str, T], show: Callable[[T], str]
) -> Iterator[Change]:
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            kind = "added" if name not in before else "removed" if name not in after else "changed"
            sides = (show(side[name]) if name in side else None for side in (before, after))
            yield Change(section, kind, name, *sides)  # type: ignore[arg-type]


def with_patches(difference: Difference, old: Contents, new: Contents) -> Difference:
    paths = {SOURCES + change.name for change in difference.changes if change.section == "files"}
    before, after = _texts(old, paths), _texts(new, paths)

    def patched(change: Change) -> Change:
        path = SOURCES + change.name
        a, b = before.get(path, []), after.get(path, [])
        if change.section != "files" or a is None or b is None:
            return change
        lines = difflib.unified_diff(a, b, f"a/{change.name}", f"b/{change.name}", lineterm="")
        return replace(
            change, patch="\n".join(printable(line.expandtabs(4)) for line in lines) or None
        )

    return replace(difference, changes=tuple(map(patched, difference.changes)))


def as_text(difference: Difference) -> str:
    lines = []
    for section in dict.fromkeys(change.section for change in difference.changes):
        lines.append(section.capitalize())
        lines += [
            printable(f"  {_SIGNS[change.kind]} {change.name}  {change.summary}")
            for change in difference.changes
            if change.section == section
        ]
    patches = [f"\n{change.patch}" for change in difference.changes if change.patch]
    return "\n".join([*lines, *_also(difference), _conclusion(difference), *patches])


def as_markdown(difference: Difference) -> str:
    lines = [f"**{_conclusion(difference)}**"]
    if difference.changes:
        lines += ["", "| Part | Name | Change | Before | After |", "|---|---|---|---|---|"]
    for c in difference.changes:
        lines.append(
            f"| {c.section} | {_cell(c.name)} | {c.kind} | {_cell(c.before)} | {_cell(c.after)} |"
        )
    for line in _also(difference):
        lines += ["", line]
    for patch in filter(None, (change.patch for change in difference.changes)):
        fence = _fence(patch, 3)
        lines += ["", f"{fence}diff", patch, fence]
    return "\n".join(lines)


def _settings(document: InspectDocument) -> dict[str, str]:
    settings = {
        name: getattr(document, name)
        for name in ("entry", "signature", "python", "platform", "cwd")
    }
    return settings | {"indexes": " ".join(document.indexes), "runner": document.ids.runner[:8]}


def _models(document: InspectDocument) -> dict[str, str]:
    return {model.flag: describe_model(model) for model in document.models}


def _pins(old: InspectDocument, new: InspectDocument) -> list[Change]:
    """The code's pins apart from the runner's: one that the code drops may still be Ray's."""
    own = list(differing("pins", _by_name(old.requirements), _by_name(new.requirements), _show_pin))
    sides = {change.name: {change.before, change.after} for change in own}
    runners = [
        replace(change, name=f"{change.name} (runner)") if change.name in sides else change
        for change in differing("pins", _by_name(old.runtime), _by_name(new.runtime), _show_pin)
        if sides.get(change.name) != {change.before, change.after}
    ]
    return sorted(own + runners, key=lambda change: change.name)


def _by_name(pins: Sequence[Pin]) -> dict[str, Pin]:
    of_pip = (pin for pin in pins if not pin.from_conda)
    return {pin.name: replace(pin, direct=False, optional=False) for pin in of_pip}


def _conda_pins(document: InspectDocument) -> dict[str, CondaPin]:
    return {f"{pin.name} (conda)": replace(pin, direct=False) for pin in document.conda}


def _show_conda_pin(pin: CondaPin) -> str:
    channel = "" if pin.channel == CONDA_FORGE else f" from {pin.channel}"
    return f"{pin.version}={pin.build}{channel}"


def _show_pin(pin: Pin) -> str:
    extras = f" [{','.join(pin.extras)}]" if pin.extras else ""
    hashed = " (hashed)" if pin.hashes else ""
    return (pin.url or pin.version) + extras + hashed + (f" from {pin.index}" if pin.index else "")


def _also(difference: Difference) -> list[str]:
    names = ", ".join(difference.also_changed)
    return [f"Also changed in the manifest: {names}."] if names else []


def _conclusion(difference: Difference) -> str:
    if difference.same:
        return "The bundles are the same."
    return f"The venv will be {'rebuilt' if difference.rebuilds_venv else 'reused'}."


def _texts(bundle: Contents, paths: set[str]) -> dict[str, Sequence[str] | None]:
    """Returns None for a file that is too large, or no text."""
    texts: dict[str, Sequence[str] | None] = {}
    for member, chunks in bundle.checked_files():
        if member.path in paths:
            data = b"".join(chunks) if member.size <= _LARGEST_PATCHED else b"\0"
            texts[member.path] = (
                None if b"\0" in data else data.decode(errors="replace").splitlines()
            )
    return texts


def _cell(text: str | None) -> str:
    """In a code span nothing is markup, except that a table still splits at `|`."""
    if not text:
        return ""
    fence = _fence(text, 1)
    return f"{fence} {printable(text)} {fence}".replace("\\|", "\\ |").replace("|", "\\|")


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, *(len(run) + 1 for run in re.findall(r"`*", text)))
