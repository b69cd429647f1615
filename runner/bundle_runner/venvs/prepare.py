"""The checks and the install that happen before queueing, so that a fault shows at once."""

from __future__ import annotations

from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.run import Run
from bundle_runner.venvs.environments import ensure_environment
from bundle_runner.venvs.extensions import built_wheels
from bundle_runner.venvs.node_copies import usable
from bundle_runner.venvs.preflight import preflight
from bundle_runner.venvs.report import VenvReport


def prepare(run: Run) -> int:
    try:
        environment = ensure_environment(run, _progress, run.spec.rebuild_env, may_ask_laptop=True)
        if dropped := environment.dropped:
            _progress(f"left out: {dropped} cannot be installed there, and may not be needed")
        _check(run, environment.venv)
    except BundleError as error:
        _send(VenvReport.of_error(error))
        return error.exit_code
    name = None if run.spec.venv else environment.venv.name
    _send(VenvReport(ready=environment.summary, venv=name))
    return 0


def _check(run: Run, venv: Path) -> None:
    manifest, spec = run.manifest, run.spec
    if not (spec.preflight or manifest.extensions):
        return
    checks = [spec.preflight, manifest.sure_imports, manifest.host_programs, spec.command[:1]]
    checks += [*manifest.host_inputs, manifest.script, spec.replaced_modules]
    checks += map(manifest.inputs_of, manifest.extensions)
    passed = venv / f"CHECKED-{records.identify(checks)}"
    if spec.stage_env and passed.exists():  # Unpacking it here would slow every submission.
        return
    with usable(run, venv) as place:
        built_wheels(run, place, _progress)
        if spec.preflight:
            preflight(run, place, _progress)
    if spec.stage_env:
        passed.touch()


def _progress(text: str) -> None:
    _send(VenvReport(progress=text))


def _send(report: VenvReport) -> None:
    print(f"\n{report.line()}", flush=True)
