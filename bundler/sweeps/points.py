"""Multiplies a study's runs and axes out into points, each with its config, name and resources."""

from __future__ import annotations

import copy
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundle_runner.wrappers.metrics import flat
from bundle_runner.wrappers.points import PLACEHOLDER, Point, key_in, leaves, needs_omegaconf
from bundle_runner.wrappers.tuning import Search
from bundler.config.project import Project, read_table
from bundler.config.resources import Resources, read_resources
from bundler.jobs.sweep_records import PointRecord
from bundler.scan.modules.environment import Environment
from bundler.sweeps.commands import as_written, check_placeholders
from bundler.sweeps.composing import ConfigComposer
from bundler.sweeps.documents import ConfigDocument, KeyPath
from bundler.sweeps.study import Setting, Study, StudyRun, normalized, subject
from bundler.sweeps.tables import shown

_MOST_POINTS = 100_000
_LONGEST_NAME = 150  # In bytes, of the 255 that a file system allows.
# With how many numbers each takes, or None for any values.
_DOMAINS = {
    **dict.fromkeys(("uniform", "loguniform", "randint", "lograndint", "randn"), 2),
    **dict.fromkeys(("quniform", "qloguniform", "qrandint"), 3),
    **dict.fromkeys(("choice", "grid_search")),
}


@frozen
class PlannedPoint:
    """A point, with its columns in the table and the resources that it asks for."""

    point: Point
    parameters: dict[str, Any]
    resources: Resources
    follows: PointRecord | None = None  # The point of another sweep whose files it gets.

    @property
    def spellings(self) -> dict[str, str]:
        """Of the parameters that a command gets in other words than JSON's, such as 1e-3."""
        values = dict(flat(self.point.values, "")) if self.point.command else {}
        own = ((key, values.get(key), shown(value)) for key, value in self.parameters.items())
        return {key: text for key, text, usual in own if isinstance(text, str) and text != usual}

    @cached_property
    def digest(self) -> str:
        """Covers what decides the result. With more memory or time, it is still the same point."""
        point = self.point
        deciding = [point.target, point.values, point.search, self.resources.env]
        # The round trip turns every key into text, so that the keys can be sorted.
        plain = json.loads(json.dumps([*deciding, self.parameters], default=vars))
        return records.identify(json.dumps(plain, sort_keys=True))


class Followed(NamedTuple):
    """The points of another sweep, each of which gets points of its own in this one."""

    points: Sequence[PointRecord]
    parameters: Collection[str] | None = ()  # The target's, or None if it takes a whole config.


def points_of(
    study: Study, project: Project, environment: Environment, followed: Followed | None = None
) -> list[PlannedPoint]:
    count = sum(math.prod(len(axis.value) for axis in run.axes) for run in study.runs)
    count *= len(followed.points) if followed else 1
    if count > _MOST_POINTS:
        message = f"it has {count:,} points, and the most is {_MOST_POINTS:,}"
        raise study.document.error(("sweep",), message, "use fewer values, or a tune run")
    choices = (
        (
            run,
            [
                axis._replace(value=axis.value[n], place=(*axis.place, n))
                for axis, n in zip(run.axes, picks, strict=True)
            ],
        )
        for run in study.runs
        for picks in itertools.product(*(range(len(axis.value)) for axis in run.axes))
    )
    with ConfigComposer(study, project, environment) as composer:
        if followed is None:
            return [_plan(study, run, chosen, composer) for run, chosen in choices]
        has_runs = len({each.columns["run"] for each in followed.points}) > 1
        planned = [
            _plan_after(earlier, has_runs, followed, study, run, chosen, composer)
            for run, chosen in choices
            for earlier in followed.points
            # An axis that both sweeps have keeps only the earlier points with that value.
            if all(earlier.columns.get(_column(c.key), c.value) == c.value for c in chosen)
        ]
    if not planned:
        message = f"no point of {study.for_each} has the values of these axes"
        raise study.document.error(("sweep",), message, "give some of that sweep's values")
    return planned


