"""The program that makes the job's call once more, in a child process, and drops its result.

Lightning starts its other ranks by running the main module again. At home that is the script.
"""

from __future__ import annotations

import json
import os
import sys
import types
from pathlib import Path

from bundle_runner.calls.child_processes import Place, load, share_with_children
from bundle_runner.calls.invoking import entry_function, entry_pickles, invoke, stored_arguments
from bundle_runner.run import Run
from bundle_runner.values import process_state

_VARIABLE = "BUNDLE_CALL"


def allow_rerun(run: Run, function: Place | None = None, arguments: Place | None = None) -> None:
    """The places are those of a call from an inbox."""
    os.environ[_VARIABLE] = json.dumps([str(run.folder), run.index, function, arguments])


def main() -> None:
    folder, index, function, arguments = json.loads(os.environ[_VARIABLE])
    run = Run.open(Path(folder), index)
    sys.modules["__bundle_main__"] = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    functions, shared = ([tuple(function)], []) if function else entry_pickles(run)
    share_with_children(functions, [tuple(arguments), *shared] if arguments else shared)
    called = load(*function) if function else entry_function(run)
    given = {} if function else stored_arguments(run)
    given |= load(*arguments) if arguments else {}
    process_state.enter_call()
    invoke(called, given)


if __name__ == "__main__":
    main()
