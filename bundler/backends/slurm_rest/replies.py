"""What slurmrestd answers, in any version of its API."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from bundle_runner.lazy import regex
from bundler.backends.batch.slurm import parse as slurm
from bundler.backends.scheduler import Report, element_of

Document = dict[str, Any]

_UNKNOWN_JOB, _ALREADY_DONE = 2017, 2021
_AUTHENTICATION = regex(r"authentication|credential|token", re.IGNORECASE)


class Answer(NamedTuple):
    status: int  # HTTP's, which may be 200 although there are errors.
    document: Document

    @classmethod
    def of(cls, status: int, text: str) -> Answer:
        try:
            document = json.loads(text)
        except ValueError:
            document = None
        if not isinstance(document, dict) or (status != 200 and not document.get("errors")):
            # A proxy's page, or slurmrestd's own refusal before it gets to the API.
            said = " ".join(re.sub(r"<.*?>", " ", text).split())[:200]
            document = {"errors": [{"error": f"HTTP {status}: {said}".rstrip(": ")}]}
        return cls(status, document)

    @property
    def errors(self) -> str:
        return self._texts("errors")

    @property
    def warnings(self) -> str:
        return self._texts("warnings")

    @property
    def is_refused_login(self) -> bool:
        return self.status in (401, 403, 511) or bool(_AUTHENTICATION.search(self.errors))

    @property
    def is_about_a_past_job(self) -> bool:
        errors = self.document.get("errors") or ()
        codes = {each.get("error_number", each.get("error_code")) for each in errors}
        return bool(codes) and codes <= {_UNKNOWN_JOB, _ALREADY_DONE}

    @property
    def job_id(self) -> int | None:
        """Slurm may queue a job and also say why it cannot start yet."""
        return number(self.document.get("job_id")) or None

    @property
    def release(self) -> tuple[int, int] | None:
        meta = self.document.get("meta", {})
        text = (meta.get("slurm") or meta.get("Slurm") or {}).get("release", "")
        found = re.match(r"(\d+)\.(\d+)", text)
        return (int(found[1]), int(found[2])) if found else None

    def _texts(self, kind: str) -> str:
        parts = (
            dict.fromkeys(filter(None, (each.get("description"), each.get("error"))))
            for each in self.document.get(kind) or ()
        )
        return "\n".join(": ".join(each) or "an unnamed error" for each in parts)


def number(value: Any) -> int | None:
    """From version 39 on, one that may be unset is an object."""
    if isinstance(value, dict):
        value = value.get("number") if value.get("set") and not value.get("infinite") else None
    return value if isinstance(value, int) else None


def id_of(job: Document) -> str:
    return str(number(job.get("array_job_id")) or number(job.get("job_id")))


def key_of(job: Document) -> str:
    """The elements that have yet to start share one record, which stands for the whole array."""
    element = number(job.get("array_task_id")) if number(job.get("array_job_id")) else None
    return id_of(job) if element is None else element_of(id_of(job), element)


def report_of(job: Document) -> Report:
    state = job.get("job_state") or "PENDING"
    names = [state] if isinstance(state, str) else state  # From version 40: the base, then flags.
    name = "COMPLETING" if "COMPLETING" in names else names[0]
    reason, where = job.get("state_reason") or "None", job.get("nodes") or ""
    report = slurm.report_of(name, reason, where=where)
    if "," in job.get("partition", ""):  # The reason holds for one of them only.
        report = replace(report, never_starts=False)
    if report.state != "running":
        return report
    minutes = number(job.get("time_limit"))
    limit = f"{minutes // 60}:{minutes % 60:02}:00" if minutes else "UNLIMITED"
    granted = slurm.granted(job.get("partition", ""), limit, job.get("tres_alloc_str") or "")
    return replace(report, granted=granted)