def _plan_after(
    earlier: PointRecord,
    has_runs: bool,
    followed: Followed,
    study: Study,
    run: StudyRun,
    chosen: list[Setting],
    composer: ConfigComposer,
) -> PlannedPoint:
    """The point gets the earlier one's columns, and those of its values that it can use."""
    columns, spellings = earlier.columns, json.loads(earlier.spellings)
    earlier_run, used = columns.pop("run"), _usable_keys(study, run, followed, composer)
    fixed = {subject(each.key) for each in run.overrides}
    inherited = [
        Setting(
            key, spellings.get(key, value) if study.command else value, ("inputs_from", "each", key)
        )
        for key, value in columns.items()
        if not key.startswith(("resources.", "env.", "from."))
        and subject(key) not in fixed
        and used(key)
    ]
    planned = _plan(study, replace(run, overrides=[*inherited, *run.overrides]), chosen, composer)
    own = [each for each in chosen if _column(each.key) not in columns]
    columns = {f"from.{key}" if subject(key) in fixed else key: v for key, v in columns.items()}
    parameters = {"run": run.name, **({"from.run": earlier_run} if has_runs else {}), **columns}
    point = replace(planned.point, name=_name(f"{run.name}_{earlier.name}", own))
    return replace(
        planned, point=point, parameters=parameters | planned.parameters, follows=earlier
    )


def _usable_keys(
    study: Study, run: StudyRun, followed: Followed, composer: ConfigComposer
) -> Callable[[str], bool]:
    if study.command:
        return {m[1] for word in study.command for m in PLACEHOLDER.finditer(word)}.__contains__
    if run.config is None:
        return lambda key: followed.parameters is None or key in followed.parameters
    known = [f"{key}." for key, _ in leaves(composer.compose(run.config, run.groups).values)]
    return lambda key: (
        composer.is_group(run.config, key) or any(k.startswith(f"{key}.") for k in known)
    )


def _plan(
    study: Study, run: StudyRun, chosen: list[Setting], composer: ConfigComposer
) -> PlannedPoint:
    document = study.document
    axes = list(map(normalized, chosen))
    settings = [*run.overrides, *run.resources, *axes]
    asked = [each for each in settings if each.key.startswith("resources.")]
    groups = [each for each in settings if each not in asked and _is_choice(each, run, composer)]
    named = [each._replace(key=each.key.removeprefix("groups.")) for each in groups]
    composed = composer.compose(run.config, [*run.groups, *named])
    values, is_open = composed.values, run.config is None
    varied = [each for each in chosen if normalized(each).key == f"resources.{each.key}"]
    _refuse_ambiguous([*study.taken, *varied], values, run, composer, study)
    for setting in (each for each in settings if each not in asked and each not in groups):
        if study.command:
            setting = setting._replace(value=as_written(setting.value, setting.place, document))
        set_key(values, setting, is_open, document)
    for setting in study.inject.values():
        set_key(values, setting, is_open, document)
    search, samples = read_search(run.tune, study) if run.tune else (None, [])
    _refuse_overlap(samples, [*axes, *study.inject.values()], document)
    for sample in samples:
        if composer.is_group(run.config, sample.key):
            message = f"{sample.key} is a config group, which a search cannot choose from"
            raise document.error(sample.place, message, "make it an axis under sweep")
        set_key(values, sample, is_open, document)
    resources = _resources(asked, document).over(Resources(metrics=study.metrics))
    if study.command and run.tune and not resources.metrics:
        hint = "name the files that it writes its results to, as metrics: results.json"
        raise document.error(run.tune.place, "a search over a command needs metrics", hint)
    if study.command:
        given = (
            each for each in (*settings, *samples, *study.inject.values()) if each not in asked
        )
        check_placeholders(
            study.command, values, (each.key.lstrip("+") for each in given), document
        )
    else:
        _check_values(values, run, document, composer)
    point = Point(
        target=study.target,
        name=_name(run.name, chosen),
        tags=(*run.tags, *(f"{each.key}={shown(each.value)}" for each in chosen)),
        values=values,
        hydra=composed.hydra,
        inject={what: setting.key.lstrip("+") for what, setting in study.inject.items()},
        search=search,
        command=study.command,
        metrics=resources.metrics if search else (),
    )
    parameters = {"run": run.name, **{_column(each.key): each.value for each in chosen}}
    return PlannedPoint(point, parameters, replace(resources, metrics=()) if search else resources)


