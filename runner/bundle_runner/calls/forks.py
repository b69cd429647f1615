"""Makes each packed call in a fork of the process that has loaded its function.

Whatever the call changes, even deep inside a library, ends with that fork.
"""

from __future__ import annotations

import atexit
import faulthandler
import gc
import mmap
import os
import random
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from bundle_runner import context
from bundle_runner.system.processes import FORKING_NAME, OpenFile, name_of, open_files
from bundle_runner.values import process_state
from bundle_runner.values.names import users_modules
from bundle_runner.values.seeded import seeded_generators
from bundle_runner.wrappers.random_generators import (
    get_state,
    global_generators,
    is_random_generator,
)

_OWN_NAME = Path("/proc/self/comm")
_FORK_SAFE_THREADS = {b"jemalloc_bg_thd"}  # Importing pyarrow starts it.


class Forker:
    """Makes calls in forks. It must be created before any of the user's code runs."""

    def __init__(self, signal_name: str | None) -> None:
        self._signal_name = signal_name
        self._descriptors = {file.descriptor for file in open_files(os.getpid())}
        self._module_count = 0
        self._generators: list[Any] = []  # Libraries' own random generators, made on import.

    def call(self, make_call: Callable[[], None]) -> str | None:
        """Returns None if the next call may use this process, and otherwise the reason why not.

        With a reason, it may return in the fork, which then takes over from its parent.
        """
        files = self._new_files()
        if obstacle := self._obstacle(files):
            make_call()
            return obstacle
        seeded = seeded_generators(process_state.given_generators())
        state = random.getstate()
        # A fork shares its place in each open file with this process.
        offsets = {file.descriptor: os.lseek(file.descriptor, 0, os.SEEK_CUR) for file in files}
        has_ended = mmap.mmap(-1, 1)
        _flush_output()
        gc.freeze()  # Otherwise a collection in the fork would copy the page of every object.
        with _waiting_for_fork():
            if pid := _fork():
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                if not has_ended[0]:
                    _end_with(status)
                for descriptor, offset in offsets.items():
                    os.lseek(descriptor, offset, os.SEEK_SET)
                return None
            self._become_caller(seeded, state)
        states = list(map(get_state, self._generators))
        make_call()
        if states != list(map(get_state, self._generators)):
            return "a call has drawn from a library's own random generator"
        if all(thread.daemon for thread in threading.enumerate()[1:]):
            has_ended[0] = True
            self._exit()
        return "a call has left a thread running"

    def _new_files(self) -> list[OpenFile]:
        return [
            file for file in open_files(os.getpid()) if file.descriptor not in self._descriptors
        ]

    def _obstacle(self, files: list[OpenFile]) -> str | None:
        """Why a fork would not behave as this process does, if it would not."""
        if not _OWN_NAME.exists():
            return "only Linux can fork safely"
        if signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL:
            return "loading the function changes how child processes are waited for"
        if _has_threads():
            return "loading the function starts a thread"
        if any(file.is_written or not os.path.isfile(file.target) for file in files):
            return "loading the function leaves an output, a connection or a device open"
        if self._module_count != len(sys.modules):
            if b" rw-s " in Path("/proc/self/maps").read_bytes():
                return "loading the function makes shared memory or a lock between processes"
            if _cleans_up_at_exit():
                return "loading the function leaves something to clean up at exit"
            self._module_count, self._generators = len(sys.modules), _private_generators()
        return None

    def _become_caller(self, seeded: dict[str, Any], state_of_random: Any) -> None:
        os.environ[context.CALLER_VARIABLE] = str(os.getpid())
        if self._signal_name not in (None, "SIGTERM"):
            context.outlive_sigterm_for(self._signal_name or "")
        if "random" in seeded:  # Python seeds it anew in every fork.
            random.setstate(state_of_random)
        for module, generator in global_generators().items():
            if module not in seeded:
                generator.seed()

    def _exit(self) -> NoReturn:
        """Python's own ending takes longer than a short call, and only open files need it."""
        atexit._run_exitfuncs()  # noqa: SLF001 (no public way)
        if any(file.is_written for file in self._new_files()):
            gc.unfreeze()
            sys.exit(0)
        _flush_output()
        os._exit(0)


@contextmanager
def _waiting_for_fork() -> Iterator[None]:
    """The scheduler signals every process, and the one that waits must outlive the call.

    The process's name tells the supervisor to signal the fork instead.
    """
    name = name_of(os.getpid())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _OWN_NAME.write_bytes(FORKING_NAME)
    try:
        yield
    finally:
        _OWN_NAME.write_bytes(name)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and JAX warn of threads, which are checked here.
        return os.fork()


def _has_threads() -> bool:
    """OpenBLAS ends its threads before each fork, so only those that outlast a fork count."""

    def are_any_listed() -> bool:
        others = set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}
        return not set(map(name_of, others)) <= _FORK_SAFE_THREADS

    if threading.active_count() == 1 and are_any_listed():
        os.waitpid(_fork() or os._exit(0), 0)
    return are_any_listed()


def _cleans_up_at_exit() -> bool:
    """The first fork to end would remove what the others need, such as a temporary folder."""
    values = (value for name in users_modules() for value in vars(sys.modules[name]).values())
    has_temporary_file = getattr(sys.modules.get("tempfile"), "_name_sequence", None)
    return bool(has_temporary_file) or any(v is atexit or v is atexit.register for v in values)


def _private_generators() -> list[Any]:
    """Every fork would draw the same numbers from these, even if nobody has seeded them."""
    gc.unfreeze()
    objects, shared = gc.get_objects(), set(map(id, global_generators().values()))
    examples = {id(type(each)): each for each in objects}
    kinds = {kind for kind, each in examples.items() if is_random_generator(each)}
    return [each for each in objects if id(type(each)) in kinds and id(each) not in shared]


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The call may have closed or replaced it.
            stream.flush()


def _end_with(status: int) -> NoReturn:
    """Ends as the fork did, so that the supervisor sees the call's crash or exit."""
    if status < 0:
        faulthandler.disable()  # The fork has written its own stack and core.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status)
