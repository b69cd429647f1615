"""From a sweep's file to queued jobs: one bundle, and an array for each set of resources."""

from __future__ import annotations

import json
import os
import pickle
import shlex
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from bundle_runner.context import Context, context_variable
from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.formats.journal import Order
from bundle_runner.formats.manifest import Entry
from bundle_runner.formats.rundir import Calls
from bundle_runner.wrappers import points
from bundler.config.files import state_folder
from bundler.config.project import Content
from bundler.config.resources import Resources
from bundler.config.units import counted
from bundler.contents.arguments import misfit
from bundler.contents.gathering import packer_for
from bundler.contents.listing import Contents
from bundler.jobs.job_records import Work
from bundler.launch.history import order_of, submit_orders
from bundler.launch.options import read_request
from bundler.launch.request import Progress, Request
from bundler.launch.steps import build_ahead, dry_run
from bundler.scan.entries.command_line import command_entry
from bundler.scan.entries.function import Target, find_entry, parse_target
from bundler.scan.modules.environment import Environment
from bundler.scan.workspace import Workspace, open_workspace
from bundler.sweeps.folders import (
    assign_folders,
    find_root,
    folders_to_run,
    label_for,
    labels_under,
    version_of,
)
from bundler.sweeps.handle import PointRecord, SweepHandle, SweepRecord
from bundler.sweeps.points import PlannedPoint, points_of
from bundler.sweeps.study import read_study
from bundler.transport.base import Host

Stale = Literal["rerun", "keep"]
# Tune would move each trial to a folder of its own, away from the project's data.
_FOR_TUNE = Resources(ray=True, env={"RAY_CHDIR_TO_TRIAL_DIR": "0"})


class SweepLaunch:
    """A sweep that is ready to submit. Creating one checks its file, and contacts no host."""

    def __init__(
        self,
        file: Path,
        overrides: Mapping[str, object] | Sequence[str],
        cluster: str | None,
        environment: Environment,
    ) -> None:
        if isinstance(overrides, str):
            raise BundleError("overrides is one text", f"write [{overrides!r}]")
        self._request = read_request({"cluster": cluster}, "sweep").with_code(
            environment=environment
        )
        self._site, self._project = self._request.site, self._request.site.project
        self.study = read_study(file.absolute(), overrides, self._project)
        self._target = (
            None if self.study.command else parse_target(self.study.target, self._project.cwd)
        )
        self.points = points_of(self.study, self._project)
        roots = [self._target.root] if self._target and self._target.root else []
        workspace = open_workspace(self._project, environment, self._project.content, roots)
        if self._target:
            entry = find_entry(workspace, self._target)
            self.points = [self._bind_target(each, self._target, entry) for each in self.points]
        else:
            self.points = [_resolve_command(each, workspace) for each in self.points]
        self._bundles: dict[str, Contents] = {}
        self._packer = packer_for(self._request.code_for_site)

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
        if self._target:
            for each in self.points:
                self._gather_needs(each)
        for group in _groups(self.points):
            request = self._request_for(group[0])
            dry_run(replace(request, work=Work(Calls(1, 1), homes=("<POINT>",))), Progress())

    def submit(
        self, progress: Progress, is_agreed: bool, stale: Stale | None = None
    ) -> SweepHandle:
        """`stale` says what becomes of points that were run with other code, pins or data."""
        if stale not in (None, *get_args(Stale)):
            raise BundleError(f"stale cannot be {stale!r}", 'give "rerun" or "keep"')
        self.check()
        host, cluster = self._site.host, self._site.cluster.name
        root, version = find_root(self.study, self._site), self._version()
        labels = labels_under(host, root)
        folders = assign_folders(self.points, root, labels, version, stale == "rerun")
        to_run = folders_to_run(host, cluster, folders)
        changes = {f: labels[f].changed(version) for f in set(folders) - to_run if f in labels}
        if any(changes.values()) and stale is None:
            return self.submit(progress, is_agreed, _ask_about_stale(changes, progress))
        due = [(f, each) for f, each in zip(folders, self.points, strict=True) if f in to_run]
        hours = self.hours([each for _, each in due])
        question = f"Submit {counted(len(due), 'point')} to {cluster} ({hours})?"
        if len(due) > self.study.ask_above and not is_agreed and not progress.confirm(question):
            raise BundleError("nothing was submitted", "--dry-run shows the points")
        members = (
            PointRecord(f, json.dumps(p.parameters), ", ".join(changes.get(f, ())))
            for f, p in zip(folders, self.points, strict=True)
        )
        identity = records.identify([cluster, root, str(self.study.file)])[:8]
        record = SweepRecord(
            f"sweep-{identity}",
            self.study.name,
            str(self.study.file),
            cluster,
            time.time(),
            tuple(members),
            self.study.metric,
            self.study.mode,
        )
        record.save()
        progress.done("points", f"{len(due)} of {len(self.points)} to submit, under {root}")
        homes = {id(each): folder for folder, each in due}
        for group in _groups([each for _, each in due]):
            own = tuple(homes[id(each)] for each in group)
            self._submit_group(host, group, own, progress)
        record = replace(record, submitted=time.time())
        record.save()
        return SweepHandle(record, host)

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

    def _request_for(self, planned: PlannedPoint) -> Request:
        """Points that need the same code share one build."""
        is_search = bool(planned.point.search)
        request = replace(
            self._request,
            given=planned.resources.over(_FOR_TUNE) if is_search else planned.resources,
        ).with_code(
            content=Content(require=("ray[tune]",) if is_search else ()),
            target=self.study.target if self._target else None,
            commands=_commands(self.points),
            packer=self._packer,
            planned_calls=_calls(self.points) if self._target else (),
        )
        asked = request.resources  # Other GPUs may need other builds.
        gpus = asked.gpus and (asked.partition, asked.gpu_type, asked.constraint)
        key = repr([request.code_for_site.content, gpus or None])
        if key not in self._bundles:
            with warnings.catch_warnings():
                if self._bundles:  # The first build has given the same warnings.
                    warnings.simplefilter("ignore")
                self._bundles[key] = build_ahead(request)
        return replace(request, bundle=self._bundles[key])

    def _version(self) -> dict[str, str]:
        parts = (version_of(each, self.study, self._project) for each in self._bundles.values())
        return {name: digest for part in parts for name, digest in part.items()}

    def _submit_group(
        self,
        host: Host,
        group: list[PlannedPoint],
        homes: tuple[str, ...],
        progress: Progress,
    ) -> None:
        commands = tuple(shlex.join(p.point.words(None)) for p in group if p.point.command)
        work = Work(homes=homes, point_commands=commands)
        request = replace(self._request_for(group[0]), work=work)
        version = self._version()
        host.put(label_for(each, version, home) for each, home in zip(group, homes, strict=True))
        no_arguments = self._packer.arguments({})
        calls = [([memoryview(pickle.dumps(each.point, 5))], no_arguments) for each in group]
        orders = [order_of(Order(number), *call) for number, call in enumerate(calls)]
        submit_orders(request, {}, orders, progress)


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
