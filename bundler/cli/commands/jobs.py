from __future__ import annotations

import sys
import time
from collections.abc import Callable

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.job_lists import describe_calls, describe_commit
from bundler.cli.job_views import job_fields
from bundler.jobs.finding import adopted
from bundler.jobs.job_records import Record, records_of, summaries
from bundler.jobs.listing import JobFilter
from bundler.jobs.poller import poller_for
from bundler.jobs.status import Status

_RECENT = 20
_SHORTEST_PAUSE = 1.0

Listing = list[tuple[Record, Status]]


@click.command()
@click.option("--name", metavar="GLOB", help="Only those whose name or entry matches.")
@click.option("--state", "states", metavar="STATE", multiple=True, help="Only those in this state.")
@click.option("--here", is_flag=True, help="Only this project's.")
@click.option("--since", metavar="TIME", help="Only those since then, as 2d or 2026-03-01.")
@click.option("--cluster", metavar="NAME", help="Only that one's, whichever machine sent them.")
@click.option(
    "--all", "show_all", is_flag=True, help=f"Also those that ended before the last {_RECENT}."
)
@click.option("--watch", is_flag=True, help="Keep the list current, until all have ended.")
@console.json_flag
def jobs(
    name: str | None,
    states: tuple[str, ...],
    here: bool,
    since: str | None,
    cluster: str | None,
    show_all: bool,
    watch: bool,
    as_json: bool,
) -> None:
    """List the jobs that were submitted from this machine, the latest first.

    Each is shown with the arguments, resources and code in which it differs from the others.

    \b
    Example:
      bundle jobs --here --state failed --since 2d
    """
    if watch and as_json:
        raise BundleError("--watch has no JSON form", "leave one of the two out")
    wanted = JobFilter(name, states, here, since)
    if cluster:
        cluster = adopted(cluster).cluster.name

    def look() -> Listing:
        known = [each for each in summaries() if cluster in (None, each.cluster)]
        is_whole = show_all or as_json or since
        if not is_whole and wanted == JobFilter():
            known = [each for i, each in enumerate(known) if i < _RECENT or not each.has_ended]
        found = wanted.apply(records_of(known))
        return [
            each for i, each in enumerate(found) if is_whole or i < _RECENT or not each[0].ended
        ]

    if as_json:
        console.answer_json({"jobs": [job_fields(*each) for each in look()]})
    elif watch:
        _watch(look)
    elif listing := look():
        console.answer(_table(listing))
    else:
        console.say("No job matches." if summaries() else "No job has been submitted yet.")


def _watch(look: Callable[[], Listing]) -> None:
    started, shown = time.monotonic(), None
    # While these are held, each look shares their logins and their pace of asking the scheduler.
    unfinished = records_of(each for each in summaries() if not each.has_ended)
    pollers = {record.id: poller_for(record) for record in unfinished}
    trackers = [pollers[record.id].track(record) for record in unfinished]
    while True:
        listing = look()
        if shown != (shown := _table(listing)):
            click.clear()
            console.answer(shown if sys.stdout.isatty() else f"{shown}\n")
        if all(status.has_ended for _, status in listing):
            del trackers
            return
        pauses = (poller.least_pause(time.monotonic() - started) for poller in pollers.values())
        time.sleep(max([_SHORTEST_PAUSE, *pauses]))


def _table(listing: Listing) -> str:
    rows = [("JOB", "STATE", "CLUSTER", "SUBMITTED", "NAME", "COMMIT", "ENTRY")]
    calls = describe_calls([record for record, _ in listing])
    for (record, status), call in zip(listing, calls, strict=True):
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.submitted))
        name, commit = record.resources.name or "", describe_commit(record, 7)
        rows.append((record.id, status.state, record.address.name, when, name, commit, call))
    used = [column for column in zip(*rows, strict=True) if any(column[1:]) or not listing]
    return console.table(list(zip(*used, strict=True)))
