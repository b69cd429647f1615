"""A sweep's file, checked, with what the command line says laid over it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bundle_runner.errors import BundleError, suggest
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.config.project import Project
from bundler.sweeps.commands import read_command
from bundler.sweeps.documents import (
    COMMAND_LINE,
    ConfigDocument,
    KeyPath,
    parse_yaml,
    read_document,
)

FORMAT = 1
_RUN_KEYS = (
    "name",
    "config",
    "overrides",
    "groups",
    "sweep",
    "resources",
    "env",
    "image",
    "tags",
    "tune",
)
_FILE_KEYS = ("target", "root", "runs", "inject", "metric", "mode", "ask_above", "format")
# On the command line these need `file.`, since a config may well have a key or a group `data`.
_PREFIXED_KEYS = ("metrics", "data", "inputs_from", "after", "after_any", "throttle")
_INJECTED = ("folder", "name", "tags")
_ASK_ABOVE = 100
_SEVERAL = regex(r"[\w.+-]+(,[\w.+-]+)+")  # As Hydra's command line writes an axis.


Overrides = Mapping[str, object] | Sequence[str | Mapping[str, object]]


class Setting(NamedTuple):
    key: str
    value: Any
    place: KeyPath


@frozen
class StudyRun:
    """An entry of `runs`, merged with the keys at the top of the file."""

    name: str
    place: KeyPath
    config: Setting | None
    groups: list[Setting]
    overrides: list[Setting]
    resources: list[Setting]  # Keys as `resources.cpus`, and `resources.env.NAME`.
    axes: list[Setting]
    tags: list[str]
    tune: Setting | None


@frozen
class Study:
    """The contents of a sweep's file, after the command line's overrides."""

    file: Path
    document: ConfigDocument
    name: str
    target: str
    root: str | None
    runs: list[StudyRun]
    inject: dict[str, Setting] = field(default_factory=dict)
    metric: str | None = None
    mode: str = "min"
    ask_above: int = _ASK_ABOVE
    # Words of the command line that were read as the file's own keys.
    taken: list[Setting] = field(default_factory=list)
    command: tuple[str, ...] = ()  # With placeholders. Then `target` is only its text.
    metrics: tuple[str, ...] = ()
    data: tuple[str, ...] = ()  # As from the current folder.
    throttle: int | None = None
    # For `after`, `after_any` and `inputs_from`: the names of jobs, or the paths of sweeps' files.
    follows: dict[str, tuple[str, ...]] = field(default_factory=dict)
    for_each: str | None = None  # Each point of this sweep gives its files to points of its own.


def read_study(
    file: Path, overrides: Overrides, project: Project, more_words: Sequence[str] = ()
) -> Study:
    """`more_words` are added to its command as they are."""
    document = read_document(file, project.show(file))
    reader = _StudyReader(document)
    top = reader.table((), ("command", *_FILE_KEYS, *_PREFIXED_KEYS, *_RUN_KEYS))
    given = list(_given(overrides))
    from_command_line = _apply(given, document)
    if top.get("format", FORMAT) != FORMAT:
        raise document.error(("format",), f"its format is not {FORMAT}", "upgrade function-bundler")
    target, name = reader.text(("target",)), reader.name(()) or re.sub(r"[^\w.-]", "-", file.stem)
    command = read_command(document) if "command" in top else ()
    command += tuple(word.replace("{", "{{").replace("}", "}}") for word in more_words)
    if target and command:
        raise document.error(("command",), "it names both a target and a command", "keep one")
    if not (target := target or shlex.join(command)):
        hint = "add a line such as target: train:main, or command: python train.py --lr {lr}"
        raise document.error((), "it names no target", hint)
    places: list[KeyPath] = [("runs", n) for n in range(len(reader.items(("runs",))))]
    if "runs" in top and not places:
        raise document.error(("runs",), "runs is empty", "list some, or leave it out for one run")
    runs = [reader.run(place, name, from_command_line) for place in places or [()]]
    by_name: dict[str, StudyRun] = {}
    for run in runs:
        if (first := by_name.setdefault(run.name.lower(), run)) is not run:
            where = document.where(first.place)
            message = f"two runs are named {run.name}; the other is at {where}"
            raise document.error(run.place, message, "give each a name of its own")
    mode, ask_above = reader.text(("mode",)) or "min", top.get("ask_above", _ASK_ABOVE)
    if mode not in ("min", "max"):
        raise document.error(("mode",), f"mode cannot be {mode}", "write min or max")
    if type(ask_above) is not int:
        raise document.error(
            ("ask_above",), "ask_above is no whole number", "give a count of points"
        )
    inject = {
        what: Setting(reader.text(("inject", what)) or "", None, ("inject", what))
        for what in reader.table(("inject",), _INJECTED)
    }
    root, metric = reader.text(("root",)), reader.text(("metric",))
    taken = [each for each in given if each.key.partition(".")[0] in (*_FILE_KEYS, *_RUN_KEYS)]
    study = Study(
        file, document, name, target, root, runs, inject, metric, mode, ask_above, taken, command
    )
    return _with_inputs_and_outputs(study, reader, project)


def _with_inputs_and_outputs(study: Study, reader: _StudyReader, project: Project) -> Study:
    def from_here(name: str) -> str:
        """A path starts from the sweep's file. Any other name stays as it is."""
        path = study.file.parent / name
        return project.show(path) if not name.startswith(("/", "~")) and path.exists() else name

    throttle, for_each = reader.at(("throttle",)), None
    if throttle is not None and (type(throttle) is not int or throttle < 1):
        hint = "give the most points that may run at once"
        raise study.document.error(("throttle",), f"throttle cannot be {throttle!r}", hint)
    follows = {key: reader.texts((key,)) for key in ("after", "after_any")}
    if isinstance(reader.at(("inputs_from",)), dict):
        reader.table(("inputs_from",), ("each",))
        if not (for_each := reader.text(("inputs_from", "each"))):
            hint = "write inputs_from: {each: grid.yaml}"
            raise study.document.error(("inputs_from",), "inputs_from names no sweep", hint)
    else:
        follows["inputs_from"] = reader.texts(("inputs_from",))
    return replace(
        study,
        metrics=reader.texts(("metrics",)),
        data=tuple(map(from_here, reader.texts(("data",)))),
        throttle=throttle,
        follows={key: tuple(map(from_here, names)) for key, names in follows.items()},
        for_each=for_each and from_here(for_each),
    )


