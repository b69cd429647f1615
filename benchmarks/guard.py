"""What the guard costs a job, and what a script's `--data` folder costs its build."""

from __future__ import annotations

import time
from pathlib import Path

from benchmarks.bench import BUNDLE, Bench, medians, row

_FILES = 200_000
_REPEATS = 15  # The differences are smaller than the noise of five.
_WORK = {
    "`deepcopy`": (
        "import copy; rows = [{'a': [n]} for n in range(100_000)]",
        "copy.deepcopy(rows)",
    ),
    "`id()`": ("", "for n in range(10_000_000): id(n)"),
    "Importing torch": ("", "import torch"),
    f"Opening {_FILES:,} small files": (
        "",
        f"for n in range({_FILES}): open(f'files/{{n}}', 'rb').close()",
    ),
}


def report(folder: Path) -> None:
    bench = Bench(folder / "project", "torch", "numpy")
    _write_files(folder / "files", _FILES)
    row("Work", "With the guard", "`--no-guard`", "Ratio")
    row(*["---"] * 4)
    for name, (setup, work) in _WORK.items():
        lines = ["import time", setup, "start = time.process_time()", work]
        (bench.folder / "job.py").write_text(
            "\n".join([*lines, "print(time.process_time() - start)"])
        )
        run = [BUNDLE, "run", "job.py", "--scope", "minimal", "--mount", f"files={folder}/files"]
        bench.run(run)
        [guarded], [plain] = medians(bench.figures, run, [*run, "--no-guard"], repeats=_REPEATS)
        row(name, f"{guarded:.2f} s", f"{plain:.2f} s", f"{guarded / plain:.2f}")
    _report_data(Bench(folder / "data-project"))


def _report_data(bench: Bench) -> None:
    _write_files(bench.folder / "data", 50_000)
    (bench.folder / "lists.py").write_text("import os; print(len(os.listdir('data')))")
    (bench.folder / "main.py").write_text("def run(): pass")
    time.sleep(2)  # Hashes are kept only of files that have settled.
    builds = [[BUNDLE, "build", entry, "--data", "data"] for entry in ("lists.py", "main:run")]
    bench.run(builds[0])
    script, function = bench.seconds(*builds)
    name = "A build of a script that lists its `--data` of 50,000 files, beside a function's"
    row(name, f"{script:.2f} s", f"{function:.2f} s", f"{script / function:.2f}")


def _write_files(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / str(number)).write_bytes(b"x")
