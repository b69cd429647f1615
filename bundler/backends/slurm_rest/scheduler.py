"""Slurm, through slurmrestd. Its commands are requests, which the back end's host sends."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bundler.backends.batch.slurm import parse as slurm
from bundler.backends.batch.slurm.scheduler import Slurm, sbatch_options, slurm_script
from bundler.backends.scheduler import (
    Capabilities,
    Limits,
    Plan,
    Question,
    Report,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
)
from bundler.backends.slurm_rest import replies
from bundler.backends.slurm_rest.payloads import (
    NEWEST,
    Description,
    Dialect,
    login_script,
    payload,
)
from bundler.transport.base import Command, Reply

_MOST_SINGLE_QUESTIONS = 20  # Beyond that, one list of everybody's jobs costs less.


@dataclass(frozen=True)
class Submit(Command):
    """Its reply is as from `sbatch --parsable`. `argv` is only for showing."""

    job: Description | None = None


@dataclass(frozen=True)
class Ask(Command):
    """`argv` is a method, then paths. Its reply is a JSON list of jobs, or else says why not."""


class SlurmRest(Scheduler):
    capabilities: Capabilities = replace(
        Slurm.capabilities,
        title="Slurm through slurmrestd",
        refuses=frozenset({"shell", "dashboard"}),  # The API cannot start a step.
        tested_against="The real service: slurmrestd 22.05 (v0.0.38); later versions on a stand-in",
    )

    def __init__(
        self, version: int | None = None, array_size: int | None = None, prepares: bool = True
    ) -> None:
        self._version, self._array_size = version, array_size
        self.capabilities = replace(self.capabilities, prepares=prepares)

    def plan(self, task: Task) -> Plan:
        start = login_script(shlex.join(["bash", "-l", task.script]))
        job = Description(sbatch_options(task), start, task.folder)
        body = json.dumps(payload(job, Dialect(self._version or NEWEST)), ensure_ascii=False)
        version = f"v0.0.{self._version}" if self._version else "<VERSION>"
        shown = ("POST", f"/slurm/{version}/job/submit", body)
        return Plan(slurm_script(task, ()), Submit(shown, job=job))

    def submitted(self, reply: Reply) -> str:
        return Slurm().submitted(reply)

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        ids = list(dict.fromkeys(str(int(ticket.id)) for ticket in tickets))

        def parse(reply: Reply) -> Reports:
            if reply.status:  # The run directory can still tell how the job ends.
                return dict.fromkeys(ids, Report("unknown", " ".join(reply.output.split())))
            ours = (job for job in json.loads(reply.output) if replies.ticket_of(job) in ids)
            return {replies.key_of(job): replies.report_of(job) for job in ours}

        paths = ["jobs"] if len(ids) > _MOST_SINGLE_QUESTIONS else [f"job/{id}" for id in ids]
        return Question(Ask(("GET", *paths)), parse)

    def ask_marked(self, marker: str) -> Question[str | None]:
        def parse(reply: Reply) -> str | None:
            jobs = () if reply.status else json.loads(reply.output)
            ours = (job for job in jobs if (job.get("comment") or "").split()[:1] == [marker])
            return min(map(replies.ticket_of, ours), key=int, default=None)

        return Question(Ask(("GET", "jobs")), parse)

    def ask_limits(self) -> Question[Limits]:
        # Most versions do not tell, so the profile does, and nothing is asked.
        return Question(Ask(("GET",)), lambda _: Limits(self._array_size))

    def state_from_log(self, log: str) -> Report | None:
        return slurm.state_from_log(log)

    def cancel(self, ticket: SchedulerJobId) -> Command:
        return Ask(("DELETE", f"job/{int(ticket.id)}"))
