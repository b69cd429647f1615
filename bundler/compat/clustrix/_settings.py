"""clustrix's settings and its decorator's keywords, as ours."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bundle_runner.errors import BundleError, warn
from bundler.compat._slurm_options import translate

if TYPE_CHECKING:
    from bundler.config.clusters import Cluster

Given = Mapping[str, Any]

SECRET = re.compile(r"password|token|secret|api_key|access_key")
EMPTY = {"environment_variables": dict, "module_loads": list, "pre_execution_commands": list}
IDLE = {
    "job_poll_interval": "outcomes are seen at once, and the scheduler is asked ever more rarely",
    "cleanup_on_success": "results stay until `bundle gc --runs`",
    "local_cache_dir": "set BUNDLE_HOME",
    "local_parallel_threshold": "a loop is split here only with prefer_local_parallel",
}
_VARIABLES = {
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "gcp_project_id": "CLOUDSDK_CORE_PROJECT",
    "gcp_service_account_key": "GOOGLE_APPLICATION_CREDENTIALS",
    "hf_token": "HF_TOKEN",
}
_ONLY_BY_THEIR_OWN_TOOL = {
    "api_key": "put it where `sky check` looks for it",
    "lambda_api_key": "put it in ~/.lambda_cloud/lambda_keys",
    **dict.fromkeys(
        ("azure_subscription_id", "azure_tenant_id", "azure_client_id", "azure_client_secret"),
        "run `az login`",
    ),
}
_OF_A_CLOUD = (
    "provider",
    "instance_type",
    "region",
    "terminate_on_completion",
    "instance_startup_timeout",
)
_OF_KUBERNETES = (
    "auto_provision",
    "cluster_name",
    "node_count",
    "node_type",
    "kubernetes_version",
    "from_scratch",
)
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(
        (*_VARIABLES, *_ONLY_BY_THEIR_OWN_TOOL, *_OF_A_CLOUD, *_OF_KUBERNETES, "platform")
    ),
    **dict.fromkeys(
        ("username", "password", "key_file", "cluster_host", "conda_env_name", "hf_username")
    ),
    **dict.fromkeys(("default_partition", "default_queue", "k8s_namespace", "k8s_image")),
    **dict.fromkeys(EMPTY),
    "cluster_type": "slurm",
    "cluster_port": 22,
    "default_cores": 4,
    "default_memory": "8GB",
    "default_time": "01:00:00",
    "remote_work_dir": "~/.bundle",
    "local_cache_dir": "~/.clustrix/cache",
    "python_executable": "python",
    "auto_parallel": False,
    "auto_gpu_parallel": False,
    "max_parallel_jobs": 100,
    "job_poll_interval": 30,
    "cleanup_on_success": True,
    "prefer_local_parallel": False,
    "local_parallel_threshold": 1000,
    "async_submit": False,
}
_OF_THE_DECORATOR = (
    "cores",
    "memory",
    "time",
    "partition",
    "queue",
    "parallel",
    "environment",
    "gpus",
)
_SCHEDULERS = {"slurm": "slurm", "ssh": "host", "lsf": "lsf", "sge": "sge"}


def options_for(given: Given, items: int | None) -> dict[str, Any] | None:
    """Returns None where the function is simply to be called."""
    from bundler.launch.options import PeerCluster

    for key in (key for key in _ONLY_BY_THEIR_OWN_TOOL if given.get(key)):
        raise BundleError(f"{key} cannot be passed on to SkyPilot", _ONLY_BY_THEIR_OWN_TOOL[key])
    settings = {**DEFAULTS, **given}
    site, splits = _site(settings, given), given.get("parallel", settings["auto_parallel"])
    if site is None and not (splits or settings["async_submit"]):
        if unused := given.get("environment") or settings["conda_env_name"]:
            warn(f"with no cluster the function is called in this process, and not in {unused}")
        return None
    cores = given.get("cores", settings["default_cores"])
    options: dict[str, Any] = {
        "env": settings["environment_variables"],
        "venv": given.get("environment", settings["conda_env_name"]),
    }
    if site is None:
        shares = min(cores, os.cpu_count() or 1, items or cores)
        return options | {"cluster": "local", "parallel": splits and shares}
    others = {
        key: value for key, value in given.items() if key not in (*DEFAULTS, *_OF_THE_DECORATOR)
    }
    # A machine with no scheduler, or one that is named by its type, is not given the default sizes.
    is_sized = site.scheduler in ("slurm", "lsf", "sge", "kubernetes") or not (
        site.scheduler == "host" or settings["instance_type"]
    )
    sizes = {
        "cpus_per_task": cores if is_sized else given.get("cores", given.get("default_cores")),
        "mem": given.get("memory", (settings if is_sized else given).get("default_memory")),
        "time": given.get("time", settings["default_time"]),
        "partition": given.get("partition")
        or given.get("queue")
        or settings["default_partition"]
        or settings["default_queue"],
    }
    translated, output = translate(sizes | others)
    variables = {name: given[key] for key, name in _VARIABLES.items() if given.get(key)}
    options |= translated | {
        "cluster": PeerCluster(site, variables, output),
        "modules": settings["module_loads"],
    }
    options |= {
        "user": settings["username"],
        "password": settings["password"],
        "gpus": given.get("gpus", options.get("gpus")),
    }
    if settings["auto_gpu_parallel"] and options["gpus"]:
        return options | {"parallel": "gpu"}
    if settings["auto_gpu_parallel"]:
        warn("auto_gpu_parallel does nothing without GPUs: add gpus=N")
    return options | {"parallel": splits and min(settings["max_parallel_jobs"], items or cores)}


def _site(settings: Given, given: Given) -> Cluster | None:
    from bundler.compat import _sites

    kind, provider = settings["cluster_type"], settings["provider"]
    setup = tuple(settings["pre_execution_commands"] or ())
    if "kubernetes" in (kind, settings["platform"]):
        cluster = {
            "namespace": settings["k8s_namespace"],
            "image": settings["k8s_image"],
            "create": _new_cluster(settings, given),
        }
        return replace(_sites.service("kubernetes", cluster), setup=setup)
    for key in (key for key in _OF_KUBERNETES if given.get(key)):
        raise BundleError(f"{key} is for Kubernetes", 'add platform="kubernetes"')
    seconds = settings["instance_startup_timeout"]
    timeout = {"startup_timeout": seconds and f"{seconds}s"}
    if "huggingface" in (kind, provider):
        for key in (key for key in ("region", "key_file") if given.get(key)):
            raise BundleError(f"Hugging Face Jobs has no {key}", "leave it out")
        hub = {"flavor": settings["instance_type"], "namespace": settings["hf_username"], **timeout}
        return replace(_sites.service("huggingface", hub), setup=setup)
    if provider:
        machine = {
            key: settings[key] for key in ("provider", "instance_type", "region", "key_file")
        }
        keep = {"keep": settings["terminate_on_completion"] is False or None}
        return replace(_sites.service("skypilot", machine | timeout | keep), setup=setup)
    for key in (key for key in _OF_A_CLOUD if given.get(key) is not None):
        raise BundleError(f"{key} is for a cloud", 'add provider="aws", or another')
    if not settings["cluster_host"] or settings["prefer_local_parallel"] or kind == "local":
        return None
    if kind not in _SCHEDULERS:
        hint = f"use {', '.join(_SCHEDULERS)} or kubernetes; a package can add a back end"
        raise BundleError(f"there is no back end for cluster_type={kind!r}", hint)
    site = _sites.profile(
        settings["cluster_host"],
        scheduler=_SCHEDULERS[kind],
        port=given.get("cluster_port"),
        key_file=given.get("key_file"),
        root=given.get("remote_work_dir"),
        python=given.get("python_executable"),
    )
    return replace(site, setup=site.setup + setup)


def _new_cluster(settings: Given, given: Given) -> dict[str, Any] | None:
    names = {"cluster_name": "name", "kubernetes_version": "version", "gcp_project_id": "project"}
    keys = ("provider", "region", "node_count", "node_type", *names)
    if not settings["auto_provision"]:
        for key in (key for key in keys if given.get(key)):
            raise BundleError(
                f"{key} is for a cluster that is to be made", "add auto_provision=True"
            )
        return None
    is_kept = settings["from_scratch"] is False or settings["terminate_on_completion"] is False
    chosen = {names.get(key, key): settings[key] for key in keys if settings[key] is not None}
    return {"provider": "aws", **chosen, "keep": is_kept}
