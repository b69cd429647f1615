"""What the job's processes have used of this node, and whether the kernel killed one for it."""

from __future__ import annotations

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats.rundir import Failure, Outcome, Usage
from bundle_runner.supervision.allocation import Allocation
from bundle_runner.system.oom_kills import OomKills
from bundle_runner.system.processes import FORKING_NAME, descendants, name_of

_NEARLY_FULL = 0.9


class UsageMeter:
    """Measures the peak memory and the CPU time of this process's descendants."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._peak_mib = 0
        self._kills = OomKills()
        self._is_alone = bool(allocation.ticket) and self._kills.is_of_a_slurm_job

    def sample(self) -> None:
        pages = 0
        # The fork of a packed call holds all of its parent's pages.
        for pid in (pid for pid in descendants() if name_of(pid) != FORKING_NAME):
            with suppress(OSError, ValueError):
                _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
                pages += int(resident) - int(shared)
        self._peak_mib = max(self._peak_mib, pages * os.sysconf("SC_PAGE_SIZE") >> 20)

    def usage(self) -> Usage:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        largest_mib = ended.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        peak_mib, cpu_seconds = max(self._peak_mib, largest_mib), ended.ru_utime + ended.ru_stime
        return Usage(
            peak_mib, round(cpu_seconds, 2), self._allocation.cpus, self._allocation.mem_mib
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


def killed_for_memory(outcome: Outcome, used: str = "") -> Outcome:
    message = "the kernel killed one of its processes" + (f" when {used}" if used else "")
    traceback = outcome.failure.traceback if outcome.failure else None
    return Outcome("out_of_memory", Failure("killed", message, traceback=traceback))
