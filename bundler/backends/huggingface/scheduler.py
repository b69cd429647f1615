"""Hugging Face Jobs. A job's container runs what a host would, between two copies of its files."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import rundir
from bundle_runner.frozen import frozen
from bundler.backends.batch.host import HostScheduler
from bundler.backends.rented import in_turns
from bundler.backends.scheduler import (
    Plan,
    Report,
    Scheduler,
    Task,
)
from bundler.config.resources import Resources
from bundler.config.units import counted, show_mem, show_time
from bundler.transport.base import Command

ROOT = "/tmp/bundle"  # On the container's own disk. Its layout is the bucket's.
MOUNT = "/mnt/bundle-bucket"
SYNC_SCRIPT = "bucket_sync.py"
IMAGE = "ghcr.io/astral-sh/uv:python3.12-bookworm"  # Its uv fetches any other Python.
NO_FLAVOR = "<FLAVOR>"  # Until the service has been asked.
MARKER_LABEL, JOB_LABEL = "bundle-submission", "bundle-job"

_COPYING_SECONDS = 900  # The service's limit must not end a job that is saving its files.
_STATES: dict[str, rundir.State] = {
    "SCHEDULING": "pending",
    "RUNNING": "running",
    "COMPLETED": "succeeded",
    "CANCELED": "cancelled",
    "DELETED": "cancelled",
    "ERROR": "failed",
}


@frozen
class Flavor:
    name: str
    cpus: int
    mem_mib: int
    gpus: int
    gpu_model: str
    dollars: float  # An hour.

    def holds(self, asked: Resources) -> bool:
        wanted = (asked.cpus, asked.mem_mib, asked.gpus)
        has = (self.cpus, self.mem_mib, self.gpus)
        return all((amount or 0) <= most for amount, most in zip(wanted, has, strict=True))

    def __str__(self) -> str:
        gpus = f", {self.gpus} x {self.gpu_model}" if self.gpus else ""
        return f"{self.name} ({counted(self.cpus, 'CPU')}, {show_mem(self.mem_mib)}{gpus})"


def choose_flavor(offered: Sequence[Flavor], name: str | None, asked: Resources) -> Flavor:
    names = [flavor.name for flavor in offered]
    if name and name not in names:
        hint = suggest(name, names, f"set `flavor` to one of {', '.join(names)}")
        raise BundleError(f"Hugging Face has no flavor {name!r}", hint)
    allowed = [flavor for flavor in offered if name in (None, flavor.name)]
    if fitting := [flavor for flavor in allowed if flavor.holds(asked)]:
        return min(fitting, key=lambda flavor: flavor.dollars)
    listed = "".join(f"\n  {flavor}" for flavor in allowed)
    hint = "ask for less, or ship with another `flavor`" if name else "ask for less"
    raise BundleError(f"the job's --cpus, --mem and --gpus fit none of{listed}", hint)


def describe_wait(chosen: Flavor, is_free: Mapping[Flavor, bool], asked: Resources) -> str:
    """Another flavor is only named, since it may cost many times as much."""
    if is_free[chosen]:
        return ""
    said = " None is free at present, so the job will wait."
    if others := [flavor for flavor in is_free if is_free[flavor] and flavor.holds(asked)]:
        other = min(others, key=lambda flavor: flavor.dollars)
        said += f' With flavor = "{other.name}", at ${other.dollars:.2f} an hour, it need not.'
    return said


class HuggingFace(Scheduler):
    capabilities = replace(
        HostScheduler.capabilities,
        title="Hugging Face Jobs",
        refuses=HostScheduler.capabilities.refuses
        | {"after", "executor", "shell", "dashboard", "mounts", "workdir", "modules"},
        advisory=frozenset(),
        has_runner_queue=False,
        tested_against="The real `huggingface_hub`, with a stand-in server that runs the jobs "
        "and mounts a folder as their bucket",
        prepares=False,
        applies_image=True,
        is_rented=True,
    )

    def __init__(self, flavor: Flavor | None = None, seconds: int = 0) -> None:
        """`seconds` limits a job that has no `--time`."""
        self._flavor, self._seconds = flavor, seconds

    def plan(self, task: Task) -> Plan:
        run = self.run_arguments(task)
        flags = (f"--flavor={run['flavor']}", f"--timeout={run['timeout']}")
        shown = ("hf", "jobs", "run", *flags, run["image"], *run["command"])
        return Plan(HostScheduler().plan(self._in_turns(task)).script, Command(shown))

    def run_arguments(self, task: Task) -> dict[str, Any]:
        """For `HfApi.run_job`."""
        asked, flavor = task.resources, self._flavor
        if flavor:  # A retry may ask for more than the first submission agreed to pay for.
            choose_flavor([flavor], flavor.name, asked)
        task = self._in_turns(task)
        start = HostScheduler().plan(task).submit.argv[-1]
        turns = -(-task.elements // (task.throttle or 1)) * ((asked.retries or 0) + 1)
        sync = f"{task.folder}/{SYNC_SCRIPT}".replace(ROOT, MOUNT, 1)
        return {
            "image": (asked.image or IMAGE).removeprefix("docker://"),
            "command": [task.runner[0], sync, MOUNT, ROOT, task.folder, start],
            "flavor": flavor.name if flavor else NO_FLAVOR,
            "timeout": asked.seconds * turns + _COPYING_SECONDS if asked.seconds else self._seconds,
            "name": re.sub(r"[^A-Za-z0-9_-]", "-", asked.name or task.entry)[:60],
            "labels": {MARKER_LABEL: task.marker, JOB_LABEL: task.id},
        }

    def describe_terms(self, asked: Resources, namespace: str) -> str:
        assert self._flavor
        limit = f"--time {asked.time}" if asked.time else show_time(self._seconds)
        return (
            f"{self._flavor} costs {namespace} ${self._flavor.dollars:.2f} an hour, "
            f"until the job ends or reaches {limit}."
        )

    def report(self, stage: str, message: str, url: str) -> Report:
        state = _STATES.get(stage, "unknown")
        if state == "failed" and re.search(r"OOM|(?i:out of memory)", message):
            state = "out_of_memory"
        elif state == "failed" and re.search(r"(?i)\bjob time(d )?out", message):
            state = "timeout"
        if state == "unknown":
            message = f"Hugging Face has it as {stage}"
        is_granted = state == "running" and self._flavor
        return Report(state, message or url, str(self._flavor) if is_granted else "")

    def _in_turns(self, task: Task) -> Task:
        flavor = self._flavor
        return in_turns(task, bool(flavor and flavor.gpus), flavor.cpus if flavor else 1)
