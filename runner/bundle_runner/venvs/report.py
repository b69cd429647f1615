"""What `runner.pyz prepare` tells the laptop, as lines of JSON among a shell's other output."""

from __future__ import annotations

import json
from typing import Optional

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import records
from bundle_runner.formats.rundir import REPORT_PREFIX
from bundle_runner.frozen import frozen
from bundle_runner.venvs.indexes import Lacking


class CannotRun(BundleError):
    """The job is sure to fail, for lack of an import or a program."""

    def __init__(self, message: str, hint: str | None = None, module: str | None = None) -> None:
        super().__init__(message, hint)
        self.module = module  # One that a library imports, and that the venv lacks.


@frozen
class VenvReport:
    """One line: progress, success or a failure. Stored runners print these field names."""

    progress: Optional[str] = None
    ready: Optional[str] = None  # A summary for the user.
    venv: Optional[str] = None  # Its name in the cache. None for the host's own environment.
    error: Optional[str] = None  # Why the venv could not be made.
    lacks: Optional[str] = None  # What the laptop could send to fix that.
    pins: Optional[tuple[str, ...]] = None  # The names of those that the host could not install.
    refusal: Optional[str] = None  # Why the preflight check failed.
    module: Optional[str] = None  # The module that the check found missing.
    hint: Optional[str] = None
    fetched: Optional[int] = None  # From `runner.pyz fetch`: the bytes of models so far.

    @classmethod
    def of_error(cls, error: BundleError) -> VenvReport:
        if isinstance(error, CannotRun):
            return cls(refusal=error.message, hint=error.hint, module=error.module)
        if isinstance(error, Lacking):
            return cls(error=error.message, hint=error.hint, lacks=error.what, pins=error.pins)
        return cls(error=error.message, hint=error.hint)

    @classmethod
    def parse(cls, line: str) -> VenvReport | None:
        """Returns None for a line that is not a report."""
        if not line.startswith(REPORT_PREFIX):
            return None
        return records.from_plain(cls, json.loads(line.removeprefix(REPORT_PREFIX)))

    def line(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        if self.error or self.refusal:  # Earlier releases read these, even when they are null.
            fields = {"hint": None, "module": None, **fields}
        return REPORT_PREFIX + json.dumps(fields)

    def raise_if_failed(self) -> None:
        if self.refusal:
            raise CannotRun(self.refusal, self.hint, self.module)
        if self.error and self.lacks:
            raise Lacking(self.error, self.hint, self.lacks, self.pins or ())
        if self.error:
            raise HostError(self.error, self.hint)
