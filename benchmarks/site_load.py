"""What waiting costs the login node, on the test cluster. It needs root and strace."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.bench import row
from benchmarks.shipping import cluster
from tests.cluster.conftest import Lab

SETTLING_SECONDS = WATCHED_SECONDS = 60
PROGRAM = """
import asyncio, bundler, time
nap = bundler.remote(lambda seconds: time.sleep(seconds))
async def gather(jobs):
    await asyncio.gather(*jobs)
{}
"""
WAYS = {
    "A map of six calls": "nap.map([600] * 6).result()",
    "Six jobs, awaited together": "asyncio.run(gather([nap.submit(600) for _ in range(6)]))",
    "Six busy Executor workers": "list(bundler.Executor(max_workers=6).map(nap, [600] * 6))",
}


def report(folder: Path) -> None:
    with cluster(folder) as site:
        row("Waiting for", "File operations a second", "Scheduler queries a minute")
        row(*["---"] * 3)
        for name, line in WAYS.items():
            site.user.write({"waiting.py": PROGRAM.format(line)})
            command = [*site.user.prefix, sys.executable, "waiting.py"]
            with subprocess.Popen(command, cwd=site.user.folder, stderr=subprocess.DEVNULL):
                time.sleep(SETTLING_SECONDS)
                calls = _traced(site.lab)
                site.lab.as_root("laptop", "sh", "-c", "kill -KILL $(ps -o pid= -C python)")
            site.lab.as_root("login", "scancel", "--user=alice")
            on_runs = sum("/.bundle/" in call for call in calls)
            queries = sum("execve(" in call and call.endswith("= 0") for call in calls)
            row(name, f"{on_runs / WATCHED_SECONDS:.1f}", str(queries))


def _traced(lab: Lab) -> list[str]:
    """Every system call of the agent and its children that names a path."""
    agent = "$(ps -u alice -o pid=,args= | awk '/ -I -S / {print $1}')"
    strace = f"timeout {WATCHED_SECONDS} strace -f -qq -e trace=%file -p {agent} 2>&1; true"
    return lab.as_root("login", "sh", "-c", strace).splitlines()
