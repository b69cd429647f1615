from __future__ import annotations

import json
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from bundle_runner.errors import EXIT_INFRASTRUCTURE, BundleError
from bundler.cli import console
from bundler.cli.attach import await_endpoint, saying_why_it_waits
from bundler.cli.launching import CommandLineTarget, launch_typed
from bundler.cli.named_runs import job_from
from bundler.cli.options import (
    GroupedHelp,
    LaunchFlags,
    cluster_option,
    content_options,
    resource_options,
)
from bundler.config.project import Content
from bundler.config.resources import Resources
from bundler.jobs.beside import request_shell
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Work
from bundler.jobs.tunnel import Tunnel
from bundler.transport.base import in_background


@click.command(cls=GroupedHelp)
@click.argument("what", metavar="[TARGET|FILE|JOB]", required=False)
@cluster_option
@content_options
@resource_options
def shell(what: str | None, cluster: str | None, content: Content, resources: Resources) -> int:
    """Open a shell in a job, among a bundle's files and with its venv. Leaving it ends the job.

    With no TARGET or FILE, the bundle is the project's last build, if there is one. With
    --on, the shell opens beside that running job, in its folder and venv, and leaves it running.

    \b
    Example:
      bundle shell train:fit --cluster curnagl --gpus 1 --time 1h
      bundle shell --on 3fa8
    """
    if not console.is_interactive():
        raise BundleError("a shell needs a terminal", "run a command with `bundle exec`")
    if resources.on and not (job := job_from(resources.on, cluster)).record.work.hold_seconds:
        if what or content != Content() or resources != Resources(on=resources.on):
            message = f"a shell beside job {job.id} has that job's files and resources"
            raise BundleError(message, "give --on alone")
        _connect_terminal(job, request_shell(job, saying_why_it_waits(job)))
        return 0
    return launch_typed(
        CommandLineTarget(what, content, instead=Work(terminal=True)),
        cluster,
        resources,
        LaunchFlags(),
        _interact,
    )


def _interact(job: JobHandle) -> int:
    try:
        _connect_terminal(job, await_endpoint(job))
        with suppress(TimeoutError):
            job.wait(15)
    finally:
        job.cancel()
    return int(job.view().text) % 256 if job.known().state == "succeeded" else EXIT_INFRASTRUCTURE


def _connect_terminal(job: JobHandle, endpoint: str) -> None:
    tunnel = Tunnel(job, endpoint)
    in_background(tunnel.pump)
    with _raw_terminal():
        signal.signal(signal.SIGWINCH, lambda *_: in_background(lambda: _connect(tunnel).close()))
        _relay(_connect(tunnel))
    tunnel.close()


def _connect(tunnel: Tunnel) -> socket.socket:
    ours, theirs = socket.socketpair()
    size, term = os.get_terminal_size(sys.stdin.fileno()), os.environ.get("TERM", "xterm")
    settings = {"term": term, "lines": size.lines, "columns": size.columns}
    ours.sendall(json.dumps(settings).encode() + b"\n")
    tunnel.join(theirs)
    return ours


def _relay(connection: socket.socket) -> None:
    with connection, suppress(OSError):
        while True:
            ready, _, _ = select.select([sys.stdin.fileno(), connection.fileno()], [], [])
            is_typed = sys.stdin.fileno() in ready
            data = os.read(sys.stdin.fileno(), 1024) if is_typed else connection.recv(1 << 16)
            if not data:
                return
            if is_typed:
                connection.sendall(data)
            else:
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()


@contextmanager
def _raw_terminal() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
