from __future__ import annotations

import time
from typing import get_args

import click

from bundler.cli import console
from bundler.config.clusters import LOCAL, default_cluster
from bundler.config.project import Project
from bundler.config.units import show_duration, show_size
from bundler.jobs.disk_usage import Kind, measure
from bundler.jobs.site import Site

_MOST_OF_A_KIND = 10
_LONGEST_NAME = 48
_LEAST_BYTES = 10**5  # A library that has downloaded nothing still has a folder.


@click.command()
@click.option("--cluster", metavar="NAME", help="Where. [default: as for ship, else local]")
@click.option(
    "--all", "show_all", is_flag=True, help=f"Not only the largest {_MOST_OF_A_KIND} of each kind."
)
@console.json_flag
def du(cluster: str | None, show_all: bool, as_json: bool) -> None:
    """Show what uses a host's disk: jobs, sweeps, venvs, data sets and models.

    \b
    Example:
      bundle du --cluster curnagl
    """
    site = Site.named(cluster or default_cluster(Project.around()) or LOCAL)
    items, total = measure(site)
    if as_json:
        console.answer_json({"cluster": site.cluster.name, "bytes": total, "items": items})
        return
    rows = [("KIND", "SIZE", "AGE", "NAME", "TO FREE IT")]
    for kind in get_args(Kind):
        least = 0 if show_all or kind in ("job", "sweep") else _LEAST_BYTES
        own = [each for each in items if each.kind == kind and each.bytes >= least]
        shown = own if show_all else own[:_MOST_OF_A_KIND]
        for each in shown:
            name = each.name[: _LONGEST_NAME - 1] + "…" if each.name[_LONGEST_NAME:] else each.name
            age = show_duration(max(time.time() - each.changed, 0))
            rows.append((kind, show_size(each.bytes), age, name, each.command))
        if rest := own[len(shown) :]:
            size = show_size(sum(each.bytes for each in rest))
            rows.append((kind, size, "", f"{len(rest):,} more, which --all lists", ""))
    table = [console.table(rows)] if rows[1:] else []
    console.answer("\n".join([*table, f"{show_size(total)} in all on {site.cluster.name}"]))