def _given(overrides: Overrides) -> Iterator[Setting]:
    if isinstance(overrides, Mapping):
        yield from (Setting(key, value, ("given", key)) for key, value in overrides.items())
        return
    for text in overrides:
        if not isinstance(text, str):
            yield from _given(text)
            continue
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise BundleError(f"{text!r} is not KEY=VALUE", "write it as optim.lr=0.01")
        own = _canonical(key.removeprefix("file.").removeprefix("sweep."))
        if _SEVERAL.fullmatch(value) and not own.startswith("resources."):
            hint = f"for an axis, write 'sweep.{own}=[{value}]'; for text, '{key}=\"{value}\"'"
            raise BundleError(f"{text} gives several values", hint)
        typed = ConfigDocument("the command line")
        is_structured = value.startswith(("[", "{", '"', "'")) or re.fullmatch(r"[\w.+-]*", value)
        parsed = parse_yaml(value, typed, ()) if is_structured and value.strip("-") else value
        typed.lines.clear()
        typed.refuse_doubts()
        yield Setting(key, _spelled(own, parsed, (), typed), ("given", key))


def _spelled(key: str, value: Any, place: KeyPath, document: ConfigDocument) -> Any:
    """A variable, an image or a group's option is text: 1.10 is not 1.1 there."""
    if not key.startswith(("resources.env.", "resources.image", "groups.")):
        return value
    if isinstance(value, list):
        return [_spelled(key, each, (*place, n), document) for n, each in enumerate(value)]
    return document.spellings.get(place, value) if type(value) in (int, float) else value


