"""`bundler.hold`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bundler.api.options import ShipOptions, check_names
from bundler.archive.arguments import Call
from bundler.config.units import parse_time
from bundler.jobs.history import HISTORY
from bundler.jobs.job import Job
from bundler.jobs.launch import Destination
from bundler.jobs.work import USUAL_IDLE_TIME, Hold

if TYPE_CHECKING:
    from typing_extensions import Unpack


def hold(
    cluster: str | None = None, idle: str = USUAL_IDLE_TIME, **options: Unpack[ShipOptions]
) -> Job[None]:
    """Asks for an allocation, in which any job that is given `on=` this one starts at once.

    It ends when it is cancelled, at its time limit, or once it has had no work for `idle`.
    """
    check_names(options, ShipOptions, "bundler.hold")
    destination = Destination.of({**options, "cluster": cluster}, "bundler.hold")
    return HISTORY.submit(
        destination.asking(work=Hold(parse_time(str(idle), "idle"))),
        lambda to: to.build_and_send(lambda to: to.build(None, Call())),
    )
