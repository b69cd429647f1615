"""What the job's processes have used of this node, and whether the kernel killed one for it."""

from __future__ import annotations

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bundle_runner.formats.rundir import Usage
from bundle_runner.supervision.allocation import Allocation
from bundle_runner.system import hardware
from bundle_runner.system.processes import descendants

_NEARLY_FULL = 0.9


class UsageMeter:
    """Measures the peak memory and the CPU time of this process's descendants."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._peak_mib = 0
        self._kills = _oom_kills()

    def sample(self) -> None:
        pages = 0
        for pid in descendants():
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

    def out_of_memory(self) -> str | None:
        """The evidence, if that is why a process got SIGKILL."""
        usage = self.usage()
        limit = f" of {usage.mem_mib}M" if usage.mem_mib else ""
        used = f"it had used {usage.peak_mib}M{limit}"
        if _oom_kills() > self._kills:
            self._kills = _oom_kills()
            return f"the kernel killed it when {used}"
        if usage.mem_mib and usage.peak_mib > usage.mem_mib * _NEARLY_FULL:
            return f"it was killed when {used}"
        return None


def _oom_kills() -> int:
    for counter in _oom_counters():
        with suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)$", counter.read_text(), re.MULTILINE):
                return int(found[1])
    return 0


def _oom_counters() -> Iterator[Path]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "memory":
                yield hardware.CGROUPS / f"memory{group}" / "memory.oom_control"
            elif not controllers:
                yield hardware.CGROUPS / f".{group}" / "memory.events"
