"""`--multirun hydra/launcher=bundle`. Hydra imports this at every start, so it holds only names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher

from bundler.api.options import RemoteOptions, check_names

_OPTIONS = dict.fromkeys(sorted(RemoteOptions.__optional_keys__ - {"parallel", "password"}))

ConfigStore.instance().store(
    group="hydra/launcher",
    name="bundle",
    node={"_target_": f"{__name__}.BundleLauncher", "_convert_": "all", **_OPTIONS},
    provider="function-bundler",
)


class BundleLauncher(Launcher):
    """Submits the jobs of a multirun as one map, and waits for them."""

    def __init__(self, **options: Any) -> None:
        check_names(options, RemoteOptions, "hydra.launcher")
        self._options = {key: value for key, value in options.items() if value is not None}

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._app = (hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Any:
        from bundler.sweeps.hydra_launcher import launch

        return launch(*self._app, job_overrides, initial_job_idx, self._options)
