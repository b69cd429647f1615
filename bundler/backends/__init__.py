"""The services that run jobs, one folder each. `base` says what a back end is."""

import importlib


def __getattr__(name: str) -> object:
    if name in ("Backend", "Credentials"):  # Released paths, which other packages import.
        return getattr(importlib.import_module(f"{__name__}.base"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
