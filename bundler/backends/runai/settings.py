"""The `backend` table of a Run:AI profile."""

from __future__ import annotations

from dataclasses import dataclass

from bundle_runner.errors import BundleError
from bundler.backends.kubernetes.settings import PodSettings, check_name

# For version 2 of the command line.
SUBMIT = (
    "runai training submit {name} --project {project} --image {image} --backoff-limit 0 --large-shm"
    " --cpu-core-request {cpus} --cpu-memory-request {mem} --cpu-memory-limit {mem}"
    " --gpu-devices-request {gpus} --gpu-portion-request {gpu_fraction}"
    " --node-pools {node_pool} --node-type {node_type} --existing-pvc {pvc}"
    " --auto-deletion-time-after-completion 168h {options} --command -- {command}"
)


@dataclass(frozen=True)
class RunaiSettings(PodSettings):
    project: str = ""
    node_pools: tuple[str, ...] = ()  # In order of preference.
    max_pods: int = 16  # For one map.
    arguments: tuple[str, ...] = ()  # More words for every submission.
    submit: str = SUBMIT
    describe: str = "runai training describe {name} --project {project}"
    delete: str = "runai training delete {name} --project {project}"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.project:
            raise BundleError(
                "backend.project is missing", "name one of those that `runai project list` shows"
            )
        check_name("project", self.project)
        if self.max_pods < 1:
            raise BundleError("backend.max_pods is below 1", "give 1 or more")
