"""A port on this machine's loopback that leads to a port or a socket on a job's node."""

from __future__ import annotations

import functools
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bundle_runner.errors import BundleError, HostError, warn
from bundler.jobs.handle import JobHandle
from bundler.jobs.status import Status, job_error
from bundler.jobs.tunnel import Tunnel, endpoint_of
from bundler.launch.validate import refuse
from bundler.transport.base import in_background


def await_running(
    job: JobHandle,
    endpoint: str | None = None,
    on_wait: Callable[[Status], object] = lambda _: None,
) -> str:
    """With `endpoint`, also waits for that file of the job's, and gives the address in it."""
    while pause := job.pause_unless_ended():
        status = job.known()
        address = endpoint_of(job, endpoint) if endpoint and status.state == "running" else ""
        if status.state == "running" and (address or not endpoint):
            return address
        on_wait(status)
        time.sleep(pause)
    if job.known().state == "succeeded":
        raise HostError(f"job {job.id} has ended", "it can be reached only while it runs")
    raise job_error(job.id, job.known())


def refuse_unreachable(job: JobHandle, feature: str) -> None:
    record = job.record
    refuse(feature, record.address.name, job.poller.scheduler.capabilities)
    if job.call is None and record.tasks > 1:
        message = f"job {record.id} runs as {record.tasks} separate tasks"
        raise BundleError(message, f"name one call, as {record.id}.0")


def check_port(port: int, least: int) -> None:
    if type(port) is not int or not least <= port <= 65535:
        raise BundleError(f"{port!r} is not a port", "give a number up to 65535, as 6006")


def listening(port: int) -> socket.socket:
    """Port 0 is any free one."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        message = f"port {port} cannot be used on this machine: {error.strerror}"
        raise BundleError(message, "name another local port, or 0 for a free one") from None


@contextmanager
def forwarding(job: JobHandle, endpoint: str, server: socket.socket) -> Iterator[None]:
    """After a lost connection, as when a laptop has slept, the next client gets a new tunnel."""
    tunnels, is_open = [Tunnel(job, endpoint)], threading.Event()
    is_open.set()

    @functools.cache
    def warn_of_no_answer() -> None:
        warn(f"nothing answers at {endpoint} on the job's node; it may not have started yet")

    def pump() -> None:
        tunnels[-1].pump(warn_of_no_answer)
        is_open.clear()

    def accept() -> None:
        with suppress(OSError):
            while True:
                connection = server.accept()[0]
                try:
                    if not is_open.is_set():
                        tunnels.append(Tunnel(job, endpoint))
                        is_open.set()
                        in_background(pump)
                    tunnels[-1].join(connection)
                except (BundleError, EOFError, OSError):
                    connection.close()

    in_background(pump)
    in_background(accept)
    try:
        yield
    finally:
        with suppress(OSError):  # Closing alone would not wake the thread that accepts.
            server.shutdown(socket.SHUT_RDWR)
        for tunnel in tunnels:
            tunnel.close()
