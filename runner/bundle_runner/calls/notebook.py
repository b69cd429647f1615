"""Inside the venv: `python -m` this, to execute a notebook and save it with its outputs."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

from bundle_runner.errors import EXIT_FUNCTION_FAILED
from bundle_runner.formats.rundir import EXECUTED_SUFFIX
from bundle_runner.system.scratch import claimed, new_scratch


def execute(file: Path, arguments: list[str]) -> int:
    import nbformat
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError

    class Client(NotebookClient):
        def output(self, outs: Any, msg: Any, display_id: Any, cell_index: int) -> Any:
            _echo(msg["content"])
            return super().output(outs, msg, display_id, cell_index)

    library: Any = nbformat
    notebook, scratch = library.reads(file.read_bytes().decode("utf-8-sig"), 4), new_scratch()
    # With no folders to search, the only kernel is this venv's, whichever the notebook names.
    kernels = KernelSpecManager(kernel_dirs=[])
    # Sockets in a private folder, since other users of the node could reach a port.
    manager = AsyncKernelManager(
        kernel_name="python3",
        kernel_spec_manager=kernels,
        transport="ipc",
        ip=str(scratch / "kernel"),
    )
    set_argv = f"__import__('sys').argv = {[file.name, *arguments]!r}"
    options = [f"--IPKernelApp.code_to_run={set_argv}", "--HistoryManager.enabled=False"]
    client = Client(
        notebook, manager, extra_arguments=options, startup_timeout=600, record_timing=False
    )
    with claimed(scratch):
        try:
            client.execute(cwd=str(file.parent), cleanup_kc=True)
        except (CellExecutionError, DeadKernelError) as error:
            print(re.sub(r"\x1b\[[0-9;]*m", "", str(error)), file=sys.stderr)
            return EXIT_FUNCTION_FAILED
        finally:
            library.write(notebook, file.with_suffix(EXECUTED_SUFFIX))
    return 0


def _echo(content: dict[str, Any]) -> None:
    """Copies a cell's output to the job's log."""
    if "text" in content:
        print(content["text"], end="", flush=True)
    elif "text/plain" in content.get("data", {}):
        print(content["data"]["text/plain"], flush=True)


if __name__ == "__main__":
    sys.exit(execute(Path(sys.argv[1]), sys.argv[2:]))
