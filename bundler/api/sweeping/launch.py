"""From a sweep's file to queued jobs: one bundle, and an array for each set of resources."""

from __future__ import annotations

import json
import os
import pickle
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.context import Context
from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.formats.journal import Order
from bundle_runner.formats.manifest import Entry
from bundle_runner.wrappers import points
from bundler.api.calls import order_of, submit_orders
from bundler.api.sweeping.handle import Member, Sweep, SweepRecord, latest_jobs, look_at
from bundler.api.sweeping.labels import Label, code_of, label_for, labels_under
from bundler.archive.arguments import Call, misfit
from bundler.archive.reader import BundleFile
from bundler.config.folders import state_folder
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.config.units import counted
from bundler.jobs.finding import adopt_jobs
from bundler.jobs.launch import Destination
from bundler.jobs.progress import Progress
from bundler.jobs.request import find_places, host_of
from bundler.jobs.submitting.submit import dry_run
from bundler.scan.entries.command_line import command_entry
from bundler.scan.entries.function import Target, find_entry, parse_target
from bundler.scan.modules.environment import Environment, running_environment
from bundler.scan.workspace import Workspace, open_workspace
from bundler.sweeps.points import Planned, points_of
from bundler.sweeps.study import read_study
from bundler.transport.base import Host

# Tune would move each trial to a folder of its own, away from the project's data.
_FOR_TUNE = Resources(ray=True, env={"RAY_CHDIR_TO_TRIAL_DIR": "0"})


class Launch:
    """Making one reads and checks everything, and contacts nothing."""

    def __init__(
        self,
        file: Path,
        overrides: Mapping[str, object] | Sequence[str],
        cluster: str | None,
        environment: Environment,
    ) -> None:
        if isinstance(overrides, str):
            raise BundleError("overrides is one text", f"write [{overrides!r}]")
        to = Destination.of({"cluster": cluster}, "sweep").asking(
            pythons=(environment.base_python,)
        )
        self._to, self._project = replace(to, environment=environment), to.request.project
        self.study = read_study(file.absolute(), overrides, self._project)
        self._target = (
            None if self.study.command else parse_target(self.study.target, self._project.cwd)
        )
        self.points = points_of(self.study, self._project)
        roots = [self._target.root] if self._target and self._target.root else []
        workspace = open_workspace(self._project, environment, self._project.content, roots)
        if self._target:
            entry = find_entry(workspace, self._target)
            self.points = [self._fitted(each, self._target, entry) for each in self.points]
        else:
            self.points = [_runnable(each, workspace) for each in self.points]
        self._bundles: dict[tuple[bool, str | None], BundleFile] = {}
        self._packer = self._to.packer()

    def hours(self, chosen: Sequence[Planned]) -> str:
        """If every point runs to its time limit."""
        asked = [self._to.request.cluster.complete(each.resources) for each in chosen]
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
        for each in self.points if self._target else ():
            self._gather_needs(each)
        for group in _groups(self.points):
            to = self._destination(group[0])
            request = replace(to.request, work=replace(to.request.work, homes=("<POINT>",)))
            dry_run(self._bundle(to, group[0]).manifest, request)

    def submit(self, progress: Progress, is_agreed: bool) -> Sweep:
        self.check()
        request = self._to.request
        host = host_of(request)
        root = self._root(host)
        labels = labels_under(host, root)
        folders = self._folders(root, labels)
        due = self._due(host, folders)
        kept = set(folders) - {folders[number] for number in due}
        self._warn_of_edits([labels[folder] for folder in kept if folder in labels], progress)
        hours = self.hours([self.points[number] for number in due])
        question = f"Submit {counted(len(due), 'point')} to {request.cluster.name} ({hours})?"
        if len(due) > self.study.ask_above and not is_agreed and not progress.confirm(question):
            raise BundleError("nothing was submitted", "--dry-run shows the points")
        members = (
            Member(f, json.dumps(p.parameters)) for f, p in zip(folders, self.points, strict=True)
        )
        identity = records.identify([request.cluster.name, root, str(self.study.file)])[:8]
        record = SweepRecord(
            f"sweep-{identity}",
            self.study.name,
            str(self.study.file),
            request.cluster.name,
            time.time(),
            tuple(members),
            self.study.metric,
            self.study.mode,
        )
        record.save()
        progress.done("points", f"{len(due)} of {len(self.points)} to submit, under {root}")
        places = {id(each): folder for each, folder in zip(self.points, folders, strict=True)}
        for group in _groups([self.points[number] for number in due]):
            self._submit_group(host, group, tuple(places[id(each)] for each in group), progress)
        record = replace(record, submitted=time.time())
        record.save()
        return Sweep(record, host)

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
        os.environ.update(resources.env | here._as_variable())
        if point.command:
            folder.mkdir(parents=True, exist_ok=True)
        roots = (self._target and self._target.root, self._project.cwd, self._project.root / "src")
        sys.path[:0] = [str(root) for root in roots if root]
        return folder, point()

    def _fitted(self, planned: Planned, target: Target, entry: Entry) -> Planned:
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

    def _gather_needs(self, planned: Planned) -> None:
        point = planned.point
        self._packer.gather_config(list(points.leaves(point.values)))
        if point.hydra is not None or points.needs_omegaconf(point.values):
            reader = "omegaconf" if point.hydra is None else "hydra"
            self._packer.gathered.modules.setdefault(reader, "reads the config")

    def _destination(self, planned: Planned) -> Destination:
        resources = planned.resources.over(_FOR_TUNE) if planned.point.search else planned.resources
        to = self._to.with_resources(resources)
        needs = ("ray[tune]",) * bool(planned.point.search)
        return replace(to, content=replace(to.content, require=needs))

    def _bundle(self, to: Destination, planned: Planned) -> BundleFile:
        key = (bool(planned.point.search), repr(to.content))
        if key not in self._bundles:
            with warnings.catch_warnings():
                if self._bundles:  # They have been given once.
                    warnings.simplefilter("ignore")
                target = self.study.target if self._target else None
                self._bundles[key] = to.build(target, Call(), self._packer, _commands(self.points))
        return self._bundles[key]

    def _root(self, host: Host) -> str:
        if (
            self.study.root
            and self._to.request.cluster.is_here
            and not self.study.root.startswith(("~", "$"))
        ):
            return os.path.normpath(self.study.file.parent / self.study.root)
        ours = find_places(host, self._to.request).root
        usual = f"{ours}/sweeps/{_folder_name(self._project)}/{self.study.name}"
        [root] = host.resolve([self.study.root or usual])
        if ":" in root:  # PYTHONPATH cannot carry it.
            raise self.study.document.error(
                ("root",), f"{root} holds a colon", "choose another root"
            )
        return root

    def _folders(self, root: str, labels: dict[str, Label]) -> list[str]:
        """A name that another config has taken gets a digest, so that no result is written over."""
        digests = {folder: label.digest for folder, label in labels.items()}
        # By its digest first, since its name changes with the order of the axes.
        begun = {digest: folder for folder, digest in digests.items()}
        owners = {folder.lower(): digest for folder, digest in digests.items()}
        folders = []
        for each in self.points:
            plain, digest = f"{root}/{each.point.name}", each.digest
            is_own = digest not in begun and owners.setdefault(plain.lower(), digest) == digest
            folders.append(begun.get(digest) or (plain if is_own else f"{plain}-{digest[:6]}"))
        return folders

    def _due(self, host: Host, folders: list[str]) -> list[int]:
        cluster = self._to.request.cluster.name
        names = (points.POINT, points.RESULT)
        begun, done = (host.sizes([f"{folder}/{name}" for folder in folders]) for name in names)
        unsure = [f for f, b, d in zip(folders, begun, done, strict=True) if b and not d]
        if unsure:  # Another machine may be running them.
            adopt_jobs(cluster)
        jobs = latest_jobs(cluster, unsure)
        look_at(list(jobs.values()))
        busy = {
            f
            for f, job in jobs.items()
            if job.known().state == "succeeded" or not job.known().has_ended
        }
        return [n for n, folder in enumerate(folders) if not done[n] and folder not in busy]

    def _warn_of_edits(self, kept: list[Label], progress: Progress) -> None:
        code = {k: v for each in self._bundles.values() for k, v in code_of(each.manifest).items()}
        if edits := [edited for label in kept if (edited := label.edited(code))]:
            files = ", ".join(sorted(set().union(*edits)))
            key = "root" if self.study.root else "name"
            progress.warn(
                f"keeping {counted(len(edits), 'point')} from before a change to {files}\n"
                f"  hint: to run all on today's code, give {self._project.show(self.study.file)}"
                f" another `{key}`, or add file.{key}=NEW"
            )

    def _submit_group(
        self, host: Host, group: list[Planned], homes: tuple[str, ...], progress: Progress
    ) -> None:
        to = replace(self._destination(group[0]), progress=progress)
        code = code_of(self._bundle(to, group[0]).manifest)
        host.put(label_for(each, code, home) for each, home in zip(group, homes, strict=True))
        no_arguments = self._packer.arguments({})
        orders = [
            order_of(Order(call), [memoryview(pickle.dumps(each.point, 5))], no_arguments)
            for call, each in enumerate(group)
        ]
        submit_orders(to, {}, orders, lambda to: self._bundle(to, group[0]), homes)


