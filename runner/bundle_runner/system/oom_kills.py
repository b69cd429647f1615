"""How many processes the kernel has killed for memory, by this process's control group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bundle_runner.system import hardware

OWN_GROUPS = Path("/proc/self/cgroup")
_SLURM_STEP = "/step_"


class OomKills:
    def __init__(self) -> None:
        self._counter = next(filter(Path.exists, _counters()), None)
        self._seen = self._count()

    @property
    def is_of_a_slurm_job(self) -> bool:
        """If not, the group may hold other programs too, such as all of a user's."""
        with suppress(OSError):
            return bool(self._counter) and _SLURM_STEP in OWN_GROUPS.read_text()
        return False

    def has_new(self) -> bool:
        return self._count() > self._seen

    def forget(self) -> None:
        self._seen = self._count()

    def _count(self) -> int:
        with suppress(OSError):
            for line in self._counter.read_text().splitlines() if self._counter else ():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0


def _counters() -> Iterator[Path]:
    with suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "memory":
                yield hardware.CGROUPS / f"memory{group}" / "memory.oom_control"
            elif not controllers:  # In version 2, a job's counter includes all of its steps.
                yield hardware.CGROUPS / f".{group.partition(_SLURM_STEP)[0]}" / "memory.events"
