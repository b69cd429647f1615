"""The groups of flags that several commands share: CALL, CONTENT and RESOURCES."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click import option

from bundle_runner.errors import BundleError
from bundler.archive.arguments import Call
from bundler.cli.console import F, complete_cluster, json_flag
from bundler.config.files import read_text
from bundler.config.project import Content
from bundler.config.resources import Resources
from bundler.scan.entries.command_line import is_script_name

Flags = dict[str, Any]


class TakesCommand(click.Command):
    """Gives its function the words after `--` as `words`, apart from the target before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, words = (
            (args[: args.index("--")], args[args.index("--") + 1 :]) if "--" in args else (args, [])
        )
        has_script = any(map(is_script_name, own))
        try:
            rest = super().parse_args(ctx, own)
        except click.UsageError as error:
            is_stray = isinstance(error, click.NoSuchOption) or "extra argument" in error.message
            if is_stray and has_script and not words:
                hint = f"its own arguments go after --: {ctx.command_path} train.py -- --epochs 3"
                raise BundleError(error.format_message(), hint) from None
            raise
        ctx.params["words"] = tuple(words)
        return rest


def _together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorate in reversed(options):
            command = decorate(command)
        return command

    return apply


def _many(flag: str, name: str, metavar: str, text: str) -> Callable[[F], F]:
    return option(flag, name, metavar=metavar, multiple=True, help=text)


def _switch(flag: str, text: str) -> Callable[[F], F]:
    return option(flag, is_flag=True, default=None, help=text)


call_options = _together(
    _many("--arg", "arg", "NAME=VALUE", "An argument: JSON or a Python literal, else text."),
    option("--args", metavar="JSON|@FILE", help="Arguments, as a list or an object."),
)
content_options = _together(
    _many("--include", "include", "GLOB", "Also send these files."),
    _many("--exclude", "exclude", "GLOB", "Leave out these files, or this import."),
    _many("--require", "require", "SPEC", "Also install this requirement."),
    option("--python", metavar="X.Y", help="The job's Python. [default: the project's]"),
    option("--platform", metavar="P", help="Pin for this platform, as linux-x86_64."),
    option(
        "--scope",
        type=click.Choice(["minimal", "auto", "all"]),
        help="Only what the scan finds, more where it is in doubt, or everything. [default: auto]",
    ),
    _switch("--slim", "Keep only what the function can reach of its own file."),
    _switch("--hashes", "Lock the pins with hashes, which the host enforces."),
    _switch("--wheels", "Embed the wheels, for a host with no network."),
)
resource_options = _together(
    option("--nodes", type=int, metavar="N", help="Nodes. Ray spans them."),
    option("--cpus", type=int, metavar="N", help="CPUs per node."),
    option("--gpus", type=int, metavar="N", help="GPUs per node."),
    option("--mem", metavar="SIZE", help="Memory per node, as 64G."),
    option("--time", metavar="TIME", help="Time limit, as 90m, 2h or 01:30:00."),
    option("--partition", metavar="NAME", help="The scheduler's partition."),
    option("--account", metavar="NAME", help="The account to charge."),
    option("--qos", metavar="NAME", help="Quality of service."),
    option("--constraint", metavar="FEATURES", help="Features that the nodes must have."),
    option("--name", metavar="NAME", help="The job's name in the queue."),
    _many(
        "--module", "modules", "NAME", "Load this module, in place of the profile's of its name."
    ),
    _many("--setenv", "env", "K=V", "Set a variable in the job."),
    _many("--secret", "secrets", "NAME", "Pass this variable's value in a private file."),
    _many("--mount", "mounts", "NAME=HOSTPATH", "Link the host's data into the working folder."),
    option("--workdir", metavar="HOSTPATH", help="Work in this existing folder instead."),
    option("--image", metavar="IMAGE", help="Run inside this Apptainer image, or docker://NAME."),
    option("--venv", metavar="NAME|HOSTPATH", help="Use this existing venv or conda environment."),
    option("--retries", type=int, metavar="N", help="Requeue it after a time limit or preemption."),
    option("--per", type=click.Choice(["node", "gpu"]), help="Call it on each, as torchrun does."),
    _switch("--rebuild-env", "Make the venv again."),
    option(
        "--preflight/--no-preflight",
        default=None,
        help="Try the sure imports and programs on the host, before queueing. [default: on]",
    ),
    option(
        "--ray/--no-ray", default=None, help="Start Ray. [default: if imported, or several nodes]"
    ),
    option(
        "--workers", type=int, metavar="N", help="Ray workers, each a job that joins as it starts."
    ),
    option("--head-cpus", type=int, metavar="N", help="For Ray's head, in place of --cpus."),
    option("--head-gpus", type=int, metavar="N", help="For Ray's head, in place of --gpus."),
    option("--head-mem", metavar="SIZE", help="For Ray's head, in place of --mem."),
    option("--object-store", metavar="SIZE", help="Ray's, per node. [default: 30% of --mem]"),
    option("--join-within", metavar="TIME", help="Fail unless every worker has joined by then."),
    _many("--option", "options", "KEY[=VALUE]", "Pass an option to the scheduler."),
)
after_options = _together(
    _many("--after", "after", "JOB", "Start only once this job has succeeded."),
    _many("--after-any", "after_any", "JOB", "Start only once this job has ended, in any way."),
)
cluster_option = option(
    "--cluster",
    metavar="NAME",
    shell_complete=complete_cluster,
    help="A configured cluster, local, or [user@]host[:port].",
)
detach_flag = option("--detach", is_flag=True, help="Print the job's id, and do not wait.")
dry_run_flag = option(
    "--dry-run", is_flag=True, help="Print the job script, and connect to nothing."
)
launch_options = _together(
    click.argument("what", metavar="[TARGET|SCRIPT|FILE] [-- ARGUMENTS|COMMAND]", required=False),
    call_options,
    content_options,
    resource_options,
    after_options,
    detach_flag,
    dry_run_flag,
    json_flag,
)


def call_from(flags: Flags) -> Call:
    texts = _pairs("--arg", "NAME=VALUE", flags["arg"])
    given = {} if flags["args"] is None else _read_json(flags["args"])
    return Call(given, {}, texts) if isinstance(given, list) else Call((), given, texts)


def content_from(flags: Flags) -> Content:
    return Content(**{name: flags[name] for name in vars(Content()) if name in flags})


def resources_from(flags: Flags) -> Resources:
    tables: Flags = {
        "env": _pairs("--setenv", "NAME=VALUE", flags["env"]),
        "mounts": _pairs("--mount", "NAME=HOSTPATH", flags["mounts"]),
        "options": dict(text.partition("=")[::2] for text in flags["options"]),
    }
    return Resources(**{name: flags[name] for name in vars(Resources())} | tables)


def _pairs(flag: str, form: str, texts: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise BundleError(f"{flag} {text!r} is not {form}", f"write {flag} {form}")
        if name in pairs:
            raise BundleError(f"{flag} gives {name!r} twice", "give it once")
        pairs[name] = value
    return pairs


def _read_json(text: str) -> list[object] | dict[str, object]:
    origin = text[1:] if text.startswith("@") else "--args"
    hint = """write a list or an object, with double quotes: {"lr": 0.1}"""
    try:
        value = json.loads(read_text(Path(origin).expanduser()) if text.startswith("@") else text)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{origin} is not valid JSON: {error}", hint) from None
    if not isinstance(value, (list, dict)):
        raise BundleError(f"{origin} holds neither a list nor an object", hint)
    return value
