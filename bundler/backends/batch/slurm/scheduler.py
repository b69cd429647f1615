"""Slurm, through its commands."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.formats import rundir
from bundle_runner.supervision.stopping import parse_clock
from bundler.backends.batch.slurm import parse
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
    Unanswered,
    element_of,
)
from bundler.backends.script import job_script
from bundler.transport.base import Command, Reply

# Inside another job, these would leak its shape into ours; SQUEUE_* would hide our job from us.
# Sites set the few that are spared on purpose.
_INHERITED = r"(?!SLURM_(CONF|JWT|CLUSTERS|CONF_SERVER)$|SBATCH_({spared})$)(SLURM|SRUN|SBATCH|SQUEUE|SACCT|SCANCEL|SINFO|PMIX)_.*"  # noqa: E501
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
_OURS = (
    *("output", "error", "chdir", "array", "wrap", "wait", "quiet", "test-only", "open-mode"),
    *("ntasks", "ntasks-per-node", "nodes", "cpus-per-task", "requeue", "time", "mem"),
)

_DEPENDENCIES = {"succeeded": "afterok", "ended": "afterany", "started": "after"}
_SILENCES = (
    "socket timed out",
    "zero bytes were",
    "contact slurm controller",
    "temporarily unable",
)
# The limit that binds is that of the user's association or of a quality of service.
_LIMITS = """scontrol show config; me=$(id -un)
sacctmgr -nP show associations user="$me" format=maxsubmit,qos 2>/dev/null | sed 's/^/assoc|/'
sacctmgr -nP show qos format=name,maxsubmitpu 2>/dev/null | sed 's/^/qos|/'
echo "queued|$(squeue --noheader --array --user="$me" --format=%i | wc -l)"
"""
_REJECTIONS = (
    ("not found", "Slurm is not on the login shell's PATH there: check `host` and `scheduler`"),
    ("dos line", "a --setenv value or a setup line holds a carriage return: remove it"),
    ("account", "give one of your accounts with --account; `sacctmgr show user -s` lists them"),
    ("partition", "give another with --partition; `sinfo -s` lists them"),
    ("option", "check each --option against `man sbatch`"),
    ("submit", "wait for some of your jobs to end, or pack more calls into each"),
)
_ASK_FOR_LESS = "ask for less; `sinfo -o '%P %D %c %m %G %l'` shows what each partition has"


class Slurm(Scheduler):
    """Renders sbatch, squeue and their kin, and parses what they print."""

    capabilities = Capabilities(
        title="Slurm",
        id_label="Slurm",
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
        ),
        tested_against="The real service: Slurm 22.05, with stand-in GPUs and no accounting",
    )

    def plan(self, task: Task) -> Plan:
        options = sbatch_options(task)
        header = [f"#SBATCH --{key}" + (f"={_quote(v)}" if v else "") for key, v in options.items()]
        spared = "|".join(key.upper() for key in _SITE_DEFAULTS if key not in options)
        submit = Command(
            ("sbatch", "--parsable", posixpath.basename(task.script)),
            task.folder,
            _INHERITED.format(spared=spared),
        )
        return Plan(slurm_script(task, header), submit)

    def submitted(self, reply: Reply) -> str:
        return submitted_id(reply, "the job")

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        def read(reply: Reply) -> Reports:
            if reply.status and "Invalid job id" not in reply.output:
                return None
            return {key: _queue_report(*row) for key, row in _rows(reply, tickets, 8).items()}

        columns = "JobArrayID State Reason StartTime NodeList Partition tres-alloc TimeLimit"
        fields = f"--Format={':|,'.join(columns.split())}:"
        argv = ("squeue", "--noheader", "--array", "--states=all", fields)
        return Question(_command(tickets, *argv), read)

    def ask_history(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        def read(reply: Reply) -> Reports:
            # Many sites have no accounting, and sacct then fails.
            states = {key: row[0].split()[0] for key, row in _rows(reply, tickets, 2).items()}
            return {
                key: replace(parse.report_of(name), may_return=False)
                for key, name in states.items()
                if name in parse.STATES
            }

        return Question(_command(tickets, "sacct", "-X", "-n", "-P", "--format=JobID,State"), read)

    def ask_marked(self, marker: str) -> Question[str | None]:
        def read(reply: Reply) -> str | None:
            ids = re.findall(rf"^(\d+)\|{re.escape(marker)}\b", reply.output, re.MULTILINE)
            return min(ids, key=int, default=None)

        argv = ("squeue", "--noheader", "--me", "--states=all", "--format=%F|%k")
        return Question(Command(argv, unset=_INHERITED.format(spared="")), read)

    def ask_limits(self) -> Question[Limits]:
        return Question(
            Command(("bash", "-c", _LIMITS), unset=_INHERITED.format(spared="")), _limits
        )

    def state_from_log(self, log: str) -> Report | None:
        return parse.state_from_log(log)

    def enter(self, ticket: SchedulerJobId, node: str) -> Sequence[str]:
        step = ("--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--gres=none", "--unbuffered")
        where = (f"--jobid={ticket.id.partition(';')[0]}", f"--nodelist={node.partition('.')[0]}")
        return ("srun", "--quiet", *where, *step)

    def ask_capacity(self) -> Question[list[NodeGroup]]:
        def read(reply: Reply) -> list[NodeGroup]:
            rows = re.findall(
                r"^(\S+?)(\*?)\|(\d+)\|(\d+)\|(\d+)\|(.*)\|(\S+)$", reply.output, re.M
            )
            return [
                NodeGroup(
                    name,
                    int(nodes),
                    int(cpus),
                    int(mem),
                    _gpus(gres),
                    parse_clock(limit),
                    bool(star),
                )
                for name, star, nodes, cpus, mem, gres, limit in rows
            ]

        argv = ("sinfo", "--noheader", "--all", "--exact", "--format=%P|%D|%c|%m|%G|%l")
        return Question(Command(argv, unset=_INHERITED.format(spared="")), read)

    def cancel(self, ticket: SchedulerJobId) -> Command:
        number, _, cluster = ticket.id.partition(";")
        where = [f"--clusters={cluster}"] if cluster else []
        return Command(("scancel", *where, str(int(number))), unset=_INHERITED.format(spared=""))


def submitted_id(reply: Reply, what: str) -> str:
    # Sites add banners, before and after.
    ids = re.findall(r"^([0-9]+(?:;[\w.-]+)?)\s*$", reply.output, re.MULTILINE)
    if reply.status == 0 and ids:
        return str(ids[-1])
    said = reply.output.lower()
    if any(sign in said for sign in _SILENCES):
        message = f"Slurm did not answer{quoted(reply.output)}"
        raise Unanswered(message, "its controller is down or busy: try again later")
    hint = next((hint for sign, hint in _REJECTIONS if sign in said), _ASK_FOR_LESS)
    raise HostError(f"Slurm rejected {what}{quoted(reply.output)}", hint)


def slurm_script(task: Task, header: Sequence[str]) -> str:
    launcher, asked = [], task.resources
    if task.on_every_node:
        # Some releases do not pass --cpus-per-task on. With --wait, a runner that has died
        # takes the others with it.
        cpus = [f"--cpus-per-task={asked.cpus}"] if asked.cpus else []
        launcher = ["srun", "--export=ALL", *cpus, "--unbuffered", "--wait=60"]
    # An array's last element has the id of the whole, so an element is named by its place.
    job = '"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' if task.elements > 1 else '"$SLURM_JOB_ID"'
    time_left = f"export {rundir.TIME_LEFT_VARIABLE}=$(squeue --noheader --jobs={job} --format=%L)"
    before = [time_left] if asked.retries and not asked.time else []
    return job_script(task, header, launcher, before, f"scontrol requeue {job}")


def sbatch_options(task: Task) -> dict[str, str]:
    asked = task.resources
    seconds = asked.seconds
    throttle = f"%{task.throttle}" if task.throttle else ""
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
        "array": task.elements > 1 and f"0-{task.elements - 1}{throttle}",
    }
    given = {key: str(value) for key, value in options.items() if value}
    # Left to itself, Slurm would call the function a second time after a node fails.
    given |= {"open-mode": "append", "requeue" if asked.retries else "no-requeue": ""}
    if task.after:
        waits = (
            f"{_DEPENDENCIES[until]}:{ticket.partition(';')[0]}" for ticket, until in task.after
        )
        given |= {"dependency": ",".join(dict.fromkeys(waits)), "kill-on-invalid-dep": "yes"}
    for key, value in asked.options.items():
        key = key.lstrip("-")
        # sbatch takes the start of a name for the whole.
        if any(name.startswith(key) for name in _OURS) or not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            hint = "give sbatch's long name, and use our own flags for nodes, CPUs, memory and time"
            raise BundleError(f"--option {key} cannot be passed to Slurm", hint)
        if key == "dependency" and key in given:
            value = f"{given.pop(key)},{value}"
        if given.get(key, value) != value:
            message = f"the option {key}={value} contradicts {key}={given[key]}, which a flag sets"
            raise BundleError(message, "keep one of the two; the option may come from the profile")
        given[key] = value
    return given | {"comment": f"{task.marker} {given.get('comment', '')}".strip()}


def _gpus(gres: str) -> int:
    """As `gpu:a100:2(S:0-1),gpu:t4:1,mps:100`."""
    kinds = re.sub(r"\(.*?\)", "", gres).split(",")
    return sum(
        int(kind.rpartition(":")[2]) for kind in kinds if re.fullmatch(r"gpu(:.+)?:\d+", kind)
    )


def _limits(reply: Reply) -> Limits:
    def numbers(pattern: str) -> list[int]:
        return list(map(int, re.findall(pattern, reply.output, re.MULTILINE)))

    sizes = numbers(r"^MaxArraySize\s*= (\d+)") + numbers(r"\bmax_array_tasks=(\d+)")
    usable = set(",".join(re.findall(r"^assoc\|\d*\|(.*)", reply.output, re.MULTILINE)).split(","))
    by_qos = [n for name in usable for n in numbers(rf"^qos\|{re.escape(name)}\|(\d+)")]
    # Half of what the controller can hold is left to everybody else.
    shared = [count // 2 for count in numbers(r"^MaxJobCount\s*= (\d+)")]
    caps = [*numbers(r"^assoc\|(\d+)"), *([max(by_qos)] if by_qos else []), *shared]
    queued = sum(numbers(r"^queued\|\s*(\d+)"))
    return Limits(max(min(sizes), 1) if sizes else None, min(caps) - queued if caps else None)


def _clock(seconds: int) -> str:
    days, minutes = divmod(-(-seconds // 60), 24 * 60)
    clock = f"{minutes // 60:02}:{minutes % 60:02}:00"
    return f"{days}-{clock}" if days else clock


def _quote(value: str) -> str:
    """For sbatch's own reader of these lines, which is no shell."""
    if re.fullmatch(r"[\w:./,=+%@-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _command(tickets: Sequence[SchedulerJobId], *argv: str) -> Command:
    numbers, _, clusters = zip(*(ticket.id.partition(";") for ticket in tickets), strict=True)
    where = [f"--clusters={','.join(sorted(set(clusters)))}"] if all(clusters) else []
    return Command(
        (*argv, *where, f"--jobs={','.join(numbers)}"), unset=_INHERITED.format(spared="")
    )


def _rows(reply: Reply, tickets: Sequence[SchedulerJobId], width: int) -> dict[str, list[str]]:
    by_number = {ticket.id.partition(";")[0]: ticket.id for ticket in tickets}
    found = {}
    for name, *row in (line.strip().split("|") for line in reply.output.splitlines()):
        number, _, element = name.partition("_")
        if len(row) + 1 == width and (ticket := by_number.get(number)):
            found[element_of(ticket, int(element)) if element.isdecimal() else ticket] = row
    return found


def _queue_report(
    name: str, reason: str, start: str, where: str, partition: str, amounts: str, limit: str
) -> Report:
    report = parse.report_of(name, reason, start, where)
    granted = parse.granted(partition, limit, amounts)
    return replace(report, granted=granted if report.state == "running" else "")
