"""Keeps several jobs' TensorBoard and MLflow files apart, and finds W&B's offline runs."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress

from bundle_runner.errors import warn
from bundler.transfer.fetch import Output

MLFLOW = "mlflow.db"
_EVENTS = "events.out.tfevents."
_BESIDE_EVENTS = ("hparams.yaml",)  # Lightning writes it for TensorBoard.
_MATCHED_PARTS = 3
_ARTIFACT_COLUMNS = {
    "runs": "artifact_uri",
    "experiments": "artifact_location",
    "logged_models": "artifact_location",
}


def kept_apart(
    outputs: Sequence[Output], top: str, owner_id: str, is_own: Callable[[str], bool]
) -> list[Output]:
    """Where a tracker's place here holds another run, this job's goes into job-ID/ inside it.

    `is_own` says whether a file here was fetched from this job.
    """
    runs: dict[tuple[str, str], list[Output]] = defaultdict(list)
    for output in outputs:
        if _EVENTS in output.file.path or output.file.path.endswith(MLFLOW):
            folder, name = posixpath.split(output.file.path)
            if name == MLFLOW or name.startswith(_EVENTS):
                runs[folder, MLFLOW if name == MLFLOW else _EVENTS].append(output)
    moved: dict[str, str] = {}
    for (folder, start), own in runs.items():
        names = [posixpath.basename(output.file.path) for output in own]
        here, apart = os.path.join(top, folder), posixpath.join(folder, f"job-{owner_id}")
        is_apart = any(os.path.exists(os.path.join(top, apart, name)) for name in names)
        is_in_place = any(is_own(os.path.join(here, name)) for name in names)
        others = (
            n for n in _names_in(here) if n == start or (n.startswith(_EVENTS) and start != MLFLOW)
        )
        if is_apart or (not is_in_place and any(n == MLFLOW or n not in names for n in others)):
            names += _BESIDE_EVENTS if start != MLFLOW else ()
            moved |= {posixpath.join(folder, name): f"{apart}/{name}" for name in names}
            if not is_apart:
                what = "MLflow records" if start == MLFLOW else "TensorBoard files"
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


def relocate_artifacts(database: str, remote: str, folder: str) -> None:
    """MLflow records the absolute path of each run's artifacts, which are pulled beside it."""
    import sqlite3

    # A link on the host may have changed the start of the path, so only its end is matched.
    end = "/".join(posixpath.dirname(remote).split("/")[-_MATCHED_PARTS:])
    beside = re.sub(r"/job-[\w-]{8,}$", "", folder)

    def here(path: str | None) -> str | None:
        _, is_jobs, rest = str(path).partition(f"/{end}/")
        return os.path.join(beside, rest) if is_jobs else path

    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(database)) as connection:
        connection.create_function("here", 1, here)
        for table, column in _ARTIFACT_COLUMNS.items():
            with suppress(sqlite3.OperationalError), connection:  # An older one has fewer tables.
                connection.execute(f"UPDATE {table} SET {column} = here({column})")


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
