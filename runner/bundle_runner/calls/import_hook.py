"""Acts on a module once the program has imported it, and never imports it first."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Every Python of a job loads this as it starts, and `typing` is slow.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def after_import(name: str, action: Callable[[], None]) -> object:
    """Returns the finder that waits in `sys.meta_path`, or None if it has acted at once."""
    if name in sys.modules:
        action()
        return None
    sys.meta_path.insert(0, finder := _Finder(name, action))
    return finder


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, *where: object) -> Any:
        if name != self._name or self._is_searching:
            return None
        import importlib.util

        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            # The finder stays until then: a program may only be asking whether the module exists.
            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action()

            spec.loader.exec_module = execute_and_act
        return spec
