"""A job script's header: each scheduler's lines as directives, and those as resources."""

from __future__ import annotations

import re

from bundle_runner.formats.manifest import Directive
from bundler.config.headers.others import bsub_directives, qsub_directives
from bundler.config.headers.sbatch import sbatch_directives

SCHEDULERS = ("slurm", "lsf", "sge")  # Those whose headers can be read.


def directives_in(text: str, name: str) -> tuple[Directive, ...]:
    """Those of every scheduler. Of one that we cannot read, only the first line is kept."""
    lines = [(f"{name}:{number}", line) for number, line in enumerate(text.split("\n"), 1)]
    commands = (n for n, (_, line) in enumerate(lines) if line.strip()[:1] not in ("", "#"))
    head = lines[: next(commands, None)]  # Only Grid Engine reads past the first command.
    unread = (
        Directive(found[1].lower(), "", None, line.strip(), where)
        for where, line in head
        if (found := re.match(r"# ?(PBS|OAR|COBALT|PJM|MSUB|flux):?\s+-", line))
    )
    return (
        *sbatch_directives(head),
        *bsub_directives(head),
        *qsub_directives(lines),
        *filter(None, [next(unread, None)]),
    )
