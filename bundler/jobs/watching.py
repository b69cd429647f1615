"""Follows a job until it ends. Files are looked at often, and the scheduler ever more rarely."""

from __future__ import annotations

import time
from collections.abc import Iterator

from bundle_runner import rundir
from bundler.jobs.ledger import Record
from bundler.jobs.status import Status, Traces, judge, observe, remember
from bundler.transport.agent import Agent
from bundler.transport.seams import Span, Store

_LONGEST_PAUSE = 2.0
_LONGEST_SCHEDULER_PAUSE = 60.0


def watch(
    host: Agent, record: Record, with_log: bool, timeout: float | None = None
) -> Iterator[Status | bytes]:
    """Yields each change of status and each new piece of the log. The final status comes last."""
    started = last_news = next_question = time.monotonic()
    offset = 0
    status: Status | None = None
    traces: Traces | None = None
    while True:
        earlier = traces
        *marks, log = host.read([*Traces.spans(record), _log_span(record, offset, with_log)])
        traces, now = Traces.read(iter(marks)), time.monotonic()
        if traces.is_conclusive:
            latest = remember(record, judge(traces, None))
        elif status is None or traces != earlier or now >= next_question:
            [latest] = observe(host, [record])
            # After a kill, only the scheduler's word is still to come.
            waited = 0 if traces.outcome or traces.was_cancelled else now - started
            next_question = now + min(max(waited / 2, 1.0), _LONGEST_SCHEDULER_PAUSE)
        if latest != status and not latest.has_ended:
            yield latest
        if log or latest != status:
            last_news = now
        status = latest
        if log:
            offset += len(log)
            yield log
        if status.has_ended:
            yield from read_file(host, _log_span(record, offset, with_log))
            yield status
            return
        if timeout is not None and now - started >= timeout:
            raise TimeoutError(f"job {record.id} is still {status.state}")
        pause = min(0.02 + (now - last_news) / 20, _LONGEST_PAUSE)
        time.sleep(pause if timeout is None else max(min(pause, started + timeout - now), 0))


def read_file(store: Store, span: Span) -> Iterator[bytes]:
    """From the span's offset to the end. A file that is not there reads as empty."""
    while span.limit and (data := store.read([span])[0]):
        yield data
        if len(data) < span.limit:
            return
        span = span._replace(offset=span.offset + len(data))


def _log_span(record: Record, offset: int, is_wanted: bool) -> Span:
    span = Span(f"{record.folder}/{rundir.LOG}", offset)
    return span if is_wanted else span._replace(limit=0)
