"""Grid Engine, on a host that a shell reaches."""

from __future__ import annotations

from bundler.backends.base import Backend
from bundler.backends.batch.sge.options import GridEngineSettings
from bundler.backends.batch.sge.scheduler import GridEngine
from bundler.transport.base import Host


class GridEngineBackend(Backend):
    """The back end of `scheduler = "sge"`."""

    scheduler_type = GridEngine
    detected_by = "qconf"  # PBS has a qsub too.

    @property
    def scheduler(self) -> GridEngine:
        return GridEngine(self.read_settings(GridEngineSettings))

    def check(self) -> None:
        self.read_settings(GridEngineSettings)

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        """A job in the error state would stay queued, and hold the jobs that wait for it."""
        if folder is None:
            return
        question = self.scheduler.ask_in_error(job_id)
        if ids := question.parse(host.run(question.command)):
            host.run(self.scheduler.delete(ids))
