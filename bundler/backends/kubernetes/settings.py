"""The `backend` table of a Kubernetes profile."""

from __future__ import annotations

import posixpath
import re
from dataclasses import field
from typing import Literal

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.config.units import parse_mem, parse_time

_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
TOLERATION = regex(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")


def check_name(key: str, name: str | None) -> None:
    if name is not None and not re.fullmatch(_NAME, name):
        raise BundleError(
            f"backend.{key} is {name!r}, which Kubernetes does not take for a name",
            "use lower-case letters, digits and hyphens",
        )


@frozen
class PodSettings:
    """What every back end that runs pods is told."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    image: str = "python:3.12-slim"
    volume: str = "bundle"  # The claim that holds code, venvs and runs.
    mount: str = "/bundle"
    volumes: dict[str, str] = field(default_factory=dict)  # More claims, and where each is mounted.
    start_within: str = "10m"  # For the pod through which files move.

    def __post_init__(self) -> None:
        check_name("namespace", self.namespace)
        check_name("volume", self.volume)
        for claim in self.volumes:
            check_name("volumes", claim)
        if self.volume in self.volumes:
            message = f"backend.volumes names {self.volume}, which is already at {self.mount}"
            raise BundleError(message, "remove it there, and set `mount` to move it")
        for path in self.claims.values():
            if not path.startswith("/") or path == "/" or path != posixpath.normpath(path):
                raise BundleError(
                    f"backend mounts a volume at {path!r}", "give a plain full path, such as /data"
                )
        parse_time(self.start_within, "backend.start_within")

    @property
    def claims(self) -> dict[str, str]:
        return {self.volume: self.mount, **self.volumes}


@frozen
class NewCluster:
    """A cluster that the provider's own tool makes."""

    provider: Literal["aws", "gcp", "azure"]
    region: str
    name: str = "bundle"
    node_count: int = 1
    node_type: str | None = None
    version: str | None = None
    project: str | None = None  # Google's.
    resource_group: str | None = None  # Azure's.
    keep: bool = False  # Otherwise each job has a cluster of its own, which goes when it ends.
    arguments: tuple[str, ...] = ()  # More words for the command that makes it.
    manifests: tuple[str, ...] = ()  # Files to apply once it is up.

    def __post_init__(self) -> None:
        # Google takes 40 characters, and a job's id is added.
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,29}[a-z0-9])?", self.name):
            raise BundleError(
                f"backend.create.name {self.name!r} is not one that every provider takes",
                "use up to 31 lower-case letters, digits and hyphens, and start with a letter",
            )
        if self.node_count < 1:
            raise BundleError("backend.create.node_count is below 1", "give 1 or more")
        for key, provider in (("project", "gcp"), ("resource_group", "azure")):
            if getattr(self, key) and self.provider != provider:
                message = f"backend.create.{key} is for {provider}, not {self.provider}"
                raise BundleError(message, "remove it")
        if self.provider == "azure" and not self.resource_group:
            raise BundleError(
                "backend.create.resource_group is missing, and Azure needs one",
                "name one of those that `az group list` shows",
            )


@frozen
class KubernetesSettings(PodSettings):
    storage_class: str | None = None  # With it, the claim is made if it is missing.
    volume_size: str = "100G"
    gpu_resource: str = "nvidia.com/gpu"
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[str, ...] = ()  # As `kubectl taint` spells a taint.
    labels: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()  # Secrets of the namespace, whose keys become variables.
    pull_secrets: tuple[str, ...] = ()
    service_account: str | None = None
    run_as_user: int | None = None
    create: NewCluster | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_mem(self.volume_size, "backend.volume_size")
        for key in ("secrets", "pull_secrets"):
            for name in getattr(self, key):
                check_name(key, name)
        for taint in self.tolerations:
            if not TOLERATION.fullmatch(taint):
                message = f"backend.tolerations holds {taint!r}, which is no taint"
                raise BundleError(message, "write KEY, KEY=VALUE or KEY=VALUE:NoSchedule")
        create = self.create
        if create and create.provider == "aws" and create.node_count > 1 and not self.storage_class:
            raise BundleError(
                "several nodes must share a volume, and eksctl makes none",
                "set node_count = 1; or put a class for your EFS in backend.create.manifests, "
                "and name it as backend.storage_class",
            )

    @property
    def uses_node_disk(self) -> bool:
        """A new cluster of one node needs no storage service."""
        return bool(self.create and self.create.node_count == 1 and not self.storage_class)

    @property
    def has_cluster_per_job(self) -> bool:
        return bool(self.create and not self.create.keep)
