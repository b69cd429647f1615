"""What tells several jobs apart: in the list of jobs, and in a table of their results."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Sequence

from bundle_runner.errors import BundleError
from bundle_runner.wrappers.metrics import metrics_of
from bundler.cli import console
from bundler.config.resources import as_flags
from bundler.contents.arguments import read_value
from bundler.jobs.finding import find_job
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record
from bundler.jobs.status import Status, describe_ending
from bundler.sweeps.handle import find_sweep
from bundler.sweeps.tables import Row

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
            words[0]: shlex.join(words[1:]) for name, words in flags.items() if name != "name"
        }
        groups.setdefault(head, []).append(given)
    varied = {head: _varied(group) for head, group in groups.items()}
    return [
        " ".join([head, *(_word(k, given[k]) for k in varied[head] if k in given)])
        for head, given in parts
    ]


def result_rows(
    jobs: Sequence[JobHandle], statuses: Sequence[Status]
) -> tuple[list[Row], list[str]]:
    """Also gives the columns that say what each job was given."""
    given = [_inputs(job) for job in jobs]
    columns, rows = _varied(given), []
    for job, status, inputs in zip(jobs, statuses, given, strict=True):
        row: Row = {"job": job.id, "state": status.state}
        row |= {key: _value(key, inputs[key]) for key in columns if key in inputs}
        if status.state != "succeeded":
            row["error"] = describe_ending(status).partition("\n")[0]
        elif not job.record.work.command:
            metrics, taken = metrics_of(job.view().value_or_text), {*row, *columns, "error"}
            row |= {f"result.{k}" if k in taken else k: v for k, v in metrics.items()}
        rows.append(row)
    return rows, columns


def _inputs(job: JobHandle) -> dict[str, str]:
    head, given = _parts(job.record)
    own = {"entry": head, "name": job.record.resources.name or ""}
    return {f"arg.{k}" if k in (*own, "job", "state") else k: v for k, v in given.items()} | own


def _parts(record: Record) -> tuple[str, dict[str, str]]:
    """A function and its arguments, or a command up to its first option and then its options."""
    code = {"code": record.code[:8]} if record.code else {}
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


def jobs_from(job_ids: Sequence[str], cluster: str | None) -> list[JobHandle]:
    """All are found before any is acted on. With no id, the last one."""
    if job_ids[1:] and (sweep := next(filter(find_sweep, job_ids), None)):
        raise BundleError(
            f"{sweep} is a sweep, which cannot be named with other jobs", "name it alone"
        )
    found = [job_from(job_id, cluster) for job_id in job_ids] or [job_from(None, cluster)]
    jobs = list({job.id: job for job in found}.values())
    for job in jobs:
        job.follow()  # So that they share a login.
    return jobs


def job_from(job_id: str | None, cluster: str | None) -> JobHandle:
    job = JobHandle(*find_job(job_id, cluster))
    if job_id is None:
        console.step("job", f"{job.id}, this project's last: {job.record.entry}")
    return job
