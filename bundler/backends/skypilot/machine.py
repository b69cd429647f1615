"""A job's first machine as a host: over SSH while it lasts, and afterwards from a copy here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundle_runner.system.lease import lease
from bundler.backends.base import tell
from bundler.backends.skypilot.scheduler import NO_MACHINE, STATE_FOLDER
from bundler.backends.skypilot.sky import Sky
from bundler.transfer.fetch import copy_folder
from bundler.transport.agent import Agent, Message, Request, moved
from bundler.transport.base import Command, ConnectionLost, Link, Pipe, Reply, Store
from bundler.transport.processes import LocalLink

_GONE = "its machine is gone: it was preempted, or deleted"
# The outcome is written before the teardown lines run, and before the log's last words.
_AWAIT_THE_JOB = f"""pid=$(cat {STATE_FOLDER}/pid) || exit 0
while [ -d "/proc/$pid" ] && [ $SECONDS -lt 120 ]; do sleep 0.1; done"""


class RentedMachine(Agent):
    def __init__(self, name: str, link: Link, python: str | None, sky: Sky, folder: Path) -> None:
        super().__init__(name, link, python, is_local=False)
        self.sky, self._folder = sky, folder
        self._copy = LocalCopy(name, folder)
        self._is_gone = False

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply:
        return super().run(command, on_line) if self._is_there() else Reply(NO_MACHINE, _GONE)

    def open(self, argv: Sequence[str]) -> Pipe:
        self._require()
        return super().open(argv)

    def touch(self, paths: Sequence[str]) -> list[int | None]:
        self._require()  # It is the first step of a retry.
        return super().touch(paths)

    def copy_and_release(self, folder: str) -> None:
        """Copies the run directory, and only then lets the machine go idle."""
        with lease(self._folder / "LEASE", lambda: None):
            if self._is_there():
                self.run(Command(("bash", "-c", _AWAIT_THE_JOB)))
                self.remove([f"{folder}/{rundir.SECRETS}"])
                self._copy.fetch(self, folder)
                if self._is_gone:
                    return
                self._copy.seal()
                try:
                    super().run(Command(("bash", "-c", f"touch {STATE_FOLDER}/fetched")))
                except HostError as error:
                    tell(f"warning: {error.message}")

    def exchange(self, requests: Iterable[Request]) -> list[Message]:
        return super().exchange(requests) if self._is_there() else self._copy.exchange(requests)

    def _require(self) -> None:
        if not self._is_there():
            message = f"the job has no machine on {self._name} any more"
            raise BundleError(message, "ship it again; `bundle pull` fetches what it has left")

    def _is_there(self) -> bool:
        with self._lock:
            if self._copy.is_whole or self._is_gone:
                return False
            try:
                _ = self.has_started or self.facts()
            except HostError as error:
                self._look_for_it(error)
            return not self._is_gone

    def _look_for_it(self, error: HostError) -> None:
        try:
            state = self.sky.state()
        except HostError as silence:  # The laptop may be offline, which says nothing of the job.
            if isinstance(error, ConnectionLost):
                raise error from None
            raise HostError(f"{error.message}\n{silence.message}", silence.hint) from None
        if state == "STOPPED":
            tell(f"{self.sky.name} was stopped when idle; starting it to fetch the result")
            self.sky.restart()
        elif state is None:
            self._is_gone = True
        elif state != "UP":
            hint = f"see `sky status {self.sky.name}`"
            raise ConnectionLost(f"SkyPilot has {self.sky.name} as {state}", hint)


class LocalCopy(Agent):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, LocalLink(), sys.executable, is_local=True)
        self._files, self._seal = folder / "files", folder / "WHOLE"

    @property
    def is_whole(self) -> bool:
        return self._seal.exists()

    def seal(self) -> None:
        self._seal.touch()

    def fetch(self, store: Store, folder: str) -> None:
        try:
            copy_folder(store, folder, Path(self._place(folder)))
        except OSError as error:
            raise HostError(
                f"the job's files cannot be copied to {self._files}: {error.strerror}",
                "its machine is not deleted until they are: make room, and run `bundle result`",
            ) from None

    def _place(self, path: str) -> str:
        return f"{self._files}/{path}"

    def exchange(self, requests: Iterable[Request]) -> list[Message]:
        return super().exchange(moved(requests, self._place))
