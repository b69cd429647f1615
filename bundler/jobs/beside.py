"""Starts a shell or a command beside a running job, in its folder and venv."""

from __future__ import annotations

import json
import os
import shlex
import socket
import struct
from collections.abc import Callable, Sequence

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundler.config.project import Project
from bundler.jobs.forwarding import await_running, refuse_unreachable
from bundler.jobs.handle import JobHandle
from bundler.jobs.status import Status
from bundler.jobs.stored_bundle import StoredContents
from bundler.jobs.tunnel import Tunnel
from bundler.scan.entries.command_line import refuse_secrets
from bundler.transport.base import Upload, in_background

OnWait = Callable[[Status], object]


def request_shell(job: JobHandle, on_wait: OnWait, is_for_command: bool = False) -> str:
    """Waits until the job runs, and returns the new shell's endpoint."""
    refuse_unreachable(job, "shell")
    await_running(job, None, on_wait)
    stored = StoredContents.of(job.host, job.record)
    if "shells" in stored.runner_lacks():
        message = f"job {job.id} has a bundle from before `shell --on` existed"
        raise BundleError(message, f"open its files in a job of their own: bundle shell {job.id}")
    if is_for_command and stored.manifest.runner < 4:
        message = f"job {job.id} has a bundle from before `exec --on` could reach it"
        raise BundleError(message, f"use `bundle shell --on {job.id}`")
    name = f"{rundir.SHELL_REQUEST}{job.task or 0}-{os.urandom(4).hex()}"
    job.host.put([Upload.of(f"{job.record.folder}/{name}", b"")])
    return await_running(job, name, on_wait)


def run_beside(
    job: JobHandle,
    command: Sequence[str],
    on_output: Callable[[int, bytes], object],
    on_wait: OnWait = lambda _: None,
) -> int:
    """Returns the exit status. `on_output` gets 1 or 2, and that stream's next bytes."""
    if not command:
        raise BundleError("the command is empty", 'give its words, as ["nvidia-smi"]')
    refuse_secrets(command, Project.around().variables)
    tunnel = Tunnel(job, request_shell(job, on_wait, is_for_command=True))
    in_background(tunnel.pump)
    ours, theirs = socket.socketpair()
    tunnel.join(theirs)
    line, size = shlex.join(command) if command[1:] else command[0], struct.calcsize(rundir.FRAME)
    try:
        with ours, ours.makefile("rb") as frames:
            ours.sendall(json.dumps({"command": line}).encode() + b"\n")
            while len(head := frames.read(size)) == size:
                stream, number = struct.unpack(rundir.FRAME, head)
                if not stream:
                    return int(number)
                on_output(stream, frames.read(number))
    finally:
        tunnel.close()
    message = f"job {job.id} or the connection to it ended before the command did"
    raise HostError(message, f"`bundle status {job.id}` says which")


def capture_beside(
    job: JobHandle, command: Sequence[str], on_wait: OnWait = lambda _: None
) -> tuple[int, str, str]:
    """Returns the exit status, the standard output and the standard error."""
    kept = {1: bytearray(), 2: bytearray()}
    status = run_beside(job, command, lambda stream, data: kept[stream].extend(data), on_wait)
    return status, kept[1].decode(errors="replace"), kept[2].decode(errors="replace")
