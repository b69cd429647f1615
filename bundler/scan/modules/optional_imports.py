"""Finds what installed libraries import if it is there, and do not require.

Their sources are searched and not parsed, since torch alone has thousands of modules.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from bundle_runner.lazy import regex
from bundler.scan.modules.finder import Finder
from bundler.scan.modules.installed import Distribution
from bundler.scan.workspace import Workspace

_LINE = regex(
    r"^(?P<indent>[ \t]*)(?:"
    r"from +(?P<module>[\w.]+) +import +(?P<names>\([^)]*\)|[\w, *]+)"
    r"|import +(?P<modules>[\w., ]+)"
    r"|(?P<guard>try:|with .*suppress\()"
    r"|(?P<block>(?:async +)?def |if (?:\w+\.)?TYPE_CHECKING|if __name__"
    r"|except\b|finally:|class |if |else:))",
    re.MULTILINE,
)
_PROBE = regex(
    r"""(?:find_spec|import_module|available|installed|optional_dependency)\(\s*["']([A-Za-z]\w*)"""
)
_DOCSTRING = regex(r'(?s)""".*?"""')
# Libraries look for these to see whether they run in a notebook, a test or a debugger.
_OF_DEVELOPERS = regex(
    r"ipython|ipykernel|ipywidgets|jupyter.*|notebook|pytest.*|hypothesis|coverage|debugpy"
    r"|mypy.*|sphinx|docutils|black|ruff|pip|setuptools|wheel|cython|function-bundler"
)
# Many libraries, such as sympy, look for these only to take their arrays. They are gigabytes, so
# they count only for a library that the code imports, or one that computes with them.
_FRAMEWORKS = {"torch", "tensorflow", "jax", "cupy", "keras", "flax"}
_WITH_BACK_ENDS = {"keras", "transformers", "diffusers", "tensorly", "pennylane", "pytensor"}
_TESTS = regex(r"(^|\.)(_?tests?|_?testing|conftest)(\.|$)")

# tried: the library goes on without it. eager: importing the module makes that import.
When = Literal["tried", "eager", "late"]


def tried_by_libraries(
    workspace: Workspace, modules: Collection[str], needed: Sequence[Distribution]
) -> dict[str, str]:
    """Starts from the `modules` that the code imports. Each result has a library that tries it."""
    installed, keys = list(workspace.finder.installed), {each.key for each in needed}
    if all(each.key in keys or _OF_DEVELOPERS.fullmatch(each.key) for each in installed):
        return {}
    state = [sorted(modules), [(str(d.info), d.info.stat().st_mtime_ns) for d in installed]]
    return workspace.parser.remembered(
        repr(state).encode(), "tried", lambda: _search(workspace.finder, modules, keys)
    )


def _search(finder: Finder, modules: Collection[str], needed: set[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    pending, seen = [(name, False, "") for name in sorted(modules)], set()
    may_add_frameworks = set(_WITH_BACK_ENDS)
    for name, is_tried, user in pending:
        top = finder.find(name.partition(".")[0])
        if (name, is_tried) in seen or not top or top.kind not in ("installed", "namespace"):
            continue
        seen.add((name, is_tried))
        module = top if top.distribution else finder.find(name)
        owner = module and module.kind == "installed" and module.distribution
        if not owner or _OF_DEVELOPERS.fullmatch(owner.key) or _TESTS.search(name):
            continue
        if not user:
            may_add_frameworks.add(owner.key)
        if owner.key not in needed:
            if (
                top.name in _FRAMEWORKS
                and user not in may_add_frameworks
                and owner.key not in found
            ):
                seen.remove((name, is_tried))
                continue
            # What an optional library tries in turn is followed, so it need not be required.
            if not (is_tried or owner.key in found):
                continue
            found.setdefault(owner.key, user)
        if "." in name:
            pending.append((name.rpartition(".")[0], is_tried, user))
        for imported, when in _imports_of(owner.info.parent, name):
            pending.append((imported, when == "tried" or (is_tried and when == "eager"), owner.key))
    return found


def _imports_of(site: Path, name: str) -> Iterator[tuple[str, When]]:
    stem = os.path.join(site, *name.split("."))
    for file, package in ((f"{stem}/__init__.py", name), (f"{stem}.py", name.rpartition(".")[0])):
        with suppress(OSError):
            source = _DOCSTRING.sub("", Path(file).read_text("utf-8", "replace"))
            yield from ((probed, "tried") for probed in _PROBE.findall(source))
            yield from _statements(source, package)
            return


def _statements(source: str, package: str) -> Iterator[tuple[str, When]]:
    blocks: list[tuple[int, When]] = []  # Those around the line, each with its indent.
    for line in _LINE.finditer(source):
        indent = len(line["indent"])
        while blocks and blocks[-1][0] >= indent:
            blocks.pop()
        when = blocks[-1][1] if blocks else "eager"
        if line["guard"] or line["block"]:
            is_late = re.search("def |TYPE_CHECKING|__name__", line["block"] or "")
            is_tried = line["guard"] or line["block"] == "except"  # It may try another there.
            blocks.append((indent, "tried" if is_tried else "late" if is_late else when))
        elif line["modules"]:
            yield from (
                (each.split()[0], when) for each in line["modules"].split(",") if each.strip()
            )
        else:
            dots = len(line["module"]) - len(line["module"].lstrip("."))
            above = package.rsplit(".", dots - 1)[0] if dots else ""
            module = f"{above}.{line['module'][dots:]}".strip(".")
            yield module, when
            yield from (
                (f"{module}.{each}", when) for each in re.findall(r"\b[a-z_]\w*", line["names"])
            )
