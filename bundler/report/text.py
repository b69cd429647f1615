"""One readable screen about a bundle."""

from __future__ import annotations

import re
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from bundle_runner.formats.manifest import Model
from bundler.config.units import counted, describe_notice, printable, show_size
from bundler.report.document import InspectDocument, ListedSource

_WIDTH = 100
_TREE_ROWS = 24
_MOST_GLOBALS = 20


def headline(document: InspectDocument) -> str:
    machine = f"Python {document.python} on {document.platform}"
    return f"{machine}, {show_size(document.size)} unpacked, id {document.id[:12]}"


def overview(document: InspectDocument) -> str:
    lines = [
        document.entry + document.signature,
        headline(document),
    ]
    size = show_size(sum(source.size for source in document.sources))
    arguments = [f"{argument.name} = {argument.summary}" for argument in document.arguments]
    pins = [pin for pin in document.requirements if not pin.from_conda]
    needed = [pin for pin in pins if not pin.optional]
    call = {"Arguments": arguments + list(_wrapped("pickled", document.pickled_names))}
    sections = {
        **({} if document.command else call),
        **({"Header": _header(document)} if document.header else {}),
        f"Sources ({counted(len(document.sources), 'file')}, {size})": _tree(document.sources),
        f"Requirements ({len(pins)})": [
            *_wrapped("direct", (pin.spec for pin in pins if pin.direct)),
            *_wrapped("transitive", (pin.spec for pin in needed if not pin.direct)),
            *_wrapped("widened", (pin.spec for pin in pins if pin.optional)),
            *_wrapped("indexes", document.indexes),
            *_wrapped("own index", (f"{p.name}:{p.index}" for p in pins if p.index)),
        ],
    }
    if document.conda:
        sections[f"Conda packages ({len(document.conda)})"] = [
            *_wrapped("direct", (pin.spec for pin in document.conda if pin.direct)),
            *_wrapped("others", sorted(p.name for p in document.conda if not p.direct)),
            *_wrapped("channels", sorted({pin.channel for pin in document.conda})),
        ]
    if document.extensions:
        sections["Compiled on the host"] = [
            f"{', '.join(each.modules) or each.folder}  by {each.backend}"
            for each in document.extensions
        ]
    if document.data:
        sections["Data that the host keeps"] = [
            f"{d.path}  {counted(d.files, 'file')}, {show_size(d.size)}, {d.digest[:12]}"
            for d in document.data
        ]
    if document.models:
        sections["Models and downloads that the host keeps"] = [
            f"{model.flag}  {describe_model(model)}  ({model.where})" for model in document.models
        ]
    if document.global_values:
        sections["Globals"] = [*_globals(document, "sent"), *_globals(document, "imported")]
    from_conda = {pin.name for pin in document.conda}
    if programs := [name for name in document.host_programs if name not in from_conda]:
        sections["Programs that the host must have"] = ["  ".join(programs)]
    for title, rows in sections.items():
        lines += ["", title, *(f"  {row}" for row in rows or ["none"])]
    text = "\n".join(map(printable, lines))
    notices = [f"warning: {describe_notice(notice)}" for notice in document.warnings]
    notices += [f"note: {describe_notice(notice)}" for notice in document.notes]
    return "\n\n".join([text, "\n".join(notices) or "No warnings."])


def describe_model(model: Model) -> str:
    return f"{counted(len(model.files), 'file')}, {show_size(model.size)}, {model.version[:12]}"


def _header(document: InspectDocument) -> list[str]:
    width = max(len(each.where) for each in document.header)
    lines = dict.fromkeys(f"{each.where:<{width}}  {each.text}" for each in document.header)
    flags = re.split(r" (?=--)", shlex.join(document.header_flags))
    return [*lines, *_wrapped("as flags", filter(None, flags))]


def _globals(document: InspectDocument, value: str) -> list[str]:
    names = [each.name for each in document.global_values if each.value == value]
    shown = [name.removeprefix("__main__.") for name in names[:_MOST_GLOBALS]]
    hidden = len(names) - len(shown)
    return _wrapped(value, [*shown, f"and {hidden} more, which --json lists"] if hidden else shown)


def _wrapped(label: str, items: Iterable[str]) -> list[str]:
    return textwrap.wrap(
        "  ".join(map(printable, items)),
        _WIDTH - 2,
        initial_indent=f"{label:<12}",
        subsequent_indent=" " * 12,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _tree(sources: Sequence[ListedSource]) -> list[str]:
    """As deep as fits on a screen. A folder that is not opened shows its count."""
    files = [(source.path.split("/"), source.size) for source in sources]
    rows = list(_rows(files, 1))
    for depth in range(2, 12):
        deeper = list(_rows(files, depth))
        if len(deeper) > _TREE_ROWS:
            break
        rows = deeper
    hidden = max(len(rows) - 2 * _TREE_ROWS, 0)
    rows = rows[: 2 * _TREE_ROWS]
    width = min(max((len(name) for name, _ in rows), default=0), 70)
    lines = [f"{name:<{width}}  {show_size(size):>7}" for name, size in rows]
    return [*lines, f"and {hidden} more, which --json lists"] if hidden else lines


def _rows(files: list[tuple[list[str], int]], depth: int) -> Iterator[tuple[str, int]]:
    groups: dict[str, list[tuple[list[str], int]]] = {}
    for (head, *rest), size in files:
        groups.setdefault(f"{head}/" if rest else head, []).append((rest, size))
    for name, inside in sorted(groups.items()):
        is_collapsed = name.endswith("/") and depth == 1
        title = f"{name} ({counted(len(inside), 'file')})" if is_collapsed else name
        yield title, sum(size for _, size in inside)
        if name.endswith("/") and not is_collapsed:
            yield from ((f"  {row}", size) for row, size in _rows(inside, depth - 1))
