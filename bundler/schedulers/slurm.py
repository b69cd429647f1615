"""Slurm, through its commands."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bundle_runner import rundir
from bundle_runner.errors import BundleError, HostError, quoted
from bundler.schedulers.script import job_script
from bundler.schedulers.seams import (
    Capabilities,
    NodeGroup,
    Plan,
    Question,
    Report,
    Reports,
    Task,
    Ticket,
)
from bundler.transport.seams import Command, Reply

# Inside another job, these would leak its shape into ours; SQUEUE_* would hide our job from us.
# Sites set the few that are spared on purpose.
_INHERITED = r"(?!SLURM_(CONF|JWT|CLUSTERS|CONF_SERVER)$|SBATCH_({spared})$)(SLURM|SRUN|SBATCH|SQUEUE|SACCT|SCANCEL|SINFO|PMIX)_.*"  # noqa: E501
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
_OURS = (
    *("output", "error", "chdir", "array", "wrap", "wait", "quiet", "test-only", "open-mode"),
    *("ntasks", "ntasks-per-node", "nodes", "cpus-per-task", "requeue", "time", "mem"),
)

# New states appear from release to release, and any that is not here is not final.
_STATES: dict[str, rundir.State] = {
    "PENDING": "pending",
    "CONFIGURING": "pending",
    "COMPLETED": "succeeded",
    "FAILED": "failed",
    "CANCELLED": "cancelled",
    "TIMEOUT": "timeout",
    "DEADLINE": "timeout",
    "OUT_OF_MEMORY": "out_of_memory",
    "BOOT_FAIL": "lost",
    "NODE_FAIL": "lost",
    "PREEMPTED": "lost",
}
_REASONS = {
    "None": "",
    "Priority": "other jobs are ahead of it",
    "Resources": "it waits for free nodes",
    "Dependency": "it waits for the jobs that --after names",
    "PartitionTimeLimit": "--time is above the partition's limit, so it will never start",
    "PartitionNodeLimit": "--nodes is outside the partition's limits, so it will never start",
    "PartitionConfig": "the partition cannot grant this, so it will never start",
}
_REJECTIONS = (
    ("not found", "Slurm is not on the login shell's PATH there: check `host` and `scheduler`"),
    ("dos line", "a --setenv value or a setup line holds a carriage return: remove it"),
    ("account", "give one of your accounts with --account; `sacctmgr show user -s` lists them"),
    ("partition", "give another with --partition; `sinfo -s` lists them"),
    ("option", "check each --option against `man sbatch`"),
    ("contact slurm controller", "the controller is down: try again later"),
)
_ASK_FOR_LESS = "ask for less; `sinfo -o '%P %D %c %m %G %l'` shows what each partition has"


class Slurm:
    capabilities = Capabilities(
        title="Slurm",
        refuses=frozenset(),
        advisory=frozenset(),
        enforces_time=True,
        has_runner_queue=False,
        variables=rundir.Variables(
            rank="SLURM_PROCID",
            cpus="SLURM_CPUS_ON_NODE",
            gpus="SLURM_GPUS_ON_NODE",
            node_mib="SLURM_MEM_PER_NODE",
            cpu_mib="SLURM_MEM_PER_CPU",
        ),
    )

    def plan(self, task: Task) -> Plan:
        options = _options(task)
        header = [f"#SBATCH --{key}" + (f"={_quote(v)}" if v else "") for key, v in options.items()]
        launcher = []
        if task.on_every_node:
            # Some releases do not pass --cpus-per-task on. With --wait, a runner that has died
            # takes the others with it.
            cpus = [f"--cpus-per-task={task.resources.cpus}"] if task.resources.cpus else []
            launcher = ["srun", "--export=ALL", *cpus, "--unbuffered", "--wait=60"]
        spared = "|".join(key.upper() for key in _SITE_DEFAULTS if key not in options)
        submit = Command(
            ("sbatch", "--parsable", rundir.JOB_SCRIPT),
            task.folder,
            _INHERITED.format(spared=spared),
        )
        return Plan(job_script(task, header, launcher), submit)

    def submitted(self, reply: Reply) -> str:
        # Sites add banners, before and after.
        ids = re.findall(r"^([0-9]+(?:;[\w.-]+)?)\s*$", reply.output, re.MULTILINE)
        if reply.status == 0 and ids:
            return str(ids[-1])
        said = reply.output.lower()
        hint = next((hint for sign, hint in _REJECTIONS if sign in said), _ASK_FOR_LESS)
        raise HostError(f"Slurm rejected the job{quoted(reply.output)}", hint)

    def ask_queue(self, tickets: Sequence[Ticket]) -> Question[Reports]:
        def parse(reply: Reply) -> Reports:
            if reply.status and "Invalid job id" not in reply.output:
                return None
            return {ticket: _queue_report(*row) for ticket, row in _rows(reply, tickets, 7).items()}

        fields = "--Format=JobID:|,State:|,Reason:|,NodeList:|,Partition:|,tres-alloc:|,TimeLimit:"
        return Question(_command(tickets, "squeue", "--noheader", "--states=all", fields), parse)

    def ask_history(self, tickets: Sequence[Ticket]) -> Question[Reports]:
        def parse(reply: Reply) -> Reports:
            # Many sites have no accounting, and sacct then fails.
            states = {ticket: row[0].split()[0] for ticket, row in _rows(reply, tickets, 2).items()}
            return {
                t: Report(_STATES[s], f"Slurm says {s}") for t, s in states.items() if s in _STATES
            }

        return Question(_command(tickets, "sacct", "-X", "-n", "-P", "--format=JobID,State"), parse)

    def ask_capacity(self) -> Question[list[NodeGroup]]:
        def parse(reply: Reply) -> list[NodeGroup]:
            rows = re.findall(r"^(\S+?)\*?\|(\d+)\|(\d+)\|(\d+)\|(.*)\|(\S+)$", reply.output, re.M)
            return [
                NodeGroup(name, int(nodes), int(cpus), int(mem), _gpus(gres), _seconds(limit))
                for name, nodes, cpus, mem, gres, limit in rows
            ]

        argv = ("sinfo", "--noheader", "--all", "--exact", "--format=%P|%D|%c|%m|%G|%l")
        return Question(Command(argv, unset=_INHERITED.format(spared="")), parse)

    def cancel(self, ticket: Ticket) -> Command:
        number, _, cluster = ticket.id.partition(";")
        where = [f"--clusters={cluster}"] if cluster else []
        return Command(("scancel", *where, str(int(number))), unset=_INHERITED.format(spared=""))


def _options(task: Task) -> dict[str, str]:
    asked = task.resources
    seconds = asked.seconds
    options = {
        "job-name": asked.name or task.entry,
        "partition": asked.partition,
        "account": asked.account,
        "qos": asked.qos,
        "constraint": asked.constraint,
        "nodes": asked.nodes or 1,
        "ntasks-per-node": 1,
        "cpus-per-task": asked.cpus,
        "gres": asked.gpus and f"gpu:{asked.gpus}",
        "mem": asked.mem_mib and f"{asked.mem_mib}M",
        "time": seconds and _clock(seconds),
        # Slurm reads `%` in this path as a pattern, also in the folder of a relative one.
        "output": f"{task.folder.replace('%', '%%')}/{rundir.LOG}",
    }
    given = {key: str(value) for key, value in options.items() if value}
    # Left to itself, Slurm would call the function a second time after a node fails.
    given |= {"open-mode": "append", "no-requeue": ""}
    if task.after:
        numbers = ":".join(ticket.partition(";")[0] for ticket in task.after)
        given |= {"dependency": f"afterok:{numbers}", "kill-on-invalid-dep": "yes"}
    for key, value in asked.options.items():
        key = key.lstrip("-")
        # sbatch takes the start of a name for the whole.
        if any(name.startswith(key) for name in _OURS) or not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            hint = "give sbatch's long name, and use our own flags for nodes, CPUs, memory and time"
            raise BundleError(f"--option {key} cannot be passed to Slurm", hint)
        if given.get(key, value) != value:
            message = f"the option {key}={value} contradicts {key}={given[key]}, which a flag sets"
            raise BundleError(message, "keep one of the two; the option may come from the profile")
        given[key] = value
    return given


def _gpus(gres: str) -> int:
    """As `gpu:a100:2(S:0-1),gpu:t4:1,mps:100`."""
    kinds = re.sub(r"\(.*?\)", "", gres).split(",")
    return sum(
        int(kind.rpartition(":")[2]) for kind in kinds if re.fullmatch(r"gpu(:.+)?:\d+", kind)
    )


def _seconds(limit: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
    parts = zip(match.groups("0"), (86400, 3600, 60, 1), strict=True) if match else ()
    return sum(int(count) * seconds for count, seconds in parts) or None


def _clock(seconds: int) -> str:
    days, minutes = divmod(-(-seconds // 60), 24 * 60)
    return f"{days}-" * bool(days) + f"{minutes // 60:02}:{minutes % 60:02}:00"


def _quote(value: str) -> str:
    """For sbatch's own reader of these lines, which is no shell."""
    if re.fullmatch(r"[\w:./,=+%@-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _command(tickets: Sequence[Ticket], *argv: str) -> Command:
    numbers, _, clusters = zip(*(ticket.id.partition(";") for ticket in tickets), strict=True)
    where = [f"--clusters={','.join(sorted(set(clusters)))}"] if all(clusters) else []
    return Command(
        (*argv, *where, f"--jobs={','.join(numbers)}"), unset=_INHERITED.format(spared="")
    )


def _rows(reply: Reply, tickets: Sequence[Ticket], width: int) -> dict[str, list[str]]:
    by_number = {ticket.id.partition(";")[0]: ticket.id for ticket in tickets}
    rows = (line.strip().split("|") for line in reply.output.splitlines())
    return {by_number[row[0]]: row[1:] for row in rows if len(row) == width and row[0] in by_number}


def _queue_report(
    name: str, reason: str, where: str, partition: str, amounts: str, limit: str
) -> Report:
    state = _STATES.get(name, "running")
    details = {"pending": _REASONS.get(reason, reason), "running": f"on {where}" if where else ""}
    counts = (part.removeprefix("gres/") for part in amounts.split(",") if "billing" not in part)
    granted = f"partition={partition} time={limit} {' '.join(counts)}"
    return Report(state, details.get(state, f"Slurm says {name}"), granted * (state == "running"))
