"""The clusters that the peers describe in code, laid over the user's own profiles."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bundler.config.clusters import LOCAL, Cluster, default_cluster, find_cluster, overlaid
from bundler.config.project import Project


def profile(name: str, **changes: Any) -> Cluster:
    given = {key: value for key, value in changes.items() if value is not None}
    return replace(find_cluster(name, Project.around()), **given)


def configured() -> Cluster | None:
    name = default_cluster(Project.around())
    return profile(name) if name else None


def slurm_here() -> Cluster | None:
    if not shutil.which("sbatch"):
        return None
    here = profile(LOCAL, scheduler="slurm")
    return replace(here, resources=replace(here.resources, nodes=None))


def service(scheduler: str, settings: Mapping[str, object]) -> Cluster:
    """If the default cluster is of that kind, its other settings still hold."""
    base = configured()
    if base is None or base.scheduler != scheduler:
        base = profile(scheduler, scheduler=scheduler)
    given = {key: value for key, value in settings.items() if value not in (None, "")}
    return replace(base, backend=overlaid(base.backend, given))
