"""Has each Python process of a task write down where it is, as `startup/hooks.py` arranges."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats.rundir import Stack
from bundle_runner.run import Run
from bundle_runner.startup import STACK_FILE, STACK_SIGNALS
from bundle_runner.system.processes import open_files

_ANSWER_SECONDS = 0.3
_MOST_SECONDS = 20
_LONGEST_COMMAND = 100


def stacks_of(pids: Iterable[int], run: Run) -> tuple[Stack, ...]:
    """One process after another, since a fork writes to the same file as its parent."""
    found, deadline = [], time.monotonic() + _MOST_SECONDS
    for pid in sorted(pids):
        with suppress(OSError):  # The process has ended.
            if (file := _stack_file(pid)) is not None:
                text = _ask(pid, file) if time.monotonic() < deadline else ""
                # The runner's own process only waits for a command.
                if not re.search(r"bundle_runner/calls/commands\.py", text):
                    found.append(Stack(pid, _command_of(pid, run), _users_frames(text, run)))
    return tuple(found)


def _stack_file(pid: int) -> Path | None:
    """Returns None unless it is safe to signal the process: without a handler, it would end."""
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    caught = int("".join(re.findall(r"SigCgt:\s*(\w+)", status)) or "0", 16)
    if all(caught >> (number - 1) & 1 for number in STACK_SIGNALS):
        for file in open_files(pid):
            if file.target.startswith(os.path.realpath(STACK_FILE)):
                return Path(f"/proc/{pid}/fd/{file.descriptor}")
    return None


def _ask(pid: int, file: Path) -> str:
    start = size = file.stat().st_size
    for number in STACK_SIGNALS:
        os.kill(pid, number)
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.02)
            if start < size == file.stat().st_size:
                return file.read_bytes()[start:].decode(errors="replace")
            size = file.stat().st_size
    return ""


def _command_of(pid: int, run: Run) -> str:
    """Only the program and its script, since a word after those may be a secret."""
    words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    if str(run.runner) in words:
        return run.manifest.entry.name
    scripts = [word for word in words[1:4] if word.endswith(".py")]
    named = " ".join(map(os.path.basename, [words[0].strip(), *scripts[:1]]))
    return named[:_LONGEST_COMMAND]


def _users_frames(text: str, run: Run) -> str:
    ours = ("bundle_runner/", "runner.pyz", "<frozen runpy>", "/runpy.py")
    lines = (line for line in text.splitlines(True) if not any(part in line for part in ours))
    text = re.sub(r'"[^"]*/site-packages/', '"', "".join(lines))
    return text.replace(f"{run.work}{os.sep}", "")
