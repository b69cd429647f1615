"""Back ends by name, ours and those of other packages, and one connection to each cluster."""

from __future__ import annotations

import importlib
import weakref
from typing import cast

from bundle_runner.errors import BundleError, suggest
from bundler.backends.base import Backend, Credentials
from bundler.config.clusters import Address
from bundler.transport.base import Command, Host, Transport

ENTRY_POINTS = "bundler.backends"

BUILT_IN = {
    "slurm": "batch.slurm:SlurmBackend",
    "host": "batch.host:HostBackend",
    "allocation": "batch.allocation:AllocationBackend",
    "slurm-rest": "slurm_rest:SlurmRestBackend",
    "lsf": "batch.lsf:LsfBackend",
    "sge": "batch.sge:GridEngineBackend",
    "kubernetes": "kubernetes:KubernetesBackend",
    "runai": "runai:RunaiBackend",
    "skypilot": "skypilot:SkyPilotBackend",
    "huggingface": "huggingface:HuggingFaceBackend",
}
ASSUMED = "slurm"  # Until a host has been asked, as in a dry run.
_NO_SCHEDULER = "host"
_FIND_PROGRAMS = 'for name; do type -P "$name" >/dev/null && echo "$name"; done'

# A connection closes when the last job or command that uses it has gone.
_OPEN: weakref.WeakValueDictionary[Address, Host] = weakref.WeakValueDictionary()
_DETECTED: weakref.WeakKeyDictionary[Transport, str] = weakref.WeakKeyDictionary()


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


def detect(host: Transport) -> str:
    """The first back end whose `detected_by` program the host has. Each host is asked once."""
    if host not in _DETECTED:
        # Only those behind a shell can be detected, so no other has to be imported.
        names = [name for name, path in BUILT_IN.items() if path.startswith("batch.")]
        programs = {name: program for name in names if (program := backend_type(name).detected_by)}
        reply = host.run(Command(("bash", "-c", _FIND_PROGRAMS, "bundle", *programs.values())))
        found = (name for name, program in programs.items() if program in reply.output.splitlines())
        _DETECTED[host] = next(found, _NO_SCHEDULER)
    return _DETECTED[host]


def connect(address: Address, credentials: Credentials) -> Host:
    """Nothing is contacted until the first request."""
    host = _OPEN.get(address)
    if host is None or (credentials.password and not host.has_started):
        # A scheduler that is still to be detected is one that a shell reaches.
        backend = backend_named(address.scheduler or _NO_SCHEDULER, address)
        host = _OPEN[address] = backend.connect(credentials)
    return host