def _runnable(planned: Planned, workspace: Workspace) -> Planned:
    """With the program that runs a script which is named alone."""
    command = planned.point.command
    words = command_entry(workspace, command).command if command[1:] else command
    return replace(planned, point=replace(planned.point, command=words))


def _commands(chosen: Sequence[Planned]) -> tuple[tuple[str, ...], ...]:
    """Enough of the points' commands to show every word that any of them has."""
    seen: set[str] = set()
    commands = []
    for words in (each.point.words(None) for each in chosen if each.point.command):
        if not seen.issuperset(words):
            seen.update(words)
            commands.append(words)
    return tuple(commands)


def _folder_name(project: Project) -> str:
    """Two projects whose folders are both called `exp` must not get each other's results."""
    table = project.pyproject.get("project")
    name = table.get("name") if isinstance(table, dict) else None
    if not isinstance(name, str) or not name.strip("."):
        name = f"{project.root.name}-{records.digest(bytes(project.root.resolve()))[:6]}"
    return re.sub(r"[^\w.-]", "-", name)


def _groups(chosen: Sequence[Planned]) -> Iterator[list[Planned]]:
    groups: dict[bytes, list[Planned]] = {}
    for each in chosen:
        groups.setdefault(records.encode([each.resources, bool(each.point.search)]), []).append(
            each
        )
    return iter(groups.values())


def sweep(
    file: str | os.PathLike[str],
    overrides: Mapping[str, object] | Sequence[str] = (),
    *,
    cluster: str | None = None,
    yes: bool = False,
) -> Sweep:
    """Submits the points of a sweep's file that are new or have failed, as `bundle sweep` does.

    `overrides` are the command line's, as a dict or as "key=value" texts. `yes` agrees beforehand
    to a sweep that is large enough to be asked about.
    """
    launch = Launch(Path(file), overrides, cluster, running_environment())
    return launch.submit(Progress(), yes)
