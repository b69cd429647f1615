"""pyslurmutils' `SlurmRestExecutor`."""

from __future__ import annotations

import concurrent.futures
import functools
import getpass
import os
from collections.abc import Callable, Mapping
from typing import Any

from bundle_runner.errors import EXIT_INFRASTRUCTURE, BundleError, JobError, warn
from bundler.compat import _handle_of, _is_in_job, _stay_at_home
from bundler.compat._slurm_options import translate

__all__ = ["RemoteExit", "SlurmRestExecutor"]

_UNLIMITED = 1000
_EXPORTED = "SLURM_ENV_"


class RemoteExit(JobError):
    """The job ended before the call did."""


class SlurmRestExecutor(concurrent.futures.Executor):
    def __init__(
        self,
        url: str = "",
        user_name: str = "",
        token: str = "",
        api_version: str = "",
        renewal_url: str = "",
        parameters: Mapping[str, Any] | None = None,
        log_directory: str | None = None,
        std_split: bool | None = False,
        request_options: Mapping[str, Any] | None = None,
        pre_script: str | None = None,
        post_script: str | None = None,
        python_cmd: str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] | None = None,
        initkwargs: Mapping[str, Any] | None = None,
        data_directory: str | None = None,
        max_workers: int | None = None,
        max_tasks_per_worker: int | None = 1,
        lazy_scheduling: bool = True,
        conservative_scheduling: bool = False,
        cleanup_job_artifacts: bool = False,
        use_env_credentials: bool = True,
        export_slurm_env_vars: bool = True,
    ) -> None:
        if _is_in_job():  # The module that makes it is being imported there.
            return
        from dataclasses import replace

        from bundler.api.executor import Executor, dispatcher_of
        from bundler.compat import _sites
        from bundler.launch.options import PeerCluster

        if renewal_url:
            hint = "let your own tool renew it in a file, and name that as the profile's token_file"
            raise BundleError("renewal_url cannot be used: Slurm has no such service", hint)
        if not lazy_scheduling and not max_workers:
            raise ValueError("lazy_scheduling can only be disabled when max_workers is given")
        if python_cmd and len(python_cmd.split()) > 1:
            raise BundleError("python_cmd is more than a program", "put the rest in pre_script")
        if not use_env_credentials and not (url and token):
            raise BundleError(
                "use_env_credentials is off, and url or token is missing", "give both"
            )
        if std_split:
            warn("std_split does nothing: errors go with the job's output")
        user = user_name or (
            os.environ.get("SLURM_USER", "") if use_env_credentials else getpass.getuser()
        )
        log_directory, data_directory = (
            folder and str(folder).format(user_name=user or getpass.getuser())
            for folder in (log_directory, data_directory)
        )
        if data_directory:
            os.makedirs(data_directory := os.path.abspath(data_directory), exist_ok=True)
        settings = {
            "url": url,
            "user": user,
            "shared_folder": data_directory,
            **_tls(request_options or {}),
        }
        site = _sites.service(
            "slurm-rest",
            settings | {"api_version": api_version or os.environ.get("SLURM_API_VERSION")},
        )
        site = replace(
            site,
            python=python_cmd or site.python,
            root=f"{data_directory}/bundle" if data_directory else site.root,
            setup=(*site.setup, *filter(None, [pre_script])),
            teardown=(*site.teardown, *filter(None, [post_script])),
        )
        options, output = translate({"name": "pyslurmutils", **(parameters or {})})
        exported = {
            k.removeprefix(_EXPORTED): v for k, v in os.environ.items() if k.startswith(_EXPORTED)
        }
        options["env"] = (exported if export_slurm_env_vars else {}) | dict(options.get("env", {}))
        if log_directory and not cleanup_job_artifacts:
            output = f"{log_directory.replace('%', '%%')}/{options['name']}.%j.outerr"
        variables = {"SLURM_TOKEN": token, "SLURM_JWT": token} if token else {}
        self._executor = Executor(
            PeerCluster(site, variables, output),  # type: ignore[arg-type]
            max_workers or _UNLIMITED,
            min_workers=0 if lazy_scheduling else max_workers or 0,
            calls_per_worker=max_tasks_per_worker,
            initializer=initializer and functools.partial(initializer, **(initkwargs or {})),
            initargs=initargs or (),
            **options,
        )
        dispatcher = dispatcher_of(self._executor)
        dispatcher.future_type = _future_type()
        dispatcher.pool.is_conservative = conservative_scheduling

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Also takes `slurm_arguments={"parameters": {...}}`."""
        _stay_at_home()
        slurm_arguments = kwargs.pop("slurm_arguments", None)
        if not slurm_arguments:
            return self._executor.submit(fn, *args, **kwargs)
        for key in slurm_arguments.keys() - {"parameters"}:
            message = f"slurm_arguments[{key!r}] cannot differ between calls"
            raise BundleError(message, "give it to an executor of its own")
        options, output = translate(slurm_arguments["parameters"] or {})
        if output:
            raise BundleError("standard_output cannot differ between calls", "use log_directory")
        return self._executor.options(**options).submit(fn, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._executor.shutdown(wait, cancel_futures=cancel_futures)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._executor.__exit__(kind, error, traceback)


def _tls(request_options: Mapping[str, Any]) -> dict[str, object]:
    for key in request_options.keys() - {"verify", "cert", "timeout"}:
        hint = "only verify and cert apply; for a proxy, set HTTPS_PROXY"
        raise BundleError(f"request_options[{key!r}] cannot be used", hint)
    if "timeout" in request_options:
        warn("request_options['timeout'] does nothing: a silent server is tried again")
    verify, cert = request_options.get("verify"), request_options.get("cert")
    certificate, key_file = cert if isinstance(cert, (tuple, list)) else (cert, None)
    trust = {"verify": verify} if isinstance(verify, bool) else {"ca_file": verify and str(verify)}
    return {**trust, "client_certificate": certificate, "client_key": key_file}


@functools.cache
def _future_type() -> Any:
    from bundler.api.executor.futures import Future, as_broken

    class SlurmRestFuture(Future[Any]):
        @property
        def job_id(self) -> int | None:
            ticket = self.job and _handle_of(self.job).record.ticket
            return int(ticket) if ticket else None

        def cancel_job(self) -> None:
            self.abort()

        def aborted(self) -> bool:
            is_stopped = self.done() and self._aborted.is_set()
            return self.cancelled() or (is_stopped and self.exception() is not None)

        def set_exception(self, exception: BaseException | None) -> None:
            if isinstance(exception, JobError) and exception.exit_code == EXIT_INFRASTRUCTURE:
                ended = RemoteExit(exception.message, exception.hint, exception.state)
                ended.__cause__ = exception.__cause__
                is_broken = isinstance(exception, concurrent.futures.BrokenExecutor)
                exception = as_broken(ended) if is_broken else ended
            super().set_exception(exception)

    return SlurmRestFuture
