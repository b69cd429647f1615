"""slurmray 6's `RayLauncher`, and slurmray 9's `Cluster`."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_runner.context import RAY_POOL_VARIABLE
from bundle_runner.errors import BundleError, warn
from bundler.compat import _handle_of, _stay_at_home

if TYPE_CHECKING:
    from bundler.config.clusters import Cluster as Profile
    from bundler.jobs.job import Job

__all__ = ["Cluster", "FunctionReturn", "RayLauncher"]

_IN_PROGRESS = "Compute still in progress"
_MEMORY, _MINUTES = 64, 60
_MEMORY_IN_9, _CPUS_IN_9 = 20, 4
# Version 9's parameters, in its order.
_ORDER_IN_9 = (
    *("project_name", "files", "modules", "node_nbr", "num_gpus", "memory", "num_cpus"),
    *("max_running_time", "runtime_env", "server_run", "server_ssh", "server_username"),
    *("server_password", "log_file", "cluster", "force_reinstall_venv", "force_reinstall_project"),
    *("retention_days", "asynchronous", "strict_versions", "force_sync"),
)
_ONE_MACHINE = ("host", "allocation")
_ASYNCHRONOUS: set[str] = set()  # This process's, which `cancel_old_jobs` spares.


class FunctionReturn:
    """What an asynchronous launcher returns. It pickles."""

    def __init__(self, job: Job[Any]) -> None:
        self._job, self.job_id = job, _handle_of(job).record.ticket

    @property
    def result(self) -> Any:
        return self._job.result() if _handle_of(self._job).look().has_ended else _IN_PROGRESS

    @property
    def logs(self) -> Iterator[str]:
        """The lines so far."""
        yield from self._job.logs().splitlines()

    def cancel(self) -> None:
        self._job.cancel()


class RayLauncher:
    def __init__(
        self,
        project_name: str | None = None,
        files: Sequence[str] = (),
        modules: Sequence[str] = (),
        node_nbr: int = 1,
        use_gpu: bool = False,
        memory: int = _MEMORY,
        max_running_time: int = _MINUTES,
        runtime_env: Mapping[str, Any] | None = None,
        server_run: bool = True,
        server_ssh: str | None = None,
        server_username: str | None = None,
        server_password: str | None = None,
        log_file: str = "logs/RayLauncher.log",
        cluster: str = "curnagl",
        force_reinstall_venv: bool = False,
        retention_days: int = 7,
        asynchronous: bool = False,
        *,
        num_gpus: int | None = None,
        num_cpus: int | None = None,
        force_reinstall_project: bool = False,
        strict_versions: bool = True,
    ) -> None:
        if project_name is None:
            raise ValueError("project_name cannot be None")
        if not 1 <= retention_days <= 30:
            raise ValueError(f"retention_days must be between 1 and 30, got {retention_days}")
        for key in (runtime_env or {}).keys() - {"env_vars", "pip"}:
            hint = "imports travel by themselves, and files=[...] sends the rest"
            raise BundleError(
                f"runtime_env[{key!r}] is not used: the bundle is the environment", hint
            )
        if force_reinstall_project:
            warn("force_reinstall_project does nothing: code is sent by its hash")
        if not strict_versions:
            warn("strict_versions=False does nothing: versions are always pinned")
        self.project_name, self.files, self.modules = project_name, list(files), list(modules or ())
        self.node_nbr, self.use_gpu, self.memory = node_nbr, use_gpu, memory
        self.max_running_time, self.runtime_env = max_running_time, dict(runtime_env or {})
        self.server_run, self.server_ssh, self.server_username = (
            server_run,
            server_ssh,
            server_username,
        )
        self.log_file, self.force_reinstall_venv = log_file, force_reinstall_venv
        self.retention_days, self.asynchronous = retention_days, asynchronous
        self.num_gpus, self.num_cpus = num_gpus, num_cpus
        self._cluster, self._password = cluster, server_password
        self._jobs: list[Job[Any]] = []

    def __call__(
        self,
        func: Callable[..., Any],
        args: Mapping[str, Any] | None = None,
        cancel_old_jobs: bool = True,
        serialize: bool = True,
    ) -> Any:
        _stay_at_home()
        from bundler.api.calls import attend, submit_call

        if not serialize:
            raise BundleError(
                "serialize=False would run an earlier call", "use `bundle retry` for that"
            )
        options = self._options()
        if cancel_old_jobs:
            self._cancel_old(options)
        with _sigterm_interrupting(), self._log() as write:
            job = submit_call(func, (), args or {}, options)
            self._jobs.append(job)
            write(f"{job!r} is submitted\n")
            if not self.asynchronous:
                return attend(job, write)
        _ASYNCHRONOUS.add(job.id)
        return FunctionReturn(job)

    def cancel(self, target: FunctionReturn | str | int | None = None) -> None:
        """With no target, this launcher's last job."""
        if isinstance(target, FunctionReturn):
            return target.cancel()
        jobs = self._jobs[-1:] if target is None else self._jobs_of_project(self._options())
        named = [
            job
            for job in jobs
            if target is None or str(target) in (job.id, _handle_of(job).record.ticket)
        ]
        if target is not None and not named:
            raise BundleError(
                f"{self.project_name} has no job {target}", "`bundle jobs` lists them"
            )
        for job in named:
            job.cancel()
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_password": None, "_jobs": []}

    def _site(self) -> Profile:
        from bundler.compat import _sites

        if self._cluster.lower() == "local":
            return _sites.profile("local")
        if not self.server_run:
            return _sites.slurm_here() or _sites.profile("local")
        host = self._host()
        site = _sites.profile(self._cluster, host=host)
        return (
            site if site.scheduler else _sites.profile(self._cluster, host=host, scheduler="slurm")
        )

    def _host(self) -> str | None:
        return self.server_ssh

    def _options(self) -> dict[str, Any]:
        from dataclasses import replace

        from bundler.config.project import Project

        site, variables = self._site(), Project.around().variables
        prefix = "DESI" if site.name == "desi" else "CURNAGL"
        pip = self.runtime_env.get("pip", ())
        if isinstance(pip, str):
            hint = "list the packages, or let the scan find them"
            raise BundleError(f"runtime_env's pip names the file {pip}, which is not read", hint)
        options = {
            "cluster": replace(site, retention_days=self.retention_days),
            "user": self.server_username or variables.get(f"{prefix}_USERNAME"),
            "password": self._password or variables.get(f"{prefix}_PASSWORD"),
            "name": self.project_name,
            "include": self.files,
            "require": list(pip["packages"] if isinstance(pip, Mapping) else pip),
            "env": {
                "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
                **self.runtime_env.get("env_vars", {}),
            },
            "gpus": self._gpus() or None,
            "cpus": self.num_cpus,
            "rebuild_env": self.force_reinstall_venv,
            "ray": True,
        }
        return options | self._sizes(site)

    def _gpus(self) -> int:
        return int(self.use_gpu) if self.num_gpus is None else self.num_gpus

    def _sizes(self, site: Profile) -> dict[str, Any]:
        if site.scheduler in _ONE_MACHINE:
            return self._sizes_on_one_machine(site, loses_memory=self.memory != _MEMORY)
        # With no count of CPUs, slurmray takes the whole node for Ray.
        is_whole = site.scheduler == "slurm" and not self._gpus() and not self.num_cpus
        sizes = {
            "nodes": self.node_nbr,
            "mem": f"{self.memory}G",
            "time": f"{self.max_running_time}m",
        }
        return sizes | {"modules": self.modules, "options": {"exclusive": is_whole}}

    def _sizes_on_one_machine(self, site: Profile, loses_memory: bool) -> dict[str, Any]:
        lost = {"node_nbr": self.node_nbr > 1, "modules": self.modules, "memory": loses_memory}
        for name in filter(lost.get, lost):
            warn(f"{site.name} is one shared machine, so {name} does not apply")
        return {"time": f"{self.max_running_time}m"} if self.max_running_time != _MINUTES else {}

    def _cancel_old(self, options: dict[str, Any]) -> None:
        for job in self._jobs_of_project(options):
            if job.id not in _ASYNCHRONOUS and not _handle_of(job).record.ended:
                job.cancel()

    def _jobs_of_project(self, options: dict[str, Any]) -> list[Job[Any]]:
        from bundler.jobs.finding import jobs_at
        from bundler.jobs.handle import JobHandle
        from bundler.jobs.job import Job
        from bundler.launch.history import HISTORY
        from bundler.launch.options import read_request

        site = read_request(options, "RayLauncher").site
        HISTORY.logins.add(site.host)
        own = [each for each in jobs_at(site) if each.resources.name == self.project_name]
        return [Job(JobHandle(record)) for record in own]

    @contextmanager
    def _log(self) -> Iterator[Callable[[str], object]]:
        Path(self.log_file).parent.mkdir(parents=True, exist_ok=True)
        with open(self.log_file, "a", encoding="utf-8", buffering=1) as file:
            yield file.write


