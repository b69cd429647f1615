"""One job's private Ray cluster: its own token, ports and temp folder."""

from __future__ import annotations

import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_runner import context
from bundle_runner.errors import HostError, quoted
from bundle_runner.formats import records, rundir
from bundle_runner.supervision.node import Node
from bundle_runner.supervision.rendezvous import (
    Rendezvous,
    address_towards,
    free_ports,
    own_address,
)
from bundle_runner.system.processes import process_group
from bundle_runner.system.scratch import claimed, new_scratch

_MIB = 1024 * 1024
_SMALLEST_STORE = 80 * _MIB
_LARGEST_STORE = 200 * 1024 * _MIB
_LARGEST_STORE_ON_A_MAC = 2 * 1024 * _MIB  # Ray refuses more there.
# This program waits for its input to close, so a worker can import Ray while the head starts.
_LAUNCH = "import sys; from ray.scripts.scripts import main; sys.stdin.read(); main()"


@contextmanager
def lead(node: Node, rendezvous: Rendezvous) -> Iterator[Node]:
    """Starts the head and waits for its workers. Yields the node, set up to connect to them."""
    task = node.run.task
    records.publish(task / rundir.TOKEN, secrets.token_hex(32).encode())
    (task / rundir.TOKEN).chmod(0o600)
    host = own_address() if _spans_nodes(node) else "127.0.0.1"
    port, client_port, dashboard_port = free_ports(3)
    temp = new_scratch()
    flags = ["--head", f"--port={port}", f"--temp-dir={temp}", "--disable-usage-stats"]
    has_dashboard = _has(node, "aiohttp_cors") and _has(node, "opencensus")  # Of ray[default].
    flags += [f"--include-dashboard={str(has_dashboard).lower()}", "--dashboard-host=127.0.0.1"]
    flags.append(f"--dashboard-port={dashboard_port}")
    # With gRPC, Ray serves clients on a fixed port; without, it refuses to be given another.
    if _has(node, "grpc"):
        flags.append(f"--ray-client-server-port={client_port}")
    try:
        with _launched(node, rendezvous, host, temp, flags) as (node, start):
            shared = {context.VARIABLE: node.environment[context.VARIABLE]}
            rendezvous.post("head", {"host": host, "port": port, "temp": str(temp), "env": shared})
            start()
            rendezvous.post("listening")
            if has_dashboard:
                records.publish(task / rundir.ENDPOINT, str(dashboard_port).encode())
            node.monitor.checks.append(lambda: _check_head(host, port, rendezvous))
            try:
                rendezvous.await_others(node.monitor)
                yield node.adding({"RAY_ADDRESS": f"{host}:{port}"})
            finally:
                # Stop the workers first: otherwise they log errors about the lost head.
                rendezvous.close("failed")
    finally:
        (task / rundir.TOKEN).unlink(missing_ok=True)


def follow(node: Node, rendezvous: Rendezvous) -> None:
    """Runs a Ray worker on this node until the call is over."""
    head = rendezvous.await_head(node.monitor)
    if head is None:
        return
    flags = [f"--address={head['host']}:{head['port']}"]
    host, temp = address_towards(head["host"]), Path(head["temp"])
    with _launched(node.adding(head["env"]), rendezvous, host, temp, flags) as (_, start):
        if rendezvous.await_post("listening", node.monitor):
            start()
            rendezvous.post(f"joined-{node.allocation.rank}")
            node.monitor.wait_until(lambda: bool(rendezvous.posted("over")), 0.2)


