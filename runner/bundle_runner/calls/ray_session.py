"""Makes the job's Ray look initialised to a function, and still lets it call `ray.init()`.

The connection is made at first use. Made ahead, it would cost every call a second, take over
SIGTERM, reach forked children, and miss the variables that the function sets before its own init.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from bundle_runner import context
from bundle_runner.calls.ray_guards import is_guard
from bundle_runner.errors import BundleError

# Ray connects by itself for tasks, actors and objects, but not for these.
_QUERIES = ("cluster_resources", "available_resources", "nodes", "timeline")
_UTIL_QUERIES = ("list_named_actors", "placement_group_table", "get_placement_group")
# These are fixed for as long as a connection lasts.
_SETTINGS = ("runtime_env", "namespace", "job_config")


def connect_on_demand(ray: Any) -> None:
    """For the process that calls the function."""
    session = _Session(ray)
    _replace(ray, "init", session.init)
    _replace(ray, "shutdown", session.shutdown)
    _replace(ray, "is_initialized", session.is_initialized)
    for module, names in ((ray, _QUERIES), (ray.util, _UTIL_QUERIES)):
        for name in names:
            _replace(module, name, functools.partial(session.query, getattr(module, name)))


def stay_connected(ray: Any) -> None:
    """For a Ray worker that makes calls: it cannot leave the cluster and join again."""
    original_init, original_shutdown = ray.init, ray.shutdown

    def init(caller: FrameType, *args: Any, **options: Any) -> Any:
        if (settings := _settings(options)) and not options.get("ignore_reinit_error"):
            raise BundleError(
                f"this call runs as a Ray task, so ray.init() cannot set {', '.join(settings)}",
                "give it to .options(...) of your tasks, or set variables with the Executor's env=",
            )
        return original_init(ignore_reinit_error=True)

    def shutdown(caller: FrameType, *args: Any, **options: Any) -> None:
        if _is_internal(caller):
            original_shutdown(*args, **options)

    _replace(ray, "init", init)
    _replace(ray, "shutdown", shutdown)


class _Session:
    """Each public method stands for Ray's function of that name, and is told who calls it."""

    def __init__(self, ray: Any) -> None:
        self._ray, self._lock = ray, threading.RLock()
        self._init, self._shutdown, self._is_connected = ray.init, ray.shutdown, ray.is_initialized
        self._settings: dict[str, Any] = {}
        self._is_in_use = False  # Objects or actors may depend on this connection.
        self._managing_call: str | None = None  # The last to call init or shutdown itself.

    def init(self, caller: FrameType, address: str | None = None, **options: Any) -> Any:
        with self._lock:
            is_first_of_call = not _is_internal(caller) and not self._is_managed()
            if is_first_of_call and self._is_connected():
                if self._may_keep(address, options):
                    options["ignore_reinit_error"] = True
                else:
                    self._shutdown()
            was_connected = self._is_connected()
            connection = self._init(address, **options)
            self._settings = self._settings if was_connected else _settings(options)
            self._is_in_use = True
            if is_first_of_call:
                self._managing_call = _this_call()
            return connection

    def shutdown(self, caller: FrameType, *args: Any, **options: Any) -> None:
        self._shutdown(*args, **options)
        self._is_in_use, self._managing_call = False, _this_call()

    def is_initialized(self, caller: FrameType) -> bool:
        if _is_internal(caller):  # Ray asks before each task, actor and object.
            self._is_in_use |= self._is_connected()
        elif not self._is_in_use and not self._is_managed():
            # After a True, `if not ray.is_initialized(): ray.init(...)` would lose its settings.
            if is_guard(self._ray.init, caller):
                return False
            self._connect()
        return bool(self._is_connected())

    def query(self, ask: Callable[..., Any], caller: FrameType, *args: Any, **options: Any) -> Any:
        if not _is_internal(caller) and not self._is_managed():
            self._connect()
        return ask(*args, **options)

    def _connect(self) -> None:
        with self._lock:
            if not self._is_connected():
                self._init()
                self._settings, self._is_in_use = {}, False

    def _is_managed(self) -> bool:
        """Once a call has used init or shutdown, Ray behaves for it as it does anywhere."""
        return self._managing_call == _this_call()

    def _may_keep(self, address: str | None, options: dict[str, Any]) -> bool:
        if not self._is_in_use:
            return False
        if options.get("ignore_reinit_error"):
            return True
        return address in (None, "auto", "local") and _settings(options) in ({}, self._settings)


def _replace(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **options: Any) -> Any:
        return stand_in(sys._getframe(1), *args, **options)  # noqa: SLF001

    # A pickle names the function by the module that defines it.
    for module in (owner, sys.modules[original.__module__]):
        setattr(module, name, replacement)


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _SETTINGS if options.get(name) not in (None, {})}


def _is_internal(caller: FrameType) -> bool:
    return caller.f_globals.get("__name__", "").partition(".")[0] in ("ray", "bundle_runner")


def _this_call() -> str:
    """Differs between the calls that one process makes in turn."""
    return os.environ.get(context.VARIABLE, "")