def _apply(settings: list[Setting], document: ConfigDocument) -> list[Setting]:
    """Changes the file's own keys in place. The rest are to be laid over every run."""
    from_command_line = []
    for key, value, place in settings:
        document.lines[place] = COMMAND_LINE
        own_keys = (*_FILE_KEYS, *(_PREFIXED_KEYS if key.startswith("file.") else ()))
        key = key.removeprefix("file.")
        first, _, rest = key.partition(".")
        if first not in (*own_keys, "name", "config", "tags", "tune"):
            from_command_line.append(Setting(key, value, place))
            continue
        for holder, at in _holders(first, document):
            table = holder.setdefault(first, {}) if rest else holder
            if not isinstance(table, dict):
                hint = f"for a config key of that name, write overrides.{key}=…"
                raise document.error(place, f"the file's {first} has no {rest}", hint)
            table[rest or first] = value
            changed = (*at, first, rest) if rest else (*at, first)
            document.lines[changed] = COMMAND_LINE
            document.spellings.pop(changed, None)
    return from_command_line


def _holders(key: str, document: ConfigDocument) -> list[tuple[dict[str, Any], KeyPath]]:
    """The tables in which a key must change for no run to keep its own."""
    runs = document.data.get("runs")
    own: list[tuple[dict[str, Any], KeyPath]] = [
        (run, ("runs", n))
        for n, run in enumerate(runs if isinstance(runs, list) else ())
        if key in ("config", "tune") and isinstance(run, dict) and key in run
    ]
    is_shared = key != "tune" or key in document.data or not own
    return [(document.data, ()), *own] if is_shared else own


