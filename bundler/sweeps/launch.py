"""From a sweep's plan to queued jobs: an array for each set of resources, and a record."""

from __future__ import annotations

import json
import os
import pickle
import posixpath
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.journal import Order
from bundle_runner.formats.rundir import AwaitedPoint
from bundler.config.units import counted
from bundler.jobs import sweep_records
from bundler.jobs.finding import FoundSweep
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import handle_of
from bundler.jobs.job_records import Work
from bundler.jobs.sweep_records import PointRecord, SweepRecord
from bundler.launch.history import order_of, submit_orders
from bundler.launch.request import Prerequisite, Progress
from bundler.sweeps.folders import (
    PointLabel,
    assign_folders,
    find_root,
    folders_to_run,
    have_begun,
    labels_under,
)
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.plan import INPUT_PARTS, SweepPlan, groups_of
from bundler.sweeps.points import PlannedPoint

Stale = Literal["rerun", "keep"]


class Due(NamedTuple):
    """A point that is to be queued."""

    planned: PlannedPoint
    member: PointRecord
    label: PointLabel


def submit_sweep(
    plan: SweepPlan, progress: Progress, is_agreed: bool, stale: Stale | None = None
) -> SweepHandle:
    """`stale` says what becomes of points that were run with other code, pins or data."""
    if stale not in (None, *get_args(Stale)):
        raise BundleError(f"stale cannot be {stale!r}", 'give "rerun" or "keep"')
    plan.check()
    site, root = plan.site, find_root(plan.study, plan.site)
    labels, versions = labels_under(site.host, root), plan.versions(plan.points)
    folders = assign_folders(plan.points, root, labels, versions, stale == "rerun")
    to_run = folders_to_run(site, folders)
    unfinished = have_begun(site.host, [folder for folder in labels if folder in to_run])
    names = Counter(labels[f].name or posixpath.basename(f) for f in folders if f in labels)
    members, due, changes = [], [], {}
    for planned, folder, version in zip(plan.points, folders, versions, strict=True):
        label = labels.get(folder) or PointLabel(planned.digest)
        if label.resumes and label.digest != planned.digest:
            _refuse_replaced_value(plan, label)
        is_due, changed = folder in to_run and not label.resumes, label.changed(version)
        if is_due:  # A failed point takes new code, so only changed inputs make it stale.
            changed = [name for name in changed if name in INPUT_PARTS and folder in unfinished]
        changes[folder] = changed
        member = replace(
            plan.member(planned, folder),
            stale=", ".join(changed),
            given_name=label.name if names[label.name] == 1 else "",
            changes=label.changes or "{}",
            resumed=label.resumed,
        )
        members.append(member)
        if is_due:
            code = version | {name: label.code[name] for name in changed}
            due.append(Due(planned, member, replace(label, code=code)))
    if any(changes.values()) and stale is None:
        return submit_sweep(plan, progress, is_agreed, _ask_about_stale(changes, progress))
    hours = plan.hours([each.planned for each in due])
    question = f"Submit {counted(len(due), 'point')} to {site.cluster.name} ({hours})?"
    if len(due) > plan.study.ask_above and not is_agreed and not progress.confirm(question):
        raise BundleError("nothing was submitted", "--dry-run shows the points")
    progress.done("points", f"{len(due)} of {len(plan.points)} to submit, under {root}")
    _mention_resumed([each for each in members if each.resumed], to_run, progress)
    record = queue_points(plan, _record(plan, root, members), due, progress)
    return SweepHandle(FoundSweep(record), site.host)


def queue_points(
    plan: SweepPlan, record: SweepRecord, due: Sequence[Due], progress: Progress
) -> SweepRecord:
    """The record is saved once a job is queued, so a refusal leaves the sweep as it was."""
    by_point, ahead = {id(each.planned): each for each in due}, list[Prerequisite]()
    # A resumed point that is still to be queued keeps its earlier folder.
    earlier = {m.name: m for m in (sweep_records.recorded(record.id) or record).members}
    unqueued = {d.member.folder: earlier[d.member.name] for d in due if d.label.resumes}
    for group in groups_of([each.planned for each in due]):
        own = [by_point[id(each)] for each in group]
        job = _submit_group(plan, own, ahead, progress)
        for each in own:
            unqueued.pop(each.member.folder, None)
        members = tuple(unqueued.get(member.folder, member) for member in record.members)
        sweep_records.save(replace(record, members=members, submitted=time.time()), plan.site)
        if plan.study.throttle:  # It holds for one array, so the next one waits.
            ahead = [Prerequisite(job.record, must_succeed=False)]
    record = replace(record, submitted=time.time())
    sweep_records.save(record, plan.site)
    return record


