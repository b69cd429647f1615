"""The larger examples, on the test cluster, whose hosts have no network. It needs root."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.bench import row
from benchmarks.shipping import cluster
from tests.support import WHEELS
from tests.support.packages import fetch_wheels
from tests.support.user import User

RUN_NOTEBOOK = """
import json, sys
from jupyter_client.manager import run_kernel
with run_kernel() as kernel:
    for cell in json.load(open(sys.argv[1]))["cells"]:
        if cell["cell_type"] == "code":
            assert kernel.execute_interactive("".join(cell["source"]))["content"]["status"] == "ok"
"""


def report(folder: Path) -> None:
    project = User(folder / "fine-tune", may_fork=False).copy("examples/fine-tune")
    project.folder /= "tuner"
    venv = project.folder / ".venv"
    # The hosts' own Python, for which there is a CPU build of torch. These steps use the network.
    subprocess.run(["/usr/bin/python3", "-m", "venv", venv], check=True)
    pip = [venv / "bin/python", "-m", "pip"]
    wheels = ["torch==2.13.0", "transformers", "dill", "uv"]
    subprocess.run([*pip, "wheel", "-qq", "-w", folder / "wheels", *wheels], check=True)
    local = ["-e", "../textkit", "-e", "."]
    subprocess.run(
        [*pip, "install", "-qq", "--no-compile", *wheels[:2], *local],
        cwd=project.folder,
        check=True,
    )
    project.execute([venv / "bin/python", "-m", "tuner.train"])  # The laptop gets its copy.

    fetch_wheels()
    with cluster(folder) as site:
        row("Example", "First run", "Again", "Gave")
        row(*["---"] * 4)
        project.prefix = site.user.prefix
        # The host is given no index, so every wheel goes from the laptop.
        site.configure(find_links="[]", python="'/usr/bin/python3'")
        os.environ.update(VIRTUAL_ENV=str(venv), PIP_FIND_LINKS=str(folder / "wheels"))
        ship = project.argv("ship", "tuner.train:fit", "--cpus", 2, "--json")
        _twice("fine-tune", lambda: json.loads(project.execute(ship).stdout)["result"])

        site.configure(find_links="[]", python="'/usr/bin/python3'")
        os.environ["PIP_FIND_LINKS"] = str(WHEELS)
        site.user.copy("examples/notebook")
        run = [*site.user.prefix, sys.executable, "-c", RUN_NOTEBOOK, "spectra.ipynb"]
        _twice("notebook", lambda: site.user.execute(run).stdout.strip())


def _twice(name: str, action) -> None:
    times = []
    for _ in range(2):
        start = time.perf_counter()
        answer = action()
        times.append(f"{time.perf_counter() - start:.0f} s")
    row(name, *times, f"`{answer}`")
