"""Names that work only because this file system ignores case and Unicode form, as a Mac's does."""

from __future__ import annotations

import functools
import os
import shlex
from collections.abc import Callable
from pathlib import Path

from bundle_runner.guard.table import folded
from bundler.scan.data.collect import Collector
from bundler.scan.data.policy import subject_of
from bundler.scan.graph import GraphNode, UseSite


def settle_spellings(collector: Collector) -> None:
    """Each file travels once, as the code spells it. One that it needs in two ways is refused."""
    data, findings = collector.data, collector.data.findings
    on_disk = _speller()
    spellings: dict[Path, list[Path]] = {}
    for _, file in (key for key in data.files if key[0] is None):
        spellings.setdefault(on_disk(file), []).append(file)
    for actual, files in (each for each in spellings.items() if len(each[1]) > 1):
        used = [file for file in files if file in data.used]
        if len(used) > 1:
            wrong = GraphNode.file(next(file for file in used if file != actual))
            site = next(each.site for each in findings.reasons.values() if each.target == wrong)
            _refuse(collector, site, Path(wrong.name), actual, "and the job needs it by both names")
            return
        for file in set(files) - set(used or [actual if actual in files else files[0]]):
            del data.files[None, file]
            for edge in [edge for edge in findings.reasons if GraphNode.file(file) in edge]:
                del findings.reasons[edge]
    for mention, path in collector.path_notes.in_data:
        if mention.is_path and (actual := on_disk(path)) != path:
            _refuse(collector, mention.site, path, actual, "which is how --data sends it")


def _speller() -> Callable[[Path], Path]:
    @functools.cache
    def names_in(folder: Path) -> dict[str, str]:
        names = os.listdir(folder) if folder.is_dir() and os.access(folder, os.R_OK) else []
        return {folded(name): name for name in names} | {name: name for name in names}

    @functools.cache
    def on_disk(path: Path) -> Path:
        if path == path.parent:
            return path
        folder = on_disk(path.parent)
        names = names_in(folder)
        return folder / (names.get(path.name) or names.get(folded(path.name), path.name))

    return on_disk


def _refuse(collector: Collector, site: UseSite, spelt: Path, actual: Path, why: str) -> None:
    show = collector.data.workspace.project.show
    # The first part that differs is the one to rename.
    count = next(n for n, part in enumerate(spelt.parts, 1) if part != actual.parts[n - 1])
    old, new = (shlex.quote(show(Path(*path.parts[:count]))) for path in (actual, spelt))
    is_of_case = str(spelt).isascii()
    how = "case" if is_of_case else "case or Unicode form"
    collector.data.findings.report(
        "error",
        "spelling",
        site,
        f"{subject_of(site)}names {show(spelt)}, which differs in {how} from {show(actual)} on "
        f"disk, {why}; on Linux those are two files",
        f"correct the code, or rename it: mv {old} {new}",
    )
