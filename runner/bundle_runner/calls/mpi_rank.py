"""Inside the venv, in a process that MPI's launcher has started."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path
from typing import cast

from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.supervision.launchers import rank_variables
from bundle_runner.supervision.signalling import Purpose, deliver
from bundle_runner.system.shared_files import names_in

_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
_POLL_SECONDS = 1


def join_as_rank(run: Run, attempt: Path) -> Path:
    """Sets the rank's variables, and gives its folder inside that of the attempt."""
    names = (*_RANKS, run.spec.variables.rank)
    rank = next(int(os.environ[name]) for name in names if name and name in os.environ)
    os.environ.update(rank_variables(run.spec, rank))
    if run.spec.signal or run.spec.retries:
        threading.Thread(target=_relay_signals, args=(run, attempt), daemon=True).start()
    return attempt / f"{rundir.RANK}{rank}"


def _relay_signals(run: Run, attempt: Path) -> None:
    delivered: set[str] = set()
    while True:
        time.sleep(_POLL_SECONDS)
        for name in sorted(set(names_in(attempt)) - delivered):
            if name.startswith(rundir.SIGNAL):
                _, _, purpose, number = name.split("-")
                own = [os.getpid()]
                if deliver(run, cast(Purpose, purpose), int(number), own, own) or purpose != "warn":
                    delivered.add(name)
