from __future__ import annotations

import json

import click

from bundle_runner.errors import BundleError, suggest
from bundler.backends.capacity import describe_group
from bundler.cli import console
from bundler.config.clusters import PRESETS, Cluster, find_cluster, known_clusters
from bundler.config.profiles import append_profile, new_cluster, remove_profile
from bundler.config.project import Project
from bundler.config.units import parse_time, printable
from bundler.jobs.gpu_cards import describe_cards, learn_from_description
from bundler.jobs.site import Site
from bundler.jobs.survey import Survey, survey


@click.group()
def cluster() -> None:
    """Add, show, test and remove clusters.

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
        console.answer_json({"clusters": list(map(_as_written, clusters))})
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
    project = Project.around()
    found, known = find_cluster(name, project), known_clusters(project)
    if found.name not in known:
        raise BundleError(
            f"there is no cluster {name!r}", suggest(name, known, "`cluster add` makes one")
        )
    if as_json:
        console.answer_json(_as_written(found))
        return
    settings = {
        **_as_written(found),
        **{f"resources.{k}": v for k, v in vars(found.resources).items()},
    }
    shown = {k: v for k, v in settings.items() if v not in (None, (), {}) and k != "resources"}
    console.answer(
        console.table(
            [(key, json.dumps(value, ensure_ascii=False)) for key, value in shown.items()]
        )
    )


@cluster.command()
@click.argument("name")
@click.argument("host")
@click.option("--ssh-config", metavar="FILE", help="Read this instead of ~/.ssh/config.")
@console.json_flag
def add(name: str, host: str, ssh_config: str | None, as_json: bool) -> None:
    """Probe a site, and write its profile. HOST is [user@]host[:port], or an ssh_config alias.

    \b
    Example:
      bundle cluster add alps me@login.alps.example
    """
    project = Project.around()
    new = new_cluster(name, host, ssh_config)
    site = Site(project, new)
    site.find_places()
    found = survey(site.host, new)
    gpus = learn_from_description(site)
    facts = [*_describe(found), *(f"GPUs: {line}" for line in describe_cards(gpus))]
    file = append_profile(new.name, _settings(new, found), facts)
    if as_json:
        console.answer_json({"name": new.name, "file": str(file), **vars(found), "gpus": gpus})
    else:
        console.answer("\n".join(map(printable, facts)))
    console.step("wrote", f"{file}; try it with `bundle cluster doctor {new.name}`")


@cluster.command()
@click.argument("name", required=False)
@click.option(
    "--wait", default="5m", metavar="TIME", help="How long the job may take. [default: 5m]"
)
@console.json_flag
def doctor(name: str | None, wait: str, as_json: bool) -> int:
    """Try each step up to a tiny real job, and name the fix for what fails.

    \b
    Example:
      bundle cluster doctor curnagl
    """
    from bundler.launch.doctor import examine

    checks = []
    for check in examine(Site.named(name), parse_time(wait, "--wait")):
        checks.append(check)
        fix = f"\n  fix: {check.hint}" if check.hint else ""
        if not as_json:
            console.answer(
                f"{'ok' if check.ok else 'FAILED':<7}{check.step:<11}{check.message}{fix}"
            )
    is_well = all(check.ok for check in checks)
    if as_json:
        console.answer_json({"ok": is_well, "checks": checks})
    return int(not is_well)


@cluster.command()
@click.argument("name", shell_complete=console.complete_cluster)
@console.json_flag
def remove(name: str, as_json: bool) -> None:
    """Take a profile out of your config file. Its jobs, and the host's files, stay.

    \b
    Example:
      bundle cluster remove alps
    """
    file, known = remove_profile(name), known_clusters(Project.around())
    if file is None and name.lower() in map(str.lower, known):
        hint = "a preset always stays, and a project's profile is in its pyproject.toml"
        raise BundleError(f"your config file has no profile {name}", hint)
    if file is None:
        hint = suggest(name, known, "`bundle cluster list` shows them")
        raise BundleError(f"there is no cluster {name!r}", hint)
    if as_json:
        console.answer_json({"name": name, "file": str(file)})
    console.step("removed", f"{name} from {file}")


def _as_written(profile: Cluster) -> dict[str, object]:
    settings = {key: value for key, value in vars(profile).items() if key != "is_host_written"}
    return settings | {"backend": profile.address.settings}


def _describe(found: Survey) -> list[str]:
    network = {True: "reachable", False: "not reachable", None: "unknown, as there is no pip"}
    facts = [
        f"scheduler: {found.scheduler}, on {found.platform}",
        *map(describe_group, found.groups),
        f"accounts: {', '.join(found.accounts) or 'none listed'}",
        f"Pythons: {', '.join(found.pythons + found.python_modules)}",
        f"package index: {network[found.reaches_index]}",
    ]
    if found.parallel_file_system:
        facts.append(
            f"file system: {found.parallel_file_system}, which is slow with a venv's many files; "
            "stage_env = true in the profile keeps each as one archive"
        )
    return facts


def _settings(new: Cluster, found: Survey) -> dict[str, object]:
    settings: dict[str, object] = {"host": new.host, "ssh_config": new.address.ssh_config}
    settings |= {"scheduler": found.scheduler, "platform": found.platform}
    if new.name in PRESETS:  # It knows the site better than a probe does.
        return settings
    return settings | {
        "gpu_partition": found.gpu_partition,
        "gpu_request": None if found.gpu_request == Cluster.gpu_request else found.gpu_request,
        "mem_request": None if found.mem_request == Cluster.mem_request else found.mem_request,
        "resources.gpu_type": found.gpu_type,
        # A ship swaps it for the module of the bundle's own version.
        "modules": found.python_modules[-1:],
        "install": "upload" if found.reaches_index is False else None,
        "resources.account": found.accounts[0] if len(found.accounts) == 1 else None,
    }