RayLauncher.FunctionReturn = FunctionReturn  # type: ignore[attr-defined]


class Cluster(RayLauncher):
    """Takes version 9's parameters and defaults."""

    def __init__(self, *args: Any, **given: Any) -> None:
        # Version 6 has `use_gpu` in fifth place, where version 9 has the number of GPUs.
        if "use_gpu" in given or any(isinstance(each, bool) for each in args[4:5]):
            raise TypeError("Cluster() takes num_gpus; RayLauncher() takes version 6's use_gpu")
        placed = dict(zip(_ORDER_IN_9, args, strict=False))
        if len(args) > len(placed) or placed.keys() & given.keys():
            raise TypeError("Cluster() got too many arguments, or one of them twice")
        given = {name: value for name, value in (placed | given).items() if value is not None}
        if given.pop("force_sync", False):
            warn("force_sync does nothing: code is sent by its hash")
        self._given = set(given)
        defaults: dict[str, Any] = {
            "project_name": _project_name(),
            "num_gpus": 0,
            "memory": _MEMORY_IN_9,
            "num_cpus": _CPUS_IN_9,
            "log_file": ".slogs/Cluster.log",
        }
        super().__init__(**(defaults | given))

    def _host(self) -> str | None:
        from bundler.config.project import Project

        name = self._cluster.upper()
        if self.server_ssh or name not in ("CURNAGL", "DESI"):
            return self.server_ssh
        variables = Project.around().variables
        return variables.get("SERVER_SSH") or variables.get(f"{name}_SSH")

    def _sizes(self, site: Profile) -> dict[str, Any]:
        if site.scheduler not in _ONE_MACHINE:
            sizes = super()._sizes(site)
            is_whole = site.scheduler == "slurm" and not self.num_gpus
            return sizes | {"options": {"exclusive": is_whole}}
        # One machine may have less than the defaults, so it is asked only for what was given.
        has_memory, is_local = "memory" in self._given, site.name == "local"
        sizes = self._sizes_on_one_machine(site, loses_memory=has_memory and is_local)
        if has_memory and not is_local:
            sizes["mem"] = f"{self.memory}G"
        return sizes | {"cpus": self.num_cpus if "num_cpus" in self._given else None}

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        options["env"] = {RAY_POOL_VARIABLE: "1", **options["env"]}
        return options


def _project_name() -> str:
    """That of the git repository, or else of the current folder."""
    here = Path.cwd()
    return next((each for each in (here, *here.parents) if (each / ".git").exists()), here).name


@contextmanager
def _sigterm_interrupting() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
