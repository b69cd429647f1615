"""Runs `bundle` in a fork of a process that has imported it, which saves half a second each time."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *(f"bundler.cli.commands.{name}" for name in ("build", "run", "ship", "inspect", "sweep")),
        *("bundler.scan.source.outline", "bundler.scan.entries.shell", "importlib.metadata"),
    ]
)


def _read_by_python_at_start(variables):
    return {k: v for k, v in variables.items() if k.startswith(("PYTHON", "LC_", "LANG", "TZ"))}


_AT_START = _read_by_python_at_start(os.environ)


def can_fork(variables):
    return _read_by_python_at_start(variables) == _AT_START


def run_forked(argv, cwd, variables, timeout):
    """As `subprocess.run`, with no input and with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _SERVER.Process(target=_main, args=(argv, cwd, variables, outputs))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(argv, timeout)
        return subprocess.CompletedProcess(argv, process.exitcode, *map(Path.read_text, outputs))


def _main(argv, cwd, variables, outputs):
    from bundler.cli import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv, tempfile.tempdir = argv, None
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.