class _StudyReader:
    def __init__(self, document: ConfigDocument) -> None:
        self._document = document

    def at(self, place: KeyPath) -> Any:
        value = self._document.data
        for step in place:
            value = value[step] if isinstance(step, int) else (value or {}).get(step)
        return value

    def table(self, place: KeyPath, known: Sequence[str] | None = None) -> dict[str, Any]:
        value, what = self.at(place), place[-1] if place else "the file"
        if value is None and place:
            return {}
        if not isinstance(value, dict):
            what = "a run" if isinstance(what, int) else what
            raise self._document.error(place, f"{what} must be a table", "write KEY: VALUE lines")
        for key in value:
            if known and key not in known:
                hint = suggest(key, known, f"the keys are: {', '.join(known)}")
                raise self._document.error((*place, key), f"{key} is not a known key", hint)
        return value

    def items(self, place: KeyPath) -> list[Any]:
        if not isinstance(value := self.at(place) or [], list):
            raise self._document.error(
                place, f"{place[-1]} must be a list", "start each item with -"
            )
        return value

    def text(self, place: KeyPath) -> str | None:
        value = self.at(place)
        if isinstance(value, (dict, list)):
            raise self._document.error(place, f"{place[-1]} must be text", "put it in quotes")
        return None if value is None else self._document.spellings.get(place, str(value))

    def texts(self, place: KeyPath) -> tuple[str, ...]:
        """One text, or a list of them."""
        value = self.at(place)
        places = [(*place, n) for n in range(len(value))] if isinstance(value, list) else [place]
        return tuple(filter(None, map(self.text, places)))

    def name(self, place: KeyPath) -> str | None:
        name = self.text((*place, "name"))
        if name is not None and not (name.isprintable() and name.strip(" .")):
            raise self._document.error(
                (*place, "name"), f"{name!r} is no name", "give some letters"
            )
        return name

    def run(self, place: KeyPath, default_name: str, from_command_line: list[Setting]) -> StudyRun:
        layers: list[KeyPath] = [(), place] if place else [()]
        if place:
            self.table(place, _RUN_KEYS)
        name = self.name(place) if place else default_name
        if name is None:
            raise self._document.error(place, "a run has no name", "add a line such as name: small")
        parts: dict[str, dict[str, Setting]] = {
            kind: {} for kind in ("groups", "overrides", "sweep")
        }
        settings = [each for layer in layers for each in self._settings(layer)]
        for kind, setting in (*settings, *map(_classify, from_command_line)):
            # A later value for a key replaces an earlier axis over it, and the other way round.
            key = subject(setting.key if kind == "sweep" else f"{kind}.{setting.key}")
            beneath = f"{key}." if kind == "overrides" and isinstance(setting.value, dict) else ()
            for other, part in parts.items():
                for old in [
                    k for k in part if k.startswith(beneath) or (k == key and other != kind)
                ]:
                    del part[old]
            parts[kind][key] = setting
        for axis in parts["sweep"].values():
            self._check_axis(axis)
        fixed = list(parts["overrides"].values())
        found = {
            key: Setting(key, self.at((*layer, key)), (*layer, key))
            for layer in layers
            for key in ("config", "tune")
            if self.at((*layer, key)) is not None
        }
        tags = [
            self.text((*at, "tags", n)) or ""
            for at in layers
            for n in range(len(self.items((*at, "tags"))))
        ]
        return StudyRun(
            name,
            (*place, "name"),
            found.get("config"),
            list(parts["groups"].values()),
            [each for each in fixed if not each.key.startswith("resources.")],
            [each for each in fixed if each.key.startswith("resources.")],
            list(parts["sweep"].values()),
            list(dict.fromkeys(tags)),
            found.get("tune"),
        )

    def _settings(self, layer: KeyPath) -> Iterator[tuple[str, Setting]]:
        for kind in ("overrides", "sweep", "tune", "env", "resources"):
            self._document.refuse_doubts((*layer, kind))
        for key in self.table((*layer, "groups")):
            value = self.at(place := (*layer, "groups", key))
            yield (
                "groups",
                Setting(key, value if isinstance(value, list) else self.text(place), place),
            )
        for kind in ("overrides", "sweep"):
            seen: set[str] = set()
            for key, value, place in self._flat((*layer, kind), ""):
                if key in seen:
                    raise self._document.error(place, f"{key} is given twice", "keep one")
                seen.add(key)
                own = _canonical(key) if kind == "sweep" else key
                yield kind, Setting(key, _spelled(own, value, place, self._document), place)
        yield from (("overrides", each) for each in self._flat((*layer, "resources"), "resources."))
        for name, value in self.table((*layer, "env")).items():
            place = (*layer, "env", name)
            text = value if isinstance(value, bool) else self.text(place) or ""
            yield "overrides", Setting(f"resources.env.{name}", text, place)
        if image := self.text((*layer, "image")):
            yield "overrides", Setting("resources.image", image, (*layer, "image"))

    def _flat(self, place: KeyPath, prefix: str) -> Iterator[Setting]:
        for key, value in self.table(place).items():
            if isinstance(value, dict) and value:
                yield from self._flat((*place, key), f"{prefix}{key}.")
            else:
                yield Setting(prefix + key, value, (*place, key))

    def _check_axis(self, axis: Setting) -> None:
        if not isinstance(axis.value, list) or not axis.value:
            what = "is empty" if axis.value in (None, [], {}) else "is not a list"
            raise self._document.error(
                axis.place, f"the axis {axis.key} {what}", "write it as [1, 2]"
            )
        shown = list(map(repr, axis.value))
        if twice := next((value for value in shown if shown.count(value) > 1), None):
            raise self._document.error(
                axis.place, f"the axis {axis.key} has {twice} twice", "keep one"
            )


def _classify(setting: Setting) -> tuple[str, Setting]:
    first, _, rest = setting.key.partition(".")
    if first in ("overrides", "groups", "sweep") and rest:
        return first, setting._replace(key=rest)
    return "overrides", normalized(setting)


def normalized(setting: Setting) -> Setting:
    return setting._replace(key=_canonical(setting.key))


def _canonical(key: str) -> str:
    is_resource = key.startswith("env.") or key == "image"
    return f"resources.{key}" if is_resource else key.removeprefix("overrides.")


def subject(key: str) -> str:
    """What a key sets, however it is spelled."""
    return _canonical(key).removeprefix("groups.").lstrip("+")
