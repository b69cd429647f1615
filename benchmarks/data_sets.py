"""`--data` beside rsync, on the test cluster. It needs root, rsync and 30 GB of disk."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.bench import row, seconds_of
from benchmarks.shipping import Site, cluster


def report(folder: Path) -> None:
    with cluster(folder) as site:
        site.user.bundle("ship", "main:run")
        row("Work", "bundle", "`rsync -a`", "Ratio")
        row(*["---"] * 4)
        for name, make in (("100,000 files of 1 kB", _many_files), ("5 GB in one file", _one_file)):
            data = site.user.folder / "data"
            changed = make(data)
            time.sleep(2)  # Hashes are kept only of files that have settled.
            _compare(site, f"{name}, first")
            _compare(site, "… unchanged")
            for _ in range(3 if make is _many_files else 1):
                with open(changed, "r+b") as file:
                    file.write(os.urandom(8))
                _compare(site, "… after a change of 8 bytes")
            for each in (data, *site.lab.folder.glob("home/alice/*/data")):
                shutil.rmtree(each)


def _many_files(data: Path) -> Path:
    for number in range(100_000):
        file = data / str(number // 1000) / f"{number}.bin"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(1000))
    return file


def _one_file(data: Path) -> Path:
    data.mkdir()
    with open(data / "all.bin", "wb") as file:
        file.writelines(os.urandom(5_000_000) for _ in range(1000))
    return data / "all.bin"


def _compare(site: Site, name: str) -> None:
    """What the data adds to a `bundle ship --detach`."""
    ship, ssh = ("ship", "main:run", "--detach"), f"ssh -F {site.lab.folder}/etc/ssh_config"
    rsync = [*site.user.prefix, "rsync", "-a", "-e", ssh, "data", "login:synced/"]
    without = _seconds(lambda: site.user.bundle(*ship))
    ours = _seconds(lambda: site.user.bundle(*ship, "--data", "data")) - without
    theirs = _seconds(lambda: site.user.execute(rsync))
    row(name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}")


def _seconds(action: Callable[[], object]) -> float:
    subprocess.run(["sync"], check=True)
    return seconds_of(action)
