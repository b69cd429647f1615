"""Coordinates the nodes of one attempt, through files in a folder that all of them see.

The first node posts `head`, and then `listening` if it starts Ray. Each other answers with
`joined-N` or `failed-N`, and `over` from the first gets `left-N` in return. Before that, `warning`
and `stopping` have each signal its own ranks.
If `next` comes before `over`, all meet again in another folder, to serve that working folder.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from bundle_runner.errors import HostError
from bundle_runner.full_disk import publish
from bundle_runner.run import Run
from bundle_runner.supervision.allocation import Allocation
from bundle_runner.supervision.stopping import StopMonitor
from bundle_runner.system.lease import Heartbeat, held

_JOIN_SECONDS = 600
_FIRST_JOB_SECONDS = 3600  # Workers that are jobs of their own also wait in the queue.
_LEAVE_SECONDS = 10
_BEAT_SECONDS = 2
_SILENCE_SECONDS = 45


class Rendezvous:
    """The folder in which an attempt's nodes post messages to each other."""

    def __init__(self, run: Run, allocation: Allocation, turn: int = 0) -> None:
        self._run, spec = run, run.spec
        self._spec = spec
        name = [spec.round]
        if not spec.ray_shape.workers:
            name.append(allocation.restarts or 0)
        suffix = f".{turn}" if turn else ""
        self.folder = run.task / f"nodes-{'-'.join(map(str, name))}{suffix}"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def post(self, name: str, content: object = "") -> None:
        publish(self._run, self.folder / name, content)

    def posted(self, prefix: str) -> list[Path]:
        # Listed, since NFS remembers for a while that a name was not there.
        return [self.folder / name for name in os.listdir(self.folder) if name.startswith(prefix)]

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes()) if self.posted(name) else None

    @contextmanager
    def leading(self) -> Iterator[None]:
        self.post("alive")
        with held(self.folder / "alive", _BEAT_SECONDS):
            try:
                yield
            finally:
                self.close("failed")

    def close(self, state: str) -> None:
        """Tells the other nodes to stop, and waits until they have cleaned up."""
        if self.posted("over"):
            return
        self.post("over", state)
        deadline = time.monotonic() + _LEAVE_SECONDS
        while len(self.posted("left-")) < len(self.posted("joined-")):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)

    def await_others(self, monitor: StopMonitor) -> None:
        """For every node of the allocation, or for the first worker that is a job of its own."""
        shape = self._spec.ray_shape
        expected = shape.workers or self._spec.nodes - 1
        at_first = 1 if shape.workers else expected
        needed = expected if shape.join_seconds else at_first
        seconds = shape.join_seconds or (_FIRST_JOB_SECONDS if shape.workers else _JOIN_SECONDS)
        deadline = time.monotonic() + seconds

        def count_joined() -> int:
            if failures := self.posted("failed-"):
                raise HostError(*self.read(failures[0].name))
            joined = len(self.posted("joined-"))
            if joined < needed and time.monotonic() > deadline:
                raise HostError(
                    f"{expected - joined} of {expected} workers did not join within {seconds} s",
                    "allow more with --join-within; each must see the run directory, and reach "
                    "the first node's ports",
                )
            return joined

        def check() -> None:
            count_joined()

        monitor.wait_until(lambda: count_joined() >= at_first, 0.05)
        monitor.checks.append(check)

    def await_head(self, monitor: StopMonitor) -> Any:
        """What the first node has posted, or None if the attempt has ended."""
        heartbeat = Heartbeat(self.folder / "alive")

        def check_heartbeat() -> None:
            silence = heartbeat.silence()
            if silence > (_SILENCE_SECONDS if heartbeat.last_beat else _JOIN_SECONDS):
                raise HostError(f"the first node has been silent for {silence:.0f} s")

        monitor.checks.append(check_heartbeat)
        return self.read("head") if self.await_post("head", monitor) else None

    def await_post(self, name: str, monitor: StopMonitor) -> bool:
        """Waits until `name` is posted. Returns False if the attempt has ended."""
        monitor.wait_until(lambda: bool(self.posted(name) or self.posted("over")), 0.05)
        return not self.posted("over")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [probe.getsockname()[1] for probe in probes]


def own_address() -> str:
    addresses = []
    with suppress(OSError):
        addresses += socket.gethostbyname_ex(socket.gethostname())[2]
    with suppress(OSError):  # Debian gives the host's own name a loopback address.
        listed = subprocess.run(["hostname", "-I"], capture_output=True, text=True)
        addresses += listed.stdout.split()
    for address in addresses:
        if not address.startswith("127."):
            return address
    raise HostError(
        f"{socket.gethostname()} has no address that other nodes could reach", "use --nodes 1"
    )


def address_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # Picks a route, and sends nothing.
        return str(probe.getsockname()[0])
