"""Bundles from earlier releases. Stored pickles name this module."""

from __future__ import annotations

import io
import pkgutil
import zipfile
from typing import Any

# A runner with no version has a feature if it has the module that came with that feature.
_MODULE_OF_FEATURE = {
    "signals": "bundle_runner/supervision/signalling.py",
    "stage_env": "bundle_runner/venvs/node_copies.py",
    "shells": "bundle_runner/supervision/shells.py",
    "escalate": "bundle_runner/supervision/shells.py",
}


class Bundle:
    """The name under which the first release pickled a bundle. It opens as `bundler.Bundle`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = pkgutil.resolve_name("bundler:Bundle")
        type(self).__init__(self, state["path"])  # type: ignore[call-arg]


def lacking_features(runner: bytes) -> frozenset[str]:
    """What a runner would ignore, for a bundle whose manifest gives no version for it."""
    modules = zipfile.ZipFile(io.BytesIO(runner)).namelist()
    return frozenset(name for name, module in _MODULE_OF_FEATURE.items() if module not in modules)
