"""Staying with a job: each step of its submission, its output, and what a signal then means."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import ENDPOINT, EXECUTED_SUFFIX, NOTEBOOK_RUNNER
from bundler.backends.registry import backend_named
from bundler.cli import console
from bundler.cli.job_views import (
    advice,
    describe_failed_calls,
    describe_metrics,
    describe_nodes,
    describe_phases,
    report_job,
    written_metrics,
)
from bundler.config.units import counted, printable, show_size
from bundler.contents.listing import Contents
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record
from bundler.jobs.outputs import (
    ask_ahead_for_outputs,
    default_destination,
    describe_outputs,
    require_visible,
)
from bundler.jobs.results import with_fix
from bundler.jobs.status import Status, job_error
from bundler.jobs.watching import Stdout
from bundler.launch.request import Progress
from bundler.transfer.fetch import Output
from bundler.transport.agent import Agent
from bundler.transport.base import ConnectionLost, Span

_NOTICEABLE_BYTES = 4 << 20
_BAR_WIDTH = 30


class Interrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.name = signal.Signals(number).name


@contextmanager
def signals_interrupting() -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise Interrupt(number)

    # Under `nohup`, SIGHUP is ignored and stays so.
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    handlers = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def stay_with(
    send: Callable[[], JobHandle],
    printer: StepPrinter,
    detach: bool,
    as_json: bool,
    then: Callable[[JobHandle], int] | None = None,
) -> int:
    """Submits a job, which is then attached: a signal that cancels reaches this one alone."""
    with signals_interrupting():
        try:
            job = send()
            if detach:
                status = job.known() if job.is_from_cache else Status("pending")
                report_job(job, status, as_json, text=job.id)
                return 0
            return then(job) if then else attend(job, as_json, with_log=True)
        except KeyboardInterrupt as interrupt:
            if printer.record is None:
                raise
            return on_interrupt(JobHandle(printer.record), interrupt, as_json)


def on_interrupt(job: JobHandle, interrupt: KeyboardInterrupt, as_json: bool) -> int:
    name = interrupt.name if isinstance(interrupt, Interrupt) else "SIGINT"
    cancels = name != "SIGHUP"
    if name == "SIGINT" and console.is_interactive():
        cancels = False
        with suppress(click.Abort):
            choice = click.Choice(["detach", "cancel", "d", "c"], case_sensitive=False)
            question = f"\nJob {job.id} is still going. [d]etach or [c]ancel"
            cancels = (
                click.prompt(question, "detach", type=choice, show_choices=False, err=True)[0]
                == "c"
            )
    if cancels:
        job.cancel()
    else:
        job.detach()
    with suppress(OSError):  # After a hang-up there may be nowhere to write.
        state = job.look().state if cancels or as_json else "running"
        if cancels:
            console.step(state, f"job {job.id}")
        else:
            console.step(
                "detached",
                f"job {job.id} goes on: `bundle logs -f {job.id}`, `bundle result {job.id}`",
            )
        if as_json:
            console.answer_json({"job": job.id, "state": state})
    return 130


def attend(job: JobHandle, as_json: bool, with_log: bool) -> int:
    """Waits for the job, prints what came of it, and gives the exit code."""
    try:
        status = _follow(job, with_log, as_json)
    except ConnectionLost as lost:
        error = HostError(
            lost.message, f"job {job.id} goes on: `bundle result {job.id}` waits for it"
        )
        console.error(error)
        if as_json:
            console.answer_json(
                {"job": job.id, "state": "unknown", "error": console.error_fields(error)}
            )
        return error.exit_code
    if status.state == "succeeded":
        phases = describe_phases(status)
        console.step("done", f"job {job.id} ({phases})" if phases else f"job {job.id}")
    with suppress(ConnectionLost):
        _show_usage(job, status)
    if isinstance(job.host, Agent) and job.record.tasks == 1:
        view, folder = map(job.record.task_file, (rundir.RESULT_VIEW, rundir.WORK))
        with suppress(ConnectionLost):  # The calls below connect again.
            ask_ahead_for_outputs(job.host, os.path.dirname(folder), folder, Span(view))
    exit_code = show_outputs(job)
    work = job.record.work
    if job.call is not None or not work.calls:
        status = with_fix(job.host, job.record, job.task or 0, status)
    is_command = bool(work.command or work.point_commands)
    if not as_json and (values := written_metrics(job)):
        if is_command and not with_log and status.state == "succeeded":  # They are its result.
            console.answer("\n".join(map(printable, describe_metrics(values))))
        else:
            for number, line in enumerate(describe_metrics(values)):
                console.step("" if number else "metrics", line)
    if status.state == "succeeded":
        has_text = not (as_json or is_command or work.hold_seconds)
        report_job(job, status, as_json, text=job.view().text if has_text else None)
        return exit_code
    if status.failure and status.failure.traceback:
        console.say(status.failure.traceback.rstrip())
    for line in describe_failed_calls(job):
        console.say(line)
    failure = job_error(job.id, status)
    console.error(failure)
    report_job(job, status, as_json, text=None)
    return failure.exit_code


def _show_usage(job: JobHandle, status: Status) -> None:
    nodes = job.usage_by_node(status) if "call" in status.seconds else []
    for number, line in enumerate(describe_nodes(nodes, status)):
        console.step("" if number else "used", line)
    if text := advice(job, status, nodes):
        console.step("next time", text)


def await_endpoint(job: JobHandle, name: str | None = ENDPOINT) -> str:
    from bundler.jobs.forwarding import await_running

    return await_running(job, name, saying_why_it_waits(job))


def saying_why_it_waits(job: JobHandle) -> Callable[[Status], None]:
    shown = None

    def show(status: Status) -> None:
        nonlocal shown
        if status.state == "pending" and shown != (shown := status.detail):
            console.step(status.state, status.detail or f"job {job.id}")

    return show


def _follow(job: JobHandle, with_log: bool, as_json: bool) -> Status:
    granted, shown, is_mid_line, debugger = "", ("", ""), False, None

    def end_the_logs_line() -> None:
        nonlocal is_mid_line
        if is_mid_line:
            console.say("")
            is_mid_line = False

    def on_loss(text: str) -> None:
        end_the_logs_line()
        console.step("…", text)

    for news in job.watch(with_log, on_loss=on_loss):
        if isinstance(news, Stdout) and not as_json:
            sys.stdout.buffer.write(news)
            sys.stdout.buffer.flush()
            continue
        if isinstance(news, bytes):
            sys.stderr.buffer.write(news)
            sys.stderr.buffer.flush()
            is_mid_line = not news.endswith(b"\n")
            continue
        end_the_logs_line()
        if news.has_ended:
            if debugger:
                debugger.close()
            return news
        if news.state == "running" and shown[0] != "running" and with_log:
            job.poller.hurry()  # To say what was granted.
        if news.granted and not granted:
            console.step("granted", granted := news.granted)
        if shown != (news.state, news.detail):
            shown = (news.state, news.detail)
            console.step(news.state, news.detail or f"job {job.id}")
        if news.breakpoint and with_log and not job.is_from_cache:
            from bundler.jobs.debugging import Debugger

            debugger = debugger or Debugger(job)
            debugger.serve(news.breakpoint)
    raise AssertionError("watch ends with the final status")


def show_outputs(job: JobHandle) -> int:
    """Names the job's files, and fetches them if that was asked for. Returns an exit code."""
    outputs = job.outputs_to_pull() if job.pulls else job.written()
    if not outputs:
        return 0
    summary, *names = describe_outputs(outputs)
    console.step("wrote", summary if job.pulls else f"{summary}; fetch with `bundle pull {job.id}`")
    for name in names:
        console.step("", name)
    if job.pulls:
        return _pull_all(job, outputs)
    if NOTEBOOK_RUNNER in job.record.work.command and os.path.isdir(job.record.project):
        _fetch_notebook(job, require_visible(job.outputs_to_pull(f"*{EXECUTED_SUFFIX}")))
    return 0


