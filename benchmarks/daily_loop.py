"""Holds, the cache, `pull` and what a job leaves behind, on the test cluster. It needs rsync."""

from __future__ import annotations

import itertools
import os
import shutil
from functools import partial
from pathlib import Path

from benchmarks.bench import in_turns, row
from benchmarks.shipping import Site, cluster, compare

FUNCTIONS = {
    "many.py": """
        import os
        def run(count):
            for number in range(count):
                os.makedirs(f"out/{number // 100}", exist_ok=True)
                with open(f"out/{number // 100}/{number}.txt", "wb") as file:
                    file.write(os.urandom(1000))
    """,
    "large.py": "import numpy\ndef run(size): return numpy.ones(size // 8)",
}


def report(folder: Path) -> None:
    with cluster(folder) as site:
        row("Work", "bundle", "Beside", "Ratio")
        row(*["---"] * 4)
        site.user.write(FUNCTIONS).bundle("ship", "main:run")
        _memory(site, 1)
        _leftovers(site)
        _all_distances(site, "")
        with site.delayed():
            _all_distances(site, ", 50 ms away")


def report_growth(folder: Path) -> None:
    with cluster(folder) as site:
        row("Work", "bundle", "Beside", "Ratio")
        row(*["---"] * 4)
        site.user.write(FUNCTIONS)
        _memory(site, 10)
        _pull(site, "", 50_000)


def _all_distances(site: Site, where: str) -> None:
    _edit_in_hold(site, where)
    cached = ("ship", "main:run", "--cache")
    site.user.bundle(*cached)
    times = in_turns(lambda: site.user.bundle(*cached), lambda: site.ssh("ssh", "login", "true"))
    compare(f"An answer from the cache{where}", times[0], "`ssh true`", times[1])
    _pull(site, where, 5000)


def _edit_in_hold(site: Site, where: str) -> None:
    user, edits = site.user, itertools.count()
    hold = user.json("hold", "--time", "20m")
    step = f"srun --overlap --jobid={hold['scheduler_id']} {site.lab.python} synced/edited.py"

    def edit() -> None:
        user.write({"edited.py": f"def run(): return {next(edits)}\nprint(run())"})

    def ours(target: str) -> None:
        edit()
        user.bundle("ship", target, "--on", hold["job"])

    def theirs() -> None:
        edit()
        shell = " ".join(["ssh", *site.ssh_options])
        user.execute([*user.prefix, "rsync", "-a", "-e", shell, "edited.py", "login:synced/"])
        site.ssh("ssh", "login", step)

    function, script, peer = in_turns(
        partial(ours, "edited:run"), partial(ours, "edited.py"), theirs
    )
    compare(f"Edit to result in a hold{where}", function, "`rsync`, then `ssh srun`", peer)
    compare("… as a script", script, "the same", peer)
    user.bundle("cancel", hold["job"])


def _pull(site: Site, where: str, count: int) -> None:
    user, numbers = site.user, itertools.count()
    job = user.json("ship", "many:run", "--arg", f"count={count}")
    pulled = user.folder.with_name("pulled")

    def ours() -> None:
        user.bundle("pull", job["job"], "--to", pulled / str(next(numbers)))

    def theirs() -> None:
        to, shell = pulled / str(next(numbers)), " ".join(["ssh", *site.ssh_options])
        line = f"mkdir -p {to}; {shell} login tar -C {job['folder']}/calls/0/work -c out | tar -xC {to}"
        user.execute([*user.prefix, "sh", "-c", line])

    times = in_turns(ours, theirs)
    compare(f"`pull` of {count:,} small files{where}", times[0], "`ssh tar`", times[1])
    shutil.rmtree(pulled)
    user.bundle("gc", job["job"])


def _memory(site: Site, gigabytes: int) -> None:
    size = gigabytes * 10**9
    job = site.user.json("ship", "large:run", "--arg", f"size={size}", "--mem", "all")
    peak = job["usage"]["peak_mib"] << 20
    work = f"Peak memory of a job that returns {gigabytes} GB"
    row(work, f"{peak / 1e9:.2f} GB", "The value", f"{peak / size:.2f}")
    site.user.bundle("gc", job["job"])


def _leftovers(site: Site) -> None:
    data = {f"data/{number}.bin": os.urandom(30_000) for number in range(10_000)}
    site.user.write(data).bundle("ship", "main:run", "--data", "data")

    def used() -> list[int]:
        return [
            int(site.lab.shell("login", f"du -s {unit} .bundle")[0].split()[0])
            for unit in ("-B1", "--inodes")
        ]

    before = used()
    site.user.bundle("ship", "main:run", "--data", "data")
    size, inodes = (after - earlier for after, earlier in zip(used(), before, strict=True))
    ratios = f"{size / 300e6:.4f}; {inodes / len(data):.4f}"
    row(
        "What one more job on the same data leaves",
        f"{size / 1000:.0f} kB; {inodes} inodes",
        "300 MB; 10,000 files",
        ratios,
    )
    shutil.rmtree(site.user.folder / "data")
