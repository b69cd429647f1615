"""A job's state and its usage, as text and as JSON."""

from __future__ import annotations

import math
import textwrap
import time
from collections.abc import Mapping, Sequence

from bundle_runner.formats.rundir import GpuUsage, Usage
from bundler.cli import console
from bundler.config.units import counted, printable, show_mem, show_time
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record, origin_of
from bundler.jobs.outputs import MOST_LISTED
from bundler.jobs.results import with_fix
from bundler.jobs.status import Status, job_error

_IDLE_PERCENT = 1
_IDLE_AFTER_SECONDS = 30  # A shorter call may use its GPU between two looks.
_MEMORY_MARGIN, _TIME_MARGIN = 1.3, 1.5
_LEAST_SAVED_MIB, _LEAST_SAVED_SECONDS = 2048, 1800


def describe_phases(status: Status) -> str:
    phases = [phase for phase in ("setup", "ray", "call") if phase in status.seconds]
    return ", ".join(f"{phase} {status.seconds[phase]:.1f} s" for phase in phases)


def describe_failed_calls(job: JobHandle) -> list[str]:
    calls = job.record.work.calls
    if job.call is not None or not calls:
        return []
    statuses = ((call, job.tracker.call_status(call)) for call in range(calls.count or 0))
    failed = [(call, s) for call, s in statuses if s.has_ended and s.state != "succeeded"]
    errors = (job_error(job.record.name_of(call), status) for call, status in failed[:MOST_LISTED])
    lines = [printable(error.message.partition("\n")[0]) for error in errors]
    if len(failed) > MOST_LISTED:
        lines.append(f"and {len(failed) - MOST_LISTED:,} more")
    return lines


def report_job(
    job: JobHandle, status: Status, as_json: bool, text: str | None, **more_fields: object
) -> None:
    if as_json:
        console.answer_json(job_document(job, status) | more_fields)
    elif text is not None:
        console.answer(text)


def written_metrics(job: JobHandle, patterns: Sequence[str] = ()) -> dict[str, object]:
    """What its `--metrics` hold now. It warns of a file that cannot be read."""
    if not (patterns or job.record.resources.metrics):
        return {}
    from bundler.jobs.metrics import latest_values

    return latest_values(job, patterns)


def describe_metrics(values: Mapping[str, object]) -> list[str]:
    from bundler.sweeps.tables import brief

    return textwrap.wrap(
        ", ".join(f"{k}={brief(v)}" for k, v in values.items()),
        88,
        break_long_words=False,
        break_on_hyphens=False,
    )


def job_document(job: JobHandle, status: Status, patterns: Sequence[str] = ()) -> dict[str, object]:
    from bundler.jobs.facts import facts_of
    from bundler.sweeps.tables import for_json

    document = job_fields(job.record, status, job.call) | {"job": job.id, "entry": job.entry}
    if job.record.work.homes and job.call is not None:
        document["name"] = job.name
    document |= facts_of(job, status)
    document["metrics"] = for_json(
        written_metrics(job, patterns) if status.state != "pending" else {}
    )
    if status.state == "succeeded":
        document["result"] = job.view().value_or_text
    elif status.has_ended:
        if job.call is not None or not job.record.work.calls:
            status = with_fix(job.host, job.record, job.task or 0, status)
        error, failure = console.error_fields(job_error(job.id, status)), status.failure
        if failure and failure.kind == "exception":
            error |= {
                "type": failure.type,
                "message": failure.message,
                "traceback": failure.traceback,
            }
        document["error"] = error
    elif (left := seconds_left(job, status)) is not None:
        document["seconds_left"] = left
    return document


def seconds_left(job: JobHandle, status: Status) -> int | None:
    started = job.tracker.traces_of(job.task or 0).started
    if status.state != "running" or not (started and started.stops_at):
        return None
    return max(int(started.stops_at - time.time()), 0)


