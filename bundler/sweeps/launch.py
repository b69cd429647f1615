"""From a sweep's file to queued jobs: one bundle, and an array for each set of resources."""

from __future__ import annotations

import json
import os
import pickle
import shlex
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from bundle_runner.context import Context, context_variable
from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.formats.journal import Order
from bundle_runner.formats.manifest import Entry
from bundle_runner.formats.rundir import INPUTS, AwaitedPoint, Calls
from bundle_runner.frozen import frozen
from bundle_runner.wrappers import points
from bundler.config.clusters import LOCAL
from bundler.config.files import state_folder
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.config.units import counted
from bundler.contents.arguments import misfit
from bundler.contents.code import Code, ForJob
from bundler.contents.gathering import gather_contents, packer_for
from bundler.contents.listing import Contents
from bundler.jobs import sweep_records
from bundler.jobs.finding import FoundSweep, find_here_or_at, latest_jobs, sweep_of
from bundler.jobs.handle import JobHandle, look_at
from bundler.jobs.job import handle_of
from bundler.jobs.job_records import Work
from bundler.jobs.outputs import outputs_in
from bundler.jobs.sweep_records import PointRecord, SweepRecord
from bundler.launch.following import read_dependencies
from bundler.launch.history import order_of, submit_orders
from bundler.launch.options import read_request
from bundler.launch.request import Prerequisite, Progress, Request
from bundler.launch.resuming import files_left_here
from bundler.launch.steps import build_ahead, dry_run
from bundler.scan.entries.command_line import command_entry
from bundler.scan.entries.function import Target, find_entry, parse_target
from bundler.scan.modules.environment import Environment, project_environment
from bundler.scan.workspace import Workspace, open_workspace
from bundler.sweeps.folders import (
    PointLabel,
    assign_folders,
    find_root,
    folder_to_resume_in,
    folders_to_run,
    labels_under,
    version_of,
)
from bundler.sweeps.handle import SweepHandle
from bundler.sweeps.points import Followed, PlannedPoint, points_of
from bundler.sweeps.study import Overrides, read_study
from bundler.transport.base import Host

Stale = Literal["rerun", "keep"]
_MOST_LISTED = 20  # Of the points that are resumed, to learn what their files are called.
# Tune would move each trial to a folder of its own, away from the project's data.
_FOR_TUNE = Resources(ray=True, env={"RAY_CHDIR_TO_TRIAL_DIR": "0"})


# "submit" and "resume" look up the jobs that the file names. "check" needs none of them to exist.
Purpose = Literal["submit", "resume", "check"]
_INPUTS = "the files of earlier jobs"  # In a point's version.


@frozen
class Additions:
    """What a sweep is given beside its file and its overrides."""

    after: Mapping[str, object] = field(default_factory=dict)  # They replace the file's keys.
    resources: Resources = field(default_factory=Resources)
    content: Content = field(default_factory=Content)
    words: tuple[str, ...] = ()  # Further arguments of its command.


class _Due(NamedTuple):
    """A point that is to be queued."""

    planned: PlannedPoint
    member: PointRecord
    label: PointLabel


