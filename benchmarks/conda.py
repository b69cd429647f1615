"""A new conda environment, beside micromamba. It needs micromamba and conda-forge."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from benchmarks.bench import BUNDLE, Bench, row

PACKAGES = ("python=3.12", "esmpy", "esmf * nompi*")


def report(folder: Path) -> None:
    bench, theirs = Bench(folder / "project"), folder / "theirs"
    listed = "".join(f"  - {package}\n" for package in PACKAGES)
    (bench.folder / "environment.yml").write_text(f"dependencies:\n{listed}")
    (bench.folder / "main.py").write_text("import esmpy\ndef run(): return 1")
    bench.run([BUNDLE, "build", "main:run", "-o", "built.tar.gz"])
    os.environ["CONDA_PKGS_DIRS"] = str(theirs / "pkgs")

    def forget() -> None:
        for made in (theirs, bench.home / "host"):
            shutil.rmtree(made, ignore_errors=True)
        subprocess.run(["sync"], check=True)

    create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", theirs / "env", *PACKAGES]
    ship = [BUNDLE, "run", "built.tar.gz", "--detach", "--no-preflight"]
    ours, peer = bench.seconds(ship, create, before=forget)
    row("Work", "bundle", "`micromamba create`", "Ratio")
    row(*["---"] * 4)
    row("Cold conda environment with ESMF", f"{ours:.1f} s", f"{peer:.1f} s", f"{ours / peer:.2f}")
