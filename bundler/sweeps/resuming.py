"""Resumes a sweep or one of its points: today's file and code, on what each point has left."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.wrappers.points import PLACEHOLDER
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.jobs.finding import FoundSweep, latest_jobs
from bundler.jobs.sweep_records import PointRecord
from bundler.launch.request import Progress
from bundler.launch.resuming import project_of
from bundler.scan.modules.environment import Environment
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.launch import Additions, SweepLaunch
from bundler.sweeps.study import Overrides, read_study


def plan_resumption(
    found: FoundSweep,
    words: Overrides,
    given: Additions,
    environment: Environment | None = None,
) -> list[tuple[SweepLaunch, list[PointRecord], str]]:
    """A launch for each group of points that were given the same, with what that now comes to."""
    record = found.record
    project, file = _project_and_file(found)
    earlier = json.loads(record.overrides)
    overrides, added = _told_apart(words, file, earlier, project)
    groups: dict[str, list[PointRecord]] = {}
    for member in found.members:
        groups.setdefault(member.changes, []).append(member)
    launches = []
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
        launch = SweepLaunch(
            file,
            [*earlier, *changes["overrides"]],
            record.cluster,
            environment,
            additions,
            project,
            "resume",
        )
        launches.append((launch, members, json.dumps(changes, default=str)))
    return launches


def resume_sweep(
    found: FoundSweep,
    words: Overrides,
    given: Additions,
    progress: Progress,
    environment: Environment | None = None,
) -> SweepHandle:
    """`words` are KEY=VALUE, or further arguments of the sweep's command."""
    launches = plan_resumption(found, words, given, environment)
    for launch, members, _ in launches:
        launch.keep_only(members, progress)
    record = found.record
    for launch, members, changes in launches:
        record = launch.resume(record, members, changes, progress)
    point = found.point and next(m for m in record.members if m.name == found.point.name)
    return SweepHandle(FoundSweep(record, point), launches[0][0].host)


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


def _told_apart(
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
