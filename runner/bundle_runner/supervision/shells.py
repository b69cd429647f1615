"""`bundle shell --on`: shells beside a running call, with its folder, variables and devices."""

from __future__ import annotations

import subprocess
from collections.abc import Callable
from contextlib import suppress

from bundle_runner.formats import rundir
from bundle_runner.supervision.node import Node


def shell_opener(node: Node) -> Callable[[], None]:
    """A check for the monitor, which has just listed the run directory."""
    run, prefix = node.run, f"{rundir.SHELL_REQUEST}{node.run.index}-"
    shells: list[subprocess.Popen[bytes]] = []

    def open_requested() -> None:
        shells[:] = [shell for shell in shells if shell.poll() is None]
        for name in (name for name in node.monitor.listing if name.startswith(prefix)):
            with suppress(OSError):  # Whatever happens to a shell, the job goes on.
                (run.folder / name).unlink()
                command = [str(node.venv / "bin/python"), str(run.runner), "shell"]
                command += [str(run.folder), str(run.index), name]
                # The project's modules could shadow those that the runner imports.
                variables = {
                    **node.environment,
                    "BUNDLE_PYTHONPATH": node.environment["PYTHONPATH"],
                }
                del variables["PYTHONPATH"]
                shells.append(
                    subprocess.Popen(command, cwd=run.cwd, env=variables, start_new_session=True)
                )

    return open_requested
