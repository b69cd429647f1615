"""Keeps what other runs have left on this machine out of a job that resumes an earlier one.

Such files may be large, and the code could take one for its latest checkpoint.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import Manifest
from bundler.config.units import counted, first_few
from bundler.contents.code import Code
from bundler.contents.listing import Contents
from bundler.jobs.outputs import outputs_in, require_visible, wait_for_outputs
from bundler.launch.request import Progress, ResumedFiles
from bundler.project.inventory import Inventory, globbed, ignore_spec
from bundler.scan.graph import target_of
from bundler.scan.workspace import Selection, data_paths
from bundler.transport.base import Span, Store

_CODE = (".py", ".sh")
_CONFIGS = (".yaml", ".yml", ".toml", ".ini", ".cfg")


def written_in(store: Store, homes: Iterable[str]) -> Iterator[str]:
    """What a job gets from these runs, as paths in the project."""
    for home in homes:
        if data := store.read([Span(f"{home}/{rundir.INPUTS}", limit=1 << 30)])[0]:
            inputs = rundir.parse(rundir.Inputs, data)
            found = wait_for_outputs(partial(outputs_in, store, home, checkpoints=False))
            outputs = (output.file.path for output in require_visible(found))
            names = (os.path.relpath(p, inputs.project) for p in (*outputs, *inputs.inherited))
            yield from (name for name in names if not name.startswith("../"))


def resumed_files(
    written: set[str],
    sent: Mapping[str, str],
    code: Code,
    progress: Progress,
    texts: Iterable[str] = (),
) -> ResumedFiles:
    """`sent` is as in `ResumedFiles`. `texts` are further arguments, which may name files."""
    project, needed = code.project, _needed_today(code, texts)
    own = (sent.keys() | needed) - {name for name in written if not name.endswith(_CODE)}
    own = {name for name in own if not os.path.basename(name).startswith(".git")}
    folders = {str(folder) for name in own for folder in PurePosixPath(name).parents} | own
    shapes, patterns = set(map(_shape, own)), set()
    for name in written - own:
        above = [str(folder) for folder in reversed(PurePosixPath(name).parents[:-1])]
        if folder := next((each for each in above if each not in folders), None):
            alike = _folders_of_runs(folder, name, project.root)
            patterns |= {f"{_escaped(each)}/" for each in alike if each not in folders}
        elif _shape(name) not in shapes:
            patterns.add(re.sub("[0-9]+", "[0-9]*", _escaped(name)))
        elif (project.root / name).exists():
            patterns.add(_escaped(name))
    # `[0-9]*` also matches letters after a digit, so it may cover a file that is needed.
    kept = sorted(
        p for p in patterns if "[0-9]*" not in p or not any(ignore_spec([f"/{p}"]).match_files(own))
    )
    if here := [name for each in kept for name in sorted(globbed(each, project.root))]:
        progress.note(
            f"the job gets the earlier run's files, and not this machine's {first_few(here)}"
        )
    return ResumedFiles(tuple(f"/{each}" for each in kept), frozenset(needed | written), sent)


def _folders_of_runs(folder: str, name: str, root: Path) -> Iterator[str]:
    """The run's own folder here, and those beside it with the same file, as `runs/*/last.pt`."""
    parent, rest = os.path.dirname(folder), name.removeprefix(folder)
    if (root / folder).exists():
        yield folder
    if parent:
        beside = globbed(f"{glob.escape(parent)}/*{glob.escape(rest)}", root)
        yield from (each.removesuffix(rest) for each in beside)


def hashes_in(manifest: Manifest) -> dict[str, str]:
    by_place = manifest.source_hashes
    return {source.path: by_place[source.place] for source in manifest.sources}


def refuse_unclear_files(contents: Contents, earlier: ResumedFiles, code: Code) -> None:
    """A file that has appeared or changed here may be a new input, or another run's output."""
    manifest, project = contents.manifest, code.project
    base, hashes = project.folder_above(manifest.cwd), manifest.source_hashes
    changed = [
        base / each.place
        for each in manifest.sources
        if base / each.place in contents.provenance.used_data
        and not hashes[each.place].startswith(earlier.sent.get(each.path, "-"))
    ]
    left_here, unwanted = map(ignore_spec, (earlier.left_here, code.content.exclude))
    for edge in (each for each in manifest.left_out if each.file):
        file, source = base / target_of(edge).name, base / str(edge.file)
        name = os.path.relpath(file, project.root)
        if left_here.match_file(name) and not unwanted.match_file(name) and file.is_file():
            words = set(re.split(rb"[\"'/\s=]", source.read_bytes() if source.is_file() else b""))
            changed += [file] * words.issuperset(os.fsencode(name).split(b"/")[-2:])
    unclear = sorted(
        project.show(file)
        for file in changed
        if earlier.settled.isdisjoint(
            os.path.relpath(f, project.root) for f in (file, *file.parents)
        )
        and not file.name.endswith(_CODE)
        # A config that travelled then, and that the job did not write, has been edited.
        and not (file.suffix in _CONFIGS and os.path.relpath(file, project.root) in earlier.sent)
    )
    if unclear:
        place = shlex.quote(os.path.commonpath(unclear) or unclear[0])
        raise BundleError(
            f"the code may read {counted(len(unclear), 'file')} that the earlier run did not have "
            f"in this form, and that git does not track: {first_few(unclear)}",
            f"if another run has written that, add --exclude {place}; "
            f"if it is an input, add --include {place}",
        )


def _needed_today(code: Code, texts: Iterable[str]) -> set[str]:
    """What git tracks, code, data sets, and what the command or `--include` names."""
    project, content = code.project, code.content.over(code.project.content)
    data = list(data_paths(project, content.data))
    inventory = Inventory(project.root, data)
    words = (
        w for command in code.commands for word in command for w in (word, word.partition("=")[2])
    )
    named = (project.cwd / word for word in (*words, *code.call.texts.values(), *texts) if word)
    files = [*inventory.tracked, *(f for f in inventory.unignored() if f.suffix in _CODE), *data]
    files += [*Selection(project, content, inventory).included, *filter(os.path.isfile, named)]
    return {os.path.relpath(file, project.root) for file in files}


def _shape(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def _escaped(name: str) -> str:
    return re.sub(r"([*?\[\]\\])", r"\\\1", name)
