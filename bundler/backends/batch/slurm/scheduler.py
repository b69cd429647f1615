"""Slurm, through its commands."""

from __future__ import annotations

import copy
import math
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.supervision.stopping import parse_clock
from bundler.backends.batch.slurm import parse
from bundler.backends.batch.slurm.options import GRANTED_VARIABLE, sbatch_options, slurm_script
from bundler.backends.batch.slurm.parse import rejection
from bundler.backends.queue import NO_ACCOUNTING
from bundler.backends.scheduler import (
    Capabilities,
    Limits,
    NodeGroup,
    Plan,
    Question,
    Report,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
    element_of,
)
from bundler.config.resources import Resources
from bundler.transport.base import Command, Reply

# Inside another job, these would leak its shape into ours; SQUEUE_* would hide our job from us.
# Sites set the few that are spared on purpose.
_INHERITED = r"(?!SLURM_(CONF|JWT|CLUSTERS|CONF_SERVER)$|SBATCH_({spared})$)(SLURM|SRUN|SBATCH|SQUEUE|SACCT|SCANCEL|SINFO|PMIX)_.*"  # noqa: E501
_NOT_FOR_QUERIES = _INHERITED.format(spared="")
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
_LIMITS = """scontrol show config
echo "queued|$(squeue --noheader --array --all --me --format=%i | grep -c '^[0-9]')"
"""
_TIME_LIMITS = """set -eo pipefail; scontrol --oneliner show partition
sacctmgr -nP show assoc user="$(id -un)" format=maxwall,defaultqos | sed 's/^/assoc|/'
sacctmgr -nP show qos format=name,maxwall | sed 's/^/qos|/'
"""
_TASK_LAUNCHER = (
    *("srun", "--overlap", "--export=ALL", "--unbuffered", "--kill-on-bad-exit"),
    "--cpus-per-task={cpus}",
)
# srun takes these from the job's options, and then refuses a step that has no GPU.
_WITHOUT_GPUS = (
    "env",
    *(f"-uSLURM_{name}" for name in ("CPUS_PER_GPU", "MEM_PER_GPU", "NTASKS_PER_GPU", "GPU_BIND")),
    *(f"-uSLURM_GPUS{name}" for name in ("", "_PER_NODE", "_PER_TASK", "_PER_SOCKET")),
    *("-uSLURM_TRES_PER_TASK", "-uSLURM_TRES_BIND"),
)
_NODE_LAUNCHER = (
    *_WITHOUT_GPUS,
    *("srun", "--quiet", "--overlap", "--export=ALL", "--kill-on-bad-exit", "--mpi=none"),
    *("--nodes={nodes}", "--ntasks={nodes}", "--ntasks-per-node=1", "--mem=0", "--gres=none"),
)
# With --overlap it can start from a shell that is itself a step, whose binding is not ours.
_STEP_LAUNCHER = (
    *("srun", "--overlap", "--cpu-bind=none", "--export=ALL", "--unbuffered"),
    *("--nodes={nodes}", "--ntasks={nodes}", "--ntasks-per-node=1", "--wait=60"),
)
# When a grace time starts, Slurm signals a job's steps and not its script. This is such a step.
_PREEMPTION_WATCH = (
    *_WITHOUT_GPUS,
    *("srun", "--quiet", "--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--gres=none"),
    *("sh", "-c", f"trap 'exit {rundir.PREEMPTED_STATUS}' TERM; sleep 2147483647 & wait"),
)


