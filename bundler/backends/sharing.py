"""How the tasks of a map share the one machine that was rented for their job."""

from __future__ import annotations

from dataclasses import replace

from bundler.backends.scheduler import Task


def in_turns(task: Task, has_gpus: bool, cpus: int | None = None) -> Task:
    """A machine that was chosen to fit one task has no room for a second."""
    asked = task.resources
    fills_it = has_gpus or asked.cpus or asked.mem or task.on_every_node
    return replace(task, throttle=task.throttle or (1 if fills_it else cpus))
