"""The logs of several jobs, line by line."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from bundler.jobs.handle import JobHandle, look_at
from bundler.jobs.watching import raise_if_never_starts

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


def lines_of_jobs(
    jobs: Sequence[JobHandle], follow: bool, last_lines: int | None
) -> Iterator[tuple[JobHandle, bytes]]:
    """Each job's log so far, one after the other, and with `follow` then lines as they come."""
    tails, started = {job: job.log_tail(last_lines) for job in jobs}, time.monotonic()
    rests = dict.fromkeys(jobs, b"")  # A line that has no end yet.
    while True:
        look_at(list(tails))
        for job in list(tails):
            is_last = not follow or job.known().has_ended
            for chunk in tails[job].read():
                *lines, rests[job] = (rests[job] + chunk).split(b"\n")
                yield from ((job, line) for line in lines)
            if is_last:
                del tails[job]
                yield from [(job, rests[job])] if rests[job] else []
        if not tails:
            return
        raise_if_never_starts(job.tracker for job in tails)
        waited = time.monotonic() - started
        pauses = [poller.least_pause(waited) for poller in {job.poller for job in tails}]
        time.sleep(max(min(_SHORTEST_PAUSE + waited / 20, _LONGEST_PAUSE), *pauses))
