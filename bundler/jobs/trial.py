"""`check --imports`: a job on this machine that loads the function, and does not call it."""

from __future__ import annotations

import re
import shutil
from dataclasses import replace

from bundle_runner.errors import HostError
from bundle_runner.formats.manifest import Notice
from bundle_runner.venvs.preflight import CannotRun
from bundler.archive.reader import Bundle
from bundler.config.clusters import LOCAL, find_cluster
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.jobs import ledger
from bundler.jobs.following.endings import job_error
from bundler.jobs.job import Job
from bundler.jobs.ledger import Work
from bundler.jobs.progress import Progress
from bundler.jobs.request import Request
from bundler.jobs.submitting.submit import submit
from bundler.scan.modules.environment import project_environment


def try_imports(bundle: Bundle, project: Project) -> list[Notice]:
    cluster = replace(
        find_cluster(LOCAL, project), scheduler="host", resources=Resources(ray=False)
    )
    pythons = (project_environment(project).base_python,)
    request = Request(project, cluster, Resources(), Work(import_only=True), pythons=pythons)
    try:
        job: Job[None] = Job(submit(bundle, request, Progress()))
    except CannotRun as error:
        return [Notice("import-failed", " ".join(error.message.split()), error.hint)]
    except HostError as error:
        return [Notice("install-failed", " ".join(error.message.split()), error.hint)]
    try:
        status = job._wait(None)
    finally:
        job.cancel()
        ledger.forget(job._record)
        shutil.rmtree(job._record.folder, ignore_errors=True)
    if status.state == "succeeded":
        return []
    story = job_error("", status).message.removeprefix("job ").strip()
    places = {source.place for source in bundle._manifest.sources}
    frames = re.findall(
        r'File "(.*)", line (\d+)', (status.failure and status.failure.traceback) or ""
    )
    file, line = next(((f, int(n)) for f, n in reversed(frames) if f in places), (None, None))
    message = (
        f"on import in a clean venv, {story}" if file else f"the import in a clean venv {story}"
    )
    return [
        Notice("import-failed", message, "`bundle run FILE` shows the whole traceback", file, line)
    ]
