"""Inside the venv: finds the function, calls it, and stores what came of it."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import pickle
import sys
import traceback
import types
from contextlib import suppress
from typing import Any

from bundle_runner import pickling, ray_driver, records, revive, rundir
from bundle_runner.errors import BundleError
from bundle_runner.result_view import view_of
from bundle_runner.run import Run
from bundle_runner.rundir import Failure, Outcome


def call(run: Run) -> int:
    _enter_project(run)
    pid = os.getpid()
    try:
        value, error = _invoke(run), None
    except BaseException as raised:
        value, error = None, raised
    if os.getpid() != pid:  # A child that the function forked has come all the way back here.
        raise error or SystemExit
    if error is None or (isinstance(error, SystemExit) and not error.code):
        outcome = _store_result(run, value)
        if error and not outcome.failure:  # It may be a handler's answer to being stopped.
            outcome = Outcome("succeeded", Failure("exit", "the function called sys.exit(0)"))
    else:
        outcome = _store_exception(run, error)
    records.publish(run.call / rundir.VERDICT, records.encode(outcome))
    return 0


def _enter_project(run: Run) -> None:
    os.environ["PYTHONPATH"] = os.environ.pop("BUNDLE_PYTHONPATH")
    sys.path[:1] = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.argv = [run.manifest.entry.name]
    # The functions of the user's script live here, and multiprocessing must not rerun ours.
    sys.modules["__bundle_main__"] = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    os.environ[revive.PROJECT_VARIABLE] = str(run.work / run.manifest.cwd)


def _invoke(run: Run) -> object:
    if run.spec.ray and run.manifest.uses_ray:
        ray_driver.redirect_ray_init()
    function = ray_driver.callable_form(_find_function(run))
    arguments: dict[int | str, Any] = {}
    for path in run.spec.arguments:
        arguments.update(_load(path))
    if run.spec.import_only:
        return None
    positional = [arguments.pop(index) for index in range(len(arguments)) if index in arguments]
    value = function(*positional, **{str(name): value for name, value in arguments.items()})
    if inspect.iscoroutine(value):
        import asyncio

        return asyncio.run(value)
    return list(value) if inspect.isgenerator(value) else value


def _find_function(run: Run) -> Any:
    entry = run.manifest.entry
    # Loading this also gives globals the values that they had on the laptop.
    pickled = _load(run.spec.function) if run.spec.function else None
    if entry.kind == "pickled":
        return pickled
    *path, name = entry.qualname.split(".")
    owner: Any = functools.reduce(getattr, path, importlib.import_module(entry.module))
    return getattr(owner() if entry.kind == "method" and not run.spec.import_only else owner, name)


def _load(path: str) -> Any:
    with open(path, "rb") as file:
        return pickle.load(file)


def _store_result(run: Run, value: object) -> Outcome:
    try:
        with records.replacing(run.call / rundir.RESULT) as file:
            pickling.Pickler(file).dump(value)
        records.publish(run.call / rundir.RESULT_VIEW, records.encode(view_of(value)))
    except OSError as error:
        message = f"the function returned, but its result could not be written: {error}"
        return Outcome("failed", Failure("environment", message, hint="free some space there"))
    except Exception as error:
        reason = error.message if isinstance(error, BundleError) else error
        message = f"the function returned {view_of(value).text:.500}, which cannot travel: {reason}"
        hint = "return plain data, or write files and fetch them with `bundle pull`"
        return Outcome("failed", Failure("result", message, hint=hint))
    return Outcome("succeeded")


def _store_exception(run: Run, error: BaseException) -> Outcome:
    if isinstance(error, SystemExit):
        return Outcome("failed", Failure("exit", f"the function called sys.exit({error.code!r})"))
    text = _users_traceback(run, error)
    error = ray_driver.original_exception(error)
    # Without the pickle, the text below still tells the whole story.
    with suppress(Exception), records.replacing(run.call / rundir.EXCEPTION) as file:
        pickling.Pickler(file).dump(error)
    kind = type(error)
    prefix = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    message = "<unprintable>"
    with suppress(Exception):
        message = str(error)
    return Outcome("failed", Failure("exception", message, prefix + kind.__qualname__, text))


def _users_traceback(run: Run, error: BaseException) -> str:
    """Without our frames, and with the paths that the files have in the project."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(run.runner), "<frozen importlib", os.path.dirname(importlib.__file__))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).replace(f"{run.work}{os.sep}", "")
