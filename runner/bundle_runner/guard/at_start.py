"""The `sitecustomize` of a job, for a Python that is not in one of our venvs."""

import os
import sys
from importlib.machinery import PathFinder

if "BUNDLE_GUARD" in os.environ and sys.hexversion >= 0x03090000:
    __import__("bundle_runner.guard.hooks")
if "BUNDLE_TASK" in os.environ and sys.hexversion >= 0x03090000:
    __import__("bundle_runner.startup.hooks")

# This module hides any other `sitecustomize`, which must still run.
_others = [folder for folder in sys.path if not folder.endswith("runner.pyz")]
_spec = PathFinder.find_spec("sitecustomize", _others)
if _spec and _spec.loader:
    from importlib.util import module_from_spec

    sys.modules["sitecustomize"] = module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])