class SweepLaunch:
    """A sweep that is ready to submit. Creating one checks its file."""

    def __init__(
        self,
        file: Path,
        overrides: Overrides,
        cluster: str | None,
        environment: Environment | None = None,
        additions: Additions | None = None,
        project: Project | None = None,
        purpose: Purpose = "submit",
    ) -> None:
        if isinstance(overrides, str):
            raise BundleError("overrides is one text", f"write [{overrides!r}]")
        self._additions, self._overrides = additions or Additions(), overrides
        self._project = project = project or Project.around()
        self._environment = environment = environment or project_environment(project)
        self._site = replace(read_request({"cluster": cluster}, "sweep").site, project=project)
        self.study = study = read_study(file.absolute(), overrides, project, self._additions.words)
        self._target = None if study.command else parse_target(study.target, project.cwd)
        roots = [self._target.root] if self._target and self._target.root else []
        workspace = open_workspace(project, environment, project.content, roots)
        entry = find_entry(workspace, self._target) if self._target else None
        follows = {
            key: names
            for key, names in self._additions.after.items()
            if names not in (None, (), [])
        }
        follows = ({} if purpose == "resume" else study.follows) | follows
        self._has_inputs = purpose == "resume" or bool(study.for_each or follows.get("inputs_from"))
        self._after = read_dependencies(
            {} if purpose == "check" else follows, self._site.cluster.name
        )
        followed = Followed(self._followed(purpose), _keys_taken(entry)) if study.for_each else None
        self.points = points_of(study, project, environment, followed)
        if self._target and entry:
            self.points = [self._bind_target(each, self._target, entry) for each in self.points]
        else:
            self.points = [_resolve_command(each, workspace) for each in self.points]
        given = self._additions.resources
        self.points = [replace(p, resources=given.over_earlier(p.resources)) for p in self.points]
        content = self._additions.content.over(Content(data=study.data))
        self._request = Request(self._site, Code(project, content, environment=environment))
        self._bundles: dict[str, Contents] = {}
        self._has_gathered = False
        self._packer = packer_for(self._request.code_for_site)

    @property
    def host(self) -> Host:
        return self._site.host

    def _followed(self, purpose: Purpose) -> Sequence[PointRecord]:
        name, place = self.study.for_each or "", ("inputs_from", "each")
        if purpose == "check" and os.path.isfile(name):
            chain: list[str | None] = [name]
            while chain[-1] and os.path.isfile(chain[-1]):
                chain.append(read_study(Path(chain[-1]).absolute(), (), self._project).for_each)
                if chain[-1] in chain[:-1]:
                    raise self.study.document.error(
                        place, "the sweep follows itself", "name another"
                    )
            other = SweepLaunch(Path(name), (), LOCAL, self._environment, purpose="check")
            return [_member(each, each.point.name, ()) for each in other.points]
        found = find_here_or_at(name, None if purpose == "check" else self._site.cluster.name)
        if not (sweep := found if isinstance(found, FoundSweep) else sweep_of(found)):
            hint = f"for a job's files, write inputs_from: {name}"
            raise self.study.document.error(place, f"{name} is no sweep", hint)
        if sweep.record.cluster != self._site.cluster.name and purpose != "check":
            hint = f"add --cluster {sweep.record.cluster}"
            raise self.study.document.error(
                place, f"{name} has run on {sweep.record.cluster}", hint
            )
        return sweep.members

    def hours(self, chosen: Sequence[PlannedPoint]) -> str:
        """Describes the CPU and GPU hours that are used if every point runs to its time limit."""
        asked = [self._site.cluster.complete(each.resources) for each in chosen]
        if not all(each.seconds for each in asked):
            return "no time limit is set, so there is no bound on their hours"
        spans = [
            (each, (each.seconds or 0) / 3600 * (each.nodes or 1 + (each.workers or 0)))
            for each in asked
        ]
        cpu = sum((each.cpus or 1) * hours for each, hours in spans)
        gpu = sum((each.gpus or 0) * hours for each, hours in spans)
        return f"at most {cpu:,.4g} CPU hours and {gpu:,.4g} GPU hours"

    def check(self) -> None:
        """Builds, and plans each submission."""
        for group in _groups(self.points):
            request = self._request_for(group[0])
            dry_run(replace(request, work=Work(Calls(1, 1), homes=("<POINT>",))), Progress())

    def bundles(self) -> list[Contents]:
        """As `bundle build` makes them, so with no login. The first is that of the first point."""
        codes = (self._plain_request(group[0]).code_for_site for group in _groups(self.points))
        job = ForJob(has_inputs=self._has_inputs)
        return [gather_contents(code, job) for code in {repr(c.content): c for c in codes}.values()]

    def submit(
        self, progress: Progress, is_agreed: bool, stale: Stale | None = None
    ) -> SweepHandle:
        """`stale` says what becomes of points that were run with other code, pins or data."""
        if stale not in (None, *get_args(Stale)):
            raise BundleError(f"stale cannot be {stale!r}", 'give "rerun" or "keep"')
        self.check()
        cluster, root = self._site.cluster.name, find_root(self.study, self._site)
        labels, versions = labels_under(self.host, root), self._versions(self.points)
        folders = assign_folders(self.points, root, labels, versions, stale == "rerun")
        to_run = folders_to_run(self._site, folders)
        members, due, changes = [], [], {}
        for planned, folder, version in zip(self.points, folders, versions, strict=True):
            label = labels.get(folder) or PointLabel(planned.digest)
            changes[folder] = [] if folder in to_run else label.changed(version)
            member = _member(planned, folder, self._site.cluster.resources.metrics)
            members.append(replace(member, stale=", ".join(changes[folder]), given_name=label.name))
            due += [_Due(planned, members[-1], replace(label, code=version))] * (folder in to_run)
        if any(changes.values()) and stale is None:
            return self.submit(progress, is_agreed, _ask_about_stale(changes, progress))
        hours = self.hours([each.planned for each in due])
        question = f"Submit {counted(len(due), 'point')} to {cluster} ({hours})?"
        if len(due) > self.study.ask_above and not is_agreed and not progress.confirm(question):
            raise BundleError("nothing was submitted", "--dry-run shows the points")
        progress.done("points", f"{len(due)} of {len(self.points)} to submit, under {root}")
        record = self._queue(self._record(root, members), due, progress)
        return SweepHandle(FoundSweep(record), self.host)

    def keep_only(self, members: Sequence[PointRecord], progress: Progress) -> None:
        """Keeps the points that go on from these, in their order, and checks them."""
        planned = {json.dumps(each.parameters, sort_keys=True): each for each in self.points}
        self.points = []
        for member in members:
            each = planned.get(json.dumps(member.columns, sort_keys=True))
            if each is None:
                message = f"{self.study.document.name} no longer has the point {member.name}"
                raise BundleError(message, "keep its axes as they were, or resume single points")
            if each.point.search:
                hint = "resume the other points by their names"
                raise BundleError(f"{member.name} is a search, which cannot be resumed", hint)
            self.points.append(each)
        jobs = latest_jobs(self._site.cluster.name, [m.folder for m in members])
        look_at(list(jobs.values()))
        begun = self.host.sizes([f"{member.folder}/{INPUTS}" for member in members])
        for member in (each for each, size in zip(members, begun, strict=True) if size is None):
            if member.folder not in jobs or jobs[member.folder].known().has_ended:
                hint = (
                    "`bundle sweep` goes on with each point that has not succeeded, on today's code"
                )
                raise BundleError(f"the point {member.name} has no files to resume from", hint)
        listed = (outputs_in(self.host, member.folder, False) for member in members[:_MOST_LISTED])
        outputs = [output.file.path for own in listed for output in own]
        code = self._plain_request(self.points[0]).code
        self._request = replace(
            self._request, left_here=files_left_here(outputs, None, code, progress)
        )
        self.check()

    def resume(
        self, record: SweepRecord, members: Sequence[PointRecord], changes: str, progress: Progress
    ) -> SweepRecord:
        """Each gets a new folder, which takes its place in the record. `keep_only` comes first."""
        labels, due = labels_under(self.host, record.root), []
        for planned, old, version in zip(
            self.points, members, self._versions(self.points), strict=True
        ):
            if old.folder not in labels:
                message = f"the point {old.name} is no longer on {record.cluster}"
                raise BundleError(message, "`bundle sweep` runs it afresh")
            had = labels[old.folder]
            if not any(each.gives_files for each in self._after):
                version |= {key: text for key, text in had.code.items() if key == _INPUTS}
            generation = max(label.generation for label in labels.values()) + 1
            label = PointLabel(planned.digest, version, old.name, old.folder, generation)
            member = _member(
                planned, folder_to_resume_in(old, labels), self._site.cluster.resources.metrics
            )
            due.append(
                _Due(
                    replace(planned, follows=None),
                    replace(member, given_name=old.name, changes=changes),
                    label,
                )
            )
        progress.done("resume", f"{counted(len(due), 'point')} of {record.name}, with today's code")
        new = {each.label.resumes: each.member for each in due}
        own = tuple(new.get(member.folder, member) for member in record.members)
        try:
            return self._queue(
                replace(record, members=own, earlier=(*record.earlier, *new)), due, progress
            )
        except BundleError:  # A later sweep would take a folder with no job for a point to run.
            folders = [each.member.folder for each in due]
            queued = latest_jobs(record.cluster, folders)
            with suppress(BundleError):
                self.host.remove([folder for folder in folders if folder not in queued])
            raise

    def run_here(self, name: str) -> tuple[Path, object]:
        """Calls one point in this process, with the project as its working folder."""
        named = {each.point.name: each for each in self.points}
        named |= {str(number): each for number, each in enumerate(self.points)}
        if name not in named:
            hint = suggest(name, named, "give its name or its number, as --dry-run shows them")
            raise BundleError(f"there is no point {name}", hint)
        point, resources = replace(named[name].point, search=None), named[name].resources
        folder = state_folder("debug") / point.name
        here = Context("debug", self._project.cwd, folder / "checkpoint")
        os.environ.update(resources.env | context_variable(here))
        if point.command:
            folder.mkdir(parents=True, exist_ok=True)
        roots = (self._target and self._target.root, self._project.cwd, self._project.root / "src")
        sys.path[:0] = [str(root) for root in roots if root]
        return folder, point()

    def _bind_target(self, planned: PlannedPoint, target: Target, entry: Entry) -> PlannedPoint:
        """A function with one parameter that is no key takes the config; any other, its keys."""
        values, parameters = planned.point.values, entry.parameters
        required = [p for p in parameters or () if p.required] or list(parameters or ())[:1]
        # In f(lr=0.1, depth=2) with only depth in the config, lr is not to get the config.
        is_by_name = any(p.name in values for p in parameters or ()) and not required[0].required
        takes_config = parameters is None or (
            len(required) == 1
            and not is_by_name
            and required[0].name not in values
            and required[0].kind in ("positional", "either")
        )
        if not takes_config and (problem := misfit(entry, values)):
            hint = "give it one parameter for the whole config, or one for each of its keys"
            raise self.study.document.error(("target",), problem.message, hint)
        name = f"{target.module}:{target.qualname}"
        return replace(
            planned, point=replace(planned.point, target=name, by_keyword=not takes_config)
        )

    def _gather_needs(self, planned: PlannedPoint) -> None:
        point = planned.point
        self._packer.gather_config(list(points.leaves(point.values)))
        if point.hydra is not None or points.needs_omegaconf(point.values):
            reader = "omegaconf" if point.hydra is None else "hydra"
            self._packer.gathered.modules.setdefault(reader, "reads the config")

    def _plain_request(self, planned: PlannedPoint) -> Request:
        is_search = bool(planned.point.search)
        if self._target and not self._has_gathered:
            self._has_gathered = True
            for each in self.points:
                self._gather_needs(each)
        tune = Content(require=("ray[tune]",) if is_search else ())
        return replace(
            self._request,
            given=planned.resources.over(_FOR_TUNE) if is_search else planned.resources,
        ).with_code(
            content=self._request.code.content.over(tune),
            target=self.study.target if self._target else None,
            commands=_commands(self.points),
            packer=self._packer,
            planned_calls=_calls(self.points) if self._target else (),
        )

    def _request_for(self, planned: PlannedPoint) -> Request:
        """Points that need the same code share one build."""
        request = self._plain_request(planned)
        asked = request.resources  # Other GPUs may need other builds.
        gpus = asked.gpus and (asked.partition, asked.gpu_type, asked.constraint)
        key = repr([request.code_for_site.content, gpus or None])
        if key not in self._bundles:
            stand_in = AwaitedPoint("<POINT>", "<POINT>", "", gives_files=self._has_inputs)
            with warnings.catch_warnings():
                if self._bundles:  # The first build has given the same warnings.
                    warnings.simplefilter("ignore")
                work = Work(homes=("<POINT>",))
                self._bundles[key] = build_ahead(replace(request, after=(stand_in,), work=work))
        return replace(request, bundle=self._bundles[key])

    def _versions(self, points: Sequence[PlannedPoint]) -> list[dict[str, str]]:
        parts = (version_of(each, self.study, self._project) for each in self._bundles.values())
        shared = {name: digest for part in parts for name, digest in part.items()}
        givers = [
            each.home if isinstance(each, AwaitedPoint) else each.record.name_of(each.call)
            for each in self._after
            if each.gives_files
        ]
        own = (records.identify([givers, each.follows and each.follows.folder]) for each in points)
        return [shared | {_INPUTS: digest[:12]} for digest in own]

    def _record(self, root: str, members: Sequence[PointRecord]) -> SweepRecord:
        study, project, cluster = self.study, self._project, self._site.cluster.name
        same = (
            s
            for s in sweep_records.all_sweeps()
            if (s.cluster, s.root, s.file) == (cluster, root, str(study.file))
        )
        before = next(same, None)  # Another machine's may have another id.
        sweep_id = (
            before.id
            if before
            else f"sweep-{records.identify([cluster, root, str(study.file)])[:8]}"
        )
        had = {member.folder: member for member in before.members} if before else {}
        earlier = {*had, *(before.earlier if before else ())} - {m.folder for m in members}
        given = self._overrides
        return SweepRecord(
            sweep_id,
            study.name,
            str(study.file),
            cluster,
            time.time(),
            tuple(members),
            study.metric,
            study.mode,
            json.dumps([dict(given)] if isinstance(given, Mapping) else list(given), default=str),
            tuple(sorted(earlier)),
            project.name,
            os.path.relpath(study.file, project.root),
        )

    def _queue(self, record: SweepRecord, due: Sequence[_Due], progress: Progress) -> SweepRecord:
        """The record is saved once a job is queued, so a refusal leaves the sweep as it was."""
        by_point, ahead = {id(each.planned): each for each in due}, list[Prerequisite]()
        # A resumed point that is still to be queued keeps its earlier folder.
        earlier = {m.folder: m for m in (sweep_records.recorded(record.id) or record).members}
        unqueued = {
            d.member.folder: earlier[d.label.resumes] for d in due if d.label.resumes in earlier
        }
        for group in _groups([each.planned for each in due]):
            own = [by_point[id(each)] for each in group]
            job = self._submit_group(own, ahead, progress)
            for each in own:
                unqueued.pop(each.member.folder, None)
            members = tuple(unqueued.get(member.folder, member) for member in record.members)
            sweep_records.save(replace(record, members=members, submitted=time.time()), self._site)
            if self.study.throttle:  # It holds for one array, so the next one waits.
                ahead = [Prerequisite(job.record, must_succeed=False)]
        record = replace(record, submitted=time.time())
        sweep_records.save(record, self._site)
        return record

    def _submit_group(
        self, group: Sequence[_Due], ahead: Sequence[Prerequisite], progress: Progress
    ) -> JobHandle:
        points = [each.planned.point for each in group]
        work = Work(
            homes=tuple(each.member.folder for each in group),
            point_commands=tuple(
                shlex.join(point.words(None)) for point in points if point.command
            ),
            point_names=tuple(each.member.name for each in group),
            has_injected=any(point.inject or point.search for point in points),
        )
        after = (*self._after, *ahead, *self._own_dependencies(group))
        request = replace(self._request_for(group[0].planned), work=work, after=after)
        self.host.put(each.label.upload(each.planned, each.member.folder) for each in group)
        no_arguments = self._packer.arguments({})
        calls = [([memoryview(pickle.dumps(point, 5))], no_arguments) for point in points]
        orders = [order_of(Order(number), *call) for number, call in enumerate(calls)]
        return handle_of(
            submit_orders(request, {"throttle": self.study.throttle}, orders, progress)
        )

    def _own_dependencies(self, group: Sequence[_Due]) -> Iterator[AwaitedPoint]:
        cluster = self._site.cluster.name
        may_fail = {
            p.home for p in self._after if isinstance(p, AwaitedPoint) and not p.must_succeed
        }
        for task, (planned, member, label) in enumerate(group):
            if earlier := planned.follows:
                flags = (earlier.folder not in may_fail, True)
                yield AwaitedPoint(
                    earlier.name, earlier.folder, cluster, None, *flags, for_task=task
                )
            if label.resumes:
                yield AwaitedPoint(
                    member.name, label.resumes, cluster, None, False, True, False, True, task
                )


