"""Runs a Hydra app's multirun as a map, and brings each job's folder back to its usual place."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from omegaconf import OmegaConf, open_dict
from omegaconf.basecontainer import BaseContainer

from bundle_runner.errors import BundleError
from bundle_runner.formats.journal import Order
from bundle_runner.wrappers.hydra_jobs import HydraTask
from bundle_runner.wrappers.points import leaves
from bundler.contents.gathering import packer_for
from bundler.jobs import outputs
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, handle_of
from bundler.launch.history import order_of, submit_orders
from bundler.launch.options import Options, read_request
from bundler.transfer.fetch import Output
from bundler.transfer.pull import errors_of

_LOG = logging.getLogger("bundler.hydra")
_HYDRAS_RESOLVERS = ("oc.", "now", "hydra", "python_version")


def launch(
    context: Any,
    function: Any,
    config: Any,
    overrides: Sequence[Sequence[str]],
    first: int,
    options: Options,
) -> list[JobReturn]:
    setup_globals()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    # Resolved here, so that every job has the same time in the folder's name.
    if ".." in (folder := Path(str(config.hydra.sweep.dir))).parts and not folder.is_absolute():
        hint = "give a folder below this one, or a full path on the host"
        raise BundleError(f"hydra.sweep.dir is {folder}, which would not come back", hint)
    folder.mkdir(parents=True, exist_ok=True)
    request = read_request({**options, "pull": False}, "hydra.launcher")  # It pulls by itself.
    packer, packed, configs = packer_for(request.code_for_site), [], []
    for call, words in enumerate(overrides):
        configs.append(own := context.config_loader.load_sweep_config(config, list(words)))
        with open_dict(own):
            own.hydra.job.id = own.hydra.job.num = first + call
            own.hydra.launcher = {}
        plain: Any = OmegaConf.to_container(own, resolve=False)
        used = {**plain, "hydra": {"callbacks": plain["hydra"]["callbacks"]}}
        for key, value in leaves(used):
            if key.endswith("_target_") and str(value).startswith("__main__."):
                hint = "move it to a module of its own, and name that"
                raise BundleError(f"{key} is {value}, and a job does not run the script", hint)
        packer.gather_config(list(leaves(used)))
        packed.append((None, packer.arguments({0: own}, is_one_of_many=True)))
        _LOG.info("\t#%d : %s", first + call, " ".join(filter_overrides(words)))
    # A script's top level is not run again in the job, and that is where it registers these.
    resolvers = {
        name: resolver
        for name, resolver in BaseContainer._resolvers.items()  # noqa: SLF001 (no public way)
        if name not in _HYDRAS_RESOLVERS and not name.startswith("oc.")
    }
    task = HydraTask(function, resolvers, version.getbase())
    orders = [order_of(Order(number), *call) for number, call in enumerate(packed)]
    calls = submit_orders(request.with_code(target=task, packer=packer), options, orders)
    _LOG.info("Submitted %d jobs as %s to %s", len(calls), calls.id, request.site.cluster.name)
    try:
        for job in calls.as_completed():
            _LOG.info("%s has ended", job.id)
    except KeyboardInterrupt:
        calls.cancel()
        raise
    _pull_outputs(handle_of(calls), request.site.project.cwd)
    return [
        _job_return(job, own, words)
        for job, own, words in zip(calls.jobs, configs, overrides, strict=True)
    ]


def _pull_outputs(job: JobHandle, cwd: Path) -> None:
    record = job.record
    found = outputs.require_visible(job.outputs_to_pull())
    if record.has_several_folders:
        found = _at_own_paths(found)
    verdicts = job.pull(found, outputs.default_destination(record, cwd))
    for error in errors_of(verdicts, f"see `bundle pull {record.id}`"):
        _LOG.warning("%s", error)


def _at_own_paths(found: list[Output]) -> list[Output]:
    """A file keeps its job's folder before its path only if another job has written that path."""
    paths = [each.file.path.partition("/")[2] for each in found]
    shared = {path for path, count in Counter(paths).items() if count > 1}
    if shared:
        names = ", ".join(sorted(shared))
        _LOG.warning("Several jobs wrote %s, so each one's copy is under job-N/", names)
    return [
        each if path in shared else each._replace(file=each.file._replace(path=path))
        for each, path in zip(found, paths, strict=True)
    ]


def _job_return(job: Job[Any], config: Any, words: Sequence[str]) -> JobReturn:
    task_config = OmegaConf.masked_copy(config, [key for key in config if key != "hydra"])
    answer = JobReturn(list(words), task_config, OmegaConf.masked_copy(config, "hydra"))
    try:
        answer.return_value, answer.status = job.result(), JobStatus.COMPLETED
    except Exception as error:
        answer.return_value, answer.status = error, JobStatus.FAILED
    return answer
