from __future__ import annotations

import os
import secrets
from contextlib import suppress
from dataclasses import replace

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats.rundir import JUPYTER_RUNNER
from bundler.cli import console
from bundler.cli.attach import await_endpoint, show_outputs
from bundler.cli.launching import CommandLineTarget, launch_typed
from bundler.cli.options import (
    GroupedHelp,
    LaunchFlags,
    cluster_option,
    content_options,
    resource_options,
)
from bundler.config.project import Content
from bundler.config.resources import Resources
from bundler.jobs.forwarding import forwarding, listening
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Work
from bundler.jobs.status import job_error
from bundler.scan.entries.command_line import is_script_name

_TOKEN = "JUPYTER_TOKEN"


@click.command(cls=GroupedHelp)
@click.argument("what", metavar="[TARGET|SCRIPT|NOTEBOOK]", required=False)
@cluster_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The port here. [default: a free one]"
)
@content_options
@resource_options
def notebook(
    what: str | None, cluster: str | None, port: int, content: Content, resources: Resources
) -> int:
    """Start JupyterLab on a node, among the project's files and in its environment.

    It prints an address on this machine. Ctrl-C ends the job, and `bundle pull` then fetches what
    you have saved. What a TARGET, SCRIPT or NOTEBOOK needs is sure to be there.

    \b
    Example:
      bundle notebook --cluster curnagl --gpus 1 --time 2h
    """
    if what and not (is_script_name(what) or ":" in what):
        raise BundleError(f"{what} is not a function, script or notebook", "leave it out")
    token = os.environ[_TOKEN] = secrets.token_hex(24)
    resources = replace(resources, secrets=(*resources.secrets, _TOKEN))
    content = replace(content, require=(*content.require, "jupyterlab"))
    typed = CommandLineTarget(what, content, instead=Work(command=("python", "-m", JUPYTER_RUNNER)))
    with listening(port) as server:

        def serve(job: JobHandle) -> int:
            with suppress(KeyboardInterrupt), forwarding(job, await_endpoint(job), server):
                console.answer(f"http://127.0.0.1:{server.getsockname()[1]}/lab?token={token}")
                console.step("notebook", f"is open in job {job.id}; Ctrl-C ends it")
                job.wait(None)
            job.cancel()
            console.step("ended", f"job {job.id}")
            show_outputs(job)
            if job.known().state not in ("succeeded", "cancelled"):
                raise job_error(job.id, job.known())
            return 0

        return launch_typed(typed, cluster, resources, LaunchFlags(), serve)
