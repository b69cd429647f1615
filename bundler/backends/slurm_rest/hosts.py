"""A cluster whose scheduler is reached by HTTP, and whose files are reached in another way."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from bundle_runner.errors import BundleError, HostError
from bundler.backends.slurm_rest.api import Api
from bundler.transport.agent import Agent, Message, Request, moved
from bundler.transport.base import Command, HostFacts, Link, Reply
from bundler.transport.processes import LocalLink


class RestHost(Agent):
    def __init__(self, api: Api, name: str, link: Link, python: str | None, is_local: bool) -> None:
        super().__init__(name, link, python, is_local)
        self.api = api

    def facts(self) -> HostFacts:
        self.api.dialect()  # A bad token is found before anything is uploaded.
        return super().facts()


class SharedFolderHost(RestHost):
    """Paths are the cluster's, and only those inside one folder can be reached from here."""

    def __init__(self, api: Api, name: str, folder: str, mounted_at: str | None) -> None:
        super().__init__(api, name, LocalLink(), sys.executable, is_local=True)
        self._folder = posixpath.normpath(folder)
        self._mount = mounted_at or folder

    def facts(self) -> HostFacts:
        if not os.path.isdir(self._mount):
            hint = "mount it, or say where it is with mounted_at"
            raise HostError(f"the shared folder of {self._name} is not at {self._mount}", hint)
        facts = super().facts()
        # The cluster cannot be asked. The profile's `platform` overrides this guess.
        return facts if "linux" in facts.platform else replace(facts, platform="linux-x86_64")

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply:
        return Reply(127, f"there is no shell on {self._name}, only a shared folder")

    def resolve(self, paths: Sequence[str]) -> list[str]:
        for path in paths:
            if not path.startswith("/") or "/$" in path:
                hint = f"give full paths, with `root` inside {self._folder}"
                raise BundleError(f"only a shell on {self._name} could expand {path}", hint)
        return list(map(posixpath.normpath, paths))

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        """What lies outside, such as a --mount, is taken to be there."""
        known = iter(super().sizes(list(filter(self._is_inside, paths))))
        return [next(known) if self._is_inside(path) else 0 for path in paths]

    def exchange(self, requests: Iterable[Request]) -> list[Message]:
        return super().exchange(moved(requests, self._here))

    def _is_inside(self, path: str) -> bool:
        return PurePosixPath(posixpath.normpath(path)).is_relative_to(self._folder)

    def _here(self, path: str) -> str:
        if not self._is_inside(path):
            message = f"{path} is outside {self._folder}, the shared folder of {self._name}"
            raise BundleError(message, "put the cluster's `root` and `runs_root` inside it")
        return os.path.join(self._mount, posixpath.relpath(path, self._folder))
