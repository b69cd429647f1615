"""Refuses the inputs that cannot travel, and notes what stays behind."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from bundle_runner.formats.manifest import HostInput
from bundle_runner.lazy import regex
from bundler.project.inventory import MOST_FILES
from bundler.scan.data.collect import Collector
from bundler.scan.data.matcher import Match, roles_of
from bundler.scan.data.mentions import Origin, PathMention, places_of
from bundler.scan.data.policy import FAULT_CODES, Evidence, evidence_of, subject_of
from bundler.scan.findings import Severity
from bundler.scan.graph import GraphNode
from bundler.scan.layout import is_below
from bundler.scan.processes import Reach
from bundler.scan.source.patterns import before_gaps, show_pattern, to_glob

_MOST_LISTED = 5
_OF_THE_SYSTEM = regex(
    r"/(dev|proc|sys|etc|usr|bin|sbin|lib\w*|run|opt|System|Library|Applications)(/|$)|/tmp/?$"
)
_TEMPORARY = regex(r"/(tmp|var)/")
_LIKE_STORAGE = regex(r"/(scratch|work|data\w*|home|users|Users|mnt|projects?|nas|gpfs)/")


def report_data(collector: Collector, reach: Reach) -> None:
    for match in collector.matches:
        if match.is_too_large:
            _report_too_large(collector, match, reach)
        elif match.evidence and match.evidence >= Evidence.PATH and not match.mention.home:
            _report_ignored(collector, match)
    collector.data.findings.lower(
        "error", lambda problem: problem.code in FAULT_CODES and not reach.covers(problem.site)
    )
    _report_absent(collector)
    _report_computed(collector)


def host_inputs(collector: Collector, reach: Reach) -> tuple[HostInput, ...]:
    """What the job reads outside the project and this machine has, so the host must have it too."""
    workspace, findings = collector.data.workspace, collector.data.findings
    found: dict[str, HostInput] = {}
    for mention, pattern in collector.path_notes.on_host:
        folder = before_gaps(pattern)
        is_provided = workspace.selection.is_data(pattern) or _OF_THE_SYSTEM.match(str(pattern))
        if is_provided or len(folder.parts) < 2 or workspace.selection.matches_exclude(folder):
            continue
        _note_host_path(collector, mention, pattern)
        if (
            places_of(pattern, collector.data.workspace.files)
            and _is_input(collector, mention, folder)
            and reach.covers(mention.site)
        ):
            path = to_glob(_as_written(pattern, mention))
            where = findings.locate(mention.site) or "the job"
            found.setdefault(path, HostInput(path, _as_written(folder, mention), where))
    return tuple(found[path] for path in sorted(found))


def _is_input(collector: Collector, mention: PathMention, folder: Path) -> bool:
    is_default = mention.origin is Origin.CODE and mention.key in collector.overridden
    roles = roles_of(mention, collector.roles)
    # Libraries fill their hidden caches by themselves.
    is_cache = any(part.startswith(".") for part in folder.parts) and "read" not in roles
    evidence = evidence_of(roles, True, mention.origin is Origin.COMMAND)
    is_folder_test = mention.use == "test" and os.path.isdir(folder)
    return evidence is Evidence.INPUT and not (is_default or is_cache or is_folder_test)


def _as_written(path: Path, mention: PathMention) -> str:
    is_in_home = mention.text.startswith("~") and path.is_relative_to(Path.home())
    return f"~/{path.relative_to(Path.home())}" if is_in_home else str(path)


def _note_host_path(collector: Collector, mention: PathMention, pattern: Path) -> None:
    text = show_pattern(_as_written(pattern, mention))
    is_path = mention.use != "text" or _LIKE_STORAGE.match(text) or os.path.isfile(text)
    if is_path and not _TEMPORARY.match(text) and len(text.strip("/~*.")) > 1:
        message = f"{subject_of(mention.site)}names {text}, which is expected on the host"
        collector.data.findings.report("note", "host-path", mention.site, message)


def _report_too_large(collector: Collector, match: Match, reach: Reach) -> None:
    findings, site = collector.data.findings, match.mention.site
    place = before_gaps(match.pattern)
    shown = show_pattern(findings.project.show(match.pattern))
    findings.leave_out(site, GraphNode.file(place), "it is too large to send unasked")
    is_needed = match.evidence is Evidence.INPUT and not any(_chosen_below(collector, match, place))
    if not (is_needed and reach.covers(site)):
        if match.evidence is not Evidence.WORD and match.mention.origin >= Origin.CONFIG:
            message = f"{subject_of(site)}may read {shown}, which is too large to send unasked"
            findings.report("note", "argument-file", site, message)
        return
    is_whole = not is_below(findings.project.cwd, place)
    name = shlex.quote(findings.project.show(place) if is_whole else shown)
    # What `--data` links in is read-only.
    is_written = any("write" in each.roles for each in _matches_below(collector, place))
    fixes = [f"send it with --include {name}", f"go without it with --exclude {name}"]
    if is_whole and not is_written:
        fixes = [f"keep it on the host with --data {name}", *fixes]
        findings.large_data.append(findings.project.show(place))
    message = (
        f"{subject_of(site)}reads {shown}, with which the inputs are over the limit of "
        f"100 MB or {MOST_FILES:,} files"
    )
    hint = f"{', '.join(fixes)}, or link the host's copy with --mount"
    findings.report("error", "large-data", site, message, hint)


def _report_ignored(collector: Collector, match: Match) -> None:
    data, site, place = collector.data, match.mention.site, match.places[0]
    workspace, is_folder = data.workspace, os.path.isdir(place)
    is_sent = is_folder or (None, place) in data.files
    if not is_sent or place in workspace.selection.included or place in workspace.files.tracked:
        return
    if workspace.files.is_ignored(place, is_folder):
        message = f"{subject_of(site)}names {workspace.project.show(place)}, which git ignores"
        data.findings.report("minor", "git-ignored", site, f"{message}; it travels")


def _matches_below(collector: Collector, folder: Path) -> Iterator[Match]:
    return (match for match in collector.matches if is_below(match.pattern, folder))


def _chosen_below(collector: Collector, match: Match, folder: Path) -> Iterator[Match]:
    """With `--dataset small`, the code's `data/` stands for `data/small/` alone."""
    for other in _matches_below(collector, folder):
        is_inside = before_gaps(other.pattern) != folder and other.evidence is Evidence.INPUT
        is_choice = other.mention.origin >= Origin.CONFIG
        if is_inside and is_choice and match.mention.use != "list":
            yield other


