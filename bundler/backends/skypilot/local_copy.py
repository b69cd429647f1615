"""The laptop's copy of a run directory, which answers to the paths that it had on its machine."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path

from bundle_runner.errors import HostError
from bundler.backends.copying import copy_folder
from bundler.transport.agent import Agent, Message, Request, moved
from bundler.transport.base import Store
from bundler.transport.processes import LocalLink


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
