"""On machines that SkyPilot has rented, a job is a process on the first, which calls the others."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace

from bundle_runner.formats import rundir
from bundler.backends.batch.host import HostScheduler
from bundler.backends.rented import in_turns
from bundler.backends.scheduler import Plan, Question, Report, Reports, SchedulerJobId, Task
from bundler.backends.script import ELEMENT, RESTARTS, script_command
from bundler.transport.base import Reply

RANK = "SKYPILOT_NODE_RANK"
STATE_FOLDER = '"$HOME"/.bundle/machine'  # Shared by the job and keep_alive.sh.
NO_MACHINE = -1001  # In place of an exit status.

# Whichever of the job and keep_alive.sh makes this folder decides whether the machine is in use.
_CLAIM = (
    f'mkdir {STATE_FOLDER}/claim || {{ echo "the machine has gone idle: ship again"; exit 1; }}'
)
_CALL_THE_OTHERS = f"""if [ -z "${RANK}" ]; then
  echo "export {ELEMENT}=${ELEMENT} {RESTARTS}=${RESTARTS}; $1" >{STATE_FOLDER}/.$$
  mv {STATE_FOLDER}/.$$ {STATE_FOLDER}/order-$$-"${RESTARTS}"
fi; shift; exec "$@"
"""


class SkyPilot(HostScheduler):
    capabilities = replace(
        HostScheduler.capabilities,
        title="a cloud through SkyPilot",
        refuses=HostScheduler.capabilities.refuses - {"nodes"}
        | {"after", "executor", "sweep", "mounts", "workdir", "modules", "image"},
        advisory=frozenset(),
        has_runner_queue=False,
        variables=rundir.Variables(rank=RANK, element=ELEMENT, restarts=RESTARTS),
        tested_against="A stand-in `sky`, whose machines run a real sshd and share a bind mount "
        "in place of NFS. SkyPilot 0.14's own library checks the requests offline",
        is_rented=True,
    )

    def __init__(self, has_gpus: bool = False) -> None:
        self._has_gpus = has_gpus

    def plan(self, task: Task) -> Plan:
        job = shlex.join(script_command(task))
        order = f"cd {shlex.quote(task.folder)} && exec {job} >>{rundir.LOG} 2>&1"
        launcher = ("bash", "-c", _CALL_THE_OTHERS, "bundle", order) if task.on_every_node else ()
        plan = self._plan(in_turns(task, self._has_gpus), launcher)
        *shell, start = plan.submit.argv
        start = f"{_CLAIM}; {start}; echo $! >{STATE_FOLDER}/pid"
        return replace(plan, submit=replace(plan.submit, argv=(*shell, start)))

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        question = super().ask_queue(tickets)

        def parse(reply: Reply) -> Reports:
            if reply.status == NO_MACHINE:
                return {ticket.id: Report("lost", reply.output) for ticket in tickets}
            return question.parse(reply)

        return replace(question, parse=parse)

    def ask_capacity(self) -> None:
        return None
