"""Checks a bundle against its hashes, the project's policy and a snapshot."""

from __future__ import annotations

import fnmatch
import pickletools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO

from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.formats.manifest import FORMAT, SOURCES, Manifest, Member, Notice
from bundle_runner.frozen import frozen
from bundler.config.files import read_text
from bundler.config.machine import parse_python
from bundler.config.project import Project, read_table
from bundler.config.units import parse_size, printable, show_size
from bundler.contents.listing import Contents
from bundler.project.secrets import LARGEST_SEARCHED_TEXT, find_secrets
from bundler.report.diff import UNEXPLAINED, compare
from bundler.report.document import InspectDocument, document_of
from bundler.scan.findings import NOTE_CODES, WARNING_CODES
from bundler.scan.graph import WIDENED_FILE, read_edges, target_of

# Our own steps for loading a call only point into the bundle's sources; dill's can hold anything.
_OUR_LOADERS = ("bundle_runner.revive.*", "bundle_runner.revive_classes.*")
_OPAQUE_LOADER = "bundle_runner.revive.load_with_dill"
# A script's classes and annotations are made of these.
_BUILT_IN = "object type bool int float str bytes list tuple dict set frozenset property"
_PARTS_OF_CLASSES = (
    *(f"builtins.{name}" for name in (*_BUILT_IN.split(), "classmethod", "staticmethod")),
    *("builtins.Ellipsis", "builtins.*Error", "builtins.Exception", "abc.ABC", "abc.ABCMeta"),
    *("enum.[A-Z]*", "typing.[A-Z]*", "types.GenericAlias", "_operator.getitem", "_operator.or_"),
    "_functools.reduce",  # For `int | None`.
)
COMPUTED = "<a name that is computed>"

_TEXTS = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "UNICODE"}
# Our step that imports a module's global. What counts is the global, named by its two arguments.
_IMPORTER = "bundle_runner.revive.imported"


@frozen
class CheckPolicy:
    """`[tool.bundle.check]`. Lists of names take `*` as a wildcard."""

    max_size: str | None = None
    deny: tuple[str, ...] = ()
    allow: tuple[str, ...] | None = None
    require_hashes: bool = False
    python: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()
    pickle_classes: tuple[str, ...] | None = None
    secrets: bool = True
    secrets_ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # A mistake here would be a check that can never fail.
        if self.max_size is not None:
            parse_size(self.max_size)
        for version in self.python:
            parse_python(version, "python")
        for code in self.fail_on:
            if code not in (known := (*WARNING_CODES, *NOTE_CODES)):
                hint = suggest(code, known, f"the codes are: {', '.join(known)}")
                raise BundleError(f"fail_on names {code!r}, which is no warning's code", hint)


def read_policy(project: Project) -> CheckPolicy:
    return read_table(
        CheckPolicy, project.settings.get("check", {}), project.settings_origin, "check"
    )


def check_bundle(bundle: Contents, policy: CheckPolicy, strict: bool) -> list[Notice]:
    """Returns what fails. A damaged bundle raises instead."""
    manifest = bundle.manifest
    places = {SOURCES + source.path: source.place for source in manifest.sources}
    findings = list(_check_manifest(manifest, policy))
    for member, chunks in bundle.checked_files():
        if member.path in places:
            findings += _check_secrets(places[member.path], member, chunks, policy)
        elif member.path.startswith("calls/"):
            findings += _check_pickle(member, chunks, policy)
    findings += [w for w in manifest.warnings if strict or w.code in policy.fail_on]
    # The other notes with a warning's code are those that a flag has dealt with.
    notes = (note for note in manifest.notes if note.minor or note.code in NOTE_CODES)
    return findings + [note for note in notes if note.code in policy.fail_on]


def check_entry_command(bundle: Contents, project: Project) -> list[Notice]:
    """A build refuses these, but an earlier release's did not."""
    from bundler.contents.command_check import command_findings

    found = command_findings(bundle, bundle.manifest.entry.command, project, is_for_job=False)
    return [
        Notice(
            p.code,
            p.message,
            p.hint,
            found.project.show(p.site.file) if p.site.file else None,
            p.site.line,
        )
        for p in found.problems
        if p.severity == "error"
    ]


