"""Inside the venv: turns whatever a call does into an outcome, and a pickle to go with it."""

from __future__ import annotations

import importlib
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from bundle_runner.calls import ray_driver
from bundle_runner.calls.result_view import view_of
from bundle_runner.context import Requeue, was_signalled
from bundle_runner.errors import NO_SPACE, BundleError, is_disk_full
from bundle_runner.formats.rundir import POINT_RESULT, Failure, Outcome, ResultView
from bundle_runner.full_disk import Writer
from bundle_runner.run import Run
from bundle_runner.values.results import dump_result


class CommandFailed(BaseException):
    """Says how a program ended, which needs no traceback."""


def attempt(run: Run, action: Callable[[], object]) -> tuple[object, Outcome]:
    """The value or the exception, beside the outcome."""
    pid = os.getpid()
    try:
        value, error = action(), None
    except BaseException as raised:
        value, error = None, raised
    if os.getpid() != pid:  # This is a child that the function forked.
        raise error or SystemExit
    may_be_signalled = run.spec.signal or run.spec.per == "task"
    if may_be_signalled and not run.is_command and was_signalled(only_a_child=True):
        return None, Outcome("pending")
    has_succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
    if has_succeeded and os.environ.get("RANK", "0") == "0" and (changed := _change_outside(run)):
        if run.spec.homes:  # Or the point would count as done.
            (run.home / POINT_RESULT).unlink(missing_ok=True)
        return None, Outcome("failed", changed)
    if error is None:
        return value, Outcome("succeeded")
    if isinstance(error, Requeue) or (isinstance(error, SystemExit) and was_signalled()):
        return None, Outcome("pending")
    if isinstance(error, CommandFailed):
        return None, Outcome("failed", Failure("exit", str(error)))
    if isinstance(error, SystemExit):
        # Recorded for status 0 too, since a signal handler may exit that way when stopped.
        failure = Failure("exit", f"the function called sys.exit({error.code!r})")
        return None, Outcome("failed" if error.code else "succeeded", failure)
    text, error = _users_traceback(run, error), ray_driver.original_exception(error)
    kind = type(error)
    prefix = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    message = "<unprintable>"
    with suppress(Exception):
        message = str(error)
    hint = "ask for more with --mem" if isinstance(error, MemoryError) else None
    hint = NO_SPACE if is_disk_full(error) else hint
    if isinstance(error, PermissionError) and run.spec.data:
        hint = "what --data links in is read-only: write elsewhere, or send it with --include"
    failure = Failure("exception", message, prefix + kind.__qualname__, text, hint)
    return error, Outcome("failed", failure)


def _change_outside(run: Run) -> Failure | None:
    """A change to an earlier run or a data set, which other jobs use too."""
    if run.spec.is_guarded and run.has_earlier_files:
        from bundle_runner.supervision.earlier_watch import change_to_earlier_runs

        if changed := change_to_earlier_runs(run):
            return changed
    if not run.spec.data:
        return None
    from bundle_runner.supervision.data_checks import change_during_call

    return change_during_call(run)


def store(
    value: object, outcome: Outcome, save: Callable[[Writer], None]
) -> tuple[Outcome, ResultView | None]:
    size = 0

    def write(file: IO[bytes]) -> None:
        nonlocal size
        dump_result(value, file)
        size = file.tell()

    if outcome.state != "succeeded":
        if value is not None:
            # Without the pickle, the traceback's text still describes the error.
            with suppress(Exception):
                save(write)
        return outcome, None
    try:
        save(write)
    except OSError as error:
        message = f"the function returned, but its result could not be written: {error}"
        hint = NO_SPACE if is_disk_full(error) else None
        return Outcome("failed", Failure("environment", message, hint=hint)), None
    except (Exception, SystemExit) as error:
        reason = error.message if isinstance(error, BundleError) else error
        message = f"the function returned {view_of(value).text:.500}, which cannot travel: {reason}"
        hint = "return plain data, or write files and fetch them with `bundle pull`"
        return Outcome("failed", Failure("result", message, hint=hint)), None
    return outcome, view_of(value, size)


def _users_traceback(run: Run, error: BaseException) -> str:
    """Without our frames, and with the paths that the files have in the project."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(run.runner), "<frozen importlib", os.path.dirname(importlib.__file__))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).replace(f"{run.work}{os.sep}", "")
