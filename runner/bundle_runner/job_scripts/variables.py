"""The scheduler's variables, as a script would find them if it had been submitted by hand."""

from __future__ import annotations

import os
from contextlib import suppress

from bundle_runner.formats import rundir
from bundle_runner.run import Run
from bundle_runner.system.shared_files import is_listed

# For each scheduler and each fact, the variables that hold it.
_NAMES = {
    "slurm": {
        "job": "SLURM_JOB_ID SLURM_JOBID",
        "host": "SLURM_JOB_NODELIST SLURM_NODELIST SLURMD_NODENAME",
        "rank": "SLURM_PROCID SLURM_LOCALID SLURM_NODEID",
        "nodes": "SLURM_JOB_NUM_NODES SLURM_NNODES",
        "name": "SLURM_JOB_NAME",
        "tasks": "SLURM_NTASKS SLURM_NPROCS",
        "tasks_per_node": "SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE",
        "cpus_per_task": "SLURM_CPUS_PER_TASK",
        "cpus": "SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE",
        "gpus": "SLURM_GPUS_ON_NODE",
        "mem": "SLURM_MEM_PER_NODE",
        "mem_per_cpu": "SLURM_MEM_PER_CPU",
        "folder": "SLURM_SUBMIT_DIR",
    },
    "lsf": {
        "array_job": "LSB_JOBID",
        "name": "LSB_JOBNAME",
        "cpus": "LSB_DJOB_NUMPROC",
        "folder": "LS_SUBCWD",
        "index": "LSB_JOBINDEX",
        "last": "LSB_JOBINDEX_END",
        "step": "LSB_JOBINDEX_STEP",
    },
    "sge": {
        "array_job": "JOB_ID",
        "name": "JOB_NAME",
        "cpus": "NSLOTS",
        "folder": "SGE_O_WORKDIR",
        "index": "SGE_TASK_ID",
        "first": "SGE_TASK_FIRST",
        "last": "SGE_TASK_LAST",
        "step": "SGE_TASK_STEPSIZE",
    },
}
_OF_ARRAYS = {
    "array_job": "SLURM_ARRAY_JOB_ID",
    "index": "SLURM_ARRAY_TASK_ID",
    "first": "SLURM_ARRAY_TASK_MIN",
    "last": "SLURM_ARRAY_TASK_MAX",
    "step": "SLURM_ARRAY_TASK_STEP",
    "count": "SLURM_ARRAY_TASK_COUNT",
}
_JOB_IDS = {"slurm": "SLURM_JOB_ID", "lsf": "LSB_JOBID", "sge": "JOB_ID"}
# An allocation that the job only shares knows these of itself better than the header does.
_OF_THE_ALLOCATION = ("job", "host", "rank", "cpus", "gpus", "mem", "mem_per_cpu")

Facts = dict[str, str]


def facts_of(run: Run, call: int) -> Facts:
    spec = run.spec
    real_id = os.environ.get(_JOB_IDS.get(spec.scheduler or "", ""))
    # Scripts count on a number, which differs from task to task.
    job = real_id if real_id and spec.scheduler == "slurm" else str(_number_of(run) + call)
    facts = {"job": job, "array_job": real_id or job, "folder": str(run.cwd), **spec.shape}
    facts |= {"host": "localhost", "rank": "0"}
    if not spec.array:
        return facts
    index, array = (
        rundir.parse_array(spec.array).indices[call],
        rundir.parse_array(spec.whole_array or spec.array),
    )
    numbers = {"index": index, "first": array.indices[0], "last": array.indices[-1]}
    numbers |= {"step": array.step, "count": len(array.indices)}
    shared = os.environ.get("SLURM_ARRAY_JOB_ID") if spec.scheduler == "slurm" else None
    facts["array_job"] = _first_given(run, shared or real_id or str(_number_of(run)))
    return facts | {fact: str(number) for fact, number in numbers.items()}


def scheduler_variables(run: Run, facts: Facts) -> dict[str, str]:
    spec = run.spec
    names = dict(_NAMES.get(spec.script.scheduler or "", {}))
    if spec.scheduler == spec.script.scheduler:
        is_own_job = bool(spec.variables.ticket)
        for fact in (*_OF_THE_ALLOCATION, *(spec.shape.keys() - {"name"} if is_own_job else ())):
            names.pop(fact, None)
        if spec.scheduler == "slurm" and not is_own_job:  # `srun` would take the allocation's.
            facts = {"cpus_per_task": "1", **facts}
            facts["tres"], names["tres"] = f"cpu={facts['cpus_per_task']}", "SLURM_TRES_PER_TASK"
    tables = (names, _OF_ARRAYS if spec.array else {})
    return {
        name: facts[fact]
        for table in tables
        for fact in table.keys() & facts.keys()
        for name in table[fact].split()
    }


def _number_of(run: Run) -> int:
    return int.from_bytes(run.spec.id.encode(), "big") % 89_999_989 + 10_000_000


def _first_given(run: Run, array_id: str) -> str:
    """An array may be split into several submissions, or retried, and keeps its first id."""
    link = run.folder / rundir.ARRAY_ID
    with suppress(FileExistsError):
        link.symlink_to(array_id)
    is_listed(link)  # Listing the folder makes NFS forget that the link was missing.
    return os.readlink(link)
