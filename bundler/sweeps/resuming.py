"""Resumes a sweep or one of its points: today's file and code, on what each point has left."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.wrappers.points import PLACEHOLDER
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.config.units import counted
from bundler.jobs.finding import FoundSweep, latest_jobs
from bundler.jobs.handle import look_at
from bundler.jobs.site import Site
from bundler.jobs.sweep_records import PointRecord, SweepRecord
from bundler.launch.request import Progress
from bundler.launch.resumed_files import written_in
from bundler.launch.resuming import project_of
from bundler.scan.modules.environment import Environment
from bundler.sweeps.folders import PointLabel, folder_to_resume_in, have_begun, labels_under
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.launch import Due, queue_points
from bundler.sweeps.plan import INPUT_PARTS, Additions, SweepPlan
from bundler.sweeps.points import PlannedPoint
from bundler.sweeps.study import Overrides, read_study

_MOST_LISTED = 20  # Of the points that are resumed, to learn what their files are called.


class Resumed(NamedTuple):
    """Points that have had the same changes so far, and the plan that resumes them."""

    plan: SweepPlan
    members: list[PointRecord]
    sources: list[str]  # For each, the folder whose files it gets.
    changes: str  # As a point's record keeps them.


def plan_resumption(
    found: FoundSweep,
    words: Overrides,
    given: Additions,
    progress: Progress,
    environment: Environment | None = None,
) -> list[Resumed]:
    """Checks all that can be checked, and submits nothing."""
    record = found.record
    project, file = _project_and_file(found)
    earlier = json.loads(record.overrides)
    overrides, added = _split_words(words, file, earlier, project)
    groups: dict[str, list[PointRecord]] = {}
    for member in found.members:
        groups.setdefault(member.changes, []).append(member)
    parts = []
    for text, members in groups.items():
        had = json.loads(text)
        resources = given.resources.over_earlier(
            records.from_plain(Resources, had.get("resources", {}))
        )
        content = given.content.over(records.from_plain(Content, had.get("content", {})))
        changes: dict[str, Any] = {
            "overrides": [*had.get("overrides", ()), *overrides],
            "words": [*had.get("words", ()), *added],
            "resources": _set_fields(resources, ("on", "rebuild_env")),
            "content": _set_fields(content),
        }
        additions = Additions(given.after, resources, content, tuple(changes["words"]))
        all_overrides = [*earlier, *changes["overrides"]]
        plan = SweepPlan(
            file, all_overrides, record.cluster, environment, additions, project, "resume"
        )
        plan.points = list(_planned_for(members, plan))
        labels = labels_under(plan.site.host, record.root)
        sources = _folders_with_files(members, labels, plan.site)
        sent = {name: digest for each in sources for name, digest in labels[each].code.items()}
        plan.go_on_from(set(written_in(plan.site.host, sources[:_MOST_LISTED])), sent, progress)
        plan.check()
        parts.append(Resumed(plan, members, sources, json.dumps(changes, default=str)))
    return parts


def resume_sweep(
    found: FoundSweep,
    words: Overrides,
    given: Additions,
    progress: Progress,
    environment: Environment | None = None,
) -> SweepHandle:
    """`words` are KEY=VALUE, or further arguments of the sweep's command."""
    parts, record = plan_resumption(found, words, given, progress, environment), found.record
    texts = [f"{k}={v}" for k, v in words.items()] if isinstance(words, Mapping) else words
    for part in parts:
        record = _resume(part, record, " ".join(map(str, texts)) or "yes", progress)
    point = found.point and next(m for m in record.members if m.name == found.point.name)
    return SweepHandle(FoundSweep(record, point), parts[0].plan.site.host)


def _planned_for(members: Sequence[PointRecord], plan: SweepPlan) -> Iterator[PlannedPoint]:
    by_parameters = {json.dumps(each.parameters, sort_keys=True): each for each in plan.points}
    for member in members:
        planned = by_parameters.get(json.dumps(member.columns, sort_keys=True))
        if planned is None:
            raise BundleError(
                f"as it is given now, the sweep no longer has the point {member.name}",
                "leave the values of its axes as they were: another value makes another point",
            )
        if planned.point.search:
            hint = "resume the other points by their names"
            raise BundleError(f"{member.name} is a search, which cannot be resumed", hint)
        yield planned