def check_snapshot(manifest: Manifest, file: Path) -> list[Notice]:
    hint = f"if that is meant: bundle inspect FILE --json > {file}"
    try:
        snapshot = records.decode(InspectDocument, read_text(file).encode(), str(file), FORMAT)
    except records.ShapeError as error:
        raise BundleError(
            error.message, f"make it with: bundle inspect FILE --json > {file}"
        ) from None
    places = {source.path: source.place for source in manifest.sources}
    document = document_of(manifest)
    if snapshot.command and document.command:
        snapshot, document = _without_widening(snapshot, document)
    return [
        Notice(
            "drift",
            f"differs from the snapshot: {change.name} is {change.kind} ({change.summary})",
            hint,
            places.get(change.name) if change.section == "files" else None,
        )
        for change in compare(snapshot, document).changes
        # These two change with our own version, which is not the project's drift.
        if (change.section, change.name) not in (("bundle", "runner"), UNEXPLAINED)
    ]


def _without_widening(*documents: InspectDocument) -> Iterator[InspectDocument]:
    """A command also gets the project's other files, and optional pins for what those import."""
    reached = {
        edge.target.partition(":")[2]
        for each in documents
        for edge in each.graph
        if edge.why != WIDENED_FILE
    }
    widened = {target_of(e).name for each in documents for e in each.graph if e.why == WIDENED_FILE}
    unrelated, pins = (
        widened - reached,
        [{pin.key for pin in each.requirements} for each in documents],
    )
    shared = set.intersection(*pins)
    for each in documents:
        own = (
            s
            for s in each.sources
            if s.module in reached or unrelated.isdisjoint((s.path, s.place))
        )
        kept = (pin for pin in each.requirements if not pin.optional or pin.key in shared)
        yield replace(each, sources=tuple(own), requirements=tuple(kept))


def _check_manifest(manifest: Manifest, policy: CheckPolicy) -> Iterator[Notice]:
    size = sum(member.size for member in manifest.files)
    if policy.max_size and size > parse_size(policy.max_size):
        largest = max(manifest.files, key=lambda member: member.size)
        message = f"the bundle unpacks to {show_size(size)}, over max_size ({policy.max_size})"
        yield Notice(
            "too-large", message, f"{largest.path} is the largest, at {show_size(largest.size)}"
        )
    if policy.python and manifest.python not in [parse_python(v, "python") for v in policy.python]:
        message = f"Python {manifest.python} is not among {', '.join(policy.python)}"
        yield Notice("python-version", message, f"build with --python {policy.python[0]}")
    pinned = {canonicalize_name(pin.name) for pin in manifest.requirements}
    pinned |= {canonicalize_name(pin.name) for pin in manifest.conda}
    # Local installs travel as source, and count too.
    named = {target.name for _, target in read_edges(manifest.graph) if target.kind == "dist"}
    for name in sorted(pinned | named):
        hint = f"`bundle inspect FILE --why {name}` shows what needs it"
        if _matches(name, map(canonicalize_name, policy.deny)):
            yield Notice("denied", f"{name} is denied", hint)
        elif policy.allow is not None and not _matches(name, map(canonicalize_name, policy.allow)):
            yield Notice("not-allowed", f"{name} is not among the allowed distributions", hint)
    for model in manifest.models:
        if _matches(model.name.lower(), (pattern.lower() for pattern in policy.deny)):
            yield Notice("denied", f"the model {model.flag} is denied", f"{model.where} names it")
    unhashed = [pin.name for pin in manifest.pip_pins(with_ray=False) if not pin.hashes]
    unhashed += [pin.name for pin in manifest.conda if not pin.sha256]
    if policy.require_hashes and unhashed:
        yield Notice(
            "no-hashes", f"these pins have no hashes: {', '.join(unhashed)}", "build with --hashes"
        )


