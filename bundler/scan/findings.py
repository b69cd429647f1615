"""What a build learns as it goes: the graph of reasons, and all that is wrong."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from bundle_runner.errors import BundleError
from bundler.config.project import Project
from bundler.scan.graph import GraphNode, UseSite, chain_to

WARNING_CODES = (
    "assumed-import",
    "command",
    "conda-variables",
    "dynamic-import",
    "dynamic-path",
    "dynamic-sys-path",
    "excluded-import",
    "git-ignored",
    "incomplete-environment",
    "missing-file",
    "missing-import",
    "missing-name",
    "relative-import",
    "script-state",
    "shadows-stdlib",
    "signature",
    "syntax-error",
    "undefined-name",
    "unpinned-model",
    "unresolved-pins",
)

# Those that are only ever notes.
NOTE_CODES = (
    "absolute-path",
    "argument-file",
    "compiled-on-host",
    "conda",
    "dropped-pin",
    "earlier-output",
    "edited-package",
    "gpu-build",
    "host-copy",
    "host-path",
    "late-header",
    "narrowed",
    "newer-glibc",
    "secret-file",
    "widened",
    *("local-version", "unusable-wheel"),  # Only stored bundles and policies have these two.
)

# Outside `--scope minimal`, these do not make the job differ from a local run: widening covers
# what is computed, and broken code that may never run is broken locally too.
MINOR_CODES = frozenset(
    {
        *("dynamic-import", "dynamic-sys-path", "git-ignored", "incomplete-environment"),
        *("missing-import", "missing-name", "relative-import", "syntax-error"),
    }
)
# minor: has a warning's code, but the job will likely match a local run. It is stored as a note.
Severity = Literal["error", "warning", "minor", "note"]


class Site(NamedTuple):
    """A line of a script that serialising warns about. The scan puts it under the entry's node."""

    node: str
    file: Path | None = None
    line: int | None = None


class Reason(NamedTuple):
    """Why something is in the bundle: the place that needs it, and how."""

    site: UseSite
    target: GraphNode
    why: str


class Problem(NamedTuple):
    severity: Severity
    code: str
    site: UseSite
    message: str  # Follows "file:line ", where there is a file.
    hint: str | None


class TooMuchData(BundleError):
    """The inputs are over the limit, and `--data` with each of `paths` would settle that."""

    def __init__(self, message: str, hint: str | None = None, paths: tuple[str, ...] = ()) -> None:
        super().__init__(message, hint)
        self.paths = paths


class AbsentFile(BundleError):
    """The job is sure to read `file`, which is not here."""

    def __init__(self, message: str, hint: str | None = None, file: Path = Path()) -> None:
        super().__init__(message, hint)
        self.file = file


@dataclass(repr=False, eq=False)
class Findings:
    """Why each thing is in a bundle or left out of it, and the problems found on the way."""

    entry: str
    project: Project
    reasons: dict[tuple[GraphNode, GraphNode], Reason] = field(default_factory=dict)
    left_out: dict[GraphNode, Reason] = field(default_factory=dict)
    problems: dict[Problem, None] = field(default_factory=dict)
    minor_codes: frozenset[str] = frozenset()  # Warnings with these are only minor.
    absent_file: Path | None = None  # Of the last error of that kind.
    large_data: list[str] = field(default_factory=list)  # The paths to offer as `--data`.
    host_environment: str | None = None  # The one that the job script activates, if not here.

    def quiet(self) -> Findings:
        """For what widening adds: its reasons are kept, and its problems are not reported."""
        return replace(self, problems={})

    @property
    def root(self) -> UseSite:
        return UseSite(GraphNode("entry", self.entry))

    def link(self, site: UseSite, target: GraphNode, why: str) -> None:
        if site.node != target and (site.node, target) not in self.reasons:
            self.reasons[site.node, target] = Reason(site, target, why)

    def leave_out(self, site: UseSite, target: GraphNode, why: str) -> None:
        self.left_out.setdefault(target, Reason(site, target, why))

    def report(
        self, severity: Severity, code: str, site: UseSite, message: str, hint: str | None = None
    ) -> None:
        if severity == "warning" and code in self.minor_codes:
            severity = "minor"
        self.problems[Problem(severity, code, site, message, hint)] = None

    def lower(self, severity: Severity, is_minor: Callable[[Problem], bool]) -> None:
        self.problems = {
            p._replace(severity="minor") if p.severity == severity and is_minor(p) else p: None
            for p in self.problems
        }

    def raise_errors(self) -> None:
        """All of them together, so that one round of fixes is enough."""
        errors = [problem for problem in self.problems if problem.severity == "error"]
        if errors:
            *others, last = errors
            blocks = [str(BundleError(self._describe(error), error.hint)) for error in others]
            message = "\nerror: ".join([*blocks, self._describe(last)])
            if self.large_data and all(error.code == "large-data" for error in errors):
                raise TooMuchData(message, last.hint, tuple(dict.fromkeys(self.large_data)))
            if self.absent_file and last.code == "missing-file":
                raise AbsentFile(message, last.hint, self.absent_file)
            raise BundleError(message, last.hint)

    def _describe(self, problem: Problem) -> str:
        text = f"{self.locate(problem.site)} {problem.message}".strip()
        if not problem.site.file:
            return text
        steps = []
        for site, target, _ in chain_to(problem.site.node, self.reasons):
            name = self.project.show(Path(target.name)) if target.kind == "file" else target.name
            if name not in (self.entry.partition(":")[0], *self.entry.split()):
                steps.append(f"{name} ({self.locate(site)})" if site.file else name)
        return f"{text}\n  needed by: {' → '.join([self.entry, *steps])}"

    def locate(self, site: UseSite) -> str:
        name = self.project.show(site.file) if site.file else ""
        return f"{name}:{site.line}" if name and site.line else name
