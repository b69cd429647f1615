"""Finds the name under which another process can look an object up."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_found_by_name(obj: Any) -> bool:
    """Whether `pickle` can store this function or class as a name."""
    if any(obj is type(special) for special in (None, ..., NotImplemented)):
        return True
    found: Any = sys.modules.get(getattr(obj, "__module__", None) or "")
    for name in getattr(obj, "__qualname__", getattr(obj, "__name__", "")).split("."):
        found = getattr(found, name, None)
    return found is obj


def is_loaded(module: ModuleType) -> bool:
    """Whether importing its name gives it. A lazy module stands in for the one of its name."""
    found = sys.modules.get(module.__name__)
    return found is module or (found is not None and type(module) is not ModuleType)


def name_in(module: str, obj: object) -> str | None:
    """A global of that module which holds it. IPython's `_` and `_12` do not last."""
    names = getattr(sys.modules.get(module), "__dict__", {})
    return next((k for k, v in list(names.items()) if v is obj and k.strip("_0123456789")), None)


def module_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    owner = value if callable(value) and hasattr(value, "__module__") else type(value)
    return owner.__module__ or "builtins"


def submodules(module: ModuleType, attributes: set[str]) -> tuple[str, tuple[str, ...]]:
    """Its name, and those of the loaded modules below it that the attributes lead to."""
    names = [module.__name__]
    for name in names:
        inner = (f"{name}.{attribute}" for attribute in sorted(attributes))
        names += [n for n in inner if getattr(sys.modules.get(n), "__name__", None) == n]
    return names[0], tuple(names[1:])


def is_users(module: str) -> bool:
    """Whether it is a script or a project's module, and not part of Python or of a library."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if module == "__main__" or not isinstance(file, str):
        return module == "__main__"
    # In a job, the runner lies outside site-packages too.
    is_ours = module.partition(".")[0] in ("bundle_runner", "bundler")
    is_library = is_ours or "site-packages" in file or "dist-packages" in file
    return not is_library and not file.startswith(_STANDARD_LIBRARY)


def users_modules() -> Iterator[str]:
    """The script comes last, since it may have imported the object from one of the others."""
    yield from (
        name for name in list(sys.modules) if not name.endswith("main__") and is_users(name)
    )
    yield "__main__"
