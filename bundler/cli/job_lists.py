"""What tells several jobs apart: in the list of jobs, and in a table of their results."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Sequence

from bundle_runner.wrappers.metrics import metrics_of
from bundler.config.resources import as_flags
from bundler.contents.arguments import read_value
from bundler.jobs.finding import sweep_of
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record
from bundler.jobs.metrics import metrics_of_jobs
from bundler.jobs.status import describe_ending
from bundler.project.variables import plain_name
from bundler.sweeps.tables import Row, Table, shown, with_results

_LONGEST_VALUE = 40


def describe_commit(record: Record, digits: int | None = None) -> str:
    git = record.git
    return "" if git is None else git.commit[:digits] + ("+dirty" if git.is_dirty else "")


def describe_calls(records: Sequence[Record]) -> list[str]:
    """Each one's entry, and then what it was given that not all jobs of that entry were."""
    parts = [_parts(record) for record in records]
    groups: dict[str, list[dict[str, str]]] = {}
    for record, (head, given) in zip(records, parts, strict=True):
        flags = as_flags(record.resources)
        given |= {
            words[0]: shlex.join(words[1:])
            for name, words in flags.items()
            if name not in ("name", "metrics")
        }
        groups.setdefault(head, []).append(given)
    varied = {head: _varied(group) for head, group in groups.items()}
    return [
        " ".join([head, *(_word(k, given[k]) for k in varied[head] if k in given)])
        for head, given in parts
    ]


def table_of_jobs(
    wholes: Sequence[JobHandle], patterns: Sequence[str], with_curves: bool, is_beside_sweeps: bool
) -> Table:
    """As of their last look. An array of commands has a row for each of its tasks."""
    jobs = list({job.id: job for whole in wholes for job in _tasks_of(whole, patterns)}.values())
    given = [_inputs(job, is_beside_sweeps) for job in jobs]
    columns = (
        list(dict.fromkeys(k for g in given for k in g if k != "code"))
        if is_beside_sweeps
        else _varied(given)
    )
    if any(each["name"] for each in given):
        columns = list(dict.fromkeys(["name", *columns]))
    columns = [
        key for key in columns if any(each.get(key) != "" for each in given) or key.startswith("-")
    ]
    rows, curves = [], {}
    for job, inputs, written in zip(
        jobs, given, metrics_of_jobs(jobs, patterns, with_curves), strict=True
    ):
        status, results = job.known(), written.values
        written.warn_of_problems(f"job {job.id}")
        row: Row = {"job": job.id, "state": status.state}
        row |= {key: _value(key, inputs[key]) for key in columns if key in inputs}
        if status.state == "succeeded" and not job.record.work.command:
            results = results | metrics_of(job.view().value_or_text)
        row = with_results(row, results, columns)
        if status.has_ended and status.state != "succeeded":
            row["error"] = describe_ending(status).partition("\n")[0]
        rows.append(row)
        curves[Table.key(row)] = written.curves
    return Table("Jobs", rows, columns, curves)


def _tasks_of(job: JobHandle, patterns: Sequence[str]) -> list[JobHandle]:
    record = job.record
    if job.call is None and record.work.is_map and (patterns or record.resources.metrics):
        return [job.part(call) for call in range(len(record.indices))]
    return [job]


def _inputs(job: JobHandle, is_beside_sweeps: bool) -> dict[str, str]:
    """Beside a sweep, an option's column is named as an axis would be."""
    record, call = job.record, job.call
    head, given = _parts(record)
    own = {"entry": head, "name": record.resources.name or ""}
    if call is not None and record.work.homes:
        point = sweep_of(job)
        given = {k: shown(v) for k, v in point.members[0].columns.items()} if point else {}
        own = {"name": job.name}
    elif call is not None:
        own["index"] = str(record.indices[call])
    given |= {f"env.{plain_name(name)}": text for name, text in record.resources.env.items()}
    given = {k.lstrip("-") if is_beside_sweeps else k: v for k, v in given.items()}
    return {f"arg.{k}" if k in (*own, "job", "state") else k: v for k, v in given.items()} | own


def _parts(record: Record) -> tuple[str, dict[str, str]]:
    """A function and its arguments, or a command up to its first option and then its options."""
    code = {"code": record.code[:8]} if record.code else {}
    if record.work.homes[1:]:
        return f"{len(record.work.homes):,} points, as {record.entry}", code
    if not record.work.command[1:]:
        return record.entry, record.arguments | code
    head: list[str] = []
    given: dict[str, str] = {}
    key = None
    for word in record.work.command:
        if re.match(r"--?[A-Za-z]|[\w.+]+=", word) and (head[1:] or word != "-m"):
            name, equals, value = word.partition("=")
            # A program may take the last of a repeated option, or all, so the column has all.
            key, earlier = name, f"{given[name]}, " if given.get(name) else ""
            given[key] = earlier + (value if equals else "")
        elif key is None:
            head.append(word)
        else:
            given[key] = f"{given[key].rstrip()} {word}".strip()
    return shlex.join(head), given | code


def _varied(tables: Sequence[dict[str, str]]) -> list[str]:
    """For a lone job, all that it was given."""
    keys = dict.fromkeys(key for table in tables for key in table)
    if len(tables) == 1:
        return [key for key in keys if key != "code"]
    return [key for key in keys if len({table.get(key) for table in tables}) > 1]


def _word(key: str, value: str) -> str:
    short = value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE - 1]}…"
    return f"{key} {short}".strip() if key.startswith("-") else f"{key}={short}"


def _value(key: str, text: str) -> object:
    """So that numbers sort as numbers. JSON can hold it."""
    value = text if key in ("code", "entry", "name") else read_value(text)
    is_plain = type(value) in (int, str, bool) or (type(value) is float and math.isfinite(value))
    return value if is_plain else text
