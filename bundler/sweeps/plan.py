"""What a sweep's file comes to: its points, what they wait for, and the bundles that they share."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Literal

from bundle_runner.context import Context, context_variable
from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Entry
from bundle_runner.formats.rundir import AwaitedPoint, Calls
from bundle_runner.frozen import frozen
from bundle_runner.wrappers import points
from bundler.config.clusters import LOCAL
from bundler.config.files import state_folder
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.contents.arguments import misfit
from bundler.contents.code import Code, ForJob
from bundler.contents.gathering import gather_contents, packer_for
from bundler.contents.listing import Contents
from bundler.jobs.finding import FoundSweep, find_here_or_at, sweep_of
from bundler.jobs.job_records import Work
from bundler.jobs.sweep_records import PointRecord, latest_calls
from bundler.launch.following import read_dependencies
from bundler.launch.options import read_request
from bundler.launch.request import Prerequisite, Progress, Request
from bundler.launch.resumed_files import resumed_files
from bundler.launch.steps import build_ahead, dry_run
from bundler.scan.entries.command_line import command_entry
from bundler.scan.entries.function import Target, find_entry, parse_target
from bundler.scan.modules.environment import Environment, project_environment
from bundler.scan.workspace import Workspace, open_workspace
from bundler.sweeps.folders import (
    version_of,
)
from bundler.sweeps.points import Followed, PlannedPoint, points_of
from bundler.sweeps.study import Overrides, read_study

# Tune would move each trial to a folder of its own, away from the project's data.
_FOR_TUNE = Resources(ray=True, env={"RAY_CHDIR_TO_TRIAL_DIR": "0"})


# "submit" and "resume" look up the jobs that the file names. "check" needs none of them to exist.
Purpose = Literal["submit", "resume", "check"]
# The parts of a point's version that name its inputs: whose they are, and which attempt made them.
INPUT_PARTS = ("the files of earlier jobs", "the files of a job that was run again")


@frozen
class Additions:
    """What a sweep is given beside its file and its overrides."""

    after: Mapping[str, object] = field(default_factory=dict)  # They replace the file's keys.
    resources: Resources = field(default_factory=Resources)
    content: Content = field(default_factory=Content)
    words: tuple[str, ...] = ()  # Further arguments of its command.


class SweepPlan:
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
        self._additions, self.overrides = additions or Additions(), overrides
        self.project = project = project or Project.around()
        self._environment = environment = environment or project_environment(project)
        self.site = replace(read_request({"cluster": cluster}, "sweep").site, project=project)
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
        self.after = read_dependencies(
            {} if purpose == "check" else follows, self.site.cluster.name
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
        self._request = Request(self.site, Code(project, content, environment=environment))
        self._bundles: dict[str, Contents] = {}
        self._has_gathered = False
        self.packer = packer_for(self._request.code_for_site)

    def member(self, planned: PlannedPoint, folder: str) -> PointRecord:
        metrics = planned.resources.metrics or self.site.cluster.resources.metrics
        return PointRecord(
            folder,
            json.dumps(planned.parameters),
            metrics=() if planned.point.search else metrics,
            spellings=json.dumps(planned.spellings),
        )

    def go_on_from(self, written: set[str], sent: Mapping[str, str], progress: Progress) -> None:
        """Keeps other runs' outputs out of the bundles."""
        values = (value for each in self.points for _, value in points.leaves(each.point.values))
        texts = {value for value in values if isinstance(value, str)}
        code = self._plain_request(self.points[0]).code
        files = resumed_files(written, sent, code, progress, texts)
        self._request = replace(self._request, resumed_files=files)

    def _followed(self, purpose: Purpose) -> Sequence[PointRecord]:
        name, place = self.study.for_each or "", ("inputs_from", "each")
        if purpose == "check" and os.path.isfile(name):
            chain: list[str | None] = [name]
            while chain[-1] and os.path.isfile(chain[-1]):
                chain.append(read_study(Path(chain[-1]).absolute(), (), self.project).for_each)
                if chain[-1] in chain[:-1]:
                    raise self.study.document.error(
                        place, "the sweep follows itself", "name another"
                    )
            other = SweepPlan(Path(name), (), LOCAL, self._environment, purpose="check")
            return [other.member(each, each.point.name) for each in other.points]
        found = find_here_or_at(name, None if purpose == "check" else self.site.cluster.name)
        if not (sweep := found if isinstance(found, FoundSweep) else sweep_of(found)):
            hint = f"for a job's files, write inputs_from: {name}"
            raise self.study.document.error(place, f"{name} is no sweep", hint)
        if sweep.record.cluster != self.site.cluster.name and purpose != "check":
            hint = f"add --cluster {sweep.record.cluster}"
            raise self.study.document.error(
                place, f"{name} has run on {sweep.record.cluster}", hint
            )
        return sweep.members

    def hours(self, chosen: Sequence[PlannedPoint]) -> str:
        """Describes the CPU and GPU hours that are used if every point runs to its time limit."""
        asked = [self.site.cluster.complete(each.resources) for each in chosen]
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
        for group in groups_of(self.points):
            request = self.request_for(group[0])
            dry_run(replace(request, work=Work(Calls(1, 1), homes=("<POINT>",))), Progress())

    def bundles(self) -> list[Contents]:
        """As `bundle build` makes them, so with no login. The first is that of the first point."""
        codes = (self._plain_request(group[0]).code_for_site for group in groups_of(self.points))
        job = ForJob(has_inputs=self._has_inputs)
        return [gather_contents(code, job) for code in {repr(c.content): c for c in codes}.values()]

    def run_here(self, name: str) -> tuple[Path, object]:
        """Calls one point in this process, with the project as its working folder."""
        named = {each.point.name: each for each in self.points}
        named |= {str(number): each for number, each in enumerate(self.points)}
        if name not in named:
            hint = suggest(name, named, "give its name or its number, as --dry-run shows them")
            raise BundleError(f"there is no point {name}", hint)
        point, resources = replace(named[name].point, search=None), named[name].resources
        folder = state_folder("debug") / point.name
        here = Context("debug", self.project.cwd, folder / "checkpoint")
        os.environ.update(resources.env | context_variable(here))
        if point.command:
            folder.mkdir(parents=True, exist_ok=True)
        roots = (self._target and self._target.root, self.project.cwd, self.project.root / "src")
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
        self.packer.gather_config(list(points.leaves(point.values)))
        if point.hydra is not None or points.needs_omegaconf(point.values):
            reader = "omegaconf" if point.hydra is None else "hydra"
            self.packer.gathered.modules.setdefault(reader, "reads the config")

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
            packer=self.packer,
            planned_calls=_calls(self.points) if self._target else (),
        )

    def request_for(self, planned: PlannedPoint) -> Request:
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

    def versions(self, points: Sequence[PlannedPoint]) -> list[dict[str, str]]:
        parts = (version_of(each, self.study, self.project) for each in self._bundles.values())
        shared = {name: digest for part in parts for name, digest in part.items()}
        givers = [each for each in self.after if each.gives_files]
        named = [
            each.home if isinstance(each, AwaitedPoint) else each.record.name_of(each.call)
            for each in givers
        ]
        attempts = self._attempts()
        versions = []
        for each in points:
            folder = each.follows and each.follows.folder
            version = shared | {INPUT_PARTS[0]: records.identify([named, folder])[:12]}
            own = [attempts[name] for name in (*named, folder) if name in attempts]
            if own and all(own):  # Of a job that has been removed, nothing is known.
                version[INPUT_PARTS[1]] = records.identify(own)[:12]
            versions.append(version)
        return versions

    def _attempts(self) -> dict[str, str]:
        """The latest attempt of each run that gives its files even if it fails."""
        may_fail = [each for each in self.after if not each.must_succeed]
        homes = [each.home for each in may_fail if isinstance(each, AwaitedPoint)]
        calls = latest_calls(self.site.cluster.name, homes)
        jobs = {home: calls[home][0] if home in calls else None for home in homes}
        jobs |= {
            e.record.name_of(e.call): e.record for e in may_fail if isinstance(e, Prerequisite)
        }
        return {name: f"{job.id} {job.round}" if job else "" for name, job in jobs.items()}


def _keys_taken(entry: Entry | None) -> list[str] | None:
    """Returns None for a function that may take any key, or a whole config."""
    parameters = entry.parameters if entry else ()
    if parameters is None or any(each.kind == "**" for each in parameters):
        return None
    names = [each.name for each in parameters]
    return None if names in (["config"], ["cfg"], ["conf"], ["args"]) else names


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


def groups_of(chosen: Sequence[PlannedPoint]) -> list[list[PlannedPoint]]:
    """Points that can share an array, since they ask for the same resources."""
    groups: dict[bytes, list[PlannedPoint]] = {}
    for each in chosen:
        key = records.encode([each.resources, bool(each.point.search)])
        groups.setdefault(key, []).append(each)
    return list(groups.values())
