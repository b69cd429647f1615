"""The checks and the install that happen before queueing, so that a fault shows at once."""

from __future__ import annotations

import json

from bundle_runner.errors import BundleError
from bundle_runner.formats.rundir import REPORT_PREFIX
from bundle_runner.run import Run
from bundle_runner.venvs.environments import ensure_environment
from bundle_runner.venvs.preflight import CannotRun, preflight


def prepare(run: Run) -> int:
    try:
        environment = ensure_environment(
            run, lambda text: _report(progress=text), rebuild=run.spec.rebuild_env
        )
        if environment.dropped:
            note = (
                f"{environment.dropped} cannot be installed there, and only widening asked for it"
            )
            _report(progress=f"left out: {note}")
        if run.spec.preflight:
            preflight(run, environment.venv, lambda text: _report(progress=text))
    except CannotRun as error:
        _report(refusal=error.message, hint=error.hint, module=error.module)
        return error.exit_code
    except BundleError as error:
        _report(error=error.message, hint=error.hint, lacks=getattr(error, "what", None))
        return error.exit_code
    _report(ready=environment.summary, venv=None if run.spec.venv else environment.venv.name)
    return 0


def _report(**fields: str | None) -> None:
    print(f"\n{REPORT_PREFIX}{json.dumps(fields)}", flush=True)
