"""One job's private Ray cluster: its own token, ports and temp folder.

Every node runs the runner, and they meet through files in RUN/ray/. The head writes `head`, each
worker answers with `joined-N` or `failed-N`, and `over` from the head gets `left-N` in return.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bundle_runner import records
from bundle_runner.allocation import Allocation
from bundle_runner.errors import HostError, quoted
from bundle_runner.processes import process_group
from bundle_runner.run import Run
from bundle_runner.stopping import Vigil

JOIN_SECONDS = 600
_LEAVE_SECONDS = 10
_MIB = 1024 * 1024
_SMALLEST_STORE = 80 * _MIB
_LARGEST_STORE = 200 * 1024 * _MIB
_LAUNCH = "from ray.scripts.scripts import main; main()"


@dataclass(frozen=True)
class Node:
    """What starting Ray on this node takes."""

    run: Run
    allocation: Allocation
    venv: Path
    environment: Mapping[str, str]
    vigil: Vigil


class Meeting:
    def __init__(self, run: Run) -> None:
        self.folder = run.folder / "ray"
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def post(self, name: str, text: str = "") -> None:
        records.publish(self.folder / name, text.encode())

    def posted(self, prefix: str) -> list[Path]:
        # Listed, since NFS remembers for a while that a name was not there.
        return [self.folder / name for name in os.listdir(self.folder) if name.startswith(prefix)]

    def adjourn(self) -> None:
        """Sends the workers home, and waits until they have cleaned up."""
        self.post("over")
        deadline = time.monotonic() + _LEAVE_SECONDS
        while len(self.posted("left-")) < len(self.posted("joined-")):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        (self.folder / "token").unlink(missing_ok=True)


@contextmanager
def lead(node: Node, meeting: Meeting) -> Iterator[dict[str, str]]:
    """Starts the head and waits for every worker. Yields the environment that connects to them."""
    meeting.post("token", secrets.token_hex(32))
    host = _own_address() if node.run.spec.nodes > 1 else "127.0.0.1"
    port, client_port = _free_ports(2)
    # Ray's sockets lie below this folder, and a socket's path may have 103 bytes.
    temp = Path(tempfile.mkdtemp(prefix="bundle-", dir="/tmp"))
    flags = ["--head", f"--port={port}", f"--temp-dir={temp}"]
    flags += ["--include-dashboard=false", "--disable-usage-stats"]
    # With gRPC, Ray serves clients on a fixed port; without, it refuses to be given another.
    if any(node.venv.glob("lib/*/site-packages/grpc")):
        flags.append(f"--ray-client-server-port={client_port}")
    with _running(node, meeting, host, temp, flags) as environment:
        meeting.post("head", json.dumps({"host": host, "port": port, "temp": str(temp)}))
        _await_workers(node, meeting)
        yield {**environment, "RAY_ADDRESS": f"{host}:{port}"}


def follow(node: Node, meeting: Meeting) -> None:
    """Lends this node to the head until the call is over."""
    node.vigil.wait_until(lambda: bool(meeting.posted("head") or meeting.posted("over")), 0.2)
    if meeting.posted("over"):
        return
    head = json.loads((meeting.folder / "head").read_bytes())
    temp = Path(head["temp"])
    temp.mkdir(mode=0o700, exist_ok=True)
    if temp.lstat().st_uid != os.getuid():
        raise HostError(f"{temp} on {socket.gethostname()} is another user's", "ship it again")
    flags = [f"--address={head['host']}:{head['port']}"]
    with _running(node, meeting, _address_towards(head["host"]), temp, flags):
        meeting.post(f"joined-{node.allocation.rank}")
        node.vigil.wait_until(lambda: bool(meeting.posted("over")), 0.5)


@contextmanager
def _running(
    node: Node, meeting: Meeting, host: str, temp: Path, flags: list[str]
) -> Iterator[dict[str, str]]:
    environment = {**node.environment, **_variables(node, meeting)}
    # Ray puts its interpreter's path into a shell line unquoted, so it gets a plain one.
    venv = temp / f"venv{node.allocation.rank}"
    venv.symlink_to(node.venv)
    command = [str(venv / "bin/python"), "-c", _LAUNCH, "start", f"--node-ip-address={host}"]
    command += [*flags, *_port_flags(), *_resource_flags(node.allocation)]
    log = meeting.folder / f"start-{node.allocation.rank}.log"
    with (
        open(log, "wb") as output,
        process_group(command, node.run.cwd, environment, output, scratch=temp) as starter,
    ):
        node.vigil.wait_until(lambda: starter.poll() is not None)
        if starter.returncode:
            kept = meeting.folder / f"logs-{node.allocation.rank}"
            with suppress(OSError):
                shutil.copytree(temp / "session_latest/logs", kept)
            said = quoted(log.read_text(errors="replace"))
            raise HostError(
                f"Ray did not start on {socket.gethostname()}{said}",
                f"its logs are in {meeting.folder}; it needs about 2G (--mem)",
            )
        yield environment


def _await_workers(node: Node, meeting: Meeting) -> None:
    expected = node.run.spec.nodes - 1
    deadline = time.monotonic() + JOIN_SECONDS

    def all_joined() -> bool:
        for failure in meeting.posted("failed-"):
            raise HostError(*json.loads(failure.read_bytes()))
        missing = expected - len(meeting.posted("joined-"))
        if missing and time.monotonic() > deadline:
            raise HostError(
                f"{missing} of {expected} Ray workers did not join within {JOIN_SECONDS} s",
                f"see {meeting.folder}; every node must see it, and reach the first node's ports",
            )
        return not missing

    node.vigil.wait_until(all_joined, 0.1)


def _variables(node: Node, meeting: Meeting) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(meeting.folder / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, 0 keeps Ray to loopback, and from probing outside for its own address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(node.run.spec.nodes > 1)),
        # If the laptop's command was `uv run`, Ray would start its workers by that.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def _port_flags() -> list[str]:
    # These have fixed defaults, on which two jobs on one node would collide. 0 is any free port.
    [agent_port] = _free_ports(1)
    workers = ["--min-worker-port=0", "--max-worker-port=0"]
    return [*workers, f"--dashboard-agent-listen-port={agent_port}"]


def _resource_flags(allocation: Allocation) -> list[str]:
    counts = {"cpus": allocation.cpus, "gpus": allocation.gpus}
    flags = [f"--num-{name}={count}" for name, count in counts.items() if count is not None]
    if allocation.mem_mib:
        memory = allocation.mem_mib * _MIB
        store = min(memory * 3 // 10, _LARGEST_STORE)
        with suppress(OSError):
            store = min(store, shutil.disk_usage("/dev/shm").free * 9 // 10)
        store = max(store, _SMALLEST_STORE)
        flags += [f"--object-store-memory={store}", f"--memory={max(memory - store, _MIB)}"]
    return flags


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [probe.getsockname()[1] for probe in probes]


def _own_address() -> str:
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


def _address_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # Picks a route, and sends nothing.
        return str(probe.getsockname()[0])
