"""Cluster profiles: the project's settings over the user's, over the built-in presets."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any, Literal

from bundle_runner.errors import BundleError, suggest
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundle_runner.venvs.indexes import without_credentials
from bundler.config import files
from bundler.config.files import read_toml
from bundler.config.machine import parse_platform
from bundler.config.project import (
    JOB_DEFAULTS,
    Content,
    Project,
    check_keys,
    checked_format,
    read_table,
)
from bundler.config.resources import Resources, read_resources, with_gpus_read
from bundler.config.units import parse_mem

PRESETS: dict[str, dict[str, object]] = {
    # The University of Lausanne's cluster, behind its VPN.
    "curnagl": {
        "host": "curnagl.dcsr.unil.ch",
        "scheduler": "slurm",
        "platform": "linux-x86_64",
        "partition_platforms": {"gpu-gh": "linux-aarch64"},
        "modules": ["gcc/13.2.0", "python/3.12.1"],
        "gpu_modules": ["cuda/12.6.2", "cudnn/9.2.0.82-12"],
        "cpu_partition": "cpu",
        "gpu_partition": "gpu",
        "gpu_options": {"gres-flags": "enforce-binding"},
    },
    # ISIPOL09, a server with two GPUs at the same university. Some of its users run slurmray.
    "desi": {
        "host": "130.223.73.209",
        "scheduler": "host",
        "platform": "linux-x86_64",
        "total_cpus": 24,
        "total_mem": "120G",
        "slurmray_ledger": "/tmp/slurmray_desi_resources.json",
    },
}
LOCAL = "local"
# How a Slurm site wants GPUs and memory to be asked for.
GpuRequest = Literal["gres", "gpus-per-node", "none"]
MemRequest = Literal["node", "cpu", "none"]
# "new": only the project defines the profile. "changed": it overrides the user's host, port or
# SSH config.
ProjectRoute = Literal["new", "changed"]
_NO_HOST = "unset"
_DESTINATION = regex(r"(?:(\w[^\s]*)@)?(\w[\w.-]*|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?")


def local_preset() -> dict[str, object]:
    """This machine, or the Slurm allocation that this process is inside."""
    preset: dict[str, object] = {"scheduler": "host", "root": str(files.local_root())}
    if os.environ.get("BUNDLE_HOME"):
        preset["queue"] = str(files.local_root() / "queue")
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if os.environ.get("SLURM_JOB_ID") and nodes.isdigit() and shutil.which("srun"):
        preset |= {"scheduler": "allocation", "resources": {"nodes": int(nodes)}}
    return preset


@frozen
class Address:
    """All that connecting takes. It holds no secret, and is stored with each job."""

    name: str
    host: str
    user: str | None = None
    port: int | None = None
    ssh_config: str | None = None
    ssh: Literal["paramiko", "openssh"] = "paramiko"
    scheduler: str | None = None
    key_file: str | None = None
    backend: str = "{}"  # The profile's table of that name, as JSON.
    is_host_written: bool = field(default=False, compare=False)  # Even if it equals the name.
    project_route: ProjectRoute | None = field(default=None, compare=False)

    @property
    def names_host(self) -> bool:
        """A profile with no `host` has its own name there."""
        return self.host not in (self.name, _NO_HOST)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.backend))

    def with_settings(self, settings: Mapping[str, object]) -> Address:
        return replace(self, backend=overlaid(self.backend, settings))


@frozen
class Cluster:
    """A profile, with every layer of settings applied."""

    name: str
    host: str
    user: str | None = None
    port: int | None = None
    ssh_config: str | None = None
    ssh: Literal["paramiko", "openssh"] = "paramiko"
    key_file: str | None = None
    scheduler: str | None = None  # None is detected.
    backend: str = "{}"
    platform: str | None = None
    # The partitions whose platform differs from `platform`.
    partition_platforms: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    root: str = "~/.bundle"
    runs_root: str | None = None
    setup: tuple[str, ...] = ()
    teardown: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    gpu_modules: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    index_url: str | None = None
    install: Literal["auto", "login", "job", "upload"] = "auto"
    preflight: bool = True
    retention_days: int = 7  # 0 turns it off.
    max_jobs: int | None = None  # For one map, where the scheduler does not tell its limit.
    binds: tuple[str, ...] = ()  # More of the host's folders, for an image to see.
    # These four are for a host with no scheduler.
    queue: str = "/tmp/bundle-queue"
    total_cpus: int | None = None
    total_mem: str | None = None
    slurmray_ledger: str | None = None
    cpu_partition: str | None = None
    gpu_partition: str | None = None
    gpu_options: dict[str, str] = field(default_factory=dict)
    gpu_build: str | None = None
    resources: Resources = field(default_factory=Resources)
    gpu_request: GpuRequest = "gres"
    mem_request: MemRequest = "node"
    stage_env: str | None = None  # A folder on each node's own disk. `true` is read as /tmp.
    is_host_written: bool = False  # Not a setting: some layer has given `host`.
    project_route: ProjectRoute | None = None  # `find_cluster` sets this. It is not a setting.

    def __post_init__(self) -> None:
        if not _DESTINATION.fullmatch(self.host):
            raise BundleError(f"{self.host!r} is not a host", "write it as [user@]host[:port]")
        for url in filter(None, (self.index_url, *self.find_links)):
            if without_credentials(url) != url:
                message = "index_url or find_links holds credentials"
                raise BundleError(message, "put them in ~/.netrc on the host")
        if self.retention_days < 0:
            raise BundleError("retention_days is below 0", "0 turns retention off")
        if self.total_cpus is not None and self.total_cpus < 1:
            raise BundleError("total_cpus is below 1", "leave it out to offer them all")
        if self.max_jobs is not None and self.max_jobs < 1:
            raise BundleError("max_jobs is below 1", "leave it out to ask the scheduler")
        if self.stage_env is not None and not re.fullmatch(r"(/[\w.+-]+)+/?", self.stage_env):
            hint = "write true for /tmp, or a path that is the same on every node and in every job"
            raise BundleError(f"stage_env is {self.stage_env!r}, which is no plain path", hint)
        Content(gpu_build=self.gpu_build)
        if self.total_mem:
            parse_mem(self.total_mem)
        for platform in filter(None, (self.platform, *self.partition_platforms.values())):
            parse_platform(platform)

    @property
    def is_here(self) -> bool:
        return self.host == LOCAL

    @property
    def address(self) -> Address:
        user, host, port = _DESTINATION.findall(self.host)[0]
        files = (self.ssh_config, self.key_file)
        config, key = (file and os.path.abspath(os.path.expanduser(file)) for file in files)
        port = int(port) if port else self.port
        way = (config, self.ssh, self.scheduler, key, self.backend, self.is_host_written)
        return Address(
            self.name, host.strip("[]"), user or self.user, port, *way, self.project_route
        )

    def platform_for(self, asked: Resources) -> str | None:
        """The compute nodes' platform, if the profile names it."""
        platform = self.partition_platforms.get(self.complete(asked).partition or "", self.platform)
        return parse_platform(platform) if platform else None

    def complete(self, asked: Resources) -> Resources:
        """`asked`, with this cluster's defaults and modules."""
        wanted = with_gpus_read(asked.over(self.resources))
        partition = self.gpu_partition if wanted.gpus else self.cpu_partition
        modules = (*self.modules, *(self.gpu_modules if wanted.gpus else ()), *wanted.modules)
        # A later module replaces an earlier one of its name, in that one's place in the order.
        # One with a `=` only replaces a module that a job script loads.
        by_name = {module.partition("/")[0]: module for module in modules if "=" not in module}
        defaults = Resources(partition=partition, options=self.gpu_options if wanted.gpus else {})
        return replace(wanted.over(defaults), modules=tuple(by_name.values()))