def _folders_with_files(
    members: Sequence[PointRecord], labels: Mapping[str, PointLabel], site: Site
) -> list[str]:
    """A resumed point that has ended before it began stands for the one that it resumed."""
    jobs = latest_jobs(site.cluster.name, [member.folder for member in members])
    look_at(list(jobs.values()))
    usable = have_begun(site.host, list(labels))
    usable |= {folder for folder, job in jobs.items() if not job.known().has_ended}
    folders = []
    for member in members:
        folder = member.folder
        while folder in labels and folder not in usable:
            folder = labels[folder].resumes
        if folder not in labels:
            hint = "`bundle sweep` runs each point that has not succeeded, on today's code"
            raise BundleError(f"the point {member.name} has no files to resume from", hint)
        folders.append(folder)
    return folders


def _resume(part: Resumed, record: SweepRecord, words: str, progress: Progress) -> SweepRecord:
    """Each point gets a new folder, which takes its place in the record."""
    plan, host = part.plan, part.plan.site.host
    labels, versions, due = labels_under(host, record.root), plan.versions(plan.points), []
    generation = max(label.generation for label in labels.values()) + 1
    for planned, old, source, version in zip(
        plan.points, part.members, part.sources, versions, strict=True
    ):
        if not any(each.gives_files for each in plan.after):
            version |= {k: text for k, text in labels[source].code.items() if k in INPUT_PARTS}
        resumed = "; ".join(filter(None, [old.resumed, words]))
        label = PointLabel(
            planned.digest, version, old.name, source, generation, part.changes, resumed
        )
        member = plan.member(planned, folder_to_resume_in(old, labels))
        member = replace(member, given_name=old.name, changes=part.changes, resumed=resumed)
        due.append(Due(replace(planned, follows=None), member, label))
    progress.done("resume", f"{counted(len(due), 'point')} of {record.name}, with today's code")
    new = {old.folder: each.member for old, each in zip(part.members, due, strict=True)}
    members = tuple(new.get(member.folder, member) for member in record.members)
    record = replace(record, members=members, earlier=(*record.earlier, *new))
    try:
        return queue_points(plan, record, due, progress)
    except BundleError:  # A later sweep would take a folder with no job for a point to run.
        folders = [each.member.folder for each in due]
        queued = latest_jobs(record.cluster, folders)
        with suppress(BundleError):
            host.remove([folder for folder in folders if folder not in queued])
        raise


def _project_and_file(found: FoundSweep) -> tuple[Project, Path]:
    record = found.record
    job = next(iter(latest_jobs(record.cluster, [m.folder for m in found.members]).values()), None)
    folder, subfolder = (
        (job.record.project, job.record.subfolder) if job else (os.path.dirname(record.file), ".")
    )
    project = project_of(folder, record.project_name, subfolder)
    file = project.root / record.place if record.place else Path(record.file)
    if not file.is_file():
        raise BundleError(f"{file} is no longer there", "put the sweep's file back")
    return project, file


def _split_words(
    words: Overrides, file: Path, earlier: Sequence[Any], project: Project
) -> tuple[list[Any], list[str]]:
    """The overrides among the words, and the others. A command may take KEY=VALUE itself."""
    if isinstance(words, Mapping):
        return [dict(words)], []
    command = read_study(file, earlier, project).command
    keys = {match[1] for word in command for match in PLACEHOLDER.finditer(word)}

    def is_override(word: Any) -> bool:
        key, equals, _ = str(word).partition("=")
        is_ours = key in keys or key.startswith(("resources.", "env.", "file.", "overrides."))
        return not command or bool(equals and is_ours)

    return list(filter(is_override, words)), [str(w) for w in words if not is_override(w)]


def _set_fields(options: object, skipped: Sequence[str] = ()) -> dict[str, Any]:
    return {k: v for k, v in vars(options).items() if v not in (None, (), {}) and k not in skipped}
