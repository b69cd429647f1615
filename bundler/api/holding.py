"""`bundler.hold`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from bundler.api.options import ShipOptions, check_names
from bundler.config.resources import USUAL_IDLE_TIME
from bundler.config.units import parse_time
from bundler.jobs.job import Job
from bundler.jobs.job_records import Work
from bundler.launch.history import HISTORY
from bundler.launch.options import read_request

if TYPE_CHECKING:
    from typing_extensions import Unpack


def hold(
    cluster: str | None = None, idle: str = USUAL_IDLE_TIME, **options: Unpack[ShipOptions]
) -> Job[None]:
    """Asks for an allocation, in which any job that is given `on=` this one starts at once.

    It ends when it is cancelled, at its time limit, or once it has had no work for `idle`.
    """
    check_names(options, ShipOptions, "bundler.hold")
    request = read_request({**options, "cluster": cluster}, "bundler.hold")
    return HISTORY.launch(replace(request, work=Work(hold_seconds=parse_time(str(idle), "idle"))))
