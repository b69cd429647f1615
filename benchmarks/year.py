"""What 5,000 earlier jobs cost a command. They are copies of one job of a project of 100 modules."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.bench import BUNDLE, Bench, in_turns, medians, row

COUNTED_SHIP = """
import atexit, sys
from bundler.cli import main
from bundler.transport.processes import ProcessPipe

sizes, read = [], ProcessPipe.read
ProcessPipe.read = lambda *given: sizes.append(len(data := read(*given))) or data
atexit.register(lambda: print(sum(sizes)))
sys.argv[1:] = ["run", "main.py", "--detach"]
main()
"""


def report(folder: Path) -> None:
    few, many = (_with_jobs(folder / str(count), count) for count in (500, 5000))
    row("Work", "bundle", "Beside", "Ratio", "Target")
    row(*["---"] * 5)
    short, long = in_turns(*(partial(each.run, [BUNDLE, "jobs"]) for each in (few, many)))
    row("`bundle jobs`", f"{long:.2f} s", f"500 jobs: {short:.2f} s", f"{long / short:.2f}", 1.5)

    def ship(is_due: bool) -> list[float]:
        time.sleep(8)  # The last job and its clean-up end meanwhile.
        if is_due:
            os.utime(many.home / "host/.bundle-tidied", (0, 0))
        started = time.perf_counter()
        said = many.run([sys.executable, "-c", COUNTED_SHIP]).stdout
        return [time.perf_counter() - started, int(said.split()[-1])]

    (plain, plain_bytes), (due, due_bytes) = medians(ship, False, True)
    beside = f"any other ship: {plain:.2f} s"
    row("A ship that starts the clean-up", f"{due:.2f} s", beside, f"{due / plain:.2f}", "no wait")
    row("… what it reads", f"{due_bytes} B", f"{plain_bytes} B", "", "1 MB more")


def _with_jobs(folder: Path, count: int) -> Bench:
    bench = Bench(folder)
    for number in range(100):
        (bench.folder / f"part{number}.py").write_text(f"NUMBER = {number}")
    (bench.folder / "main.py").write_text("".join(f"import part{n}\n" for n in range(100)))
    job = json.loads(bench.run([BUNDLE, "run", "main.py", "--json"]).stdout)
    record = (bench.home / f"state/jobs/{job['job']}.json").read_text()
    for name in (f"{number:08x}" for number in range(1, count)):
        (bench.home / f"state/jobs/{name}.json").write_text(record.replace(job["job"], name))
        shutil.copytree(job["folder"], bench.home / f"host/runs/{name}", symlinks=True)
    for blob in (bench.home / "host/blobs").iterdir():
        shutil.copy(blob, old := blob.with_name(os.urandom(32).hex()))
        os.utime(old, (0, 0))
    return bench
