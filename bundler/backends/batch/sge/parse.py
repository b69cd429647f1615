"""What Grid Engine's commands print, and what its states mean."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from bundle_runner.formats.rundir import Failure
from bundler.backends.scheduler import Report, SchedulerJobId, element_of, marker_of

Fields = Mapping[str, str]


def queue_rows(output: str) -> list[Fields] | None:
    """From `qstat -xml`, among banners. Returns None if Grid Engine did not answer."""
    # Not an XML parser: qstat copies the names of the user's other jobs without checking them.
    document = re.search(r"<job_info\s.*</job_info>", output, re.DOTALL)
    if document is None or "<queue_info" not in document[0]:
        return None
    rows = re.findall(r"<job_list\b.*?</job_list>", document[0], re.DOTALL)
    return [dict(re.findall(r"<(\w+)>([^<]*)</\1>", row)) for row in rows]


def queue_reports(output: str, tickets: Collection[SchedulerJobId]) -> dict[str, Report] | None:
    rows = queue_rows(output)
    if rows is None:
        return None
    reasons = dict(re.findall(r"^job_number: +(\d+)\nerror reason[ \d]*: +(.*)", output, re.M))
    return {
        _key(ticket.id, row.get("tasks", "")): _queue_report(row, reasons.get(ticket.id))
        for ticket in tickets
        for row in rows
        if row["JB_job_number"] == ticket.id and is_named_for(ticket.job, row["JB_name"])
    }


def accounting_reports(output: str, tickets: Collection[SchedulerJobId]) -> dict[str, Report]:
    """From `qacct -j`, which prints a record for each attempt, the latest last."""
    jobs, reports = dict(tickets), {}
    for record in re.split(r"^=+$", output, flags=re.MULTILINE):
        fields = dict(re.findall(r"^(\w+) +(.*?) *$", record, re.MULTILINE))
        number = fields.get("jobnumber", "")
        if number in jobs and is_named_for(jobs[number], fields.get("jobname", "")):
            reports[_key(number, fields.get("taskid", ""))] = _accounting_report(fields)
    return reports


def is_named_for(job_id: str, name: str) -> bool:
    """Grid Engine's ids start again from 1 sooner or later, so an id alone proves nothing."""
    return marker_of(job_id, "") in name


def is_in_error(row: Fields) -> bool:
    return "E" in row["state"]


def _key(number: str, index: str) -> str:
    """Grid Engine counts elements from 1."""
    return element_of(number, int(index) - 1) if index.isdecimal() else number


def _queue_report(row: Fields, reason: str | None) -> Report:
    letters = row["state"]
    if is_in_error(row):
        message = f"Grid Engine could not start it: {reason or 'it gave no reason'}"
        hint = "check that the compute nodes can write to the profile's `root`"
        return Report(
            "failed", f"its state was {letters}", failure=Failure("environment", message, hint=hint)
        )
    if "q" in letters:
        held = "it waits for the jobs that it depends on, or for `qrls`"
        return Report("pending", held if "h" in letters else "")
    if set(letters) & set("sST"):
        return Report("running", "Grid Engine has suspended it")
    queue, _, host = row.get("queue_name", "").partition("@")
    return Report("running", f"on {host}", f"queue={queue}")


def _accounting_report(fields: Fields) -> Report:
    # `failed` is Grid Engine's verdict, as `37 : qmaster enforced h_rt, h_cpu, or h_vmem limit`.
    failed, status = (" ".join(fields.get(key, "").split()) for key in ("failed", "exit_status"))
    if failed != "0":
        return Report("lost", f"Grid Engine says failed {failed}, with exit status {status}")
    if status != "0":
        return Report("failed", f"Grid Engine says exit status {status}")
    return Report("succeeded")
