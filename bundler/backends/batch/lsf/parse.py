"""What LSF's commands print, and what its states and reasons mean."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from bundle_runner.formats import rundir
from bundler.backends.scheduler import Report, element_of

FIELDS = (
    "jobid jobindex stat queue slots exec_host exit_code exit_reason pend_reason job_description"
)

# Any state that is not here is not final.
_STATES: dict[str, rundir.State] = {
    "PEND": "pending",
    "PSUSP": "pending",
    "WAIT": "pending",
    "PROV": "pending",
    "DONE": "succeeded",
    "PDONE": "succeeded",
    "PERR": "succeeded",
    "UNKWN": "unknown",
    "ZOMBI": "lost",
}
_STORIES = {
    "PSUSP": "it is held, until `bresume`",
    "USUSP": "it is suspended, until `bresume`",
    "SSUSP": "LSF has suspended it",
    "UNKWN": "LSF has lost touch with its host",
    "ZOMBI": "its host failed",
}
# Some releases give the code with the sentence, and others the sentence alone.
_ENDINGS: dict[str, rundir.State] = {
    r"TERM_(RUNLIMIT|DEADLINE|CPULIMIT)|run time limit|deadline|CPU usage limit": "timeout",
    r"TERM_(MEMLIMIT|SWAP)|(memory|swap) usage limit": "out_of_memory",
    r"TERM_(PREEMPT|REQUEUE|ZOMBIE|WINDOW|LOAD)|preemption|requeued": "lost",
    r"TERM_(FORCE_|BUCKET_KILL|OWNER|ADMIN|ORPHAN)|killed by (owner|root)|orphan": "cancelled",
}

Record = Mapping[str, str]


def records_in(output: str) -> list[Record] | None:
    """From `bjobs -json`, among banners. Returns None if LSF did not answer."""
    for start in re.finditer(r'\{\s*"COMMAND"', output):
        try:
            # A pending reason may hold raw line breaks.
            document, _ = json.JSONDecoder(strict=False).raw_decode(output, start.start())
        except ValueError:
            continue
        records = document.get("RECORDS", [])
        if all(_is_absence(record["ERROR"]) for record in records if "ERROR" in record):
            return [record for record in records if "ERROR" not in record]
    # Sites differ in the exit status for an unknown job, so only the words tell.
    return [] if "{" not in output and _is_absence(output) else None


def key_of(job: str, index: str | None) -> str:
    """LSF counts elements from 1, and gives 0 for a job that is no array."""
    return element_of(job, int(index) - 1) if index and index.isdecimal() and int(index) else job


def report_of(record: Record) -> Report:
    said = {key: " ".join(value.split()) for key, value in record.items() if value != "-"}
    name = said.get("STAT", "")
    if name == "EXIT":
        return _exit_report(said.get("EXIT_REASON", ""), said.get("EXIT_CODE", ""))
    state = _STATES.get(name, "running")
    if name in _STORIES or state != "running":
        reason = said.get("PEND_REASON", "").rstrip(";") if state == "pending" else ""
        return Report(state, _STORIES.get(name, reason), may_return=name == "ZOMBI")
    # As `4*hostA:4*hostB`, or with a host named once for each slot.
    hosts = dict.fromkeys(part.rpartition("*")[2] for part in said.get("EXEC_HOST", "").split(":"))
    granted = " ".join(f"{key.lower()}={said[key]}" for key in ("QUEUE", "SLOTS") if said.get(key))
    return Report(state, f"on {','.join(hosts)}" * any(hosts), granted)


def history_in(output: str) -> dict[str, Report]:
    """From `bhist -l`, which breaks its lines anywhere, even inside a word."""
    text, reports = re.sub(r"\n {21}", "", output), {}
    heads = r"^Job <(\d+)(?:\[(\d+)\])?>(.*?)(?=^Job <|\Z)"
    for job, index, story in re.findall(heads, text, re.MULTILINE | re.DOTALL):
        last_run = re.split(r": (?:Dispatched|Pending|Starting)\b", story)[-1]
        reason = re.search(r"Completed <exit>; (TERM_[^;\n]*)", last_run)
        code = re.search(r": Exited(?: with exit code (\d+))?", last_run)
        if reason or code:
            report = _exit_report(reason[1] if reason else "", (code and code[1]) or "")
            reports[key_of(job, index)] = Report(report.state, report.detail)
        elif ": Done successfully" in last_run:
            reports[key_of(job, index)] = Report("succeeded")
    return reports


def _exit_report(reason: str, code: str) -> Report:
    states = [state for sign, state in _ENDINGS.items() if re.search(sign, reason)]
    state: rundir.State = states[0] if states else "failed"
    said = reason.rstrip(".") or (f"EXIT, with status {code}" if code else "EXIT")
    is_requeued = state == "lost" or code == str(rundir.REQUEUE_STATUS)
    return Report(state, f"LSF says {said}", may_return=is_requeued)


def _is_absence(text: str) -> bool:
    return bool(re.search(r"Job <.*> is not found|No (\w+ )?job found", text))
