"""LSF, on a host that a shell reaches."""

from __future__ import annotations

from dataclasses import dataclass

from bundler.backends.base import Backend
from bundler.backends.batch.lsf.options import MemoryPer
from bundler.backends.batch.lsf.scheduler import Lsf


@dataclass(frozen=True)
class LsfSettings:
    memory_per: MemoryPer = "host"


class LsfBackend(Backend):
    scheduler_type = Lsf
    detected_by = "bsub"

    @property
    def scheduler(self) -> Lsf:
        return Lsf(self.read_settings(LsfSettings).memory_per)

    def check(self) -> None:
        self.read_settings(LsfSettings)