def known_clusters(project: Project) -> list[str]:
    return sorted({name for _, tables in _layers(project) for name in tables})


def find_cluster(name: str | None, project: Project) -> Cluster:
    cluster = _profile_named(name, project)
    if not (own := {key: value for key, value in project.settings.items() if key in JOB_DEFAULTS}):
        return cluster
    defaults = read_resources(own, project.settings_origin)
    return replace(cluster, resources=defaults.over(cluster.resources))


def _profile_named(name: str | None, project: Project) -> Cluster:
    name, known = name or default_cluster(project), known_clusters(project)
    if not name:
        hint = f"add --cluster NAME: {', '.join(known)}, or [user@]host[:port]"
        raise BundleError("no cluster is named", hint)
    name = next((other for other in known if other.lower() == name.lower()), name)
    if name not in known:
        if not _DESTINATION.fullmatch(name):
            hint = suggest(name, known, f"give {', '.join(known)} or [user@]host[:port]")
            raise BundleError(f"{name!r} is neither a cluster nor a host", hint)
        return Cluster(name, name)
    cluster = Cluster(name, name if _DESTINATION.fullmatch(name) else _NO_HOST)
    *user_layers, (project_file, project_tables) = _layers(project)
    user_tables = [(origin, tables[name]) for origin, tables in user_layers if name in tables]
    for origin, table in user_tables:
        cluster = _overlay(cluster, table, origin)
    if name not in project_tables:
        return cluster
    in_project = _overlay(cluster, project_tables[name], project_file)
    if not user_tables:
        return replace(in_project, project_route="new")
    is_changed = _route_of(in_project) != _route_of(cluster)
    return replace(in_project, project_route="changed" if is_changed else None)


