"""How a job has used what it was given, on each of its nodes, and what to ask for next time."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import GpuUsage, Stacks, Usage
from bundler.config.units import counted, show_mem, show_time
from bundler.jobs.handle import JobHandle
from bundler.jobs.status import Status
from bundler.transport.base import Span, Upload
from bundler.transport.connect import with_reconnect

_IDLE_PERCENT = 1
_IDLE_AFTER_SECONDS = 30  # A shorter call may use its GPU between two looks.
_MEMORY_MARGIN, _TIME_MARGIN = 1.3, 1.5
_LEAST_SAVED_MIB, _LEAST_SAVED_SECONDS = 2048, 1800
_STACK_SECONDS = rundir.STALE_SECONDS + 25


def usage_by_node(job: JobHandle, status: Status) -> list[Usage]:
    """The first node comes first. It is empty for a job of several tasks."""
    task, resources = job.task or 0, job.record.resources
    if job.task is None and job.record.tasks > 1:
        return []
    first = job.tracker.task_status(task).usage
    has_other_nodes = (resources.nodes or 1) > 1 or resources.workers or resources.tasks
    if status.state == "pending" or (first and not has_other_nodes):
        return [first] if first else []
    found = _read_all(job, f"{rundir.USAGE}*")
    nodes = {name.removeprefix(rundir.USAGE): rundir.parse(Usage, data) for name, data in found}
    nodes |= {"0": first} if first else {}
    return [nodes[name] for name in sorted(nodes, key=lambda name: (len(name), name))]


def _read_all(job: JobHandle, pattern: str) -> list[tuple[str, bytes]]:
    folder = job.record.task_file("", job.task or 0).rstrip("/")
    files = with_reconnect(lambda: job.host.matching(folder, pattern))
    names = [file.path for file in files if not file.path.endswith(".partial")]
    spans = [Span(f"{folder}/{name}", is_awaited=True) for name in names]
    read = zip(names, with_reconnect(lambda: job.host.read(spans)), strict=True)
    return [(name, data) for name, data in read if data]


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


def stacks_of(job: JobHandle, status: Status) -> list[Stacks]:
    """Asks each node, and waits for as long as a shared disk may hide the request."""
    if status.state != "running":
        raise BundleError(f"job {job.id} is {status.state}", "--stack is for a running job")
    if job.task is None and job.record.tasks > 1:
        message = f"job {job.id} has several tasks"
        raise BundleError(message, f"name one call, as {job.record.name_of(0)}")
    if job.record.work.hold_seconds:
        raise BundleError(f"job {job.id} is a hold", "name a job that runs in it")
    name = f"{rundir.STACK_REQUEST}{job.task or 0}-{os.urandom(4).hex()}"
    request, deadline = f"{job.record.folder}/{name}", time.monotonic() + _STACK_SECONDS
    with_reconnect(lambda: job.host.put([Upload.of(request, b"")]))
    while True:
        time.sleep(0.5)
        answers, expected = _read_all(job, f"{name}.*"), len(usage_by_node(job, status)) or 1
        if len(answers) >= expected or time.monotonic() > deadline or job.look().has_ended:
            break
    files = [job.record.task_file(each, job.task or 0) for each, _ in answers]
    with_reconnect(lambda: job.host.remove([request, *files]))
    if not answers:
        hint = "it may have ended, be still making its venv, or be from an earlier release's bundle"
        raise HostError(f"job {job.id} did not say where it is", hint)
    return sorted((rundir.parse(Stacks, data) for _, data in answers), key=lambda each: each.node)
