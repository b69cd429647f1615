from __future__ import annotations

import re

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import await_endpoint
from bundler.cli.named_runs import job_from
from bundler.jobs.forwarding import check_port, forwarding, listening, refuse_unreachable


@click.command()
@click.argument("job_id", metavar="JOB", shell_complete=console.complete_job)
@click.argument("ports", metavar="PORT[:LOCAL]")
@console.cluster_to_search_option
@console.json_flag
def forward(job_id: str, ports: str, cluster: str | None, as_json: bool) -> None:
    """Serve a port of a running job's node on this machine, until the job ends or Ctrl-C.

    Both ends are on loopback. LOCAL is the same as PORT by default, and 0 is any free one.

    \b
    Example:
      bundle forward 3fa8 6006
    """
    if not (given := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", ports)):
        raise BundleError(f"{ports!r} is not PORT or PORT:LOCAL", "write 6006, or 6006:16006")
    port, local = int(given[1]), int(given[2] or given[1])
    check_port(port, 1)
    check_port(local, 0)
    job = job_from(job_id, cluster)
    refuse_unreachable(job, "forward")
    with listening(local) as server:
        await_endpoint(job, None)
        with forwarding(job, str(port), server):
            url = f"http://127.0.0.1:{server.getsockname()[1]}"
            if as_json:
                console.answer_json({"job": job.id, "url": url})
            else:
                console.answer(url)
            console.step("tunnel", f"leads to port {port} of job {job.id}; Ctrl-C closes it")
            job.wait(None)
    console.step("tunnel", "has closed, with the job")
