"""The keywords of the decorator, the Executor and `ship`, spelled out for editors.

An editor cannot follow a derivation from `Resources` and `Content`, so a test keeps these equal.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from bundle_runner.errors import BundleError

if TYPE_CHECKING:
    from bundler.api.sweep import Runs
    from bundler.jobs.job import Job


class ResourceOptions(TypedDict, total=False):
    nodes: int | None
    cpus: int | None
    gpus: int | str | None
    mem: str | None
    time: str | None
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None
    name: str | None
    array: str | None
    modules: Sequence[str] | None
    env: Mapping[str, object] | None
    secrets: Sequence[str] | None
    mounts: Mapping[str, str | os.PathLike[str]] | None
    workdir: str | os.PathLike[str] | None
    image: str | os.PathLike[str] | None
    venv: str | os.PathLike[str] | None
    rebuild_env: bool | None
    preflight: bool | None
    ray: bool | None
    retries: int | None
    signal: str | None
    per: Literal["node", "gpu", "task"] | None
    tasks: int | None
    workers: int | None
    head_cpus: int | None
    head_gpus: int | None
    head_mem: str | None
    object_store: str | None
    join_within: str | None
    options: Mapping[str, object] | None
    on: Job[Any] | str | None
    cache: bool | None
    escalate: bool | None
    guard: bool | None
    pull: bool | None
    metrics: Sequence[str] | str | None


class ShipOptions(ResourceOptions, total=False):
    after: Runs
    after_any: Runs
    inputs_from: Runs
    resume: Job[Any] | str | None
    user: str | None
    password: str | None


class CallOptions(ShipOptions, total=False):
    """For a front end that builds as well."""

    include: Sequence[str]
    exclude: Sequence[str]
    require: Sequence[str]
    python: str | None
    platform: str | None
    gpu_build: str | None
    slim: bool | None
    hashes: bool | None
    wheels: bool | None
    scope: Literal["minimal", "auto", "all"] | None
    data: Sequence[str]
    models: Sequence[str]


class RemoteOptions(CallOptions, total=False):
    cluster: str | None
    parallel: bool | Literal["gpu"] | int
    calls_per_job: int | None
    throttle: int | None


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Tables add up, and any other value that is given again is replaced."""
    tables = {
        key: {**base[key], **value}
        for key, value in top.items()
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
    }
    return {**base, **top, **tables}


def check_names(options: Mapping[str, object], known: Any, origin: str) -> None:
    names = known.__optional_keys__
    for key in options.keys() - names:
        from bundler.config.resources import hint_for_option  # Decorating must stay quick.

        raise BundleError(f"{origin} has no option {key!r}", hint_for_option(key, names))