def _refuse_ambiguous(
    settings: list[Setting],
    values: dict[str, Any],
    run: StudyRun,
    composer: ConfigComposer,
    study: Study,
) -> None:
    """Refuses a setting that was read as a key of the sweep's file, if the config has it too."""
    known = [f"{key}." for key, _ in leaves(values)] if settings else []
    for key, _, place in settings:
        if any(k.startswith(f"{key}.") for k in known) or composer.is_group(run.config, key):
            ours = f"file.{key}" if place[0] == "given" else f"resources.{key}"
            hint = f"write overrides.{key} for the config's, or {ours} for the other"
            raise study.document.error(place, f"the config and the sweep both have {key}", hint)


def _refuse_overlap(
    samples: list[Setting], others: list[Setting], document: ConfigDocument
) -> None:
    for sample, other in itertools.product(samples, others):
        a, b = (f"{subject(each.key)}." for each in (sample, other))
        if b.startswith(a):
            message = f"the search would replace {other.key}, from {document.where(other.place)}"
            raise document.error(sample.place, message, "keep one of the two")


def _column(key: str) -> str:
    return f"config.{key}" if key in ("point", "state", "run", "job", "error") else key


def _is_choice(setting: Setting, run: StudyRun, composer: ConfigComposer) -> bool:
    """As on Hydra's command line, a key that names a group's folder chooses among its files."""
    return setting.key.startswith("groups.") or composer.is_group(run.config, setting.key)


def set_key(
    values: dict[str, Any], setting: Setting, is_open: bool, document: ConfigDocument
) -> None:
    """A key must be there already, unless it is written with a + or there is no base config."""
    may_add, (*path, last) = (
        is_open or setting.key.startswith("+"),
        setting.key.lstrip("+").split("."),
    )
    holder: Any = values
    for step in (*path, last):
        key = key_in(holder, step)
        is_there = (
            key in holder
            if isinstance(holder, dict)
            else isinstance(key, int) and key < len(holder)
        )
        if not is_there and not (may_add and isinstance(holder, dict) and step):
            known = {name: None for name, _ in leaves(values)}
            hint = suggest(setting.key, known, f"to add it, write +{setting.key}")
            raise document.error(setting.place, f"the config has no key {setting.key}", hint)
        parent, holder = holder, holder[key] if is_there else holder.setdefault(key, {})
        if holder is None and may_add:
            holder = parent[key] = {}
        elif not isinstance(holder, (dict, list)):
            holder = ()
    parent[key] = copy.deepcopy(setting.value)  # Points share their settings.


def _check_values(
    values: dict[str, Any], run: StudyRun, document: ConfigDocument, composer: ConfigComposer
) -> None:
    place = run.config.place if run.config else run.place
    for key, value in leaves(values):
        if value == "???":
            raise document.error(place, f"{key} must be given a value", f"add {key}=VALUE")
    if needs_omegaconf(values):
        composer.refuse_unresolvable(values, place)


def _resources(asked: list[Setting], document: ConfigDocument) -> Resources:
    resources = Resources()
    for key, value, place in asked:
        name, _, inner = key.removeprefix("resources.").partition(".")
        given = read_resources({name: {inner: value} if inner else value}, document.where(place))
        resources = given.over(resources)
    return resources


