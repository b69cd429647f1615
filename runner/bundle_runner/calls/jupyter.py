"""`bundle notebook`: JupyterLab on a socket that only this user can open."""

from __future__ import annotations

import os
import subprocess
import sys
import time

from bundle_runner import context
from bundle_runner.formats import records, rundir
from bundle_runner.system.scratch import claimed, new_scratch


def serve() -> int:
    """The token is a secret of the job, in JUPYTER_TOKEN."""
    folder = new_scratch()
    endpoint = folder / "jupyter"
    settings = {
        "JUPYTER_RUNTIME_DIR": str(folder),  # It writes the token there.
        "JUPYTER_PREFER_ENV_PATH": "1",  # Or a kernel of the user's own would hide the job's.
    }
    variables = {k: v for k, v in (os.environ | settings).items() if k != "PYTHONBREAKPOINT"}
    flags = ["--no-browser", "--allow-root", f"--sock={endpoint}", "--log-level=ERROR"]
    flags.append("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    command = [sys.executable, "-m", "jupyterlab", *flags]
    with claimed(folder), subprocess.Popen(command, env=variables) as server:
        while server.poll() is None and not endpoint.exists():
            time.sleep(0.05)
        if server.poll() is None:
            records.publish(context.task_folder() / rundir.ENDPOINT, bytes(endpoint))
        return server.wait()


if __name__ == "__main__":
    sys.exit(serve())