def _member(planned: PlannedPoint, folder: str, usual_metrics: tuple[str, ...]) -> PointRecord:
    metrics = () if planned.point.search else planned.resources.metrics or usual_metrics
    parameters, spellings = json.dumps(planned.parameters), json.dumps(planned.spellings)
    return PointRecord(folder, parameters, metrics=metrics, spellings=spellings)


def _keys_taken(entry: Entry | None) -> list[str] | None:
    """Returns None for a function that may take any key, or a whole config."""
    parameters = entry.parameters if entry else ()
    if parameters is None or any(each.kind == "**" for each in parameters):
        return None
    names = [each.name for each in parameters]
    return None if names in (["config"], ["cfg"], ["conf"], ["args"]) else names


def _ask_about_stale(changes: Mapping[str, list[str]], progress: Progress) -> Stale:
    count, names = sum(map(bool, changes.values())), sorted(set().union(*changes.values()))
    message = f"{counted(count, 'point')} ran before a change to {', '.join(names)}"
    if sys.stdin and sys.stdin.isatty() and progress.confirm(f"{message}. Run them again?"):
        return "rerun"
    hint = "--stale rerun runs them again in new folders, and --stale keep marks their rows"
    raise BundleError(f"{message}, so nothing was submitted", hint)


def _resolve_command(planned: PlannedPoint, workspace: Workspace) -> PlannedPoint:
    """Puts the interpreter before a command that starts with a script's name."""
    command = planned.point.command
    if command[0] == "sbatch" and "".join(command[1:2]).startswith("-"):
        hint = "name the script alone, and give what its header lacks under `resources`"
        raise BundleError("a sweep's command cannot have sbatch's options", hint)
    words = command_entry(workspace, command).command if command[1:] else command
    return replace(planned, point=replace(planned.point, command=words))


