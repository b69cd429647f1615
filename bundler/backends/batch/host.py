"""A server with no scheduler, where the runners queue among themselves."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from bundle_runner.errors import HostError, quoted
from bundle_runner.formats import rundir
from bundler.backends.base import Backend
from bundler.backends.scheduler import (
    Capabilities,
    NodeGroup,
    Plan,
    Question,
    Report,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
)
from bundler.backends.script import ELEMENT, RESTARTS, script_command, self_restarting_script
from bundler.transport.base import Command, Reply

# A process id is used again sooner or later, so the process must also name our job. Its folder
# is looked at too, because its command line reads as empty while it starts another program.
_IS_OURS = """is_ours() {
  if [ -d /proc/self ]; then readlink "/proc/$1/cwd"; cat "/proc/$1/cmdline"
  else ps -ww -o args= -p "$1"; fi 2>/dev/null | grep -qaF "$2"
}
"""
_CAPACITY = """echo $(getconf _NPROCESSORS_ONLN; getconf _PHYS_PAGES; getconf PAGE_SIZE
  nvidia-smi -L 2>/dev/null | awk '/^GPU/ {g++} /MIG-/ {m++} END {print (m > g ? m : g + 0)}')"""


class HostScheduler(Scheduler):
    """Starts a job as a background process. Its id is that of the process."""

    capabilities = Capabilities(
        title="a host with no scheduler",
        refuses=frozenset(
            {"nodes", "partition", "account", "qos", "constraint", "options", "workers"}
        ),
        advisory=frozenset({"cpus", "gpus", "mem", "gpu_type"}),
        supports=frozenset({"gpu_type", "all_memory", "tasks"}),
        enforces_time=False,
        has_runner_queue=True,
        variables=rundir.Variables(element=ELEMENT, restarts=RESTARTS),
        tested_against="The real thing: Linux over SSH, with a stand-in `nvidia-smi`",
    )

    def plan(self, task: Task) -> Plan:
        return self._plan(task, ())

    def _plan(self, task: Task, launcher: Sequence[str]) -> Plan:
        job = shlex.join(script_command(task))
        script = self_restarting_script(task, launcher)
        if task.elements > 1:
            # xargs would give up on the rest once one job was killed.
            each = shlex.quote(f"{ELEMENT}=$1 {job}; true")
            at_once = task.throttle or "$(getconf _NPROCESSORS_ONLN)"
            loop = f"seq 0 {task.elements - 1} | xargs -n 1 -P {at_once} sh -c {each} bundle"
            job = f"bash -c {shlex.quote(loop)}"
        # `set -m` gives the job a process group of its own, which is what `cancel` signals.
        # Apple's `nohup` can fail under tmux, so the shell ignores the signal itself.
        start = f"set -m; trap '' HUP; {job} >>{rundir.LOG} 2>&1 </dev/null & echo $!"
        return Plan(script, Command(("bash", "-c", start), task.folder, f"{ELEMENT}|{RESTARTS}"))

    def submitted(self, reply: Reply) -> str:
        pid = reply.output.strip().rpartition("\n")[2]
        if reply.status or not pid.isdigit():
            raise HostError(f"the job did not start{quoted(reply.output)}", "it needs bash")
        return pid

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        script = _IS_OURS + 'while [ $# -gt 0 ]; do is_ours "$1" "$2" && echo "$1"; shift 2; done'

        def parse(reply: Reply) -> Reports:
            return {pid: Report("running") for pid in reply.output.split()}

        pairs = (part for ticket in tickets for part in ticket)
        return Question(Command(("bash", "-c", script, "bundle", *pairs)), parse)

    def ask_capacity(self) -> Question[list[NodeGroup]] | None:
        def parse(reply: Reply) -> list[NodeGroup]:
            rows = re.findall(r"^(\d+) (\d+) (\d+) (\d+)$", reply.output, re.MULTILINE)
            amounts = (map(int, row) for row in rows)
            return [NodeGroup("", 1, cpus, n * page >> 20, gpus) for cpus, n, page, gpus in amounts]

        return Question(Command(("bash", "-c", _CAPACITY)), parse)

    def cancel(self, ticket: SchedulerJobId) -> Command:
        return self._cancel(ticket, seconds=0)

    def _cancel(self, ticket: SchedulerJobId, seconds: int) -> Command:
        wait = f'while [ $SECONDS -lt {seconds} ] && is_ours "$1" "$2"; do sleep 0.2; done\n'
        script = _IS_OURS + wait + 'if is_ours "$1" "$2"; then kill -TERM -- "-$1"; fi'
        return Command(("bash", "-c", script, "bundle", *ticket))


class HostBackend(Backend):
    scheduler_type = HostScheduler
    gpus_script = rundir.LIST_CARDS
