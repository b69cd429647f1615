"""The dispatchers that submit a bundle."""

from __future__ import annotations

import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_runner.errors import BundleError, warn
from bundler.compat import _handle_of, _is_in_job, _stay_at_home
from bundler.compat._slurm_options import translate
from bundler.compat.slurminade._dispatchers import (
    STATE,
    DirectCallDispatcher,
    Dispatcher,
    FunctionCall,
    JobReference,
    Options,
)

if TYPE_CHECKING:
    from bundler.jobs.job import Job
    from bundler.launch.request import Request

_DEFAULTS = ".slurminade_default.json"
_OPTIMIZE = "PYTHONOPTIMIZE"


class NoSlurm(RuntimeError):
    pass


class SlurmDispatcher(Dispatcher):
    """Submits to the default cluster if one is configured, and otherwise to the Slurm here."""

    def __init__(self) -> None:
        if _is_in_job():  # A module may make one as it is imported.
            return
        from bundler.compat import _sites

        site = _sites.configured() or _sites.slurm_here()
        if site is None:
            raise NoSlurm("Slurm could not be found.")
        self._site = site

    def _dispatch(
        self,
        funcs: Iterable[FunctionCall],
        options: Options,
        entry_point: Path,
        block: bool = False,
    ) -> JobReference:
        from bundler.api.calls import submit_together
        from bundler.config.resources import Resources

        calls = [(call.function, {**dict(enumerate(call.args)), **call.kwargs}) for call in funcs]
        name = f"slurminade{'[batch]' if calls[1:] else ''}:{calls[0][0].__name__}"
        # `python -O` holds for the functions too. Unlike the variable, it spares their children.
        variables = {_OPTIMIZE: str(sys.flags.optimize)} if sys.flags.optimize else {}
        is_by_flag = variables and not os.environ.get(_OPTIMIZE)
        setups = [_spare_children, *STATE.setups] if is_by_flag else STATE.setups
        setup: Any = (_run_all, {0: setups}) if setups else None

        def send(request: Request) -> Job[Any]:
            given = request.given.over(Resources(env=variables))
            return submit_together(replace(request, given=given), calls, setup)

        return self._submit({"job_name": name}, options, block, send)

    def srun(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference:
        return self._command(command, conf, simple_slurm_kwargs, block=True)

    def sbatch(
        self, command: str, conf: Options | None = None, simple_slurm_kwargs: Options | None = None
    ) -> JobReference:
        return self._command(command, conf, simple_slurm_kwargs, block=False)

    def join(self) -> None:
        _stay_at_home()
        from bundler.api.batches import barrier

        barrier()

    def _command(
        self, command: str, conf: Options | None, more: Options | None, block: bool
    ) -> JobReference:
        _stay_at_home()
        from bundler.launch.history import HISTORY

        if more:
            hint = "give Slurm's options in conf, and shell lines as the profile's `setup`"
            raise BundleError("simple_slurm_kwargs cannot be used: bundle does not use it", hint)

        def send(request: Request) -> Job[Any]:
            return HISTORY.launch(request.with_code(commands=((command,),)))

        return self._submit({}, conf or {}, block, send)

    def _submit(
        self,
        defaults: Options,
        given: Options,
        block: bool,
        send: Callable[[Request], Job[Any]],
    ) -> JobReference:
        from bundler.api.calls import attend
        from bundler.launch.options import PeerCluster, read_request

        STATE.count_dispatch()
        options, output = self._translate(
            {**defaults, **_default_files(), **STATE.defaults, **given}
        )
        if self._site.is_here:
            options.setdefault("workdir", os.getcwd())
            output = output or (None if block else "slurm-%j.out")
        site = PeerCluster(
            self._site, log_copy=output and output.replace("%x", options.get("name", ""))
        )
        job = send(read_request({**options, "cluster": site}, "slurminade"))
        if not block:
            return JobReference(
                int((_handle_of(job).record.ticket or "").partition(";")[0]), None, "sbatch"
            )
        try:
            attend(job)
        except Exception as error:  # As srun would, it shows the failure and goes on.
            traceback.print_exception(type(error), error, None)
        return JobReference(None, _exit_code(job), "srun")

    def _translate(self, options: Options) -> tuple[Options, str | None]:
        return translate(options)


class SubprocessDispatcher(SlurmDispatcher):
    """Runs each as a bundle on this machine, in turn. Slurm's options do not apply."""

    def __init__(self) -> None:
        if not _is_in_job():
            from bundler.compat import _sites

            self._site = _sites.profile("local")

    def is_sequential(self) -> bool:
        return True

    def _submit(
        self,
        defaults: Options,
        given: Options,
        block: bool,
        send: Callable[[Request], Job[Any]],
    ) -> JobReference:
        return JobReference(None, super()._submit(defaults, given, True, send).exit_code)

    def _translate(self, options: Options) -> tuple[Options, str | None]:
        return {}, None


def _exit_code(job: Job[Any]) -> int:
    status = _handle_of(job).known()
    said = re.fullmatch(
        r"the command exited with status (\d+)", status.failure.message if status.failure else ""
    )
    return int(said[1]) if said else int(job.status() != "succeeded")


def _run_all(setups: list[Callable[[], object]]) -> None:
    for setup in setups:
        setup()


def _spare_children() -> None:
    os.environ.pop(_OPTIMIZE, None)


def _default_files() -> Options:
    from bundler.config.files import read_text

    shared = [
        Path(folder, "slurminade") for folder in filter(None, [os.environ.get("XDG_CONFIG_HOME")])
    ]
    options: Options = {}
    for file in (folder / _DEFAULTS for folder in (Path.home(), *shared, Path.cwd())):
        if STATE.reads_default_files and file.is_file():
            try:
                options.update(json.loads(read_text(file)))
            except (ValueError, TypeError) as error:
                raise BundleError(
                    f"{file} is not a JSON object: {error}", "fix that file"
                ) from None
    return options


def get_dispatcher() -> Dispatcher:
    if STATE.dispatcher is None:
        try:
            STATE.dispatcher = SlurmDispatcher()
        except NoSlurm as error:
            warn(f"{error} Using direct calls.")
            STATE.dispatcher = DirectCallDispatcher()
    return STATE.dispatcher
