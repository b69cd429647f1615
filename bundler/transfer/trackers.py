"""Keeps several jobs' TensorBoard and MLflow files apart, and finds W&B's offline runs."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bundle_runner.errors import warn
from bundle_runner.formats import rundir
from bundle_runner.mlflow_paths import DATABASE, move_artifacts
from bundler.transfer.fetch import Output

_EVENTS = "events.out.tfevents."
_BESIDE_EVENTS = ("hparams.yaml",)  # Lightning writes it for TensorBoard.
_MATCHED_PARTS = 4


def kept_apart(
    outputs: Sequence[Output], top: str, owner_id: str, is_own: Callable[[str, Output], bool]
) -> list[Output]:
    """Where a tracker's place here holds another run, this job's goes into job-ID/ inside it.

    `is_own` says whether a file here was fetched from this job, or is as it travelled with that.
    """
    runs: dict[tuple[str, str], list[Output]] = defaultdict(list)
    for output in outputs:
        if _EVENTS in output.file.path or output.file.path.endswith(DATABASE):
            folder, name = posixpath.split(output.file.path)
            if name == DATABASE or name.startswith(_EVENTS):
                runs[folder, DATABASE if name == DATABASE else _EVENTS].append(output)
    moved: dict[str, str] = {}
    for (folder, start), own in runs.items():
        names = [posixpath.basename(output.file.path) for output in own]
        here, apart = os.path.join(top, folder), posixpath.join(folder, f"job-{owner_id}")
        is_apart = any(os.path.exists(os.path.join(top, apart, name)) for name in names)
        is_in_place = any(is_own(each.file.below(top), each) for each in own)
        others = (
            n
            for n in _names_in(here)
            if n == start or (n.startswith(_EVENTS) and start != DATABASE)
        )
        if is_apart or (not is_in_place and any(n == DATABASE or n not in names for n in others)):
            names += _BESIDE_EVENTS if start != DATABASE else ()
            moved |= {posixpath.join(folder, name): f"{apart}/{name}" for name in names}
            if not is_apart:
                what = "MLflow records" if start == DATABASE else "TensorBoard files"
                shown = os.path.relpath(os.path.join(top, apart))
                warn(f"another run's {what} lie in {os.path.relpath(here)}, so these go to {shown}")
    return [
        each._replace(file=each.file._replace(path=moved[each.file.path]))
        if each.file.path in moved
        else each
        for each in outputs
    ]


def _names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def relocate_artifacts(file: str, remote: str, home: str, folder: str) -> None:
    """Points the paths in one of MLflow's files, which is pulled to `folder`, at this machine."""
    if not (
        work := re.match(rf"{re.escape(home)}(/{rundir.MORE_FOLDERS}/\d+)?/{rundir.WORK}", remote)
    ):
        return
    inside = posixpath.dirname(remote[work.end() :])
    top = re.sub(r"/job-[\w-]{8,}$", "", folder) if remote.endswith(DATABASE) else folder
    # A link on the host may have changed the start of the path, so only its end is matched.
    end = re.escape("/".join(work[0].split("/")[-_MATCHED_PARTS:]))

    def moved(path: str) -> str:
        return re.sub(
            rf"(^|(?<=file://))/(?!/).*/{end}(?=/)", lambda _: top.removesuffix(inside), path
        )

    move_artifacts(Path(file), remote.endswith(DATABASE), moved)


def sync_commands(paths: Iterable[str]) -> Iterator[str]:
    """The lines that upload the offline W&B runs among these files."""
    runs: dict[str, list[str]] = defaultdict(list)
    for path in (each for each in paths if each.endswith(".wandb")):
        if found := re.fullmatch(
            r"(.*?)/?(\.?wandb/offline-run-[^/]+)/[^/]+", os.path.relpath(path)
        ):
            runs[found[1]].append(found[2])
    for folder, names in sorted(runs.items()):
        line = shlex.join(["wandb", "sync", *sorted(names)])
        # An artifact's files are recorded from the folder that holds `wandb/`.
        yield f"(cd {shlex.quote(folder)} && {line})" if folder else line