@contextmanager
def _launched(
    node: Node, rendezvous: Rendezvous, host: str, temp: Path, flags: list[str]
) -> Iterator[tuple[Node, Callable[[], None]]]:
    """Yields the node with Ray's variables, and a function that lets `ray start` run to its end."""
    node, rank = node.adding(_variables(node)), node.allocation.rank
    log = rendezvous.folder / f"start-{rank}.log"
    with claimed(temp), open(log, "wb") as output:
        # Ray puts its interpreter's path into a shell line unquoted, so it gets a plain one.
        venv = temp / f"venv{rank}"
        venv.symlink_to(node.venv)
        command = [str(venv / "bin/python"), "-c", _LAUNCH, "start", f"--node-ip-address={host}"]
        command += [*flags, *_port_flags(), *_resource_flags(node)]
        # Workers that are jobs of their own may share a node, and so this folder, with the head.
        is_shared = bool(rank) and (temp / "venv0").is_symlink()
        scratch = None if is_shared else temp
        environment = dict(node.environment)
        # Ray leaves temporary files behind. Slurm sets /tmp itself; any other value was chosen.
        if environment.get("TMPDIR", "/tmp") == "/tmp":
            environment["TMPDIR"] = str(temp)
        group = process_group(command, node.run.cwd, environment, output, scratch, subprocess.PIPE)
        with group as starter:

            def start() -> None:
                assert starter.stdin
                starter.stdin.close()
                node.monitor.wait_until(lambda: starter.poll() is not None)
                if starter.returncode:
                    tail = quoted(log.read_text(errors="replace"))
                    raise HostError(
                        f"Ray did not start on {socket.gethostname()}{tail}",
                        f"its logs are in {rendezvous.folder}; it needs about 2G (--mem)",
                    )

            try:
                yield node, start
            finally:
                if rendezvous.read("over") not in ("succeeded", "cancelled"):
                    _keep_logs(temp, rendezvous.folder / f"logs-{rank}")


def _keep_logs(temp: Path, kept: Path) -> None:
    for logs in temp.glob("session_2*/logs"):
        with suppress(OSError):
            shutil.copytree(logs, kept, dirs_exist_ok=True)


def _check_head(host: str, port: int, rendezvous: Rendezvous) -> None:
    """Without this check, the function would hang for a minute or for ever, with no message."""
    try:
        socket.create_connection((host, port), 5).close()
    except ConnectionRefusedError:
        raise HostError(
            f"Ray's head died on {socket.gethostname()}",
            f"see gcs_server.out in {rendezvous.folder}/logs-0; it may have needed more --mem",
        ) from None
    except OSError:
        return  # It is only busy.


def _spans_nodes(node: Node) -> bool:
    return node.run.spec.nodes > 1 or bool(node.run.spec.ray_shape.workers)


def _has(node: Node, package: str) -> bool:
    return any(node.venv.glob(f"lib/*/site-packages/{package}"))


def _variables(node: Node) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(node.run.task / rundir.TOKEN),
        "RAY_raylet_start_wait_time_s": "120",  # Its own 30 are too few on a busy node.
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, 0 keeps Ray to loopback, and from probing outside for its own address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(_spans_nodes(node))),
        # If the laptop's command was `uv run`, Ray would start its workers by that.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


def _port_flags() -> list[str]:
    # These have fixed defaults, on which two jobs on one node would collide. 0 is any free port.
    [agent_port] = free_ports(1)
    workers = ["--min-worker-port=0", "--max-worker-port=0"]
    return [*workers, f"--dashboard-agent-listen-port={agent_port}"]


def _resource_flags(node: Node) -> list[str]:
    allocation = node.allocation
    counts = {"cpus": allocation.cpus, "gpus": allocation.gpus}
    flags = [f"--num-{name}={count}" for name, count in counts.items() if count is not None]
    memory = (allocation.mem_mib or 0) * _MIB
    store = (node.run.spec.ray_shape.store_mib or 0) * _MIB
    if memory and not store:
        largest = _LARGEST_STORE_ON_A_MAC if sys.platform == "darwin" else _LARGEST_STORE
        store = min(memory * 3 // 10, largest)
        with suppress(OSError):
            store = min(store, shutil.disk_usage("/dev/shm").free * 9 // 10)
    if store:
        flags.append(f"--object-store-memory={max(store, _SMALLEST_STORE)}")
    if memory:
        flags.append(f"--memory={max(memory - max(store, _SMALLEST_STORE), _MIB)}")
    return flags
