"""The groups of flags that several commands share: CALL, CONTENT and RESOURCES."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import click
from click import option

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundler.cli.console import F, complete_cluster, complete_job, json_flag
from bundler.config.files import read_text
from bundler.config.options import Option, options_of, with_texts_split
from bundler.config.project import Content
from bundler.config.resources import Resources, flag_of, our_name_for
from bundler.contents.arguments import Call
from bundler.scan.entries.command_line import is_script_name

# The headings of `--help`. An option that none lists comes under the first.
HELP_GROUPS = {
    "Options": "",
    "Resources": "--gpus --cpus --mem --time --nodes --partition --account --qos --constraint "
    "--array --option",
    "Earlier jobs": "--resume --inputs-from --after --after-any --on --cache",
    "Results": "--name --metrics --pull",
    "What travels": "--data --include --exclude --require --scope --slim --python --platform "
    "--model --gpu-build --hashes --wheels",
    "On the host": "--setenv --secret --module --mount --workdir --image --venv --rebuild-env "
    "--preflight --guard",
    "Time limits and preemption": "--retries --escalate --signal",
    "Several processes": "--per --tasks --ray --workers --head-cpus --head-gpus --head-mem "
    "--object-store --join-within",
}


class GroupedHelp(click.Command):
    """Lists its options under headings, the common ones first."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            ours = flag_of(our_name_for(error.option_name) or "")
            known = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
            if option := next((each for each in known if ours in each.opts), None):
                hint = f"here that is {ours} {option.metavar}. {option.help}"
                hint += " A script's own arguments go after --." * any(map(is_script_name, args))
                raise BundleError(f"there is no option {error.option_name}", hint) from None
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = {each.opts[-1]: row for each in options if (row := each.get_help_record(ctx))}
        groups = {
            title: [rows.pop(flag) for flag in flags.split() if flag in rows]
            for title, flags in HELP_GROUPS.items()
        }
        groups["Options"] = list(rows.values())
        for title in filter(groups.get, groups):
            with formatter.section(title):
                formatter.write_dl(groups[title])


class TakesCommand(GroupedHelp):
    """Gives its function the words after `--` as `words`, apart from the target before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, words = (
            (args[: args.index("--")], args[args.index("--") + 1 :]) if "--" in args else (args, [])
        )
        try:
            rest = super().parse_args(ctx, list(own))
        except click.UsageError as error:
            is_stray = isinstance(error, click.NoSuchOption) or "extra argument" in error.message
            if is_stray and not words and any(map(is_script_name, own)):
                hint = f"its own arguments go after --: {ctx.command_path} train.py -- --epochs 3"
                raise BundleError(error.format_message(), hint) from None
            raise
        ctx.params["words"] = tuple(words)
        return rest


@frozen
class ArgumentFlags:
    """A function's arguments as they were typed, since a later build reads their file again."""

    arg: tuple[str, ...] = ()
    args: str | None = None

    def call(self) -> Call:
        texts = _pairs("--arg", "NAME=VALUE", self.arg)
        given = {} if self.args is None else _read_json(self.args)
        return Call(given, {}, texts) if isinstance(given, list) else Call((), given, texts)


@frozen
class LaunchFlags:
    after: tuple[str, ...] = ()
    after_any: tuple[str, ...] = ()
    inputs_from: tuple[str, ...] = ()
    resume: str | None = None
    detach: bool = False
    dry_run: bool = False
    as_json: bool = False


def _group(name: str, kind: type, *flags: Callable[[Any], Any]) -> Callable[[F], F]:
    """Adds these flags to a command, which gets their values as one `kind`, under `name`."""

    def add_to(command: F) -> F:
        @functools.wraps(command)
        def with_group(**given: Any) -> Any:
            own = {each.name: given.pop(each.name) for each in fields(kind) if each.name in given}
            return command(**given, **{name: kind(**with_texts_split(kind, own))})

        for add in reversed(flags):
            with_group = add(with_group)
        return cast(F, with_group)

    return add_to


def _flag_for(declared: Option) -> Callable[[F], F]:
    flag, settings = declared.flag, dict[str, Any](metavar=declared.metavar, help=declared.help)
    if declared.is_negatable:
        flag, settings["default"] = f"{flag}/--no-{flag[2:]}", None
    elif declared.kind is bool:
        settings |= {"is_flag": True, "default": None}
    elif declared.kind is tuple:
        settings |= {"multiple": True}
    elif declared.kind is dict:
        settings |= {"multiple": True, "callback": lambda _, __, texts: _table(declared, texts)}
    elif not declared.split:
        settings["type"] = click.Choice(declared.choices) if declared.choices else declared.kind
    return option(flag, declared.name, **settings)


def _many(flag: str, metavar: str, text: str) -> Callable[[F], F]:
    return option(flag, metavar=metavar, multiple=True, help=text)


cluster_option = option(
    "--cluster",
    metavar="NAME",
    shell_complete=complete_cluster,
    help="A configured cluster, local, or [user@]host[:port].",
)
detach_flag = option("--detach", is_flag=True, help="Print the job's id, and do not wait.")
target_argument = click.argument(
    "what", metavar="[TARGET|SCRIPT|FILE|JOB] [-- ARGUMENTS|COMMAND]", required=False
)
call_options = _group(
    "arguments",
    ArgumentFlags,
    _many("--arg", "NAME=VALUE", "An argument: JSON or a Python literal, else text."),
    option("--args", metavar="JSON|@FILE", help="Arguments, as a list or an object."),
)
content_options = _group("content", Content, *map(_flag_for, options_of(Content)))
resource_options = _group("resources", Resources, *map(_flag_for, options_of(Resources)))
resume_option = option(
    "--resume",
    metavar="JOB",
    shell_complete=complete_job,
    help="Go on from this job's files, with today's code.",
)


def after_options(command: F) -> F:
    after = _many("--after", "JOB", "Start only once this job or sweep has succeeded.")
    after_any = _many("--after-any", "JOB", "Start only once it has ended, in any way.")
    inputs = _many("--inputs-from", "JOB", "Start once it has succeeded, with the files it wrote.")
    return after(after_any(inputs(command)))


launch_options = _group(
    "how",
    LaunchFlags,
    after_options,
    detach_flag,
    option("--dry-run", is_flag=True, help="Print the job script, and connect to nothing."),
    json_flag,
)


def _table(declared: Option, texts: Iterable[str]) -> dict[str, str]:
    if declared.has_bare_keys:
        return dict(text.partition("=")[::2] for text in texts)
    return _pairs(declared.flag, str(declared.metavar), texts)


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
