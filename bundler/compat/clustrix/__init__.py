"""clustrix's `cluster` and `configure`."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sized
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from bundle_runner.decorated import Decorated
from bundle_runner.errors import warn
from bundler.compat import _handle_of, _is_in_job
from bundler.compat.clustrix._settings import DEFAULTS, EMPTY, IDLE, SECRET, options_for

if TYPE_CHECKING:
    from bundler.jobs.job import Job

__all__ = ["AsyncJobResult", "cluster", "configure", "get_config", "load_config", "save_config"]

_CONFIGURED: dict[str, Any] = {}  # clustrix's API is global to the process.
_FILES = [
    f"{stem}.{kind}"
    for stem in ("~/.clustrix/config", "clustrix")
    for kind in ("yml", "yaml", "json")
]


def configure(**kwargs: Any) -> None:
    for key, value in kwargs.items():
        if key not in DEFAULTS:
            raise ValueError(f"Unknown configuration parameter: {key}")
        if key in IDLE and value != DEFAULTS[key] and not _is_in_job():
            warn(f"{key} does nothing: {IDLE[key]}")
    _CONFIGURED.update(kwargs)


def get_config() -> Any:
    return _Config()


def load_config(config_path: str) -> None:
    if not _is_in_job():
        configure(**_read(Path(config_path)))


def save_config(config_path: str) -> None:
    """As JSON, which is YAML too, and without the credentials."""
    kept = {key: value for key, value in _given().items() if not SECRET.search(key)}
    Path(config_path).write_text(json.dumps(kept, indent=2))


class _Config(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name not in DEFAULTS:
            raise AttributeError(name)
        if name in EMPTY and _given().get(name) is None:  # It may be about to be added to.
            _CONFIGURED[name] = EMPTY[name]()
        return _given().get(name, DEFAULTS[name])

    def __setattr__(self, name: str, value: object) -> None:
        configure(**{name: value})


class AsyncJobResult:
    """clustrix's handle for a job that was submitted with `async_submit`."""

    def __init__(self, job: Job[Any]) -> None:
        self._job, self.job_id, self._started = job, job.id, time.monotonic()

    def is_complete(self) -> bool:
        return _handle_of(self._job).look().has_ended

    def get_status(self) -> str:
        status = _handle_of(self._job).look()
        if status.state == "succeeded":
            return "completed"
        return "failed" if status.has_ended else "running"

    def get_result(self, timeout: float | None = None) -> Any:
        return self._job.result(timeout)

    wait = get_result

    def cancel(self) -> bool:
        return self._job.cancel()

    def get_runtime(self) -> float:
        return time.monotonic() - self._started


class _Clustered(Decorated):
    def __init__(self, function: Callable[..., Any], asked: dict[str, Any]) -> None:
        super().__init__(function)
        self._asked = asked

    def __get__(self, instance: object, owner: object = None) -> Any:
        return (
            self
            if instance is None
            else _Clustered(self.__wrapped__.__get__(instance), self._asked)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_in_job():
            return self.__wrapped__(*args, **kwargs)
        from bundler.api.calls import attend
        from bundler.api.routing import route_call

        given = {**_given(), **self._asked}
        options = options_for(given, _likely_items([*args, *kwargs.values()]))
        if options is None:
            return self.__wrapped__(*args, **kwargs)
        job = route_call(self, args, kwargs, options, may_defer=False)
        return AsyncJobResult(job) if given.get("async_submit") else attend(job)


def cluster(_func: Callable[..., Any] | None = None, **asked: Any) -> Any:
    """Takes `cores`, `memory`, `time`, `partition`, `queue`, `parallel`, `environment` and more."""
    given = {key: value for key, value in asked.items() if value is not None}
    return _Clustered(_func, given) if _func else lambda function: _Clustered(function, given)


def _likely_items(arguments: list[object]) -> int | None:
    """A guess at the loop's length, so that a short one is not given a hundred jobs."""
    sizes = [
        len(a) if isinstance(a, Sized) else a for a in arguments if not isinstance(a, (str, bool))
    ]
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def _given() -> dict[str, Any]:
    files = (Path(os.path.expanduser(name)) for name in _FILES)
    found = None if _is_in_job() else next(filter(Path.is_file, files), None)
    return {**(_read(found) if found else {}), **_CONFIGURED}


def _read(file: Path) -> dict[str, Any]:
    from bundler.sweeps.documents import read_document

    document = read_document(file, str(file))
    document.refuse_doubts()
    if not isinstance(document.data or {}, dict):
        raise document.error((), "a config must be a table", "write KEY: VALUE lines")
    for key in (document.data or {}).keys() - DEFAULTS.keys():
        raise document.error((key,), f"{key} is not one of clustrix's settings", "remove it")
    return {key: value for key, value in (document.data or {}).items() if value is not None}
