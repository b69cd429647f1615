from __future__ import annotations

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats import records, rundir
from bundler.cli import console
from bundler.cli.attach import await_endpoint
from bundler.cli.named_runs import job_from
from bundler.config.files import state_folder
from bundler.jobs.forwarding import forwarding, listening
from bundler.jobs.stored_bundle import StoredContents
from bundler.launch.validate import refuse
from bundler.transfer.fetch import read_file
from bundler.transport.base import Span

_DASHBOARD_PACKAGES = {"aiohttp-cors", "aiohttp_cors"}


@click.command()
@console.job_argument
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The port here. [default: a free one]"
)
@console.json_flag
def dashboard(job_id: str | None, cluster: str | None, port: int, as_json: bool) -> None:
    """Serve a running job's Ray dashboard on this machine, until the job ends or Ctrl-C.

    \b
    Example:
      bundle dashboard 3fa8 --port 8265
    """
    job = job_from(job_id, cluster)
    record = job.record
    refuse("dashboard", record.address.name, job.poller.scheduler.capabilities)
    stored = StoredContents.of(job.host, record)
    spec, manifest = stored.spec, stored.manifest
    pins = {pin.name.lower() for pin in manifest.pins(spec.ray)}
    if not spec.ray or not (spec.venv or pins & _DASHBOARD_PACKAGES):
        message = f"job {job.id} has no {'dashboard' if spec.ray else 'Ray'}"
        raise BundleError(message, "ship it with --ray --require 'ray[default]'")
    with listening(port) as server, forwarding(job, await_endpoint(job), server):
        token = state_folder("tokens") / job.id
        remote = Span(record.task_file(rundir.TOKEN, job.task or 0))
        records.publish(token, b"".join(read_file(job.host, remote)))
        try:
            url = f"http://127.0.0.1:{server.getsockname()[1]}"
            if as_json:
                console.answer_json({"job": job.id, "url": url, "token_file": str(token)})
            else:
                console.answer(url)
            console.step("tunnel", f"is open; the page asks for the token in {token}")
            job.wait(None)
            console.step("tunnel", "has closed, with the job")
        finally:
            token.unlink()