def _report_absent(collector: Collector) -> None:
    workspace, findings = collector.data.workspace, collector.data.findings
    for mention, file in collector.path_notes.absent:
        is_made = any(is_below(file, each) for each in collector.path_notes.written)
        if not (is_made or workspace.selection.excludes(file)):
            message = f"reads {workspace.project.show(file)}, which does not exist here"
            hint = "if the job, --mount or an earlier job supplies it, say so with --exclude"
            findings.report("warning", "missing-file", mention.site, message, hint)


def _report_computed(collector: Collector) -> None:
    workspace, findings = collector.data.workspace, collector.data.findings
    severity: Severity = "warning" if workspace.scope == "minimal" else "minor"
    if workspace.content.include:  # The user has said which files those may be.
        return
    for site in (s for s in collector.path_notes.computed if s.file and s.file.suffix == ".py"):
        message = "builds a path whose file name is computed"
        hint = "send the files that it may mean with --include"
        findings.report(severity, "dynamic-path", site, message, hint)


def note_outputs(collector: Collector) -> None:
    """Notes the earlier outputs that stay. Only a widened bundle may depend on those."""
    data, names = collector.data, set()
    for match in collector.matches:
        place = match.places[0]
        if match.evidence is not Evidence.OUTPUT or any(is_below(f, place) for _, f in data.files):
            continue
        if os.path.isfile(place) or data.workspace.files.entries(place) != []:
            names.add(show_pattern(data.workspace.project.show(match.pattern)))
            why = "the code only writes there"
            data.findings.leave_out(match.mention.site, GraphNode.file(place), why)
    if names:
        more = " and more" if len(names) > _MOST_LISTED else ""
        message = f"earlier outputs stay here: {', '.join(sorted(names)[:_MOST_LISTED])}{more}"
        data.findings.report("minor", "earlier-output", data.findings.root, message)
