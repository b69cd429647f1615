"""What a job asks for: the RESOURCES flags."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Literal

from bundle_runner.errors import BundleError
from bundler.config.project import layered, read_table
from bundler.config.units import parse_mem, parse_time

_LEAST = {
    "nodes": 1,
    "cpus": 1,
    "workers": 1,
    "gpus": 0,
    "retries": 0,
    "head_cpus": 0,
    "head_gpus": 0,
}


@dataclass(frozen=True)
class Resources:
    """None leaves a choice to the site. CPUs, GPUs and memory count per node."""

    nodes: int | None = None
    cpus: int | None = None
    gpus: int | None = None
    mem: str | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    name: str | None = None
    modules: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    mounts: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    image: str | None = None
    venv: str | None = None
    rebuild_env: bool | None = None
    preflight: bool | None = None
    ray: bool | None = None
    retries: int | None = None
    per: Literal["node", "gpu"] | None = None
    workers: int | None = None
    head_cpus: int | None = None
    head_gpus: int | None = None
    head_mem: str | None = None
    object_store: str | None = None
    join_within: str | None = None
    options: dict[str, str] = field(default_factory=dict)  # For the scheduler; "" is a bare flag.

    @property
    def relies_on_host(self) -> bool:
        """Whether the job runs in a folder or an environment that a build cannot see."""
        return bool(self.workdir or self.venv or self.image)

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (count := getattr(self, name)) is not None and count < least:
                raise BundleError(
                    f"--{name.replace('_', '-')} cannot be {count}", f"give {least} or more"
                )
        _ = self.mem_mib, self.seconds
        for flag, size in (("--head-mem", self.head_mem), ("--object-store", self.object_store)):
            _ = size is None or parse_mem(size, flag)
        _ = self.join_within is None or parse_time(self.join_within, "--join-within")
        for variable in (*self.env, *self.secrets):
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
                raise BundleError(
                    f"{variable.partition('=')[0]!r} is not just a variable's name",
                    "write --setenv NAME=VALUE, or --secret NAME with its value in the environment",
                )
        if "/usr/bin" not in self.env.get("PATH", "/usr/bin"):
            hint = 'to add to it, put export PATH="DIR:$PATH" in the cluster\'s `setup`'
            raise BundleError("--setenv PATH would hide the host's own programs", hint)
        places = [PurePosixPath(name) for name in self.mounts]
        for place, (name, path) in zip(places, self.mounts.items(), strict=True):
            is_outside = place.is_absolute() or ".." in place.parts or not place.parts
            if is_outside or not path or any(other in place.parents for other in places):
                message = f"--mount {name}={path} names no free place inside the working folder"
                raise BundleError(message, "write it as --mount data=/scratch/me/data")
        for path in filter(None, (*self.mounts.values(), self.workdir)):
            if not path.startswith(("/", "~", "$")):
                raise BundleError(f"{path} is a relative path", "give its full path on the host")
        words = [self.partition, self.account, self.qos, self.constraint, self.name, *self.modules]
        for text in filter(None, (*words, *self.options, *self.options.values())):
            if not text.isprintable():
                raise BundleError(
                    f"{text!r} holds a line break or a control character", "remove it"
                )

    @property
    def mem_mib(self) -> int | None:
        return None if self.mem is None else parse_mem(self.mem)

    @property
    def seconds(self) -> int | None:
        return None if self.time is None else parse_time(self.time)

    def over(self, base: Resources) -> Resources:
        return layered(self, base)


def read_resources(table: Mapping[str, object], origin: str, where: str = "") -> Resources:
    """From a config file or from keyword arguments, where values need not be text."""
    plain = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in table.items()}
    for key, true in (("env", "1"), ("mounts", "1"), ("options", "")):
        if isinstance(values := plain.get(key), Mapping):
            given = {k: v for k, v in values.items() if key != "options" or v is not False}
            plain[key] = {
                k: true if v is True else "0" if v is False else str(v) for k, v in given.items()
            }
    for key in ("mem", "time", "head_mem", "object_store", "join_within"):
        if plain.get(key) is not None:
            plain[key] = str(plain[key])
    return read_table(Resources, {k: v for k, v in plain.items() if v is not None}, origin, where)
