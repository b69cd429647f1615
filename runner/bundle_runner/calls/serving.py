"""Inside the venv: makes the calls in a task's inbox, and writes each outcome to its journal."""

from __future__ import annotations

import base64
import functools
import io
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from bundle_runner import context
from bundle_runner.calls.child_processes import load, share_with_children
from bundle_runner.calls.invoking import entry_function, entry_pickles, invoke, stored_arguments
from bundle_runner.calls.outcomes import attempt, store
from bundle_runner.calls.rerun import allow_rerun
from bundle_runner.formats import journal
from bundle_runner.formats.journal import Inbox, Journal, JournalEntry, Parcel
from bundle_runner.formats.rundir import Outcome, ResultView
from bundle_runner.full_disk import Writer, journal_of, write_somewhere
from bundle_runner.run import Run
from bundle_runner.supervision.node import say
from bundle_runner.supervision.usage import killed_for_memory
from bundle_runner.system.oom_kills import OomKills
from bundle_runner.values import process_state

_LONGEST_VIEW = 100_000
_LONGEST_PAUSE = 0.05
_SLOW_SECONDS = 1


class StopServing(BaseException):
    """Ends the process's loop over the inbox, with this outcome."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def serve(run: Run, make_calls: Callable[[Run, Journal], None]) -> Outcome:
    task_journal = journal_of(run)
    task_journal.catch_up()
    try:
        make_calls(run, task_journal)
    except StopServing as stop:
        return stop.outcome
    raise AssertionError("the orders end with StopServing")


def call_in_turn(run: Run, task_journal: Journal) -> None:
    caller = Caller(run, task_journal.add)
    for parcel in orders(run, task_journal, is_busy=lambda: False):
        if parcel and parcel.order.call != journal.INITIALIZER:
            task_journal.add(JournalEntry(parcel.order.call or 0, "running", run.spec.round))
            task_journal.add(caller.make(caller.load(parcel)))
        elif parcel:
            caller.initializer = parcel


def orders(run: Run, task_journal: Journal, is_busy: Callable[[], bool]) -> Iterator[Parcel | None]:
    """Yields each call still to be made, or None while there is none, until `StopServing`."""
    inbox, is_closed, active_at = Inbox(run.inbox), False, time.monotonic()
    warn_at = context.warning_time()
    idle_seconds = run.spec.calls and run.spec.calls.idle_seconds
    is_slow = False

    def is_late() -> bool:
        return bool(idle_seconds and warn_at and time.time() > warn_at)

    while True:
        # A call that outlasted an earlier attempt goes last, so that it cannot starve the rest.
        arrivals = () if is_closed or is_late() else inbox.arrivals()
        for parcel in sorted(
            arrivals, key=lambda p: (p.order.call is None, p.order.call in task_journal.running)
        ):
            call, bundle = parcel.order.call, parcel.order.bundle
            if call is None or is_late():
                is_closed = True
                break
            is_for_other_code = bundle not in (None, run.manifest.id)
            if call in task_journal.settled or (is_for_other_code and call == journal.INITIALIZER):
                continue
            if is_for_other_code:
                raise StopServing(Outcome("running"))
            if (is_slow and parcel.order.is_ahead) or call in journal.cancelled_calls(run.task):
                task_journal.add(JournalEntry(call, "cancelled", run.spec.round))
                continue
            started = time.monotonic()
            yield parcel
            active_at = time.monotonic()
            is_slow = active_at - started > _SLOW_SECONDS
        idle = time.monotonic() - active_at
        if is_busy():
            active_at = time.monotonic()
        elif (
            is_closed
            or is_late()
            or idle > (idle_seconds or 0)
            or (idle > _SLOW_SECONDS and _blocks_other_jobs(run))
        ):
            raise StopServing(Outcome("succeeded"))
        yield None
        time.sleep(min(0.001 + idle / 200, _LONGEST_PAUSE))


def _blocks_other_jobs(run: Run) -> bool:
    from bundle_runner.queueing.host_queue import is_anyone_waiting

    return bool(run.spec.queue and is_anyone_waiting(run.spec.queue))


class LoadedCall(NamedTuple):
    """A call that is ready to be made, or the error that loading it has raised."""

    function: Any
    arguments: dict[Any, object]
    started: float
    error: BaseException | None = None

    def invoke(self) -> object:
        if self.error:
            raise self.error
        return invoke(self.function, self.arguments)


class Caller:
    """Makes calls in this process, and keeps what they share."""

    def __init__(self, run: Run, note: Callable[[JournalEntry], None]) -> None:
        self.initializer: Parcel | None = None
        self._run, self._call = run, 0
        self._job = context.parse_context(os.environ[context.VARIABLE])
        self._functions: dict[range, Any] = {}
        self._initialized, self._kills = InitializerState(), OomKills()
        if run.spec.calls and run.spec.calls.count is None:
            _forward_logging(lambda record: note(JournalEntry(self._call, "running", log=record)))

    def load(self, parcel: Parcel) -> LoadedCall:
        self._call, started = parcel.order.call or 0, time.monotonic()
        self._enter()
        self._kills.forget()
        if self._run.spec.array:
            from bundle_runner.calls.commands import run_job

            return LoadedCall(functools.partial(run_job, self._run, self._call), {}, started)
        try:
            self._initialize()
            with self._initialized.preserved():
                function, arguments = self._load(parcel)
            process_state.enter_call()
        except BaseException as error:
            return LoadedCall(None, {}, started, error)
        return LoadedCall(function, arguments, started)

    def make(self, call: LoadedCall) -> JournalEntry:
        run = self._run
        value, outcome = attempt(run, call.invoke)
        if outcome.state == "pending":
            raise StopServing(outcome)
        if outcome.state == "failed" and self._kills.has_new():
            outcome = killed_for_memory(outcome)
        if outcome.failure and outcome.failure.traceback and run.spec.log_copy:
            say(outcome.failure.traceback.rstrip())  # The log's reader may have no Job.
        entry = JournalEntry(self._call, outcome.state, run.spec.round)

        def save(write: Writer) -> None:
            nonlocal entry
            entry = self._with_pickle(entry, write)

        outcome, view = store(value, outcome, save)
        failure = None if outcome.state == "succeeded" else outcome.failure
        seconds = round(time.monotonic() - call.started, 4)
        return replace(
            entry, state=outcome.state, failure=failure, view=_shortened(view), seconds=seconds
        )

    def _enter(self) -> None:
        calls, job = self._run.spec.calls, self._job
        is_alone = calls and calls.count and calls.per_task == 1
        folder = job.checkpoint_dir if is_alone else job.checkpoint_dir / str(self._call)
        this_call = replace(job, task_index=self._call, checkpoint_dir=folder)
        os.environ.update(context.context_variable(this_call))
        if calls and calls.count:  # Undo the last call's chdir. A worker keeps it.
            os.chdir(job.output_dir)

    def _initialize(self) -> None:
        if self.initializer:
            function, arguments = self._load(self.initializer)
            process_state.enter_call()
            with self._initialized.recording(function):
                invoke(function, arguments)
            self.initializer = None

    def _load(self, parcel: Parcel) -> tuple[Any, dict[Any, object]]:
        inbox, place = str(self._run.inbox), parcel.function
        functions, arguments = ([(inbox, place.start)], []) if place else entry_pickles(self._run)
        share_with_children(functions, [(inbox, parcel.arguments.start), *arguments])
        allow_rerun(self._run, functions[0] if place else None, (inbox, parcel.arguments.start))
        if place is None:
            # The shared arguments are loaded afresh, so that no call sees another's changes.
            return self._entry, stored_arguments(self._run) | load(inbox, parcel.arguments.start)
        function = self._functions.get(place) or load(inbox, place.start)
        if parcel.order.function:
            self._functions[place] = function
        return function, load(inbox, parcel.arguments.start)

    @functools.cached_property
    def _entry(self) -> Any:
        return entry_function(self._run)

    def _with_pickle(self, entry: JournalEntry, write: Writer) -> JournalEntry:
        with suppress(_TooLong):
            write(line := _InlineBuffer())
            return replace(entry, pickle=base64.b64encode(line.getvalue()).decode())
        name = f"{journal.RESULT_PREFIX}{entry.call}.pkl"
        write_somewhere(self._run, self._run.task / name, write)
        return replace(entry, file=name)


class _TooLong(OSError):
    """A pickle does not fit in a line of the journal."""


class _InlineBuffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > journal.MOST_INLINE_BYTES:
            raise _TooLong
        return super().write(data)


def _shortened(view: ResultView | None) -> ResultView | None:
    if view is None or len(view.text) + len(view.json or "") < _LONGEST_VIEW:
        return view
    return ResultView(f"{view.text[:1000]}… (cut: Job.result() has it all)", None)


def _forward_logging(send: Callable[[journal.LogRecord], None]) -> None:
    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            try:
                send(journal.LogRecord(record.name, record.levelno, self.format(record)))
            except Exception:
                self.handleError(record)

    logging.root.addHandler(Forwarder())
    logging.root.setLevel(logging.INFO)


class InitializerState:
    """Records the names that an initializer changes, and restores them after each load."""

    def __init__(self) -> None:
        self._places: list[tuple[object, str]] = []  # Each a module or a class, and a name in it.

    @contextmanager
    def recording(self, initializer: object) -> Iterator[None]:
        modules = {"__main__", getattr(initializer, "__module__", "")}
        owners: list[object] = [sys.modules[name] for name in modules if name in sys.modules]
        values = [value for module in owners for value in vars(module).values()]
        owners += [each for each in values if isinstance(each, type) and each.__module__ in modules]
        before = [{name: _parts(v) for name, v in vars(owner).items()} for owner in owners]
        yield
        for owner, old in zip(owners, before):
            for name, value in list(vars(owner).items()):
                if list(map(id, old.get(name, ()))) != list(map(id, _parts(value))):
                    self._places.append((owner, name))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        held = [(o, name, vars(o)[name]) for o, name in self._places if name in vars(o)]
        try:
            yield
        finally:
            for owner, name, value in held:
                setattr(owner, name, value)


def _parts(value: Any) -> list[object]:
    """The value and its direct contents, so that a change in place shows too."""
    kind = type(value)  # Not `isinstance`, which would evaluate a lazy object.
    if issubclass(kind, (list, set)):
        return [value, *value]
    if issubclass(kind, dict):
        return [value, *value, *value.values()]
    is_plain = kind.__dictoffset__ and not issubclass(kind, (type, type(sys)))
    return [value, *object.__getattribute__(value, "__dict__").values()] if is_plain else [value]
