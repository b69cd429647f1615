"""Gives a command's job the input and the output that `bundle` itself was started with."""

from __future__ import annotations

import os
import select
import stat
from dataclasses import dataclass

from bundle_runner.errors import BundleError
from bundler.archive.reader import BundleFile
from bundler.cli import console
from bundler.jobs.launch import Destination
from bundler.jobs.request import Input
from bundler.jobs.work import OneCall, RunCommand

MOST_BYTES = 100_000_000
SILENT_SECONDS = 5
_AS_A_FILE = "write it to a file in the project, and give the job a line such as -- 'CMD < FILE'"


@dataclass
class Streams:
    is_shown: bool  # The job's output is to be printed as it comes.
    _input: Input | None = None  # A pipe can be read only once, and a bundle may be built twice.

    def given_to(self, to: Destination, bundle: BundleFile) -> Destination:
        manifest, work = bundle.manifest, to.request.work
        is_command = isinstance(work, RunCommand) or (work == OneCall() and manifest.entry.command)
        if not (is_command and manifest.runner):
            return to
        if self._input is None:
            own = manifest.entry.command
            is_entry = not isinstance(work, RunCommand) or (own and work.words[: len(own)] == own)
            self._input = _take_input(manifest.reads_stdin or not is_entry)
        repeated = to.request.input  # The input of the job that is being shipped again.
        given = repeated if repeated.data and not self._input.data else self._input
        # If stdout and stderr go to one terminal or file, the log keeps their order.
        is_apart = self.is_shown and not os.path.sameopenfile(1, 2)
        return to.asking(input=given, splits_output=is_apart)


def _take_input(may_be_read: bool) -> Input:
    """A pipe that the job is not seen to read is left alone, as a `while read` loop needs."""
    try:
        mode = os.fstat(0).st_mode
    except OSError:  # Stdin is closed.
        return Input()
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return Input(is_withheld=os.isatty(0))  # Nobody can type into the job.
    if not may_be_read:
        return Input(is_withheld=True)
    is_file = stat.S_ISREG(mode)
    data = os.pread(0, MOST_BYTES + 1, os.lseek(0, 0, os.SEEK_CUR)) if is_file else _read_pipe()
    if data is None:
        note = (
            f"nothing was piped in for {SILENT_SECONDS} s, so the job fails if it reads its input"
        )
        console.labelled("note", note)
        return Input(is_withheld=True)
    if len(data) > MOST_BYTES:
        raise BundleError("the input is over the limit of 100 MB", _AS_A_FILE)
    return Input(data)


def _read_pipe() -> bytes | None:
    """Returns None if nobody writes to the pipe."""
    data = bytearray()
    while len(data) <= MOST_BYTES:
        if not select.select([0], [], [], SILENT_SECONDS)[0]:
            if not data:
                return None
            message = f"the piped input stopped for {SILENT_SECONDS} s, and the pipe is still open"
            raise BundleError(message, _AS_A_FILE)
        if not (chunk := os.read(0, 1 << 20)):
            break
        data += chunk
    return bytes(data)
