"""The command line: one module for each command, and the one place where errors become text."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
import warnings

import click

from bundle_runner.errors import BundleError, is_disk_full, refuse_windows, suggest
from bundler.cli import console

# With the summaries here, `bundle --help` imports none of the commands.
COMMANDS = {
    "build": "Pack a function or a command and all that it needs into one file.",
    "run": "Run a function, a command or a bundle on this machine.",
    "ship": "Run a function, a command or a bundle on a cluster.",
    "trace": "Run an entry here for a while, and show what a build would miss.",
    "inspect": "Show what a bundle holds, and why.",
    "check": "Verify a bundle, and hold it against the project's policy.",
    "diff": "Show what differs between two bundles or jobs.",
    "jobs": "List the jobs that were submitted from this machine.",
    "status": "Show the state of jobs or sweeps.",
    "logs": "Print the output of jobs.",
    "result": "Wait for jobs, and print or compare their results.",
    "cancel": "End jobs.",
    "retry": "Queue an ended job again, with its checkpoints.",
    "pull": "Fetch the files that a job wrote.",
    "hold": "Take an allocation, in which later jobs start at once.",
    "forward": "Reach a port on a running job's node.",
    "notebook": "Start JupyterLab on a node, in the project's environment.",
    "dashboard": "Open a tunnel to a job's Ray dashboard.",
    "sweep": "Run the runs, sweeps and searches of a config file.",
    "exec": "Run a shell command as a job, or beside one.",
    "shell": "Open a shell in a job, with a bundle's files and venv.",
    "cluster": "Add, show, test and remove clusters.",
    "du": "Show what uses a host's disk.",
    "gc": "Remove jobs, sweeps, or unused uploads and venvs.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            hint = suggest(cmd_name, COMMANDS, "`bundle --help` lists them")
            raise BundleError(f"there is no command {cmd_name!r}", hint)
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.commands.{cmd_name}"), cmd_name
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="function-bundler", prog_name="bundle")
def _bundle() -> None:
    """Bundle a Python function with all that it needs, and run it on a cluster.

    \b
    Example:
      bundle ship train:fit --arg trials=8 --cluster curnagl --gpus 1
    """


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        refuse_windows()
        status = _bundle.main(prog_name="bundle", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        status = 2
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        hint = f"see `{context.command_path if context else 'bundle'} --help`"
        status = _fail(BundleError(error.format_message(), hint))
    except BundleError as error:
        status = _fail(error)
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exiting would flush.
        status = 0
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        hint = "check the path and its permissions"
        if is_disk_full(error):
            message, hint = f"this machine's disk is full: {message}", "free some space here"
        status = _fail(BundleError(message, hint))
    sys.exit(status or 0)


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    console.labelled("warning", str(message))


def _fail(error: BundleError) -> int:
    console.error(error)
    if "--json" in itertools.takewhile("--".__ne__, sys.argv):  # After that, it is the command's.
        console.answer_json({"error": console.error_fields(error)})
    return error.exit_code