def _commands(chosen: Sequence[PlannedPoint]) -> tuple[tuple[str, ...], ...]:
    """Enough of the points' commands to show every word that any of them has."""
    seen: set[str] = set()
    commands = []
    for words in (each.point.words(None) for each in chosen if each.point.command):
        if not seen.issuperset(words):
            seen.update(words)
            commands.append(words)
    return tuple(commands)


def _calls(chosen: Sequence[PlannedPoint]) -> tuple[dict[int | str, object], ...]:
    """One for each combination of texts, since only those can name a model or a file."""
    calls: dict[str, dict[int | str, object]] = {}
    for point in (each.point for each in chosen):
        if point.search:  # Tune chooses the values.
            return ()
        texts = [leaf for leaf in points.leaves(point.values) if isinstance(leaf[1], str)]
        calls.setdefault(repr(texts), {**point.values} if point.by_keyword else {0: point.values})  # type: ignore[dict-item]
    return tuple(calls.values())


def _groups(chosen: Sequence[PlannedPoint]) -> list[list[PlannedPoint]]:
    """Points that can share an array, since they ask for the same resources."""
    groups: dict[bytes, list[PlannedPoint]] = {}
    for each in chosen:
        key = records.encode([each.resources, bool(each.point.search)])
        groups.setdefault(key, []).append(each)
    return list(groups.values())