def _name(run: str, chosen: list[Setting]) -> str:
    """A safe folder name. It ends in a digest if another point could have the same one."""
    words = [run, "sweep", *_words(chosen)] if chosen else [run]
    safe = [
        re.sub(r"[^\w.+-]+", "-", word).strip("-") if re.search(r"[^\w.+-]", word) else word
        for word in words
    ]
    name = "_".join(safe).lstrip(".-")
    is_lossy = (
        name != "_".join(words)
        or len(name.encode()) > _LONGEST_NAME
        or any(map(_looks_like_another_type, chosen))
    )
    digest = records.identify([run, [[each.key, repr(each.value)] for each in chosen]])[:6]
    return (
        f"{name.encode()[:_LONGEST_NAME].decode(errors='ignore')}-{digest}".lstrip("-")
        if is_lossy
        else name
    )


def _words(chosen: list[Setting]) -> Iterator[str]:
    for each in chosen:
        yield from (each.key.lstrip("+"), shown(each.value))


def _looks_like_another_type(setting: Setting) -> bool:
    """The text "1" would give the same name as the number 1."""
    return isinstance(setting.value, str) and bool(
        re.fullmatch(r"[-\d.e]*\d|true|false|null", setting.value)
    )


def read_search(tune: Setting, study: Study) -> tuple[Search, list[Setting]]:
    """Also returns a sample value for each key of the space, to check against the config."""
    document, table = study.document, tune.value
    if (
        not isinstance(table, dict)
        or not isinstance(table.get("space"), dict)
        or not table["space"]
    ):
        hint = "write space: {optim.lr: {loguniform: [1e-4, 1e-1]}}"
        raise document.error(tune.place, "tune has no space", hint)
    given = {"metric": study.metric, "mode": study.mode, **table, "space": {}}
    if given["metric"] is None:
        raise document.error(tune.place, "tune has no metric", "add metric: loss, and mode: min")
    search = read_table(Search, given, document.where(tune.place), "tune")
    if search.samples < 1 or search.cpus < 0 or search.gpus < 0 or (search.concurrent or 1) < 1:
        raise document.error(tune.place, "tune has a count that is too low", "give 1 or more")
    samples = []
    space: dict[str, Any] = search.space
    for key, kind, values, place in _domains(table["space"], "", (*tune.place, "space"), document):
        space[key.lstrip("+")] = (kind, values)
        samples.append(Setting(key, values[0], place))
    if "samples" not in table and all(kind == "grid_search" for kind, _ in space.values()):
        search = replace(search, samples=1)  # Each sample is the whole grid again.
    return search, samples


def _domains(
    table: dict[str, Any], prefix: str, place: KeyPath, document: ConfigDocument
) -> Iterator[tuple[str, str, list[Any], KeyPath]]:
    for key, value in table.items():
        name, here = prefix + key, (*place, key)
        if isinstance(value, dict) and value and all(isinstance(v, dict) for v in value.values()):
            yield from _domains(value, f"{name}.", here, document)
            continue
        try:
            yield name, *_domain(name, value), here
        except BundleError as error:
            raise document.error(here, error.message, error.hint) from None


def _domain(name: str, value: object) -> tuple[str, list[Any]]:
    if not isinstance(value, dict) or len(value) != 1:
        raise BundleError(
            f"{name} must name exactly one domain", "write {uniform: [0, 1]} or {choice: [a, b]}"
        )
    [(kind, values)] = value.items()
    if kind not in _DOMAINS:
        hint = suggest(kind, _DOMAINS, f"the domains are: {', '.join(_DOMAINS)}")
        raise BundleError(f"{kind} is not a domain", hint)
    if not isinstance(values, list) or not values:
        raise BundleError(f"{kind} for {name} has no values", "write them as a list")
    if count := _DOMAINS[kind]:
        are_numbers = len(values) == count and all(type(v) in (int, float) for v in values)
        if (
            not are_numbers
            or (kind != "randn" and values[0] >= values[1])
            or ("log" in kind and values[0] <= 0)
        ):
            hint = f"give {count} numbers, the lower bound first; for a logarithm, above 0"
            raise BundleError(f"{kind} for {name} cannot take {values}", hint)
    return kind, values
