"""The checks and the install that happen before queueing, so that a fault shows at once."""

from __future__ import annotations

import json

from bundle_runner.errors import BundleError
from bundle_runner.formats.rundir import REPORT_PREFIX
from bundle_runner.run import Run
from bundle_runner.venvs.environments import ensure_environment


def prepare(run: Run) -> int:
    try:
        environment = ensure_environment(
            run, lambda text: _report(progress=text), rebuild=run.spec.rebuild_env
        )
    except BundleError as error:
        _report(error=error.message, hint=error.hint, lacks=getattr(error, "what", None))
        return error.exit_code
    _report(ready=environment.summary, venv=None if run.spec.venv else environment.venv.name)
    return 0


def _report(**fields: str | None) -> None:
    print(f"\n{REPORT_PREFIX}{json.dumps(fields)}", flush=True)
