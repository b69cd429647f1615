"""A cluster whose scheduler is reached by HTTP, and whose files are reached in another way."""

from __future__ import annotations

import logging
import os
import posixpath
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats.rundir import UNFINISHED
from bundle_runner.scripts import callback
from bundle_runner.supervision.rendezvous import address_towards
from bundler.backends.batch.slurm.scheduler import submitted_id
from bundler.backends.scheduler import Report, SchedulerJobId
from bundler.backends.slurm_rest.api import Api
from bundler.backends.slurm_rest.payloads import Description, login_script
from bundler.backends.slurm_rest.settings import SlurmRestSettings
from bundler.transport.agent import Agent, Message, Request, moved
from bundler.transport.base import Command, HostFacts, Link, Pipe, Reply
from bundler.transport.listener import Listener
from bundler.transport.processes import LocalLink

_OPTIONS = {
    "job-name": "bundle-helper",
    "nodes": "1",
    "time": "1:00:00",
    "output": "/dev/null",
    "no-requeue": "",
}
_LONGEST_PAUSE = 30

log = logging.getLogger(__name__)


class RestHost(Agent):
    def __init__(self, api: Api, name: str, link: Link, python: str | None, is_local: bool) -> None:
        super().__init__(name, link, python, is_local)
        self.api = api

    def facts(self) -> HostFacts:
        self.api.dialect()  # A bad token is found before anything is uploaded.
        return super().facts()


class SharedFolderHost(RestHost):
    """Paths are the cluster's, and only those inside one folder can be reached from here."""

    runs_on_host = False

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


class HelperLink:
    """One helper serves a process for as long as both last, and then another is queued."""

    def __init__(self, api: Api, settings: SlurmRestSettings, python: str | None) -> None:
        self._api, self._settings = api, settings
        # A bare name may need the profile's modules, which the helper does not load.
        self._python = python if python and python.startswith("/") else "python3"
        self._listener: Listener | None = None
        self._job_id: str | None = None
        self._has_called = False

    def open(self, command: str) -> Pipe:
        listener = self._listener = self._listener or self._listen()
        deadline, pause, said = time.monotonic() + self._settings.helper_seconds, 2.0, ""
        while True:
            job_id = self._job_id = self._job_id or self._submit(listener)
            if pipe := listener.accept(command, pause):
                self._has_called = True
                return pipe
            report, pause = self._report(job_id), min(pause * 1.5, _LONGEST_PAUSE)
            if report.state not in UNFINISHED:
                self._job_id = None
                if not self._has_called:
                    raise self._never_called(job_id, listener, report)
            elif time.monotonic() > deadline:
                self._withdraw()
                hint = "allow more with helper_wait, or give `helper` a quicker partition"
                raise HostError(f"helper job {job_id} did not come: {report.detail}", hint)
            elif report.state != "running" and report.detail not in ("", said):
                log.warning("waiting for helper job %s: %s", job_id, said := report.detail)

    def close(self) -> None:
        # A helper that runs ends by itself, once nothing listens here.
        if self._listener:
            self._listener.close()
        if not self._has_called:
            self._withdraw()

    def _listen(self) -> Listener:
        self._api.dialect()
        name, port = self._settings.callback_host, self._settings.callback_port or 0
        try:
            interface = "" if name else address_towards(urlsplit(self._api.url).hostname or "")
            return Listener(interface, port, name or interface)
        except OSError as error:
            message = f"cannot listen here for the helper job: {error.strerror}"
            raise HostError(message, "check callback_host and callback_port") from None

    def _submit(self, listener: Listener) -> str:
        python = shlex.join([self._python, "-I", "-S", "-c", Path(callback.__file__).read_text()])
        script = login_script(shlex.join(["bash", "-lc", f"exec {python}"]))
        # In the environment, which unlike a command line only its owner can read.
        invitation = {callback.VARIABLE: listener.invitation}
        job = Description(_OPTIONS | self._settings.helper, script, "/", invitation)
        self._has_called = False
        reply = self._api.submit(job)
        try:
            return submitted_id(reply, "the helper job")
        except HostError as error:
            hint = "give it a partition, account or time under the cluster's `backend.helper`"
            raise HostError(error.message, hint) from None

    def _report(self, job_id: str) -> Report:
        reports = self._api.reports([SchedulerJobId(job_id, "")])
        return reports.get(job_id, Report("lost", "Slurm no longer knows it"))

    def _withdraw(self) -> None:
        if self._job_id:
            self._api.cancel(self._job_id)
            self._job_id = None

    def _never_called(self, job_id: str, listener: Listener, report: Report) -> HostError:
        return HostError(
            f"helper job {job_id} did not connect back to {listener.address}: {report.detail}",
            f"the nodes need {self._python} and a way to this machine: set callback_host and "
            "callback_port; or give the cluster a `host` or a shared_folder",
        )
