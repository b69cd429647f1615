"""Inside the venv: finds the function, calls it, and stores the outcome."""

from __future__ import annotations

import faulthandler
import importlib
import os
import pickle
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from bundle_runner import context, guard
from bundle_runner.calls import ray_driver
from bundle_runner.calls.child_processes import share_with_children
from bundle_runner.calls.invoking import entry_function, entry_pickles, invoke, stored_arguments
from bundle_runner.calls.outcomes import attempt, store
from bundle_runner.calls.rerun import allow_rerun
from bundle_runner.context import MPI_VARIABLE
from bundle_runner.formats import rundir
from bundle_runner.full_disk import publish, write_somewhere
from bundle_runner.run import Run
from bundle_runner.values import process_state

_LOADED_AT_START = ("os", "io", "abc", "stat", "codecs", "site", "encodings")


def call(run: Run, folder: Path) -> int:
    if guard.VARIABLE in os.environ:  # In a venv of ours, these two are loaded already.
        importlib.import_module("bundle_runner.guard.hooks")
    importlib.import_module("bundle_runner.startup.hooks")
    # The modules that make several calls are imported before the project can shadow theirs.
    serve_calls = _server_of(run.spec.calls) if run.spec.calls else None
    _enter_project(run)
    if os.environ.pop(MPI_VARIABLE, None):
        from bundle_runner.calls.mpi_rank import join_as_rank

        folder = join_as_rank(run, folder)
    if run.spec.signal not in (None, "SIGTERM") and not run.is_command:
        context.outlive_sigterm_for(run.spec.signal or "")
    if run.spec.ray and run.is_command:
        os.environ[context.JOIN_RAY_VARIABLE] = "1"
    elif run.spec.ray:
        ray_driver.prepare_for_function()
    with suppress(OSError):  # On a full disk, a crash is shown only in the log.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        faulthandler.enable(os.open(folder / rundir.CRASH, flags, 0o600))
    if os.environ.pop("BUNDLE_LAID_OUT") != run.manifest.id:  # A worker was just given newer code.
        outcome = rundir.Outcome("running")
    elif serve_calls:
        outcome = serve_calls(run)
    else:
        value, outcome = attempt(run, lambda: _run_entry(run))
        name = rundir.RESULT if outcome.state == "succeeded" else rundir.EXCEPTION
        outcome, view = store(value, outcome, partial(write_somewhere, run, folder / name))
        if view:
            publish(run, folder / rundir.RESULT_VIEW, view)
        if states := process_state.states_after_call():
            write = partial(pickle.dump, (rundir.FORMAT, states))
            write_somewhere(run, folder / rundir.GENERATORS, write)
    publish(run, folder / rundir.VERDICT, outcome)
    return 0


def _server_of(calls: rundir.Calls) -> Callable[[Run], rundir.Outcome]:
    from bundle_runner.calls.ray_calls import call_on_ray
    from bundle_runner.calls.serving import call_in_turn, serve

    if calls.are_apart:
        from bundle_runner.calls.packed_calls import call_apart

        return partial(serve, make_calls=call_apart)
    return partial(serve, make_calls=call_on_ray if calls.spread else call_in_turn)


def _enter_project(run: Run) -> None:
    os.environ["PYTHONPATH"] = os.environ.pop("BUNDLE_PYTHONPATH")
    os.environ[context.CALLER_VARIABLE] = str(os.getpid())
    sys.path[:1] = os.environ["PYTHONPATH"].split(os.pathsep)
    # On the laptop a project's `random.py` hides the standard one, which the runner has imported.
    for name in {s.module for s in run.manifest.sources if s.module} & sys.modules.keys():
        if getattr(sys.modules[name], "__file__", None) and name not in _LOADED_AT_START:
            del sys.modules[name]
    sys.argv = [run.manifest.entry.name]
    # The functions of the user's script live here, and multiprocessing must not rerun ours.
    sys.modules["__bundle_main__"] = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")


def _run_entry(run: Run) -> object:
    if run.spec.terminal:
        from bundle_runner.calls.terminal import open_terminal

        return open_terminal(run)
    if run.spec.command:
        from bundle_runner.calls.commands import run_job

        return run_job(run)
    if run.manifest.entry.command:  # It has no function to load.
        return None
    function, arguments = entry_function(run), stored_arguments(run)
    share_with_children(*entry_pickles(run))
    allow_rerun(run)
    process_state.enter_call()
    return None if run.spec.import_only else invoke(function, arguments)
