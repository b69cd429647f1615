"""The files that a header's `--output`, `--error` and `--input` name."""

from __future__ import annotations

import getpass
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bundle_runner.job_scripts.host_copies import in_job
from bundle_runner.run import Run

PLACEHOLDER = r"%([0-9]*)([%AabJjNnstux])"
_NO_INDEX = "4294967294"  # What Slurm writes for %a outside an array.
_POLL_SECONDS = 0.1


def file_name(pattern: str, facts: Mapping[str, str]) -> str:
    if "\\" in pattern:  # A backslash turns all of sbatch's placeholders off.
        return pattern.replace("\\", "")
    index, job = facts.get("index", _NO_INDEX), facts.get("job", "0")
    values = {"%": "%", "j": job, "J": job, "A": facts.get("array_job", job), "a": index}
    values |= {"b": index[-1], "n": "0", "t": facts.get("rank", "0"), "s": "batch"}
    values |= {"N": os.uname().nodename.partition(".")[0], "x": facts.get("name", "")}

    def filled(found: re.Match[str]) -> str:
        value = getpass.getuser() if found[2] == "u" else values[found[2]]
        return value.zfill(min(int(found[1] or 0), 10)) if value.isdecimal() else value

    return re.sub(PLACEHOLDER, filled, pattern)


@contextmanager
def redirections(
    run: Run, folder: Path, facts: Mapping[str, str], is_first_attempt: bool
) -> Iterator[dict[str, BinaryIO]]:
    """Yields the streams to start the script with. What it writes to them also goes to the log."""
    options, streams = run.spec.script, {}
    mode = "wb" if is_first_attempt and not options.appends else "ab"
    with ExitStack() as stack:
        opened: dict[str, BinaryIO] = {}
        for name, pattern, descriptor in (
            ("stdout", options.output, 1),
            ("stderr", options.error, 2),
        ):
            if pattern and pattern != os.devnull:
                if pattern not in opened:
                    path = _output_path(run, folder, file_name(pattern, facts))
                    if path.is_dir():  # As Grid Engine names a file in a folder.
                        path /= file_name(f"%x.{name[3]}%j", facts)
                    opened[pattern] = stack.enter_context(_copied_to(descriptor, path, mode))
                streams[name] = opened[pattern]
        if options.input:
            name = file_name(options.input, facts)
            streams["stdin"] = stack.enter_context(open(in_job(run, folder / name), "rb"))
        yield streams


def _output_path(run: Run, folder: Path, name: str) -> Path:
    """It is always inside the job's own folder, where `pull` finds it."""
    top = run.cwd if run.spec.workdir else run.work
    start = folder if folder.is_relative_to(top) else run.cwd
    path = in_job(run, start / os.path.expanduser(name))
    return path if path.is_relative_to(top) else run.cwd / path.name


@contextmanager
def _copied_to(descriptor: int, path: Path, mode: str) -> Iterator[BinaryIO]:
    """The script writes to the file itself, so that a program it leaves running blocks nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    open(path, mode).close()
    has_ended = threading.Event()
    with open(path, "ab") as file, open(path, "rb", buffering=0) as reader:
        reader.seek(0, os.SEEK_END)

        def copy() -> None:
            is_last = False
            while not is_last:
                is_last = has_ended.wait(_POLL_SECONDS)
                with suppress(OSError):  # The log's disk may be full.
                    while data := reader.read(1 << 20):
                        os.write(descriptor, data)

        copier = threading.Thread(target=copy, daemon=True)
        copier.start()
        try:
            yield file
        finally:
            has_ended.set()
            copier.join()
