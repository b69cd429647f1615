"""Inside the venv, in place of a function: a command, or a shell that the laptop connects to."""

from __future__ import annotations

import fcntl
import json
import os
import pty
import select
import shlex
import signal
import socket
import struct
import subprocess
import termios
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from bundle_runner.calls.outcomes import CommandFailed
from bundle_runner.context import Requeue, mark, was_signalled
from bundle_runner.formats import records, rundir
from bundle_runner.relocation import relocate
from bundle_runner.run import Run
from bundle_runner.supervision.laptop_paths import relocated_text
from bundle_runner.system.scratch import claimed, new_scratch

_CONNECT_SECONDS = 300
_ACCELERATE_FLAGS = {
    "num_machines": "WORLD_SIZE",
    "machine_rank": "NODE_RANK",
    "main_process_ip": "MASTER_ADDR",
    "main_process_port": "MASTER_PORT",
}


def run_job(job: Run) -> int:
    # A scheduler signals every process, and this one must outlast the command while that saves.
    signal.signal(signal.SIGTERM, lambda *_: mark(job.task / rundir.SIGNALLED))
    if job.spec.signal not in (None, "SIGTERM"):  # It may be sent to the whole process group.
        signal.signal(signal.Signals[job.spec.signal or ""], lambda *_: None)
    # An MPI rank reaches its launcher through an inherited descriptor.
    return run(_with_machine_flags(job, _located(job)), close_fds=job.spec.per != "task")


def run(command: Sequence[str], close_fds: bool = True) -> int:
    """One word is a line for the shell. Several are a program and its arguments, as they are."""
    line = shlex.join(command) if command[1:] else command[0]
    status = subprocess.run(["bash", "-c", line], close_fds=close_fds).returncode
    if was_signalled():
        raise Requeue
    if status < 0:
        raise CommandFailed(f"the command was ended by {signal.Signals(-status).name}")
    if status:
        raise CommandFailed(f"the command exited with status {status}")
    return status


def _located(run: Run) -> list[str]:
    """In a folder of the host's, a script that is not there is taken from the bundle."""

    def located(word: str) -> str:
        ours = run.work / run.manifest.cwd / word
        is_script = word.endswith((".py", ".sh", ".ipynb")) and os.path.isfile(ours)
        return str(ours) if is_script and not os.path.exists(word) else word

    if not run.spec.command[1:]:
        return [relocated_text(run.spec.command[0], run)]
    first, *rest = (relocate(word, run.relocations) for word in run.spec.command)
    return [first, *map(located, rest)]


def _with_machine_flags(run: Run, words: list[str]) -> list[str]:
    """`accelerate launch` reads these from no variable. The user's own come later, and so win."""
    if words[:2] != ["accelerate", "launch"] or run.spec.per != "node" or run.spec.nodes == 1:
        return words
    flags = [f"--{flag}={os.environ[name]}" for flag, name in _ACCELERATE_FLAGS.items()]
    return [*words[:2], *flags, *words[2:]]


def open_terminal_beside(run: Run, request: str) -> int:
    """Its endpoint has the name of the request, in the task's folder."""
    os.environ["PYTHONPATH"] = os.environ.pop("BUNDLE_PYTHONPATH")
    try:
        return open_terminal(run, request)
    except CommandFailed:
        return 1
    finally:
        (run.task / request).unlink(missing_ok=True)


def open_terminal(run: Run, endpoint: str = rundir.ENDPOINT) -> int:
    """The first connection is the terminal, and each later one only tells its new size."""
    os.environ.pop("PYTHONBREAKPOINT", None)  # Here pdb has a terminal.
    folder = new_scratch()
    with claimed(folder), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "shell"))
        listener.listen()
        listener.settimeout(_CONNECT_SECONDS)
        records.publish(run.task / endpoint, bytes(folder / "shell"))
        try:
            user, _ = listener.accept()
        except socket.timeout:
            raise CommandFailed(f"nobody connected to the shell in {_CONNECT_SECONDS} s") from None
        settings = _settings(user)
        pid, terminal = pty.fork()
        if not pid:
            prompt = {"TERM": str(settings["term"]), "PS1": f"({run.spec.id}) \\u@\\h:\\W\\$ "}
            # A start-up file would put its own Python before the bundle's.
            os.execvpe("bash", ["bash", "--norc", "-i"], {**os.environ, **prompt})
        _resize(terminal, settings)
        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(os.waitpid, pid, 0)
            with user, suppress(OSError):  # Reading fails once its processes have ended.
                _relay(listener, user, terminal, ending.done)
            os.close(terminal)
        return os.waitstatus_to_exitcode(ending.result()[1])


def _relay(
    listener: socket.socket, user: socket.socket, terminal: int, has_ended: Callable[[], bool]
) -> None:
    while True:
        ready, _, _ = select.select([listener.fileno(), user.fileno(), terminal], [], [], 0.2)
        if not ready and has_ended():  # A background process still has the terminal open.
            return
        if listener.fileno() in ready:
            with listener.accept()[0] as connection:
                _resize(terminal, _settings(connection))
        if terminal in ready:
            user.sendall(os.read(terminal, 1 << 16))
        if user.fileno() in ready and not os.write(terminal, user.recv(1024)):
            return


def _settings(connection: socket.socket) -> dict[str, object]:
    with connection.makefile("rb", buffering=0) as stream:
        return dict(json.loads(stream.readline()))


def _resize(terminal: int, settings: dict[str, object]) -> None:
    size = struct.pack("HHHH", settings["lines"], settings["columns"], 0, 0)
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)
