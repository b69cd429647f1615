"""Importing this makes `ray.init()` join the job's Ray, in a Python that a command has started."""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType
from typing import Any

from bundle_runner.calls.ray_driver import redirect_ray_init


class _RayFinder:
    """Waits for the program to import Ray, which takes a second and which most never do."""

    def find_spec(self, name: str, *where: object) -> Any:
        if name != "ray":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_redirect(module: ModuleType) -> None:
                execute(module)
                redirect_ray_init()

            spec.loader.exec_module = execute_and_redirect
        return spec


sys.meta_path.insert(0, _RayFinder())