def _check_secrets(
    place: str, member: Member, chunks: Iterable[bytes], policy: CheckPolicy
) -> Iterator[Notice]:
    if policy.secrets and not _matches(place, policy.secrets_ignore):
        is_source = member.path.startswith(SOURCES)
        hint = "pass it with --secret NAME; if it is no secret, list the file in secrets_ignore"
        for line, what in find_secrets(chunks, thorough=member.size <= LARGEST_SEARCHED_TEXT):
            subject = "seems" if is_source else f"an argument or a global ({place}) seems"
            where = (place, line) if is_source else (None, None)
            yield Notice("secret", f"{subject} to hold {what}", hint, *where)


def _check_pickle(member: Member, chunks: Iterable[bytes], policy: CheckPolicy) -> Iterator[Notice]:
    if policy.pickle_classes is None:
        yield from _check_secrets(member.path, member, chunks, policy)
        return
    with tempfile.TemporaryFile() as copy:
        copy.writelines(chunks)
        copy.seek(0)
        yield from _check_secrets(
            member.path, member, iter(lambda: copy.read(1 << 20), b""), policy
        )
        copy.seek(0)
        try:
            names = names_in_pickle(copy)
        except (ValueError, MemoryError, OverflowError):
            yield Notice("pickle-class", f"{member.path} is not a pickle", "build the bundle again")
            return
    for name in sorted(names):
        is_ours = name != _OPAQUE_LOADER and name.count(".") == 2 and _matches(name, _OUR_LOADERS)
        is_harmless = name.count(".") == 1 and _matches(name, _PARTS_OF_CLASSES)
        if not (is_ours or is_harmless) and not _matches(name, policy.pickle_classes):
            yield Notice(
                "pickle-class",
                f"{member.path} names {name}",
                "add it to pickle_classes if it is safe",
            )


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def names_in_pickle(file: IO[bytes]) -> set[str]:
    """Raises ValueError for what is no pickle. A name that cannot be read off is `COMPUTED`."""
    names: set[str] = set()
    memo: dict[int, object] = {}
    stack: list[object] = [None] * 3  # Its top: text, the importer, or None for anything else.
    importer, unread_imports = object(), 0
    for opcode, argument, _ in pickletools.genops(file):
        kind, pushed = opcode.name, None
        is_name = all(isinstance(part, str) for part in stack[1:])
        name = f"{stack[1]}.{stack[2]}" if is_name else COMPUTED
        if kind == "MEMOIZE" or kind.endswith("PUT"):
            memo[len(memo) if argument is None else int(argument)] = stack[2]
        elif kind in _TEXTS or kind.endswith("GET"):
            pushed = str(argument) if kind in _TEXTS else memo.get(int(argument or 0))
            stack = [*stack[1:], pushed]
        elif kind != "FRAME":
            if kind in ("GLOBAL", "INST"):
                names.add(str(argument).replace(" ", "."))
                unread_imports += _IMPORTER in names
            elif kind == "STACK_GLOBAL" and name == _IMPORTER:
                pushed = importer
            elif kind == "STACK_GLOBAL" or (kind == "TUPLE2" and stack[0] is importer):
                names.add(name)
                unread_imports -= kind == "TUPLE2"
            elif kind.startswith("EXT"):
                names.add(COMPUTED)
            stack = [None, None, pushed]
        unread_imports += pushed is importer
    return names | {COMPUTED} if unread_imports else names


def annotation(level: str, notice: Notice, folder: PurePosixPath) -> str:
    """`folder` is where the project lies in the repository."""
    properties = {
        "title": notice.code,
        "file": notice.file and folder / notice.file,
        "line": notice.line,
    }
    given = ",".join(f"{key}={_property(str(value))}" for key, value in properties.items() if value)
    return (
        f"::{level} {given}::{'%0A'.join(map(_data, filter(None, (notice.message, notice.hint))))}"
    )


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
