from __future__ import annotations

import shlex

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.options import ArgumentFlags, TakesCommand, call_options, content_options
from bundler.cli.recipes import Recipe, target_and_words
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.config.units import counted, parse_time, printable
from bundler.contents.code import ForJob
from bundler.contents.gathering import gather_contents, workspace_for
from bundler.scan.modules.environment import project_environment
from bundler.trace.comparing import Missed, missed_by, run_traced, write_settings


@click.command(cls=TakesCommand)
@click.argument("what", metavar="[TARGET|SCRIPT] [-- ARGUMENTS|COMMAND]", required=False)
@click.option(
    "--for", "limit", metavar="TIME", default="30s", help="Stop it after this. [default: 30s]"
)
@click.option("--write", is_flag=True, help="Add what is missed to [tool.bundle].")
@call_options
@content_options
@console.json_flag
def trace(
    what: str | None,
    words: tuple[str, ...],
    limit: str,
    write: bool,
    as_json: bool,
    arguments: ArgumentFlags,
    content: Content,
) -> int:
    """Run a function or a command here for a while, and show what it uses that a build would miss.

    It runs your code in the project's own folder, so it writes what it always writes.

    \b
    Example:
      bundle trace train.py --for 1m --write -- --config small.yaml
    """
    seconds, project = parse_time(limit, "--for"), Project.around()
    what, words = target_and_words(what, words)
    recipe = Recipe.typed(what, words, arguments, content)
    # Built first, since what the run writes is no input.
    code = recipe.code(project_environment(project))
    bundle = gather_contents(code, ForJob(Resources(workdir=str(project.cwd))))
    workspace = workspace_for(code)
    usage = run_traced(bundle, workspace, seconds)
    missed = missed_by(bundle.manifest, usage, workspace)
    ending = (
        f"was stopped after {limit}"
        if usage.exit_status is None
        else f"exited with status {usage.exit_status}"
    )
    console.step("trace", f"it {ending}, and had read {counted(len(usage.files), 'file')}")
    if as_json:
        console.answer_json({**vars(missed), "exit_status": usage.exit_status})
    else:
        _show(missed)
    if write and (missed.include or missed.require or missed.models):
        console.step("wrote", project.show(write_settings(missed, project)))
    if usage.exit_status:
        message = "it fails here too, so the trace covers only what came before that"
        console.error(BundleError(message, "make it run here, and trace it again"))
    return int(bool(usage.exit_status))


def _show(missed: Missed) -> None:
    for name in missed.secrets:
        console.labelled(
            "warning", f"it reads {name}, which may hold secrets; pass them with --secret NAME"
        )
    if missed.host_programs:
        console.labelled(
            "note", f"it starts {', '.join(missed.host_programs)}, which the host must have"
        )
    flags = [f"--include {shlex.quote(name)}" for name in missed.include]
    flags += [f"--require {name}" for name in missed.require]
    flags += [f"--model {shlex.quote(name)}" for name in missed.models]
    lines = ["The build would miss:", *(f"  {printable(flag)}" for flag in flags)]
    console.answer("\n".join(lines) if flags else "The build has all that it used.")
