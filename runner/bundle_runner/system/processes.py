"""Starts processes so that none outlives the job, and ends only our own descendants, by id."""

from __future__ import annotations

import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

FORKING_NAME = b"bundle-forking"  # The name of a process while it waits for its forked call.
_PR_SET_CHILD_SUBREAPER = 36
_MOST_OPEN_FILES = 1 << 20  # Some programs close each descriptor up to the limit.
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh")

# Its input closes when we die, even by SIGKILL, which leaves us no chance to clean up.
_WATCHDOG = 'trap "" TERM INT HUP; read _; kill "-$3" "-$1"; [ -z "$2" ] || rm -rf "$2"'


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Keeps daemons among our descendants, where the scheduler counts them, and ends them all."""
    if sys.platform == "linux":
        with suppress(ImportError):  # Some sites build Python without ctypes.
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        _end_descendants()


@contextmanager
def process_group(
    command: Sequence[str],
    cwd: Path,
    environment: Mapping[str, str],
    output: IO[bytes] | int,
    scratch: Path | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int | None = None,  # By default `output`, which always gets the errors.
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command in a group that ends with the block, or with us. `scratch` goes with it."""
    leader = subprocess.Popen(
        command,
        cwd=cwd,
        env=environment,
        stdin=stdin,
        stdout=output if stdout is None else stdout,
        stderr=output,
        start_new_session=True,
    )
    watchdog = watchdog_for(leader.pid, "KILL", scratch)
    try:
        yield leader
    finally:
        watchdog.communicate()
        leader.kill()
        leader.wait()


def watchdog_for(group: int, name: str, scratch: Path | None = None) -> subprocess.Popen[bytes]:
    """Sends the group that signal when we die, or when its input is closed."""
    return subprocess.Popen(
        ["sh", "-c", _WATCHDOG, "bundle-watchdog", str(group), str(scratch or ""), name],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def is_alive(pid: int) -> bool:
    if pid <= 0:  # These mean groups of processes.
        return False
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    with suppress(OSError):  # In a container, an ended process may stay a zombie.
        return _status(Path(f"/proc/{pid}/stat"))[0] != b"Z"
    return True


def _status(stat: Path) -> list[bytes]:
    """The fields after the program's name, which may hold anything."""
    return stat.read_bytes().rpartition(b")")[2].split()


def _end_descendants() -> None:
    # A dying process hands its children to us, so this repeats until none is left.
    deadline = time.monotonic() + 10
    while _has_children() and (children := _children()) and time.monotonic() < deadline:
        for pid in children:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def _has_children() -> bool:
    """A quick test that spares `_children` from reading all of /proc on a busy node."""
    with suppress(ChildProcessError):
        if sys.platform == "linux":
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def descendants() -> list[int]:
    """The result is empty where there is no /proc."""
    children = _children_by_parent()
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def of_this_user() -> Iterator[int]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process has ended.
            if folder.stat().st_uid == os.getuid():
                yield int(folder.name)


def marked_with(line: str) -> Iterator[int]:
    """This user's processes that were started with this NAME=VALUE in their environment."""
    for pid in of_this_user():
        with suppress(OSError):
            if os.fsencode(line) in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                yield pid


def cpu_seconds_of(pid: int) -> float:
    user, system = _status(Path(f"/proc/{pid}/stat"))[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def raise_open_files_limit() -> None:
    """A site's soft limit is often 1,024, where a laptop's shell has more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def forks_in_place_of(pids: Sequence[int]) -> list[int]:
    """Replaces each process that waits for a forked call by that fork."""
    waiting = [pid for pid in pids if name_of(pid) == FORKING_NAME]
    children = _children_by_parent() if waiting else {}
    return [each for pid in pids for each in (children.get(pid, []) if pid in waiting else [pid])]


def name_of(pid: int) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_bytes().rstrip(b"\n")
    return b""


class OpenFile(NamedTuple):
    """A process's descriptor. `target` is a path, or a name such as `pipe:[7]`."""

    pid: int
    descriptor: int
    target: str

    @property
    def flags(self) -> int:
        with suppress(OSError, IndexError):  # It has been closed.
            info = Path(f"/proc/{self.pid}/fdinfo/{self.descriptor}").read_bytes()
            return int(info.partition(b"flags:")[2].split()[0], 8)
        return 0

    @property
    def is_written(self) -> bool:
        """Whether it is a regular file that is open for writing."""
        return bool(self.flags & (os.O_WRONLY | os.O_RDWR)) and os.path.isfile(self.target)


def open_files(pid: int) -> list[OpenFile]:
    """The result is empty where there is no /proc."""
    found = []
    with suppress(OSError):  # The process has ended, or is another user's.
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):  # It has been closed.
                found.append(OpenFile(pid, int(number), os.readlink(f"/proc/{pid}/fd/{number}")))
    return found


def children_in_sessions(leaders: Collection[int]) -> list[int]:
    """An orphan, whose shell a scheduler's signal has ended, is our own child by now."""
    found = set(leaders)
    for pid in _children():
        with suppress(OSError):
            found |= {pid} if os.getsid(pid) in leaders else set()
    return sorted(found)


def catchers(
    number: int,
    tops: Collection[int],
    passed_over: Collection[int],
    or_ignorers: bool = False,
    is_for_shell: bool = False,
) -> list[int]:
    """The topmost processes of these trees that have a handler for a signal. It needs /proc.

    A launcher that handles it passes it on, and a data loader's workers must not get it. A shell
    catches every signal once it has an exit trap, so its children come first, unless the signal
    `is_for_shell`.
    """
    children = _children_by_parent()

    def from_here(pid: int) -> list[int]:
        try:
            status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        except OSError:
            return []
        fields = dict(re.findall(r"(?m)^(\w+):\s*(.*)", status))
        if fields["Name"] == "srun":  # It passes these two on, and kills its tasks on any other.
            return [pid] if number in (signal.SIGUSR1, signal.SIGUSR2) else []
        handled = int(fields["SigCgt"], 16) | int(fields["SigIgn"], 16) * or_ignorers
        catches = handled >> (number - 1) & 1 and pid not in passed_over
        if catches and (is_for_shell or fields["Name"] not in _SHELLS):
            return [pid]
        below = [found for child in children.get(pid, ()) for found in from_here(child)]
        return below or ([pid] if catches else [])

    return [found for pid in tops for found in from_here(pid)]


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid, parent in _parents():
        children.setdefault(parent, []).append(pid)
    return children


def _children() -> list[int]:
    return [pid for pid, parent in _parents() if parent == os.getpid()]


def _parents() -> Iterator[tuple[int, int]]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            yield int(stat.parent.name), int(_status(stat)[1])
