"""Inside the venv: one job of a Hydra app's multirun."""

from __future__ import annotations

import os
from typing import Any


class HydraTask:
    """Calls an app's function as Hydra's own launcher would. Stored pickles name this class."""

    def __init__(self, function: Any, resolvers: dict[str, Any], base: object) -> None:
        self._function, self._resolvers = function, resolvers
        self._base = str(base)  # Its `version_base`, on which a change of folder depends.
        self.__module__, self.__qualname__ = function.__module__, function.__qualname__

    def __call__(self, config: Any) -> object:
        from hydra import version
        from hydra._internal.callbacks import Callbacks
        from hydra.core.utils import run_job, setup_globals
        from hydra.types import HydraContext
        from omegaconf import flag_override
        from omegaconf.basecontainer import BaseContainer

        setup_globals()
        version.setbase(self._base)
        BaseContainer._resolvers.update(self._resolvers)  # noqa: SLF001 (no public way)
        with flag_override(config.hydra.runtime, "readonly", False):
            config.hydra.runtime.cwd = os.getcwd()
        context = HydraContext(None, Callbacks(config))  # type: ignore[arg-type]
        keys = ("hydra.sweep.dir", "hydra.sweep.subdir")
        return run_job(self._function, config, *keys, context).return_value
