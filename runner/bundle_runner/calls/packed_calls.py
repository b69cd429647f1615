"""Makes a job's calls in turn, so that each behaves as it would with a job of its own."""

from __future__ import annotations

from functools import partial

from bundle_runner.calls.forks import Forker
from bundle_runner.calls.own_folders import OwnFolders
from bundle_runner.calls.serving import Caller, LoadedCall, StopServing, orders
from bundle_runner.calls.stateless import is_stateless
from bundle_runner.formats.journal import Journal, JournalEntry
from bundle_runner.formats.rundir import Outcome
from bundle_runner.run import Run
from bundle_runner.supervision.node import say
from bundle_runner.values.classes import is_plain


def call_apart(run: Run, journal: Journal) -> None:
    caller, folders = Caller(run, journal.add), OwnFolders(run, journal)
    forker = Forker(run.spec.signal)
    why_not_shared: str | None = None
    function, needs_fork = None, True

    def make(call: LoadedCall) -> None:
        journal.add(caller.make(call))

    for parcel in filter(None, orders(run, journal, is_busy=lambda: False)):
        number = parcel.order.call or 0
        folder = folders.folder_for(number, needs_new_process=bool(why_not_shared))
        if folder != run.work_number:
            if why_not_shared and not run.work_number:
                say(f"note: {why_not_shared}, so the next call imports your code again")
            raise StopServing(Outcome("running", next_folder=folder))
        journal.add(JournalEntry(number, "running", run.spec.round, folder=folder))
        call = caller.load(parcel)
        if call.function is not function:
            function, needs_fork = call.function, not is_stateless(call.function)
        if not needs_fork and is_plain(call.arguments):
            make(call)
        else:
            why_not_shared = forker.call(partial(make, call))
        del call  # Its arguments may be large.
