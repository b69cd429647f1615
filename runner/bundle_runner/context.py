"""What a function can learn about the job that runs it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from bundle_runner.errors import BundleError

# In the environment, so that Ray's workers and child processes see it too.
VARIABLE = "BUNDLE_CONTEXT"


@dataclass(frozen=True)
class Context:
    job_id: str
    output_dir: Path  # Where the function starts. `bundle pull` fetches what is written here.
    checkpoint_dir: Path
    attempt: int = 0
    task_index: int = 0

    def _as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(vars(self), default=str)}


def context() -> Context:
    """Describes the running job. Outside a job it raises `BundleError`."""
    if VARIABLE not in os.environ:
        raise BundleError(
            "bundler.context() was called outside a job",
            "run the function with `bundle run` or `bundle ship`",
        )
    fields = json.loads(os.environ[VARIABLE])
    folders = {name: Path(fields[name]) for name in ("output_dir", "checkpoint_dir")}
    return Context(**{**fields, **folders})
