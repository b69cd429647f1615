"""Questions to a host about itself: before a job, and when a cluster is first added."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from bundler.backends.base import Backend
from bundler.backends.registry import backend_named, detect
from bundler.backends.scheduler import NodeGroup
from bundler.config.clusters import Cluster
from bundler.config.units import parse_mem
from bundler.transport.base import Command, Host, Transport
from bundler.transport.connect import with_reconnect

_MARK = "@survey "
_PYTHONS = r"""for p in $(compgen -c python3 | grep -E '^python3(\.[0-9]+)?$' | sort -u); do
  "$p" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; done | sort -uV"""
_NETWORK = """python3 -m pip --version >/dev/null || exit; folder=$(mktemp -d)
python3 -m pip download -q --no-deps --retries 0 --timeout 5 -d "$folder" dill \\
  && echo yes || echo no
rm -r "$folder" """


@dataclass(frozen=True)
class Survey:
    """What `cluster add` finds out about a site."""

    scheduler: str
    platform: str
    groups: list[NodeGroup]
    accounts: list[str]
    pythons: list[str]
    python_modules: list[str]
    reaches_index: bool | None  # None where there is no pip to ask.


def survey(host: Host, cluster: Cluster) -> Survey:
    network = _lines(host, cluster, _NETWORK)
    accounts_script = backend_of(host, cluster).accounts_script
    return Survey(
        scheduler=scheduler_of(host, cluster),
        platform=host.facts().platform,
        groups=node_groups(host, cluster),
        accounts=_lines(host, cluster, accounts_script) if accounts_script else [],
        pythons=_lines(host, cluster, _PYTHONS),
        python_modules=modules_named(host, cluster, "python"),
        reaches_index=network[-1] == "yes" if network else None,
    )


def scheduler_of(host: Transport, cluster: Cluster) -> str:
    return cluster.scheduler or with_reconnect(lambda: detect(host))


def backend_of(host: Transport, cluster: Cluster) -> Backend:
    return backend_named(scheduler_of(host, cluster), cluster.address)


def node_groups(host: Host, cluster: Cluster) -> list[NodeGroup]:
    """Empty where the scheduler does not say."""
    backend = backend_of(host, cluster)
    groups = backend.queue(host).capacity()
    if backend.scheduler.capabilities.has_runner_queue:
        mem_mib = cluster.total_mem and parse_mem(cluster.total_mem)
        return [
            replace(g, cpus=cluster.total_cpus or g.cpus, mem_mib=mem_mib or g.mem_mib)
            for g in groups
        ]
    return groups


def modules_named(host: Transport, cluster: Cluster, name: str) -> list[str]:
    listed = _lines(host, cluster, f"module -t avail {shlex.quote(name)} 2>&1")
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


def _lines(host: Transport, cluster: Cluster, script: str) -> list[str]:
    """Its output in a login shell, apart from whatever the shell itself says."""
    marked = f"( {script}\n) 2>/dev/null | sed 's/^/{_MARK}/'"
    output = host.run(Command(("bash", "-lc", "\n".join([*cluster.setup, marked])))).output
    return re.findall(rf"{_MARK}(.*\S)", output)