def _pull_all(job: JobHandle, outputs: list[Output]) -> int:
    from bundler.transfer.pull import errors_of
    from bundler.transfer.trackers import sync_commands

    verdicts = job.pull(outputs)
    arrived = sum(verdict in ("fetched", "current") for verdict in verdicts.values())
    console.step("pull", f"{counted(arrived, 'file')} fetched")
    for line in sync_commands(verdicts):
        console.step("upload", line)
    errors = list(errors_of(verdicts, f"`bundle pull {job.id} --force` replaces them"))
    for error in errors:
        console.error(error)
    return errors[0].exit_code if errors else 0


def _fetch_notebook(job: JobHandle, executed: list[Output]) -> None:
    folder = default_destination(job.record, Path(job.record.project))
    for path, verdict in job.pull(executed, folder).items():
        if verdict == "kept":
            hint = f"`bundle pull {job.id} --force` replaces it"
            console.labelled("note", f"{os.path.relpath(path)} differs here, and stays; {hint}")
        elif verdict in ("fetched", "current"):
            console.step("fetched", os.path.relpath(path))
        else:
            console.labelled("note", f"{os.path.relpath(path)} is {verdict}; try `bundle pull`")


class StepPrinter(Progress):
    """Prints each step of a submission, and keeps the job's record once it is queued."""

    def __init__(self) -> None:
        self.record: Record | None = None
        self._since = time.monotonic()

    def restarted(self) -> StepPrinter:
        self._since = time.monotonic()
        return self

    def built(self, contents: Contents) -> None:
        manifest = contents.manifest
        size = sum(member.size for member in manifest.files)
        console.announce(manifest, size, time.monotonic() - self._since)
        self.restarted()

    def done(self, phase: str, text: str) -> None:
        console.step(phase, text, time.monotonic() - self._since)
        self.restarted()

    def doing(self, text: str) -> None:
        for number, line in enumerate(text.split("\n")):
            console.step("" if number else "…", line)

    def sending(self, sent: int, total: int, what: str = "upload") -> None:
        if sys.stderr.isatty() and total > _NOTICEABLE_BYTES:
            bar = ("#" * (_BAR_WIDTH * sent // total)).ljust(_BAR_WIDTH, ".")
            amount = f"{show_size(sent)} of {show_size(total)}"
            line = f"{what:>9}  [{bar}] {amount}" if sent < total else ""
            click.echo(f"\r\033[K{line}", nl=False, err=True)

    def warn(self, text: str) -> None:
        console.labelled("warning", text)

    def note(self, text: str) -> None:
        console.labelled("note", text)

    def cached(self, text: str) -> None:
        self.done("cached", text)

    def queued(self, record: Record) -> None:
        self.record = record
        label = backend_named(record.scheduler, record.address).scheduler.capabilities.id_label
        known_as = f" ({label} job {', '.join(record.tickets)})" if label else ""
        known_as = f" (in the hold {record.resources.on})" if record.resources.on else known_as
        self.done("submit", f"job {record.id}{known_as}")
