"""Back ends by name, ours and those of other packages, and one connection to each cluster."""

from __future__ import annotations

import importlib
import weakref
from typing import cast

from bundle_runner.errors import BundleError, suggest
from bundler.backends.base import Backend, Credentials
from bundler.config.clusters import Address
from bundler.transport.base import Host

ENTRY_POINTS = "bundler.backends"

BUILT_IN = {
    "slurm": "batch.slurm:SlurmBackend",
    "host": "batch.host:HostBackend",
    "allocation": "batch.allocation:AllocationBackend",
    "slurm-rest": "slurm_rest:SlurmRestBackend",
    "lsf": "batch.lsf:LsfBackend",
    "kubernetes": "kubernetes:KubernetesBackend",
    "runai": "runai:RunaiBackend",
    "skypilot": "skypilot:SkyPilotBackend",
    "huggingface": "huggingface:HuggingFaceBackend",
}

# A connection closes when the last job or command that uses it has gone.
_OPEN: weakref.WeakValueDictionary[Address, Host] = weakref.WeakValueDictionary()


def backend_named(name: str, address: Address) -> Backend:
    return backend_type(name)(address)


def backend_type(name: str) -> type[Backend]:
    if name in BUILT_IN:
        module, _, kind = BUILT_IN[name].partition(":")
        found: type[Backend] = getattr(importlib.import_module(f"{__package__}.{module}"), kind)
        return found
    from importlib.metadata import entry_points

    others = entry_points(group=ENTRY_POINTS)
    if name not in others.names:
        known = [*BUILT_IN, *others.names]
        hint = suggest(name, known, f"install the package that adds it, or use {', '.join(known)}")
        raise BundleError(f"there is no scheduler {name!r}", hint)
    return cast(type[Backend], others[name].load())


def connect(address: Address, credentials: Credentials) -> Host:
    """Nothing is contacted until the first request."""
    host = _OPEN.get(address)
    if host is None or (credentials.password and not host.has_started):
        # A scheduler that is still to be detected is one that a shell reaches.
        host = _OPEN[address] = backend_named(address.scheduler or "host", address).connect(
            credentials
        )
    return host
