"""A queue with no daemon, in a folder that all of a host's users share.

Each job keeps a file there with its claim, and holds a lock on it. The kernel drops the lock when
the job dies or the host restarts, which frees the claim. The files hold only numbers, so nobody can
make another user run anything.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from bundle_runner import dependencies
from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import records, rundir
from bundle_runner.queueing.claims import Claim, ahead_of, grant
from bundle_runner.queueing.slurmray_ledger import Ledger, open_ledger
from bundle_runner.run import Run
from bundle_runner.supervision.stopping import StopMonitor
from bundle_runner.system import hardware
from bundle_runner.system.lease import held
from bundle_runner.system.processes import is_alive

# Cleaners of /tmp remove files that have not been touched for a while.
_TOUCH_SECONDS = 3600


@contextmanager
def wait_for_turn(
    run: Run, queue: rundir.HostQueue, monitor: StopMonitor
) -> Iterator[dict[str, str]]:
    """Waits until the job may start. Yields the variables that keep it to its GPUs."""
    folder = Path(queue.folder)
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    path = folder / f"{run.spec.id}-{os.urandom(4).hex()}.json"
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), 0o644)
        fcntl.flock(file, fcntl.LOCK_EX)
        entry = _QueueEntry(run, queue, file)
        try:
            with held(path, _TOUCH_SECONDS):
                monitor.wait_until(entry.advance, longest_pause=0.5)
                yield entry.variables()
        finally:
            with suppress(OSError, BundleError), entry.locked() as ledger:
                entry.post(None, ledger)


def is_anyone_waiting(queue: rundir.HostQueue) -> bool:
    return any(claim.state == "waiting" for claim in _live_claims(queue))


def _live_claims(queue: rundir.HostQueue) -> Iterator[Claim]:
    for path in Path(queue.folder).glob("*.json"):
        # Whatever another user has put here, it must neither block nor break us.
        with suppress(OSError, BundleError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_size:  # An empty one is just being made.
                    path.unlink()
            except BlockingIOError:
                yield records.decode(Claim, os.read(descriptor, 4096), "a claim", 1)
            finally:
                os.close(descriptor)


class _QueueEntry:
    def __init__(self, run: Run, queue: rundir.HostQueue, file: BinaryIO) -> None:
        spec = run.spec
        self._run, self._queue, self._file = run, queue, file
        amounts = (spec.cpus or 1, spec.gpus or 0, spec.mem_mib or 0)
        self._mine = Claim(
            f"{spec.id}.{run.index}", os.getpid(), time.time(), *amounts, state="held"
        )
        self._last_reason = ""
        self._awaiting = list(spec.after)
        self._gpus: dict[int, hardware.Gpu] = {}

    def advance(self) -> bool:
        with suppress(BlockingIOError), self.locked() as ledger:
            others = [c for c in _live_claims(self._queue) if c.job != self._mine.job]
            ours = {claim.pid for claim in others}
            others += [
                claim for claim in (ledger.claims if ledger else ()) if claim.pid not in ours
            ]
            self.post(self._decide(others), ledger)
        return self._mine.state == "running"

    def variables(self) -> dict[str, str]:
        visible = ",".join(self._gpus[number].name for number in self._mine.gpu_ids)
        # CUDA's own order is fastest first, and nvidia-smi's is by bus.
        return {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    @contextmanager
    def locked(self) -> Iterator[Ledger | None]:
        with ExitStack() as stack:
            folder = os.open(self._queue.folder, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield (
                stack.enter_context(open_ledger(self._queue.ledger)) if self._queue.ledger else None
            )

    def post(self, claim: Claim | None, ledger: Ledger | None) -> None:
        if claim:
            self._mine = claim
            self._file.seek(0)
            self._file.write(records.encode(claim))
            self._file.truncate()
            self._file.flush()
        if ledger:
            ledger.write(claim, self._run.manifest.entry.name, str(self._run.folder))

    def _decide(self, others: list[Claim]) -> Claim:
        mine, queue = self._mine, self._queue
        if mine.state == "held":
            if awaited := self._awaited():
                self._publish_reason(f"it waits for job {awaited}")
                return mine
            mine = replace(mine, state="waiting", since=time.time())
        gpus = self._gpus = hardware.gpus() if mine.gpus else {}
        cpus, mem_mib = queue.cpus or hardware.cpu_count(), queue.mem_mib or hardware.memory_mib()
        if grant(mine, [], cpus, mem_mib, gpus) is None:
            raise HostError(
                f"it asks for more than it can ever get: {cpus} CPUs, {mem_mib}M, {len(gpus)} GPUs",
                "ask for less; CUDA_VISIBLE_DEVICES, if set, hides the other GPUs",
            )
        gpu_ids = grant(mine, others, cpus, mem_mib, [n for n in gpus if gpus[n].is_idle])
        if gpu_ids is None:
            reason = f"it is number {len(ahead_of(mine, others)) + 1} in the queue"
            claimed = {number for claim in others for number in claim.gpu_ids}
            if busy := [gpu.name for n, gpu in gpus.items() if not (gpu.is_idle or n in claimed)]:
                reason += f", and programs outside it are using GPU {', '.join(busy)}"
            self._publish_reason(reason)
            return mine
        return replace(mine, state="running", gpu_ids=gpu_ids)

    def _awaited(self) -> str | None:
        for awaited in list(self._awaiting):
            is_running = any(is_alive(int(pid)) for pid in awaited.tickets)
            if is_running and not dependencies.is_over(awaited):
                return awaited.job
            self._awaiting.remove(awaited)
        return None

    def _publish_reason(self, text: str) -> None:
        if text != self._last_reason:
            records.publish(self._run.task / rundir.WAITING, text.encode())
            self._last_reason = text
