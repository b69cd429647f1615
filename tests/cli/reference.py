"""Writes docs/reference/commands.md from the commands' own help."""

import inspect

import click

from bundler import cli
from bundler.cli.options import HELP_GROUPS
from tests.support import CHECKOUT

PAGE = CHECKOUT / "docs/reference/commands.md"
HEAD = """# Commands and options

This page is generated from the code, by `python -m tests.cli.reference`. `bundle COMMAND --help` says the same.
JOB is [a name, the start of an id, a sweep or a point](jobs.md#naming-a-job). The options that several commands share are listed once, [at the end](#shared-options).
"""
GROUP_OF = {flag: title for title, flags in HELP_GROUPS.items() for flag in flags.split()}


def commands(group=cli._bundle, path="bundle"):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def table(rows):
    cells = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    lines = [f"| `{flag}` | {text} |" for flag, text in cells]
    return "\n".join(["| Option | Meaning |", "|---|---|", *lines])


def section(name, command, shared):
    context = click.Context(command)
    text, _, example = inspect.cleandoc(command.help).partition("\b\nExample:\n")
    options = (each for each in command.params if isinstance(each, click.Option))
    rows = {each.opts[-1]: each.get_help_record(context) for each in options}
    is_grouped = len(rows.keys() & GROUP_OF.keys()) > 5
    common = {flag: rows.pop(flag) for flag in GROUP_OF if flag in rows and is_grouped}
    shared.update(common)
    titles = dict.fromkeys(GROUP_OF[flag] for flag in common)
    links = ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in titles)
    parts = [
        f"## `{name}`",
        f"`{' '.join([name, *command.collect_usage_pieces(context)])}`",
        text.strip(),
        f"```sh\n{inspect.cleandoc(chr(10) + example)}\n```",
        rows and table(rows.values()),
        links and f"`--help` lists which of these options it takes: {links}.",
    ]
    return "\n\n".join(filter(None, parts))


def page():
    shared = {}
    sections = [section(name, command, shared) for name, command in commands()]
    sections.append("## Shared options")
    for title, flags in HELP_GROUPS.items():
        if flags:
            sections += [f"### {title}", table(shared[flag] for flag in flags.split())]
    return "\n\n".join([HEAD.strip(), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
