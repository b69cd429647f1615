"""The checks and the install that happen before queueing, so that a fault shows at once."""

from __future__ import annotations

from bundle_runner.errors import BundleError
from bundle_runner.run import Run
from bundle_runner.venvs.environments import ensure_environment
from bundle_runner.venvs.preflight import preflight
from bundle_runner.venvs.report import VenvReport


def prepare(run: Run) -> int:
    try:
        environment = ensure_environment(run, _progress, rebuild=run.spec.rebuild_env)
        if dropped := environment.dropped:
            _progress(
                f"left out: {dropped} cannot be installed there, and only widening asked for it"
            )
        if run.spec.preflight:
            preflight(run, environment.venv, _progress)
    except BundleError as error:
        _send(VenvReport.of_error(error))
        return error.exit_code
    name = None if run.spec.venv else environment.venv.name
    _send(VenvReport(ready=environment.summary, venv=name))
    return 0


def _progress(text: str) -> None:
    _send(VenvReport(progress=text))


def _send(report: VenvReport) -> None:
    print(f"\n{report.line()}", flush=True)
