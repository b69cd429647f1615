"""A project with its own venv and its own state, and a stopwatch."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import uv

BUNDLE = str(Path(sys.executable).with_name("bundle"))
REPEATS = 5

Command = Sequence[str | Path]
T = TypeVar("T")


class Bench:
    def __init__(self, folder: Path, *requirements: str) -> None:
        self.folder, self.home = folder, folder.with_name(f"{folder.name}-home")
        self.python = folder / ".venv/bin/python"
        folder.mkdir()
        self.uv("venv", "--python", sys.executable)
        if requirements:
            self.uv("pip", "install", *requirements)

    def run(self, command: Command, check: bool = True) -> subprocess.CompletedProcess[str]:
        variables = {"BUNDLE_HOME": str(self.home), "VIRTUAL_ENV": str(self.folder / ".venv")}
        variables["PYTHONDONTWRITEBYTECODE"] = ""  # As after an ordinary install.
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True
        )
        if check and done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr}")
        return done

    def uv(self, *arguments: str) -> None:
        self.run([uv.find_uv_bin(), *arguments])

    def adopt(self, requirement: str) -> None:
        """Makes a published package's source the project's own, with its dependencies installed."""
        self.uv("pip", "install", requirement)
        self.uv("pip", "uninstall", requirement.partition("==")[0])
        self.uv("pip", "install", "--no-deps", "--link-mode=copy", "--target=.", requirement)
        for metadata in self.folder.glob("*.dist-info"):
            shutil.rmtree(metadata)

    def figures(self, command: Command) -> list[float]:
        """What a command that measures itself prints."""
        return list(map(float, self.run(command).stdout.split()))

    def seconds(
        self, *commands: Command, before: Callable[[], object] = lambda: None
    ) -> list[float]:
        """The median time of each, as a whole process."""
        return in_turns(*(partial(self.run, command) for command in commands), before=before)


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turns(
    *actions: Callable[[], object], before: Callable[[], object] = lambda: None
) -> list[float]:
    """The median time of each."""
    figures = medians(lambda action: [seconds_of(action)], *actions, before=before)
    return [seconds for (seconds,) in figures]


def medians(
    measure: Callable[[T], list[float]],
    *commands: T,
    before: Callable[[], object] = lambda: None,
    repeats: int = REPEATS,
) -> list[list[float]]:
    """Each command's median figures. They take turns, so that a slow minute hits all."""
    samples: list[list[list[float]]] = [[] for _ in commands]
    for _ in range(repeats):
        before()
        for command, taken in zip(commands, samples, strict=True):
            taken.append(measure(command))
    return [list(map(statistics.median, zip(*taken, strict=True))) for taken in samples]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
