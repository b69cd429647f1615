from __future__ import annotations

import json

import click

from bundler.cli import console
from bundler.config.clusters import find_cluster, known_clusters
from bundler.config.project import Project


@click.group()
def cluster() -> None:
    """Show the configured clusters.

    \b
    Example:
      bundle cluster show curnagl
    """


@cluster.command("list")
@console.json_flag
def list_clusters(as_json: bool) -> None:
    """List the presets and your own clusters.

    \b
    Example:
      bundle cluster list
    """
    project = Project.around()
    clusters = [find_cluster(name, project) for name in known_clusters(project)]
    if as_json:
        console.answer_json({"clusters": clusters})
    else:
        rows = [(each.name, each.host, each.scheduler or "detected") for each in clusters]
        console.answer(console.table([("NAME", "HOST", "SCHEDULER"), *rows]))


@cluster.command()
@click.argument("name")
@console.json_flag
def show(name: str, as_json: bool) -> None:
    """Show a cluster's settings, with your own laid over the preset's.

    \b
    Example:
      bundle cluster show curnagl
    """
    found = find_cluster(name, Project.around())
    if as_json:
        console.answer_json(found)
        return
    settings = {**vars(found), **{f"resources.{k}": v for k, v in vars(found.resources).items()}}
    shown = {k: v for k, v in settings.items() if v not in (None, (), {}) and k != "resources"}
    console.answer(
        console.table(
            [(key, json.dumps(value, ensure_ascii=False)) for key, value in shown.items()]
        )
    )
