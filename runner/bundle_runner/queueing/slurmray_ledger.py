"""The ledger through which slurmray's users share a server. Anyone can write it."""

from __future__ import annotations

import fcntl
import getpass
import json
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from bundle_runner.errors import HostError
from bundle_runner.queueing.claims import Claim
from bundle_runner.system.processes import is_alive

_LARGEST = 1 << 20


class Ledger:
    """The live entries of slurmray's ledger, as claims."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._entries: list[dict[str, Any]] = []
        self.claims: list[Claim] = []
        entries = []
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            entries = list(json.loads(file.read(_LARGEST))["jobs"])
        for entry in entries:
            with suppress(ValueError, TypeError, KeyError, OverflowError, AttributeError):
                if int(entry["pid"]) != os.getpid() and is_alive(int(entry["pid"])):
                    self._entries.append(entry)  # Also one that we cannot read.
                    self.claims.append(_as_claim(entry))

    def write(self, mine: Claim | None, name: str, folder: str) -> None:
        entries = list(self._entries)
        if mine and mine.state != "held":
            ours = {"pid": mine.pid, "user": getpass.getuser(), "func_name": name}
            amounts = {
                "cpu": mine.cpus,
                "ram": math.ceil(mine.mem_mib / 1024),
                "req_gpu": mine.gpus,
            }
            state = {"gpu_ids": mine.gpu_ids, "status": mine.state, "timestamp": mine.since}
            entries.append({**ours, "project_dir": folder, **amounts, **state})
        # In place: in /tmp, only its owner could replace it.
        self._file.seek(0)
        self._file.write(json.dumps({"jobs": entries}).encode())
        self._file.truncate()
        self._file.flush()


@contextmanager
def open_ledger(path: str) -> Iterator[Ledger]:
    """Raises BlockingIOError while someone else has it."""
    with _open_shared(f"{os.path.splitext(path)[0]}.lock") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with _open_shared(path) as file:
            yield Ledger(file)


def _open_shared(path: str) -> BinaryIO:
    # Never through a link, which would let another user aim our write at a file of ours.
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags)  # The kernel refuses O_CREAT on another's file in /tmp.
    except PermissionError:
        raise HostError(f"{path} cannot be written", "its owner must give it mode 0666") from None
    except FileNotFoundError:
        with suppress(FileExistsError), open(path, "xb") as created:
            os.fchmod(created.fileno(), 0o666)
        descriptor = os.open(path, flags)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
        os.close(descriptor)
        raise OSError(f"{path} is not a plain file")
    return open(descriptor, "r+b")


def _as_claim(entry: dict[str, Any]) -> Claim:
    return Claim(
        job="slurmray",
        pid=int(entry["pid"]),
        since=float(entry.get("timestamp") or 0),
        cpus=int(entry.get("cpu") or 0),
        gpus=int(entry.get("req_gpu") or 0),
        mem_mib=int(float(entry.get("ram") or 0) * 1024),
        state="running" if entry["status"] == "running" else "waiting",
        gpu_ids=tuple(map(int, entry.get("gpu_ids") or ())),
    )
