"""What Slurm's states, reasons and last words mean, by whichever way they came."""

from __future__ import annotations

import re

from bundle_runner.errors import HostError, quoted
from bundle_runner.formats import rundir
from bundler.backends.scheduler import QueueFull, Report, Unanswered

# New states appear from release to release, and any that is not here is not final.
STATES: dict[str, rundir.State] = {
    "PENDING": "pending",
    "CONFIGURING": "pending",
    "REQUEUED": "pending",
    "REQUEUE_HOLD": "pending",
    "REQUEUE_FED": "pending",
    "RESV_DEL_HOLD": "pending",
    "SPECIAL_EXIT": "pending",
    "EXPEDITING": "pending",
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
_STORIES = {"NODE_FAIL": "its node failed", "PREEMPTED": "it was preempted"}
_REASONS = {
    r"None": "",
    r"Priority": "other jobs are ahead of it",
    r"Resources": "it waits for free nodes",
    r"Dependency": "it waits for the jobs that it depends on",
    r"DependencyNeverSatisfied": "a job that it depends on has failed, so it will never start",
    r"BeginTime": "its start time has not come",
    r"JobHeld(User|Admin)": "it is held, until `scontrol release` ({})",
    r"JobArrayTaskLimit": "the throttle lets no more of its jobs run at once",
    r"Partition(Down|Inactive)": "the partition is closed",
    r"PartitionTimeLimit": "--time is above the partition's limit, so it will never start",
    r"PartitionNodeLimit": "--nodes is outside the partition's limits, so it will never start",
    r"PartitionConfig|BadConstraints": "the partition cannot grant this, so it will never start",
    r"Invalid(Account|QOS)": "its account or quality of service is not valid ({})",
    r"(Account|QOS)NotAllowed": "the partition does not admit it ({}), so it will never start",
    r"(QOS|Assoc)Max.*Per(Job|Node).*|QOSMin.*": "it is outside your limits for one job ({}), so it will never start",  # noqa: E501
    r"(QOS|Assoc).*|Max.*PerAccount": "you or your group have reached a limit, until other jobs end ({})",  # noqa: E501
    r"ReqNodeNotAvail.*|Nodes.required.*|NodeDown": "the nodes that it needs are down, drained or reserved",  # noqa: E501
    r"Reservation": "it waits for its reservation",
    r"Licenses": "it waits for a licence",
}
_FOR_EVER = (
    r"DependencyNeverSatisfied|Partition(TimeLimit|NodeLimit|Config)|BadConstraints"
    r"|(QOS|Assoc)Max.*Per(Job|Node).*|QOSMin.*|(Account|QOS)NotAllowed"
)
_EPITAPHS = {
    r"oom[-_]kill event|Exceeded (job|step) memory limit|exceeded memory limit": "OUT_OF_MEMORY",
    r"CANCELLED AT \S+ DUE TO TIME LIMIT": "TIMEOUT",
    r"CANCELLED AT \S+ DUE TO NODE FAILURE": "NODE_FAIL",
    r"CANCELLED AT \S+ DUE TO PREEMPTION": "PREEMPTED",
    r"CANCELLED AT \S+ (\*\*\*|DUE (TO|to) SIGNAL)": "CANCELLED",
}
_SILENCE = (
    "socket timed out|zero bytes were|contact slurm controller|temporarily unable|standby mode"
    r"|connection (reset|refused|timed out)|broken pipe|communication \w+ failure|missing socket"
)
_SUBMIT_LIMIT = r"(max|grp)submit"
_LIMITS = "`sacctmgr show qos` and `sacctmgr show assoc user=$USER` list the limits"
_HINTS = {
    r"command not found": "Slurm is not on the login shell's PATH there: check `host` and `scheduler`",  # noqa: E501
    r"configuration source|configuration file|resolve_ctls|dns srv": "sbatch finds no slurm.conf there: set SLURM_CONF or load Slurm's module in your login shell, or check `host`",  # noqa: E501
    r"dos line": "a --setenv value or a setup line holds a carriage return: remove it",
    r"(qos|assoc)\w*wall|time limit is invalid": f"give a shorter --time, or another --qos; {_LIMITS}",  # noqa: E501
    r"(qos|assoc)\w*(minutes|mins)": "the account has too little time left: ask for less, or give another with --account",  # noqa: E501
    r"(qos|assoc)min": f"ask for more of what that code names, or give another --qos; {_LIMITS}",
    r"(qos|assoc)(max|grp)|accounting/qos policy": f"ask for less, or give another --qos; {_LIMITS}",  # noqa: E501
    r"invalid qos|qos not permitted": "give one of yours with --qos; `sacctmgr show assoc user=$USER format=account,qos` lists them",  # noqa: E501
    r"\baccount\b": "give one of your accounts with --account; `sacctmgr show user -s` lists them",
    r"no cluster '": "check --option clusters; `sacctmgr list clusters` lists them",
    r"invalid feature": "check --constraint; `sinfo -o '%P %f'` lists the features",
    r"dependency problem": "a job that it waits for is unknown to Slurm: ship it again",
    r"reservation": "check --option reservation with `scontrol show reservation`",
    r"invalid node name": "check --option nodelist and --option exclude; `sinfo -N` lists the nodes",  # noqa: E501
    r"license": "check --option licenses; `scontrol show licenses` lists them",
    r"temporary disk": "ask for less with --option tmp",
    r"unrecognized option|option .* (requires|is ambiguous)|invalid --": "check each --option against `man sbatch`",  # noqa: E501
    r"\bgres\b|\bgpus?\b": "name a type, as --gpus a100:1 (`sinfo -o '%P %G'` lists them), or set the profile's `gpu_request`",  # noqa: E501
    r"mem-per-cpu|--mem\b": "set the profile's `mem_request` to the form that the site wants",
    r"partition": "give another with --partition; `sinfo -s` lists them",
    r"not available|can not be satisfied|than permitted|count specification": "ask for less; `sinfo -o '%P %D %c %m %G %l'` shows what each partition has",  # noqa: E501
}
_OTHERWISE = "the lines above are the site's own; --dry-run shows what sbatch is given"


def report_of(name: str, reason: str = "None", start: str = "", where: str = "") -> Report:
    state = STATES.get(name, "running")
    if state == "running":
        return Report(state, f"on {where}" if where else "")
    if state != "pending":
        detail = ": ".join(filter(None, (_STORIES.get(name), f"Slurm says {name}")))
        return Report(state, detail, may_return=name in _STORIES)
    told = (text.format(reason) for sign, text in _REASONS.items() if re.fullmatch(sign, reason))
    expected = re.fullmatch(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d):\d\d", start)
    when = expected and f"expected to start at {expected[1]} {expected[2]}, the cluster's time"
    detail = "; ".join(filter(None, (next(told, reason), when)))
    return Report(state, detail, never_starts=bool(re.fullmatch(_FOR_EVER, reason)))


def granted(partition: str, limit: str, amounts: str) -> str:
    counts = (part.removeprefix("gres/") for part in amounts.split(",") if "billing" not in part)
    return f"partition={partition} time={limit} {' '.join(counts)}"


def state_from_log(log: str) -> Report | None:
    lines = re.findall(r"^(?:\[.*?\] )?(?:slurmstepd\S*: |srun: )?error: (.*)", log, re.MULTILINE)
    for sign, name in _EPITAPHS.items():
        for line in filter(re.compile(sign).search, lines):
            said = f"Slurm wrote: {line.strip('* ')}"
            return Report(STATES[name], ": ".join(filter(None, (_STORIES.get(name), said))))
    return None


def rejection(output: str, what: str) -> HostError:
    # A banner may speak of accounts or partitions too.
    errors = re.findall(r"(?m)^.*(?:sbatch|error|failure).*$", output)
    said = "\n".join(errors or [output]).lower()
    if re.search(_SILENCE, said):
        message = f"Slurm did not answer{quoted(output)}"
        return Unanswered(message, "its controller is down or busy: try again later")
    message = f"Slurm rejected {what}{quoted(output)}"
    if re.search(_SUBMIT_LIMIT, said):
        hint = "the limit on queued jobs is reached: wait for some to end, or use another --qos"
        return QueueFull(message, f"{hint} or --account")
    hints = (hint for sign, hint in _HINTS.items() if re.search(sign, said))
    return HostError(message, next(hints, _OTHERWISE))