def _route_of(cluster: Cluster) -> tuple[object, ...]:
    return cluster.address.host, cluster.address.port, cluster.ssh_config


def _overlay(cluster: Cluster, table: object, origin: str) -> Cluster:
    where = f"clusters.{cluster.name}"
    if not isinstance(table, dict) or not isinstance(table.get("resources", {}), dict):
        raise BundleError(f"{origin}: {where} and its resources must be tables", f"write [{where}]")
    if "password" in table:
        variable = f"{variable_prefix(cluster.name)}_PASSWORD"
        raise BundleError(f"{origin}: {where} holds a password", f"set {variable} in .env instead")
    if misplaced := table.keys() & vars(Resources()).keys() - vars(cluster).keys():
        key = min(misplaced)
        raise BundleError(
            f"{origin}: {where}.{key} is a resource", f"move it under [{where}.resources]"
        )
    resources = read_resources(table.get("resources", {}), origin, f"{where}.resources")
    given = {key: value for key, value in table.items() if key not in ("resources", "name")}
    if not isinstance(given.setdefault("backend", {}), dict):
        raise BundleError(f"{origin}: {where}.backend must be a table", f"write [{where}.backend]")
    given["backend"] = overlaid(cluster.backend, given["backend"])
    if isinstance(given.get("stage_env"), bool):
        given["stage_env"] = "/tmp" if given["stage_env"] else None
    given["is_host_written"] = cluster.is_host_written or "host" in table
    merged = read_table(Cluster, {**vars(cluster), "resources": {}, **given}, origin, where)
    return replace(merged, resources=resources.over(cluster.resources))


def overlaid(backend: str, settings: Mapping[str, object]) -> str:
    return json.dumps({**json.loads(backend), **settings}, sort_keys=True, default=str)


def variable_prefix(cluster_name: str) -> str:
    return re.sub(r"\W", "_", cluster_name.rpartition("@")[2]).upper()


def default_cluster(project: Project) -> str | None:
    chosen = project.variables.get("BUNDLE_CLUSTER") or project.settings.get("cluster")
    return chosen or _user_settings().get("cluster")


def _layers(project: Project) -> list[tuple[str, dict[str, Any]]]:
    layers = [
        ("the presets", {LOCAL: {"host": LOCAL, **local_preset()}, **PRESETS}),
        (str(files.config_file()), _user_settings().get("clusters", {})),
        (project.settings_origin, project.settings.get("clusters", {})),
    ]
    for origin, tables in layers:
        if not isinstance(tables, dict):
            raise BundleError(f"{origin}: clusters must be a table", "write [clusters.NAME]")
    return [(origin, {k.lower(): v for k, v in tables.items()}) for origin, tables in layers]


def _user_settings() -> dict[str, Any]:
    file = files.config_file()
    if os.environ.get("BUNDLE_CONFIG") and not file.exists():
        raise BundleError(
            f"BUNDLE_CONFIG names {file}, which does not exist", "make it, or unset that"
        )
    settings = checked_format(read_toml(file), str(file))
    check_keys(settings, ["cluster", "clusters", "format"], str(file))
    return settings
