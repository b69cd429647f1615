"""Reaches a port or a socket on a job's node, which listens for that node alone."""

from __future__ import annotations

import itertools
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import HostError, quoted
from bundle_runner.formats import rundir
from bundle_runner.scripts import relay
from bundler.backends.scheduler import SchedulerJobId
from bundler.jobs.handle import JobHandle
from bundler.transfer.fetch import read_file
from bundler.transport.base import Span, in_background


def endpoint_of(job: JobHandle, name: str = rundir.ENDPOINT) -> str:
    """Empty while there is none."""
    span = Span(job.record.task_file(name, job.task or 0), is_awaited=True)
    return b"".join(read_file(job.host, span)).decode()


class Tunnel:
    """All connections share one step of the job, and the login that is already there."""

    def __init__(self, job: JobHandle, endpoint: str) -> None:
        task = job.task or 0
        started, record = job.tracker.traces_of(task).started, job.record
        ticket, element = job.tracker.places()[task]
        is_element = record.tasks > 1 and not record.resources.on
        where = SchedulerJobId(element if is_element else ticket, record.ticket_owner)
        enter = job.poller.scheduler.enter(where, (started.node or started.host) if started else "")
        python = record.host_python or "python3"
        source = Path(relay.__file__).read_text()
        self._pipe = job.host.open([*enter, python, "-I", "-S", "-c", source, endpoint])
        self._buffer = bytearray()
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self._ends: dict[int, socket.socket] = {}
        try:
            while not self._buffer.endswith(relay.GREETING):
                self._receive(len(self._buffer) + 1)
        except EOFError:
            said = quoted(self._pipe.complaints())
            message = f"the node of job {job.id} could not be entered{said}"
            raise HostError(message, "check that the job still runs") from None
        self._buffer.clear()

    def join(self, end: socket.socket) -> None:
        """Connects a socket here to the endpoint, until either hangs up."""
        with self._lock:  # The relay takes the numbers to come in order.
            number = next(self._numbers)
            self._ends[number] = end
            self._pipe.write(relay.HEADER.pack(number, 0))
        in_background(lambda: self._forward(number, end))

    def pump(self, on_no_answer: Callable[[], object] = lambda: None) -> None:
        """Delivers what comes from the node, until the job or the connection ends.

        `on_no_answer` is called if a connection is closed there before any has been answered.
        """
        was_answered = False
        with suppress(EOFError, OSError, ValueError):  # ValueError means that we closed the pipe.
            while True:
                number, size = relay.HEADER.unpack(self._take(relay.HEADER.size))
                data = self._take(size)
                if not (was_answered := was_answered or bool(data)):
                    on_no_answer()
                with suppress(OSError, KeyError):
                    if data:
                        self._ends[number].sendall(data)
                    else:
                        self._ends[number].shutdown(socket.SHUT_RDWR)
        for end in list(self._ends.values()):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._pipe.close()

    def _forward(self, number: int, end: socket.socket) -> None:
        with end, suppress(EOFError, OSError, ValueError):
            data = b"?"
            while data:
                try:
                    data = end.recv(1 << 16)
                except OSError:
                    data = b""
                with self._lock:
                    self._pipe.write(relay.HEADER.pack(number, len(data)) + data)
        del self._ends[number]

    def _receive(self, count: int) -> None:
        while len(self._buffer) < count:
            if not (data := self._pipe.read(count - len(self._buffer))):
                raise EOFError
            self._buffer += data

    def _take(self, count: int) -> bytes:
        self._receive(count)
        data, self._buffer = bytes(self._buffer), bytearray()
        return data