def job_fields(record: Record, status: Status, call: int | None = None) -> dict[str, object]:
    return {
        "job": record.id,
        "state": status.state,
        "detail": status.detail,
        **origin_of(record, call),
        "scheduler_id": record.ticket,
        "folder": record.folder,
        "seconds": status.seconds,
        "usage": status.usage,
    }


def describe_nodes(nodes: Sequence[Usage], status: Status) -> list[str]:
    """A line for each node, and one for each of its GPUs."""
    lines, is_running = [], status.state == "running"
    for usage in nodes:
        if seconds := usage.seconds or sum(status.seconds.values()):
            prefix = f"{usage.node}: " if nodes[1:] else ""
            memory = _amount(usage.peak_mib, usage.mem_mib) + " of memory at most"
            memory += f" ({show_mem(usage.now_mib)} now)" if is_running else ""
            cpus = f" of {counted(usage.cpus, 'CPU')}" if usage.cpus else " CPUs"
            lines.append(
                f"{prefix}{memory}, and {usage.cpu_seconds / seconds:.1f}{cpus} on average"
            )
            lines += (f"{prefix}{_describe_gpu(gpu, is_running)}" for gpu in usage.gpus)
    return lines


def _describe_gpu(gpu: GpuUsage, is_running: bool) -> str:
    memory = f"{_amount(gpu.peak_mib, gpu.total_mib)} at most"
    memory += f" ({show_mem(gpu.now_mib)} now)" if is_running else ""
    if gpu.mean_percent is None:
        return f"GPU {gpu.index} ({gpu.name}): {memory}"
    now = f" ({gpu.now_percent}% now)" if is_running else ""
    return f"GPU {gpu.index} ({gpu.name}): {gpu.mean_percent:.0f}% busy on average{now}, {memory}"


def _amount(used: int, given: int | None) -> str:
    return show_mem(used) + (f" of {show_mem(given)}" if given else "")


def advice(job: JobHandle, status: Status, nodes: Sequence[Usage]) -> str:
    """One line for a job that has succeeded, or none."""
    work, resources = job.record.work, job.record.resources
    if status.state != "succeeded" or work.calls or work.terminal or work.hold_seconds or not nodes:
        return ""
    gpus = [gpu for usage in nodes for gpu in usage.gpus if gpu.mean_percent is not None]
    idle = [gpu for gpu in gpus if (gpu.mean_percent or 0) < _IDLE_PERCENT]
    if idle and status.seconds.get("call", 0) >= _IDLE_AFTER_SECONDS:
        if len(idle) < len(gpus):
            return f"{len(idle)} of its {len(gpus)} GPUs sat idle: ask for fewer, or use --per gpu"
        subject = "its GPUs" if gpus[1:] else "its GPU"
        return f"{subject} sat idle: check that the code uses it, or leave out --gpus"
    # What a job in a hold asks for, or one on this machine, does not decide when it starts.
    started = job.tracker.traces_of(0).started
    if resources.on or job.record.address.name == "local" or not started or started.attempt:
        return ""
    flags = []
    has_all_nodes = len(nodes) >= (resources.nodes or 1) + (resources.workers or 0)
    given, peak = nodes[-1].mem_mib or 0, max(usage.peak_mib for usage in nodes)
    enough = math.ceil(peak * _MEMORY_MARGIN / 1024) * 1024
    if has_all_nodes and enough <= min(given / 2, given - _LEAST_SAVED_MIB):
        flags.append(f"--mem {show_mem(enough)}")
    limit = nodes[0].limit_seconds or 0
    enough = math.ceil((sum(status.seconds.values()) * _TIME_MARGIN + 300) / 300) * 300
    if enough <= min(limit / 2, limit - _LEAST_SAVED_SECONDS):
        flags.append(f"--time {show_time(enough)}")
    return f"{' '.join(flags)} would have done, and may start sooner" if flags else ""
