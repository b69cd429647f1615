"""Questions to a host about itself: before a job, and when a cluster is first added."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from packaging.version import InvalidVersion, Version

from bundle_runner.frozen import frozen
from bundler.backends.base import Backend
from bundler.backends.queue import JobQueue
from bundler.backends.registry import backend_named, detect
from bundler.backends.scheduler import NodeGroup, Task
from bundler.config.clusters import Cluster, GpuRequest, MemRequest
from bundler.config.resources import Resources
from bundler.config.units import parse_mem
from bundler.transport.base import Command, Host, Transport
from bundler.transport.connect import with_reconnect

# By the names that coreutils' `stat` has for them.
_PARALLEL_FILE_SYSTEMS = {"lustre": "Lustre", "gpfs": "GPFS", "fhgfs": "BeeGFS", "panfs": "PanFS"}
_MARK = "@survey "
_GPU_FORMS: tuple[GpuRequest, ...] = get_args(GpuRequest)
_MEM_FORMS: tuple[MemRequest, ...] = get_args(MemRequest)
_PYTHONS = r"""for p in $(compgen -c python3 | grep -E '^python3(\.[0-9]+)?$' | sort -u); do
  "$p" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; done | sort -uV"""
_NETWORK = """python3 -m pip --version >/dev/null || exit; folder=$(mktemp -d)
python3 -m pip download -q --no-deps --retries 0 --timeout 5 -d "$folder" dill \\
  && echo yes || echo no
rm -r "$folder" """


@frozen
class Survey:
    """What `cluster add` finds out about a site."""

    scheduler: str
    platform: str
    groups: list[NodeGroup]
    accounts: list[str]
    pythons: list[str]
    python_modules: list[str]
    reaches_index: bool | None  # None where there is no pip to ask.
    gpu_partition: str | None
    gpu_request: GpuRequest
    gpu_type: str | None  # Where the site takes no request without one.
    mem_request: MemRequest
    parallel_file_system: str | None  # Where venvs are kept, if that is slow with small files.


def survey(host: Host, cluster: Cluster) -> Survey:
    network = lines_of(host, cluster, _NETWORK)
    accounts_script = backend_of(host, cluster).accounts_script
    groups, queue = node_groups(host, cluster), backend_of(host, cluster).queue(host)
    accounts = lines_of(host, cluster, accounts_script) if accounts_script else []
    with_gpus = sorted((g for g in groups if g.gpus), key=lambda g: "gpu" not in g.partition)
    # A site may refuse a job that names no account, or no time.
    plain = Resources(time="5m").over(cluster.resources)
    tries = [plain, *(replace(plain, account=account) for account in accounts)]
    plain = next((each for each in tries if not queue.rejection_of(_trial(each))), plain)
    gpu_request, gpu_type = _gpu_form(queue, plain, with_gpus[0]) if with_gpus else ("gres", None)
    return Survey(
        scheduler=scheduler_of(host, cluster),
        platform=host.facts().platform,
        groups=groups,
        accounts=accounts,
        pythons=lines_of(host, cluster, _PYTHONS),
        python_modules=modules_named(host, cluster, "python"),
        reaches_index=network[-1] == "yes" if network else None,
        gpu_partition=with_gpus[0].partition if with_gpus else None,
        gpu_request=gpu_request,
        gpu_type=gpu_type,
        mem_request=_mem_form(queue, plain),
        parallel_file_system=_parallel_file_system(host, cluster),
    )


def _parallel_file_system(host: Host, cluster: Cluster) -> str | None:
    (root,) = host.resolve([cluster.root])
    script = f"stat -f -c %T {shlex.quote(root)} {shlex.quote(posixpath.dirname(root))}"
    return _PARALLEL_FILE_SYSTEMS.get(next(iter(lines_of(host, cluster, script)), ""))


def _gpu_form(queue: JobQueue, plain: Resources, group: NodeGroup) -> tuple[GpuRequest, str | None]:
    """The first way of asking for a GPU that the scheduler would accept."""
    kinds = [None, *group.gpus_by_type]
    forms: list[tuple[GpuRequest, str | None]] = [
        (form, kind) for form in _GPU_FORMS for kind in kinds
    ]
    for form, kind in forms:
        asked = replace(plain, partition=group.partition or None, gpus=1, gpu_type=kind)
        if not queue.rejection_of(replace(_trial(asked), gpu_request=form)):
            return form, kind
    return forms[0]


def _mem_form(queue: JobQueue, plain: Resources) -> MemRequest:
    trial = _trial(replace(plain, mem="100M"))
    accepted = (f for f in _MEM_FORMS if not queue.rejection_of(replace(trial, mem_request=f)))
    return next(accepted, "node")


def _trial(asked: Resources) -> Task:
    return Task("trial", "trial", "/tmp", ("true",), asked, (), (), on_every_node=False)


def scheduler_of(host: Transport, cluster: Cluster) -> str:
    return cluster.scheduler or with_reconnect(lambda: detect(host))


def backend_of(host: Transport, cluster: Cluster) -> Backend:
    return backend_named(scheduler_of(host, cluster), cluster.address)


def node_groups(host: Host, cluster: Cluster, asked: Resources | None = None) -> list[NodeGroup]:
    """The result is empty where the scheduler does not say."""
    backend = backend_of(host, cluster)
    groups = backend.queue(host).for_job(asked or cluster.resources).capacity()
    if backend.scheduler.capabilities.has_runner_queue:
        mem_mib = cluster.total_mem and parse_mem(cluster.total_mem)
        return [
            replace(g, cpus=cluster.total_cpus or g.cpus, mem_mib=mem_mib or g.mem_mib)
            for g in groups
        ]
    return groups


def modules_named(host: Transport, cluster: Cluster, name: str) -> list[str]:
    listed = lines_of(host, cluster, f"module -t avail {shlex.quote(name)} 2>&1")
    bare = (re.sub(r"\s*[(<].*", "", line) for line in listed)
    return [
        module for module in bare if re.fullmatch(rf"{re.escape(name)}/\S+", module, re.IGNORECASE)
    ]


def with_python_module(
    host: Transport, cluster: Cluster, chosen: Sequence[str], python: str
) -> Cluster:
    """Swaps the profile's Python module for one of the bundle's version, if the site has it."""
    fits = re.compile(rf"[^/]+/{re.escape(python)}(?![0-9])")
    for module in cluster.modules:
        name = module.partition("/")[0]
        is_chosen = any(other.partition("/")[0] == name for other in chosen)
        if name.lower() == "python" and not is_chosen and not fits.match(module):
            fitting = list(filter(fits.match, modules_named(host, cluster, name)))
            if fitting:
                return replace(cluster, modules=(*cluster.modules, max(fitting, key=_release)))
    return cluster


def _release(module: str) -> Version:
    try:
        return Version(module.partition("/")[2].partition("-")[0])
    except InvalidVersion:
        return Version("0")


def lines_of(host: Transport, cluster: Cluster, script: str, is_login: bool = True) -> list[str]:
    """Its output in a login shell, apart from whatever the shell itself says."""
    marked = f"( {script}\n) 2>/dev/null | sed 's/^/{_MARK}/'"
    flags = "-lc" if is_login or cluster.setup else "-c"
    output = host.run(Command(("bash", flags, "\n".join([*cluster.setup, marked])))).output
    return re.findall(rf"{_MARK}(.*\S)", output)