def _refuse_replaced_value(plan: SweepPlan, label: PointLabel) -> None:
    """The point's row would show a later result than the one that the override asks for."""
    had, given = json.loads(label.changes)["overrides"], plan.overrides
    words = [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else given
    if word := next((word for word in words if word in had), None):
        raise BundleError(
            f"the point {label.name} has been resumed past {word}, with {label.resumed}",
            f"leave out {word} to keep that point, or add file.name=NEW to run it afresh",
        )


def _mention_resumed(resumed: Sequence[PointRecord], to_run: set[str], progress: Progress) -> None:
    if resumed:
        progress.note(
            f"{counted(len(resumed), 'point')} went on from an earlier run, as the column "
            "`resumed` shows; file.name=NEW runs the sweep afresh"
        )
    # Run as the file has it, such a point would lose the words that it was resumed with.
    if failed := [each.name for each in resumed if each.folder in to_run]:
        progress.note(
            f"{len(failed):,} did not succeed; go on with `bundle ship --resume {failed[0]}`"
        )


def _ask_about_stale(changes: Mapping[str, list[str]], progress: Progress) -> Stale:
    count, names = sum(map(bool, changes.values())), sorted(set().union(*changes.values()))
    message = f"{counted(count, 'point')} ran before a change to {', '.join(names)}"
    if sys.stdin and sys.stdin.isatty() and progress.confirm(f"{message}. Run them again?"):
        return "rerun"
    hint = "--stale rerun runs them again in new folders, and --stale keep marks their rows"
    raise BundleError(f"{message}, so nothing was submitted", hint)


def _record(plan: SweepPlan, root: str, members: Sequence[PointRecord]) -> SweepRecord:
    study, given = plan.study, plan.overrides
    key = (plan.site.cluster.name, root, str(study.file))
    same = (s for s in sweep_records.all_sweeps() if (s.cluster, s.root, s.file) == key)
    before = next(same, None)  # Another machine's may have another id.
    had = {*before.folders, *before.earlier} if before else set()
    return SweepRecord(
        before.id if before else f"sweep-{records.identify(list(key))[:8]}",
        study.name,
        str(study.file),
        plan.site.cluster.name,
        time.time(),
        tuple(members),
        study.metric,
        study.mode,
        json.dumps([dict(given)] if isinstance(given, Mapping) else list(given), default=str),
        tuple(sorted(had - {each.folder for each in members})),
        plan.project.name,
        os.path.relpath(study.file, plan.project.root),
    )


def _submit_group(
    plan: SweepPlan, group: Sequence[Due], ahead: Sequence[Prerequisite], progress: Progress
) -> JobHandle:
    points = [each.planned.point for each in group]
    work = Work(
        homes=tuple(each.member.folder for each in group),
        point_commands=tuple(shlex.join(point.words(None)) for point in points if point.command),
        point_names=tuple(each.member.name for each in group),
        has_injected=any(point.inject or point.search for point in points),
    )
    after = (*plan.after, *ahead, *_own_dependencies(plan, group))
    request = replace(plan.request_for(group[0].planned), work=work, after=after)
    plan.site.host.put(each.label.upload(each.planned, each.member.folder) for each in group)
    no_arguments = plan.packer.arguments({})
    calls = [([memoryview(pickle.dumps(point, 5))], no_arguments) for point in points]
    orders = [order_of(Order(number), *call) for number, call in enumerate(calls)]
    return handle_of(submit_orders(request, {"throttle": plan.study.throttle}, orders, progress))


def _own_dependencies(plan: SweepPlan, group: Sequence[Due]) -> Iterator[AwaitedPoint]:
    cluster = plan.site.cluster.name
    may_fail = {p.home for p in plan.after if isinstance(p, AwaitedPoint) and not p.must_succeed}
    for task, (planned, member, label) in enumerate(group):
        if earlier := planned.follows:
            yield AwaitedPoint(
                earlier.name,
                earlier.folder,
                cluster,
                must_succeed=earlier.folder not in may_fail,
                gives_files=True,
                for_task=task,
            )
        if label.resumes:
            yield AwaitedPoint(
                member.name,
                label.resumes,
                cluster,
                must_succeed=False,
                gives_files=True,
                is_resumed=True,
                for_task=task,
            )
