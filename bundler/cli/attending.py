"""Staying with a job: its progress, its output, its ending, and what a signal then means."""

from __future__ import annotations

import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from bundle_runner.errors import HostError
from bundler.cli import console
from bundler.config.units import counted, show_size
from bundler.jobs.endings import job_error
from bundler.jobs.job import Job
from bundler.jobs.ledger import Record
from bundler.jobs.outputs import list_outputs
from bundler.jobs.progress import Progress
from bundler.jobs.status import Status
from bundler.jobs.watching import watch
from bundler.transport.seams import ConnectionLost

_MOST_FILES_LISTED = 10
_NOTICEABLE_BYTES = 4 << 20


class StepPrinter(Progress):
    def __init__(self) -> None:
        self.record: Record | None = None
        self._since = time.monotonic()

    def restarted(self) -> StepPrinter:
        self._since = time.monotonic()
        return self

    def done(self, phase: str, text: str) -> None:
        console.step(phase, text, time.monotonic() - self._since)
        self.restarted()

    def doing(self, text: str) -> None:
        console.step("…", text)

    def sending(self, sent: int, total: int) -> None:
        if sys.stderr.isatty() and total > _NOTICEABLE_BYTES:
            line = f"{'upload':>9}  {show_size(sent)} of {show_size(total)}" if sent < total else ""
            click.echo(f"\r\033[K{line}", nl=False, err=True)

    def warn(self, text: str) -> None:
        console.labelled("warning", text)

    def queued(self, record: Record) -> None:
        self.record = record
        known_as = f" (Slurm job {record.ticket})" if record.scheduler == "slurm" else ""
        self.done("submit", f"job {record.id}{known_as}")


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


def on_interrupt(job: Job[object], interrupt: KeyboardInterrupt, as_json: bool) -> int:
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
    with suppress(OSError):  # After a hang-up there may be nowhere to write.
        state = job.status() if cancels or as_json else "running"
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


def attend(job: Job[object], as_json: bool, with_log: bool) -> int:
    """Waits for the job, prints what came of it, and gives the exit code."""
    try:
        status = _follow(job, with_log)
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
        phases = ", ".join(
            f"{p} {status.seconds[p]:.1f} s"
            for p in ("setup", "ray", "call")
            if p in status.seconds
        )
        console.step("done", f"job {job.id} ({phases})")
    _list_outputs(job)
    if status.state == "succeeded":
        report_job(job, status, as_json, text=None if as_json else job._view().text)
        return 0
    if status.failure and status.failure.traceback:
        console.say(status.failure.traceback.rstrip())
    failure = job_error(job.id, status)
    console.error(failure)
    report_job(job, status, as_json, text=None)
    return failure.exit_code


def report_job(job: Job[object], status: Status, as_json: bool, text: str | None) -> None:
    if not as_json:
        if text is not None:
            console.answer(text)
        return
    document = job_fields(job._record, status)
    if status.state == "succeeded":
        view = job._view()
        document["result"] = view.text if view.json is None else json.loads(view.json)
    elif status.has_ended:
        error, failure = console.error_fields(job_error(job.id, status)), status.failure
        if failure and failure.kind == "exception":
            error |= {
                "type": failure.type,
                "message": failure.message,
                "traceback": failure.traceback,
            }
        document["error"] = error
    console.answer_json(document)


def job_fields(record: Record, status: Status) -> dict[str, object]:
    return {
        "job": record.id,
        "state": status.state,
        "detail": status.detail,
        "entry": record.entry,
        "cluster": record.address.name,
        "scheduler_id": record.ticket,
        "folder": record.folder,
        "submitted": record.submitted,
        "seconds": status.seconds,
    }


def _follow(job: Job[object], with_log: bool) -> Status:
    granted, shown, is_mid_line = "", ("", ""), False
    for news in watch(job._host, job._record, with_log):
        if isinstance(news, bytes):
            sys.stderr.buffer.write(news)
            sys.stderr.buffer.flush()
            is_mid_line = not news.endswith(b"\n")
            continue
        if is_mid_line:
            console.say("")
            is_mid_line = False
        if news.has_ended:
            return news
        if news.granted and not granted:
            console.step("granted", granted := news.granted)
        if shown != (news.state, news.detail):
            shown = (news.state, news.detail)
            console.step(news.state, news.detail or f"job {job.id}")
    raise AssertionError("watch ends with the final status")


def _list_outputs(job: Job[object]) -> None:
    files = list_outputs(job._host, job._record)
    if files:
        size = show_size(sum(file.size for file in files))
        console.step(
            "wrote", f"{counted(len(files), 'file')}, {size}; fetch with `bundle pull {job.id}`"
        )
    for file in files[:_MOST_FILES_LISTED]:
        console.step("", f"{file.path} ({show_size(file.size)})")
    if files[_MOST_FILES_LISTED:]:
        console.step("", f"and {len(files) - _MOST_FILES_LISTED:,} more")
