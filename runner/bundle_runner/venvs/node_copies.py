"""`stage_env`: the shared disk keeps a venv as one archive, which each node unpacks for itself.

A venv cannot be moved, so it is made at the very path that it will have on every node. A node's
own disk has working locks: a copy is shared by the jobs there, and the last one removes it.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bundle_runner.errors import HostError, is_full_disk_text, quoted
from bundle_runner.run import Run

ARCHIVE = "venv.tar"
_UNPACKED = "unpacked on this node"
_OTHER_FOLDER = 'name another folder in the profile, as stage_env = "/local/scratch"'


def folder_for_copies(stage_env: str) -> Path:
    return Path(stage_env, f"bundle-venvs-{os.getuid()}")


@contextmanager
def reserved(stage_env: str, name: str) -> Iterator[Path]:
    """The path for a copy, which no other job removes meanwhile."""
    folder = folder_for_copies(stage_env)
    with _locked(folder):
        users = open(folder / f"{name}.users", "wb")  # noqa: SIM115
        fcntl.flock(users, fcntl.LOCK_SH)
        _remove_unused(folder)  # A job that was killed has left its copy.
    try:
        yield folder / name
    finally:
        users.close()
        with suppress(OSError, HostError), _locked(folder):
            _remove_unused(folder)
            folder.rmdir()


def pack(copy: Path, venv: Path) -> None:
    # Otherwise every job would compile what it imports anew.
    compile_all = [str(copy / "bin/python"), "-I", "-m", "compileall", "-qq", "-j4"]
    subprocess.run([*compile_all, str(copy / "lib")], capture_output=True)
    venv.mkdir()
    _tar(["-cf", str(venv / ARCHIVE), "-C", str(copy), "."], "packed", "free some space there")


@contextmanager
def usable(run: Run, venv: Path) -> Iterator[Path]:
    """Where this node's processes find the venv."""
    if not run.spec.stage_env:
        yield venv
        return
    with reserved(run.spec.stage_env, venv.name) as copy:
        with _locked(copy.parent):
            if not (copy / "UNPACKED").exists():
                shutil.rmtree(copy, ignore_errors=True)
                copy.mkdir()
                _tar(["-xf", str(venv / ARCHIVE), "-C", str(copy)], "unpacked", _OTHER_FOLDER)
                (copy / "UNPACKED").touch()
        yield copy


@contextmanager
def on_other_nodes(run: Run, venv: Path) -> Iterator[None]:
    """For a job whose own launcher, such as srun or mpiexec, starts Python on the other nodes."""
    if not (run.spec.stage_env and run.spec.node_launcher):
        yield
        return
    holder = [sys.executable, str(run.runner), "unpack", str(run.folder), str(venv)]
    with subprocess.Popen(
        [*run.spec.node_launcher, *holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as step:
        assert step.stdout
        answers = (line for line in step.stdout if _UNPACKED in line)
        if not all(next(answers, None) for _ in range(run.spec.launched_nodes)):
            raise HostError("the venv could not be unpacked on every node", "the log says why")
        yield


def keep_until_input_ends(run: Run, venv: Path) -> int:
    with usable(run, venv):
        print(_UNPACKED, flush=True)
        sys.stdin.read()
    return 0


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and locks it. The last job to leave may remove it meanwhile."""
    while True:
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            message = (
                f"stage_env cannot use {folder.parent} on {os.uname().nodename}: {error.strerror}"
            )
            raise HostError(message, _OTHER_FOLDER) from None
        with ExitStack() as stack:
            try:
                if folder.lstat().st_uid != os.getuid():
                    message = f"{folder} on {os.uname().nodename} is another user's"
                    raise HostError(message, _OTHER_FOLDER)
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                is_still_there = os.path.samestat(os.fstat(descriptor), folder.lstat())
            except FileNotFoundError:
                continue
            if is_still_there:
                yield
                return


def _remove_unused(folder: Path) -> None:
    for name in folder.glob("*.users"):
        with suppress(BlockingIOError), open(name, "wb") as users:
            fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            name.with_suffix("").joinpath("UNPACKED").unlink(missing_ok=True)
            shutil.rmtree(name.with_suffix(""), ignore_errors=True)
            name.unlink()


def _tar(arguments: list[str], verb: str, if_full: str) -> None:
    reply = subprocess.run(["tar", *arguments], capture_output=True, text=True, errors="replace")
    if reply.returncode:
        message = f"the venv could not be {verb} on {os.uname().nodename}{quoted(reply.stderr, 3)}"
        is_full = is_full_disk_text(reply.stderr)
        raise HostError(message, if_full if is_full else "ship again with --rebuild-env")
