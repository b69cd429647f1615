"""What Slurm's states, reasons and last words mean, by whichever way they came."""

from __future__ import annotations

import re

from bundle_runner.formats import rundir
from bundler.backends.scheduler import Report

# New states appear from release to release, and any that is not here is not final.
STATES: dict[str, rundir.State] = {
    "PENDING": "pending",
    "CONFIGURING": "pending",
    "REQUEUED": "pending",
    "REQUEUE_HOLD": "pending",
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
