"""The answer goes to stdout; progress, warnings and a job's own output go to stderr."""

from __future__ import annotations

import json
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from bundle_runner.errors import BundleError, HostError, JobError
from bundle_runner.formats.manifest import Manifest, Notice
from bundler.config.units import counted, describe_notice, printable, show_size

F = TypeVar("F", bound=Callable[..., Any])

_MOST_NOTES_OF_A_CODE = 3
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def job_argument(command: F) -> F:
    job = click.argument("job_id", metavar="[JOB]", required=False, shell_complete=complete_job)
    return job(cluster_to_search_option(command))


def jobs_argument(command: F) -> F:
    jobs = click.argument("job_ids", metavar="[JOB]...", nargs=-1, shell_complete=complete_job)
    return jobs(cluster_to_search_option(command))


def cluster_to_search_option(command: F) -> F:
    text = "Also look there, for a job that another machine submitted."
    flag = click.option("--cluster", metavar="NAME", help=text, shell_complete=complete_cluster)
    return flag(command)


def complete_cluster(context: object, parameter: object, start: str) -> list[str]:
    from bundler.config.clusters import known_clusters
    from bundler.config.project import Project

    return [name for name in known_clusters(Project.around()) if name.startswith(start)]


def complete_job(context: object, parameter: object, start: str) -> list[str]:
    from bundler.jobs.job_records import summaries

    names = (name for job in summaries() for name in (job.name, job.id) if name)
    return [name for name in dict.fromkeys(names) if name.startswith(start)]


def answer(text: str) -> None:
    click.echo(text.encode(errors="backslashreplace").decode())


def answer_json(document: object) -> None:
    click.echo(json.dumps(document, default=vars, indent=2))


def say(text: str) -> None:
    click.echo(text, err=True)


def labelled(label: str, text: str) -> None:
    safe = "\n".join(map(printable, text.expandtabs(4).split("\n")))
    say(f"{click.style(label, _COLOURS[label], bold=True)}: {safe}")


@contextmanager
def warnings_shown() -> Iterator[None]:
    """Prints what the Python API would issue as warnings."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: labelled("warning", str(message))
        yield


def error(problem: BundleError) -> None:
    labelled("error", str(problem))


def error_fields(problem: BundleError) -> dict[str, str | None]:
    kind = next(k for k in (JobError, HostError, BundleError) if isinstance(problem, k))
    return {"type": kind.__name__, "message": problem.message, "hint": problem.hint}


def step(label: str, text: str, seconds: float | None = None) -> None:
    took = "" if seconds is None else click.style(f"  {seconds:.1f} s", dim=True)
    say(f"{click.style(f'{label:>9}', 'green', bold=True)}  {printable(text)}{took}")


def is_interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def table(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(map(printable, lines))


def announce(manifest: Manifest, size: int, seconds: float) -> None:
    _show_notes([each for each in manifest.notes if not each.minor])
    for warning in manifest.warnings:
        labelled("warning", describe_notice(warning))
    pins = sum(not pin.from_conda for pin in manifest.requirements)
    parts = [counted(len(manifest.sources), "file"), counted(pins, "pin")]
    if manifest.conda:
        parts.append(counted(len(manifest.conda), "conda package"))
    parts += [f"Python {manifest.python_name}", show_size(size)]
    step(
        "build",
        f"{textwrap.shorten(manifest.entry.name, 60, placeholder=' …')}: {', '.join(parts)}",
        seconds,
    )


def _show_notes(notes: list[Notice]) -> None:
    counts: Counter[str] = Counter()
    for note in notes:
        counts[note.code] += 1
        if counts[note.code] <= _MOST_NOTES_OF_A_CODE:
            labelled("note", describe_notice(note))
    for code, count in counts.items():
        if (more := count - _MOST_NOTES_OF_A_CODE) > 0:
            labelled("note", f"`bundle inspect` lists {more} more of this kind [{code}]")
