"""Inside the venv: a point of a sweep, which calls its target on a config or starts a search."""

from __future__ import annotations

import copy
import functools
import importlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import field
from pathlib import Path
from typing import Any, Optional

from bundle_runner.calls.invoking import invoke
from bundle_runner.context import context
from bundle_runner.formats import records
from bundle_runner.formats.rundir import POINT_CONFIG, POINT_RESULT
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundle_runner.wrappers.metrics import flat, metrics_of

# Stored pickles name `Search` in this module.
from bundle_runner.wrappers.tuning import Search, best_trial

FORMAT = 1
RESULT_START = b'{\n  "format": '  # The point's own code may write a file of the same name.
# `{key}` in a command. Doubled braces are plain ones, and `${...}` is the program's own.
PLACEHOLDER = regex(r"\{\{|\}\}|(?<!\$)\{([^\W\d][\w./-]*)\}")


class Config(dict):  # type: ignore[type-arg]
    """What a function gets where OmegaConf is not in use: `config.a.b` is `config["a"]["b"]`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the config has no key {name!r}") from None

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value


@frozen
class Point:
    """One config of a sweep; calling it runs the target. Stored pickles name this class."""

    target: str
    name: str
    tags: tuple[str, ...]
    values: dict[str, Any]
    hydra: Optional[dict[str, Any]] = None
    inject: dict[str, str] = field(default_factory=dict)  # Keys for the folder, name and tags.
    search: Optional[Search] = None
    by_keyword: bool = False  # The function takes the config's keys, and not the config.
    command: tuple[str, ...] = ()  # In place of a function. Its words have placeholders.
    metrics: tuple[str, ...] = ()  # The files that a command's trials write their results to.

    def __call__(self) -> object:
        job = context()
        folder = job.checkpoint_dir.parent
        try:
            value = self._run(folder)
        finally:
            result = folder / POINT_RESULT
            if result.is_file() and not result.read_bytes().startswith(RESULT_START):
                shutil.move(result, job.output_dir / POINT_RESULT)
        document = {"format": FORMAT, "metrics": metrics_of(value)}
        records.publish(folder / POINT_RESULT, json.dumps(document, indent=2).encode())
        return value

    def _run(self, folder: Path) -> object:
        if not self.command:
            if not self.search:
                return self.call(folder, {})
            self.prepared(folder, {})
            return best_trial(self.call, self.target, self.search, folder)
        if not (folder / POINT_CONFIG).exists():  # A resumed command may have one of its own.
            _write_config(folder, self.values)
        if self.search:
            from bundle_runner.wrappers.command_trials import CommandTrials

            trials = CommandTrials(self.words, self.metrics, self.search, folder, context())
            return best_trial(trials.run, self.target, self.search, folder)
        from bundle_runner.calls import commands

        commands.run(self.words(folder))
        return None

    def words(self, folder: Path | None, changes: Mapping[str, object] = {}) -> tuple[str, ...]:
        """A value stays one word, whatever it holds. A list alone gives a word for each item."""
        facts = self._injectable(folder) if folder else dict.fromkeys(self.inject, "")
        values = {**dict(flat(self.values, "")), **changes}
        values |= {key: facts[what] for what, key in self.inject.items()}
        words: list[str] = []
        for word in self.command:
            whole = PLACEHOLDER.fullmatch(word)
            if whole and whole[1] and isinstance(items := values[whole[1]], list):
                words += map(_as_word, items)
            else:
                words.append(
                    PLACEHOLDER.sub(lambda m: _as_word(values[m[1]]) if m[1] else m[0][0], word)
                )
        return tuple(words) if words[1:] else (shlex.quote(words[0]),)

    def _injectable(self, folder: Path) -> dict[str, Any]:
        return {"folder": str(folder), "name": folder.name, "tags": list(self.tags)}

    def call(self, folder: Path, changes: Mapping[str, object]) -> object:
        function, config = self.prepared(folder, changes)
        return invoke(function, dict(config.items()) if self.by_keyword else {0: config})

    def prepared(self, folder: Path, changes: Mapping[str, object]) -> tuple[Any, Any]:
        module, _, qualname = self.target.rpartition(":")
        # First, since importing it is what registers the user's resolvers.
        function = functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
        values = copy.deepcopy(self.values)
        interpolates = (
            needs_omegaconf(values) or self.hydra is not None or "omegaconf" in sys.modules
        )
        facts = self._injectable(folder)
        given = {key: facts[what] for what, key in self.inject.items()}
        for key, value in {**given, **changes}.items():
            *path, last = key.split(".")
            holder = functools.reduce(lambda inner, step: inner[key_in(inner, step)], path, values)
            holder[key_in(holder, last)] = (
                _escape_interpolation(value) if interpolates and key in given else value
            )
        config, plain = (
            self._omegaconf(values, folder) if interpolates else (_as_config(values), values)
        )
        _write_config(folder, plain)
        return function, config

    def _omegaconf(self, values: dict[str, Any], folder: Path) -> tuple[Any, Any]:
        from omegaconf import OmegaConf

        config = OmegaConf.create(values)
        if self.hydra is not None:
            from hydra.conf import HydraConf
            from hydra.core.hydra_config import HydraConfig
            from hydra.core.utils import configure_log, setup_globals

            setup_globals()
            here = {
                "runtime": {"output_dir": str(folder), "cwd": str(Path.cwd())},
                "run": {"dir": str(folder)},
            }
            job = {"job": {"name": self.name, "num": context().task_index, "id": context().job_id}}
            known = {key: value for key, value in self.hydra.items() if key in vars(HydraConf())}
            own = OmegaConf.merge(OmegaConf.structured(HydraConf), known, here, job)
            HydraConfig.instance().set_config(OmegaConf.create({**values, "hydra": own}))
            settings: Any = HydraConfig.get()
            os.environ.update({name: str(text) for name, text in settings.job.env_set.items()})
            configure_log(settings.job_logging, settings.verbose)
        OmegaConf.set_struct(config, True)
        # Unresolved, since `${oc.env:TOKEN}` would write a secret down.
        return config, values


def _write_config(folder: Path, values: object) -> None:
    records.publish(folder / POINT_CONFIG, json.dumps(values, indent=2, default=str).encode())


def needs_omegaconf(values: dict[str, Any]) -> bool:
    return any(isinstance(value, str) and "${" in value for _, value in leaves(values))


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Mapping, list)) and value:
        for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def key_in(holder: Any, step: str) -> Any:
    """A step of a dotted key, as a number where the list or the table has numbers."""
    is_number = step.isdecimal() and (isinstance(holder, list) or int(step) in holder)
    return int(step) if is_number else step


def _as_word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _escape_interpolation(value: object) -> object:
    if isinstance(value, list):
        return list(map(_escape_interpolation, value))
    return str(value).replace("${", "\\${")


def _as_config(value: Any) -> Any:
    if isinstance(value, dict):
        return Config({key: _as_config(inner) for key, inner in value.items()})
    return list(map(_as_config, value)) if isinstance(value, list) else value