class Slurm(Scheduler):
    """Renders sbatch, squeue and their kin, and parses what they print."""

    capabilities = Capabilities(
        title="Slurm",
        id_label="Slurm",
        header="slurm",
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
            ticket="SLURM_JOB_ID",
            element="SLURM_ARRAY_TASK_ID",
            restarts="SLURM_RESTART_COUNT",
            node="SLURMD_NODENAME",
            granted=GRANTED_VARIABLE,
            of_ranks={
                "SLURM_PROCID": "{RANK}",
                "SLURM_LOCALID": "{LOCAL_RANK}",
                "SLURM_NODEID": "{NODE_RANK}",
                "SLURM_NTASKS": "{WORLD_SIZE}",
                "SLURM_NPROCS": "{WORLD_SIZE}",
                "SLURM_STEP_NUM_TASKS": "{WORLD_SIZE}",
                "SLURM_NTASKS_PER_NODE": "{LOCAL_WORLD_SIZE}",
                "SLURM_TASKS_PER_NODE": "{LOCAL_WORLD_SIZE}(x{GROUP_WORLD_SIZE})",
            },
        ),
        tested_against="The real service: Slurm 24.11 with accounting, and 22.05 without; "
        "stand-in GPUs, and a model of NFS's caches",
        supports=frozenset({"gpu_type", "all_memory", "tasks"}),
        task_launcher=_TASK_LAUNCHER,
        preemption_watch=_PREEMPTION_WATCH,
        node_launcher=_NODE_LAUNCHER,
        step_launcher=_STEP_LAUNCHER,
    )
    clusters: str | None = None  # From --option clusters=, for the queries that have no job's id.

    def for_job(self, resources: Resources) -> Slurm:
        other = copy.copy(self)
        other.clusters = resources.options.get("clusters") or resources.options.get("cluster")
        return other

    def plan(self, task: Task) -> Plan:
        options = sbatch_options(task)
        header = [f"#SBATCH --{key}" + (f"={_quote(v)}" if v else "") for key, v in options.items()]
        argv = ("sbatch", "--parsable", posixpath.basename(task.script))
        return Plan(slurm_script(task, header), Command(argv, task.folder, _unset_for(options)))

    def submitted(self, reply: Reply) -> str:
        return submitted_id(reply, "the job")

    def ask_acceptance(self, task: Task) -> Question[HostError | None]:
        options = sbatch_options(replace(task, after=()))
        flags = (f"--{key}" + (f"={value}" if value else "") for key, value in options.items())
        command = Command(
            ("sbatch", "--test-only", *flags, "--wrap=true"), None, _unset_for(options)
        )
        return Question(command, lambda r: rejection(r.output, "the job") if r.status else None)

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        def read(reply: Reply) -> Reports:
            errors = re.findall(r"(?m)^.*error: (.*)", reply.output) or [""]
            if reply.status and not all("Invalid job id" in error for error in errors):
                return None
            return {key: _queue_report(*row) for key, row in _rows(reply, tickets, 7).items()}

        columns = (
            "JobArrayID State Reason StartTime NodeList Partition tres-alloc TimeLimit WorkDir"
        )
        fields = f"--Format={':|,'.join(columns.split())}:"
        # Without --me, a question about several jobs fetches everybody's.
        argv = ("squeue", "--noheader", "--me", "--array", "--states=all", fields)
        return Question(_about(tickets, *argv), read)

    def ask_history(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        def read(reply: Reply) -> Reports:
            if reply.status and re.search("persistent connection|Problem talking", reply.output):
                return {ticket.id: NO_ACCOUNTING for ticket in tickets}
            # Many sites have no accounting, and sacct then fails in another way.
            states = {key: row[0].split()[0] for key, row in _rows(reply, tickets, 1).items()}
            return {
                key: replace(parse.report_of(name), may_return=False)
                for key, name in states.items()
                if name in parse.STATES
            }

        argv = ("sacct", "-X", "-n", "-P", "--format=JobID,State,WorkDir")
        return Question(_about(tickets, *argv), read)

    def ask_marked(self, marker: str) -> Question[str | None]:
        def read(reply: Reply) -> str | None:
            ids = re.findall(rf"^(\d+)\|{re.escape(marker)}\b", reply.output, re.MULTILINE)
            first = min(ids, key=int, default=None)
            return f"{first};{self.clusters}" if first and self.clusters else first

        # Without --all, a job in a hidden partition is left out.
        argv = ("squeue", "--noheader", "--me", "--all", "--states=all", "--format=%F|%k")
        return Question(self._query(*argv), read)

    def ask_limits(self) -> Question[Limits]:
        return Question(self._query("bash", "-c", _LIMITS), _limits)

    def ask_longest_time(self, resources: Resources) -> Question[float | None]:
        """`sbatch --test-only` takes a job that is above MaxWall, though it would never start."""

        def read(reply: Reply) -> float | None:
            if reply.status and "accounting_storage" not in reply.output:
                return None
            assocs = re.findall(r"(?m)^assoc\|(.*)\|(.*)$", reply.output)
            names = {resources.qos} if resources.qos else {qos or "normal" for _, qos in assocs}
            for name, qos in re.findall(r"PartitionName=(\S+) .* QoS=(\S+)", reply.output):
                names |= {qos} if name in (resources.partition or name).split(",") else set()
            walls = [w for n, w in re.findall(r"(?m)^qos\|(.*)\|(.*)$", reply.output) if n in names]
            limits = map(parse_clock, [*walls, *(wall for wall, _ in assocs)])
            return min(filter(None, limits), default=math.inf)

        return Question(self._query("bash", "-c", _TIME_LIMITS), read)

    def state_from_log(self, log: str) -> Report | None:
        return parse.state_from_log(log)

    def enter(self, ticket: SchedulerJobId, node: str) -> Sequence[str]:
        step = ("--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--gres=none", "--unbuffered")
        where: tuple[str, ...] = (
            f"--jobid={ticket.id.partition(';')[0]}",
            f"--nodelist={node.partition('.')[0]}",
        )
        cluster = ticket.id.partition(";")[2].partition("_")[0]
        where += (f"--clusters={cluster}",) if cluster else ()
        return ("srun", "--quiet", *where, *step)

    def ask_capacity(self) -> Question[list[NodeGroup]]:
        def read(reply: Reply) -> list[NodeGroup]:
            rows = re.findall(
                r"^(\S+?)(\*?)\|(\d+)\|(\d+)\|(\d+)\|(.*)\|(\S+)$", reply.output, re.M
            )
            return [_node_group(*row) for row in rows]

        argv = ("sinfo", "--noheader", "--all", "--exact", "--format=%P|%D|%c|%m|%G|%l")
        return Question(self._query(*argv), read)

    def cancel(self, ticket: SchedulerJobId) -> Command:
        number, _, cluster = ticket.id.partition(";")
        where = [f"--clusters={cluster}"] if cluster else []
        return Command(("scancel", *where, str(int(number))), unset=_NOT_FOR_QUERIES)

    def _query(self, *argv: str) -> Command:
        where = ("env", f"SLURM_CLUSTERS={self.clusters}") if self.clusters else ()
        return Command((*where, *argv), unset=_NOT_FOR_QUERIES)


def submitted_id(reply: Reply, what: str) -> str:
    # Sites add banners, before and after.
    ids = re.findall(r"^([0-9]+(?:;[\w.-]+)?)\s*$", reply.output, re.MULTILINE)
    if reply.status == 0 and ids:
        return str(ids[-1])
    raise rejection(reply.output, what)


def _gpus(gres: str) -> tuple[int, dict[str, int]]:
    """In all and by type, from `gpu:a100:2(S:0-1),gpu:t4:1,mps:100`."""
    kinds = re.findall(r"(?:^|,)gpu(?::([^,:]+))?:(\d+)(?=,|$)", re.sub(r"\(.*?\)", "", gres))
    return sum(int(n) for _, n in kinds), {kind: int(n) for kind, n in kinds if kind}


def _node_group(
    name: str, star: str, nodes: str, cpus: str, mem: str, gres: str, limit: str
) -> NodeGroup:
    gpus, by_type = _gpus(gres)
    amounts = (int(nodes), int(cpus), int(mem), gpus)
    return NodeGroup(name, *amounts, parse_clock(limit), bool(star), by_type)


def _limits(reply: Reply) -> Limits:
    def numbers(pattern: str) -> list[int]:
        return list(map(int, re.findall(pattern, reply.output, re.MULTILINE)))

    sizes = numbers(r"^MaxArraySize\s*= (\d+)") + numbers(r"\bmax_array_tasks=(\d+)")
    # Half of what the controller can hold is left to everybody else.
    shared = [count // 2 for count in numbers(r"^MaxJobCount\s*= (\d+)")]
    queued = sum(numbers(r"^queued\|\s*(\d+)"))
    return Limits(
        max(min(sizes), 1) if sizes else None, shared[0] - queued if shared else None, queued
    )


def _quote(value: str) -> str:
    """For sbatch's own reader of these lines, which is no shell."""
    if re.fullmatch(r"[\w:./,=+%@-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _unset_for(options: Mapping[str, str]) -> str:
    return _INHERITED.format(spared="|".join(k.upper() for k in _SITE_DEFAULTS if k not in options))


def _about(tickets: Sequence[SchedulerJobId], *argv: str) -> Command:
    """Each cluster is asked about its own jobs."""
    numbers: dict[str, list[str]] = {}
    for number, _, cluster in (ticket.id.partition(";") for ticket in tickets):
        numbers.setdefault(cluster, []).append(number)
    commands = [
        (*argv, *([f"--clusters={cluster}"] if cluster else []), f"--jobs={','.join(its)}")
        for cluster, its in numbers.items()
    ]
    if commands[1:]:
        script = "".join(f"{shlex.join(command)} || status=$?\n" for command in commands)
        commands = [("bash", "-c", f"status=0\n{script}exit $status")]
    return Command(commands[0], unset=_NOT_FOR_QUERIES)


def _rows(reply: Reply, tickets: Sequence[SchedulerJobId], width: int) -> dict[str, list[str]]:
    """Each row ends in the job's folder. Slurm uses ids again, so that must be ours too."""
    ours = {(ticket.id.partition(";")[0], ticket.job): ticket.id for ticket in tickets}
    found = {}
    for name, *row in (line.strip().split("|", width + 1) for line in reply.output.splitlines()):
        number, _, element = name.partition("_")
        if len(row) > width and (ticket := ours.get((number, posixpath.basename(row.pop())))):
            found[element_of(ticket, int(element)) if element.isdecimal() else ticket] = row
    return found


def _queue_report(
    name: str, reason: str, start: str, where: str, partition: str, amounts: str, limit: str
) -> Report:
    report = parse.report_of(name, reason, start, where)
    if "," in partition:  # The reason holds for one of them only.
        report = replace(report, never_starts=False)
    granted = parse.granted(partition, limit, amounts)
    return replace(report, granted=granted if report.state == "running" else "")
