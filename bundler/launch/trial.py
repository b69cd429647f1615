"""`check --imports`: a job on this machine that loads the function, and does not call it."""

from __future__ import annotations

import re
import shutil
from dataclasses import replace

from bundle_runner.errors import HostError
from bundle_runner.formats.manifest import Notice
from bundle_runner.venvs.report import CannotRun
from bundler.config.clusters import LOCAL, find_cluster
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.contents.code import Code
from bundler.contents.listing import Contents
from bundler.jobs import job_records
from bundler.jobs.job_records import Work
from bundler.jobs.site import Site
from bundler.jobs.status import describe_ending
from bundler.launch.request import Progress, Request
from bundler.launch.steps import launch
from bundler.scan.modules.environment import project_environment


def try_imports(bundle: Contents, project: Project) -> list[Notice]:
    cluster = replace(
        find_cluster(LOCAL, project), scheduler="host", resources=Resources(ray=False)
    )
    code = Code(project, environment=project_environment(project))
    request = Request(Site(project, cluster), code, work=Work(import_only=True))
    try:
        job = launch(request.with_bundle(bundle), Progress())
    except CannotRun as error:
        return [Notice("import-failed", " ".join(error.message.split()), error.hint)]
    except HostError as error:
        return [Notice("install-failed", " ".join(error.message.split()), error.hint)]
    try:
        status = job.wait(None)
    finally:
        job.cancel()
        job_records.forget(job.record)
        shutil.rmtree(job.record.folder, ignore_errors=True)
    if status.state == "succeeded":
        return []
    ending = describe_ending(status).strip()
    places = {source.place for source in bundle.manifest.sources}
    frames = re.findall(
        r'File "(.*)", line (\d+)', (status.failure and status.failure.traceback) or ""
    )
    file, line = next(((f, int(n)) for f, n in reversed(frames) if f in places), (None, None))
    message = (
        f"on import in a clean venv, {ending}" if file else f"the import in a clean venv {ending}"
    )
    return [
        Notice("import-failed", message, "`bundle run FILE` shows the whole traceback", file, line)
    ]
