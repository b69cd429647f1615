"""MLflow records the absolute paths of artifacts, which differ between a job and the laptop."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

DATABASE = "mlflow.db"
_COLUMNS = {
    "runs": "artifact_uri",
    "experiments": "artifact_location",
    "logged_models": "artifact_location",
}


def holds_paths(path: str) -> bool:
    """Whether it is MLflow's database, or a record in its older store of files."""
    name = path.rpartition("/")[2]
    return name == DATABASE or (name == "meta.yaml" and "/mlruns/" in f"/{path}")


def move_artifacts(file: Path, is_database: bool, moved: Callable[[str], str]) -> None:
    """A file in which no path changes is left as it is."""
    if not is_database:
        text = os.fsdecode(file.read_bytes())
        new = re.sub(r"(?m)(?<=^artifact_)(\w+: )(.*)", lambda m: m[1] + moved(m[2]), text)
        if new != text:
            file.write_bytes(os.fsencode(new))
        return
    import sqlite3

    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(file)) as connection:
        connection.create_function("moved", 1, lambda path: path and moved(path))
        for table, column in _COLUMNS.items():
            with suppress(sqlite3.OperationalError), connection:  # An older one has fewer tables.
                change = f"{column} = moved({column}) WHERE {column} != moved({column})"
                connection.execute(f"UPDATE {table} SET {change}")
