"""The runner's command line.

python3 runner.pyz                        run the unpacked bundle that it lies in
python3 runner.pyz prepare RUN            make the venv, and report to the laptop
python3 runner.pyz fetch RUN              have the venv download the models that the host lacks
python3 runner.pyz run RUN [ARRAY]        serve one node of one task
python3 runner.pyz unpack RUN VENV        keep a copy of the venv on this node
python3 runner.pyz watch RUN TASK         report the outputs that are open on this node
python  runner.pyz download RUN           inside the venv: download those
python  runner.pyz call RUN TASK FOLDER   inside the venv: call the function
python  runner.pyz shell RUN TASK NAME    inside the venv: open a shell beside that call
"""

from __future__ import annotations

import atexit
import gc
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import EXIT_INFRASTRUCTURE, NO_SPACE, BundleError, is_disk_full
from bundle_runner.run import Run

_COMMANDS = ("prepare", "fetch", "download", "run", "unpack", "watch", "call", "shell")


def main(arguments: list[str]) -> int:
    try:
        return _dispatch(arguments)
    except BundleError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except OSError as error:
        if not is_disk_full(error):
            raise
        with suppress(OSError):
            print(f"error: {BundleError(str(error), NO_SPACE)}", file=sys.stderr)
        return EXIT_INFRASTRUCTURE


def _dispatch(arguments: list[str]) -> int:
    # Every job starts this three times, so each command imports only its own.
    if not arguments:
        from bundle_runner.standalone import run_unpacked

        return run_unpacked(Path(sys.argv[0]).resolve().parent)
    if len(arguments) < 2 or arguments[0] not in _COMMANDS:
        raise BundleError("the runner takes no such arguments", "run it as `python3 runner.pyz`")
    run = Run.open(Path(arguments[1]))
    if arguments[0] in ("prepare", "run") or (arguments[0] == "call" and run.spec.command):
        # This process runs none of the user's code, so it can skip most garbage collection.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if arguments[0] == "prepare":
        from bundle_runner.venvs.prepare import prepare

        return prepare(run)
    if arguments[0] in ("fetch", "download"):
        from bundle_runner.downloads.fetching import download, fetch_models

        return (fetch_models if arguments[0] == "fetch" else download)(run)
    if arguments[0] == "run":
        from bundle_runner.supervision.supervise import supervise

        return supervise(run, *arguments[2:3])
    if arguments[0] == "unpack":
        from bundle_runner.venvs.node_copies import keep_until_input_ends

        return keep_until_input_ends(run, Path(arguments[2]))
    if arguments[0] == "watch":
        from bundle_runner.supervision.open_outputs import report_until_input_ends

        return report_until_input_ends(replace(run, index=int(arguments[2])))
    if arguments[0] == "shell":
        from bundle_runner.calls.terminal import open_terminal_beside

        return open_terminal_beside(replace(run, index=int(arguments[2])), arguments[3])
    from bundle_runner.calls.call import call

    run = replace(run, index=int(arguments[2]), work_number=int(arguments[4]))
    return call(run, Path(arguments[3]))
