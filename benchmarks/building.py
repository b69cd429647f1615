"""Building and pinning."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

from benchmarks.bench import BUNDLE, Bench, medians, row
from tests.cluster.conftest import Lab
from tests.support import CHECKOUT

PARSE_AND_WALK = """
import ast, pathlib
for file in pathlib.Path("django").rglob("*.py"):
    for node in ast.walk(ast.parse(file.read_bytes())):
        pass
"""
IMPORT_CLICK = [sys.executable, "-c", "import click"]
PICKLING = """
import hashlib, pickle, resource, sys, time
import numpy, bundler
data = {make}
bundler.build("main:run", [0])  # Loads our modules, and reads main.py once.
before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
if sys.argv[1] == "bundle":
    bundler.build("main:run", [data], output="out")
else:
    with open("out.pkl", "wb") as file:
        pickle.dump(data, file, 5)
    digest = hashlib.sha256()
    with open("out.pkl", "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
print(time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""
WATCHING = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
LARGE_ARGUMENTS = {
    "a 400 MB array": "numpy.random.default_rng(0).random(50_000_000)",
    "a million small dicts": "[{'id': i, 'x': i / 7} for i in range(1_000_000)]",
}


def report(folder: Path) -> None:
    row("Work", "bundle", "Beside", "Ratio")
    row(*["---"] * 4)
    _scanning(Bench(folder / "django"))
    _pinning(Bench(folder / "pins", "ray==2.61.0", "scikit-learn"))
    _pickling(Bench(folder / "pickles"))
    _command(Bench(folder / "command"))


def report_growth(folder: Path) -> None:
    row("Work", "Time", "Ten times the size", "Peak memory", "Ten times the size")
    row(*["---"] * 5)
    bench = Bench(folder / "growth")
    bench.adopt("django==5.2")
    (bench.folder / "main.py").write_text("def run(data=None): pass\n")
    for copy in range(1, 10):
        shutil.copytree(bench.folder / "django", bench.folder / f"django{copy}")
        for file in (bench.folder / f"django{copy}").rglob("*.py"):
            text = file.read_text().replace("from django", f"from django{copy}")
            file.write_text(f"{text}# {copy}\n")  # No two are alike, for the cache to skip.

    def build(pattern: str) -> list[float]:
        command = [BUNDLE, "build", "main:run", "--include", f"{pattern}/**/*.py", "-o", "out"]
        return bench.figures([sys.executable, "-c", WATCHING, *command])

    cold, again = [], []
    for pattern in ("django", "django*"):
        shutil.rmtree(bench.home, ignore_errors=True)
        cold.append(build(pattern))
        again.append(build(pattern))
    rows = {"Cold build of Django": cold, "Rebuild": again}
    for name, make in LARGE_ARGUMENTS.items():
        programs = (
            PICKLING.format(make=make.replace("_000_000", size))
            for size in ("_000_000", "_000_000 * 10")
        )
        rows[f"Build with {name} (memory above the data)"] = [
            bench.figures([sys.executable, "-c", program, "bundle"]) for program in programs
        ]
    for work, sizes in rows.items():
        row(
            work,
            *(f"{seconds:.1f} s" for seconds, _ in sizes),
            *(f"{mb:.0f} MB" for _, mb in sizes),
        )


def _compare(work: str, ours: float, peer: str, theirs: float) -> None:
    row(work, f"{ours:.2f} s", f"{peer}: {theirs:.2f} s", f"{ours / theirs:.2f}")


def _scanning(bench: Bench) -> None:
    bench.adopt("django==5.2")
    (bench.folder / "main.py").write_text("import django\ndef run(): pass\n")
    build = [BUNDLE, "build", "main:run", "--include", "django/**/*.py", "-o", "out"]
    sources = json.loads(bench.run([*build, "--json"]).stdout)["sources"]
    modules = sum(source["path"].endswith(".py") for source in sources)
    walk = [sys.executable, "-c", PARSE_AND_WALK]
    cold, floor = bench.seconds(build, walk, before=lambda: shutil.rmtree(bench.home))
    _compare(f"Cold build of Django, {modules} modules", cold, "`ast.parse` and a walk", floor)

    def edit() -> None:
        with open(bench.folder / "django/shortcuts.py", "a") as file:
            file.write("EDITED = 1\n")

    again, floor = bench.seconds(build, walk, before=edit)
    _compare("Rebuild after one edit", again, "the same", floor)
    inspect, floor = bench.seconds([BUNDLE, "inspect", "out"], IMPORT_CLICK)
    _compare("`inspect` of that bundle", inspect, "`import click`", floor)


def _pinning(bench: Bench) -> None:
    (bench.folder / "main.py").write_text("import ray, sklearn\ndef run(): pass\n")
    (bench.folder / "requirements.in").write_text("ray==2.61.0\nscikit-learn\n")
    peer = [sys.executable, "-m", "piptools", "compile", "-qo", "pins.txt", "requirements.in"]
    ours, theirs = bench.seconds([BUNDLE, "build", "main:run", "-o", "out"], peer)
    _compare("A whole build that pins Ray and scikit-learn", ours, "`pip-compile`", theirs)
    inspect, helped, imported, floor = bench.seconds(
        [BUNDLE, "inspect", "out"],
        [BUNDLE, "--help"],
        [sys.executable, "-c", "import bundler; bundler.remote(abs)"],
        IMPORT_CLICK,
    )
    _compare("`inspect` of that bundle", inspect, "`import click`", floor)
    _compare("`bundle --help`", helped, "the same", floor)
    _compare("`import bundler`, and one decorated function", imported, "the same", floor)


def _command(bench: Bench) -> None:
    """With the test cluster's CPU torch, installed from a wheel's path."""
    [wheel] = Lab.wheels.glob("torch-*cp311*")
    bench.uv("pip", "install", str(wheel), "numpy")
    shutil.copytree(CHECKOUT / "examples/script", bench.folder, dirs_exist_ok=True)
    (bench.folder / "main.py").write_text("import torch, train\ndef run(): pass\n")
    build = [BUNDLE, "build", "-o", "out"]
    command, function = bench.seconds([*build, "main.py"], [*build, "main:run"])
    _compare("A command in a project with torch", command, "a function there", function)


def _pickling(bench: Bench) -> None:
    (bench.folder / "main.py").write_text("def run(data): pass\n")
    for name, make in LARGE_ARGUMENTS.items():
        command = [sys.executable, "-c", PICKLING.format(make=make)]
        (ours, mb), (floor, _) = medians(bench.figures, [*command, "bundle"], [*command, "pickle"])
        work = f"Build with {name} ({mb:.0f} MB above the data)"
        _compare(work, ours, "`pickle` to a file, then SHA-256", floor)
