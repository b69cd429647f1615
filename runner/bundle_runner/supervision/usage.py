"""What the job's processes use of this node, and whether the kernel killed one for it."""

from __future__ import annotations

import os
import re
import resource
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats.rundir import TIME_LEFT_VARIABLE, Failure, GpuUsage, Outcome, Usage
from bundle_runner.run import Run
from bundle_runner.startup import TASK_VARIABLE
from bundle_runner.supervision.allocation import Allocation
from bundle_runner.supervision.stopping import parse_clock
from bundle_runner.system import hardware
from bundle_runner.system.oom_kills import OomKills
from bundle_runner.system.processes import (
    FORKING_NAME,
    cpu_seconds_of,
    descendants,
    marked_with,
    name_of,
)

_NEARLY_FULL = 0.9
_LONGEST_GPU_PAUSE = 10


class UsageMeter:
    """Measures the memory, the CPU time and the GPUs that a task's processes use."""

    def __init__(self, allocation: Allocation, run: Run) -> None:
        self._allocation, self._mark = allocation, f"{TASK_VARIABLE}={run.task}"
        left = parse_clock(os.environ.get(TIME_LEFT_VARIABLE, ""))
        self._limit_seconds = run.spec.seconds or left
        self._peak_mib = self._now_mib = 0
        self._kills = OomKills()
        self._is_alone = bool(allocation.ticket) and self._kills.is_of_a_slurm_job
        self._began = time.monotonic()
        self._cpu_seconds: dict[int, float] = {}  # By process, as last seen.
        self._foreign: set[int] = set()  # Those that are not our descendants.
        self._gpus: _GpuMeter | None = None
        self.sees_only_descendants = True
        self.pids: list[int] = []

    def restart_clock(self) -> None:
        """For a job that has waited in the runner's own queue."""
        self._began = time.monotonic()

    def begin_call(self) -> None:
        """The time that it took to set the job up says nothing of how its GPUs are used."""
        if self._allocation.gpus and not self._gpus:
            self._gpus = _GpuMeter()

    def sample(self) -> None:
        self.pids = descendants()
        # The tasks of the job's own srun are children of Slurm's daemon.
        if not self.sees_only_descendants or b"srun" in map(name_of, self.pids):
            foreign = set(marked_with(self._mark)).difference(self.pids)
            self._foreign |= foreign
            self.pids += foreign
        private = shared = 0
        for pid in self.pids:
            with suppress(OSError, KeyError):
                self._cpu_seconds[pid] = cpu_seconds_of(pid)
                status = Path(f"/proc/{pid}/status").read_text(errors="replace")
                kib = {kind: int(n) for kind, n in re.findall(r"Rss(\w+):\s*(\d+)", status)}
                # The fork of a packed call holds all of its parent's pages.
                private += kib["Anon"] * (name_of(pid) != FORKING_NAME)
                shared = max(shared, kib["Shmem"])
        self._now_mib = (private + shared) >> 10
        self._peak_mib = max(self._peak_mib, self._now_mib)
        if self._gpus:
            self._gpus.sample()

    def usage(self) -> Usage:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        largest_mib = ended.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        foreign = sum(self._cpu_seconds.get(pid, 0) for pid in self._foreign)
        cpu_seconds = max(
            sum(self._cpu_seconds.values()), ended.ru_utime + ended.ru_stime + foreign
        )
        return Usage(
            max(self._peak_mib, largest_mib),
            round(cpu_seconds, 2),
            self._allocation.cpus,
            self._allocation.mem_mib,
            node=os.uname().nodename,
            seconds=round(time.monotonic() - self._began, 2),
            limit_seconds=self._limit_seconds,
            now_mib=self._now_mib,
            gpus=self._gpus.usage if self._gpus else (),
        )

    @property
    def has_lost_a_process(self) -> bool:
        """Whether the kernel has killed a process for memory, which was surely this job's."""
        return self._is_alone and self._kills.has_new()

    def out_of_memory(self, outcome: Outcome, was_killed: bool = False) -> Outcome | None:
        """The outcome to report in place of this one, if lack of memory explains it.

        The kernel kills one process, which may be any of the job's, and the others go on.
        """
        usage = self.usage()
        limit = f" of {usage.mem_mib}M" if usage.mem_mib else ""
        used = f"it had used {usage.peak_mib}M{limit}"
        if self._kills.has_new():
            self._kills.forget()
            return killed_for_memory(outcome, used)
        if was_killed and usage.mem_mib and usage.peak_mib > usage.mem_mib * _NEARLY_FULL:
            return Outcome("out_of_memory", Failure("killed", f"it was killed when {used}"))
        return None


class _GpuMeter:
    """Asks in a thread, since nvidia-smi may take seconds, and less often as the job goes on."""

    def __init__(self) -> None:
        self.usage: tuple[GpuUsage, ...] = ()
        self._began = self._due = self._measured = time.monotonic()
        self._thread = threading.Thread()

    def sample(self) -> None:
        now = time.monotonic()
        if now >= self._due and not self._thread.is_alive():
            self._due = now + min((now - self._began) / 30, _LONGEST_GPU_PAUSE)
            self._thread = threading.Thread(target=self._measure, daemon=True)
            self._thread.start()

    def _measure(self) -> None:
        earlier, found = {gpu.index: gpu for gpu in self.usage}, []
        loads, now = hardware.gpu_loads(), time.monotonic()
        weight = (now - self._measured) / (now - self._began)
        for index, name, percent, used, total in loads:
            before = earlier.get(index) or GpuUsage(
                index, name, percent, percent, used, used, total
            )
            mean = None
            if percent is not None:
                mean = (before.mean_percent or 0) * (1 - weight) + percent * weight
            found.append(
                GpuUsage(index, name, mean, percent, max(before.peak_mib, used), used, total)
            )
        if found:
            self.usage, self._measured = tuple(found), now


def killed_for_memory(outcome: Outcome, used: str = "") -> Outcome:
    message = "the kernel killed one of its processes" + (f" when {used}" if used else "")
    traceback = outcome.failure.traceback if outcome.failure else None
    return Outcome("out_of_memory", Failure("killed", message, traceback=traceback))
