"""A cluster as one project reaches it: its login, its back end and its folders."""

from __future__ import annotations

import re
from dataclasses import field, replace
from functools import cached_property
from typing import cast

from bundle_runner.errors import BundleError, HostError, suggest
from bundle_runner.frozen import frozen
from bundler.backends.base import Backend, Credentials
from bundler.backends.registry import ASSUMED, backend_named, connect
from bundler.config.clusters import Address, Cluster, find_cluster, known_clusters, variable_prefix
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.jobs.job_records import Record
from bundler.jobs.tracker import Tracker
from bundler.transfer.send import Places
from bundler.transport.agent import Agent
from bundler.transport.base import Host, UnknownHost


@frozen
class Site:
    """Making one contacts nothing. Once its host is used, the login lasts as long as it does."""

    project: Project
    cluster: Cluster
    password: str | None = field(default=None, repr=False)
    rented: Address | None = None  # The machine that the back end has made for one job.

    @classmethod
    def named(cls, name: str | None) -> Site:
        project = Project.around()
        return cls(project, find_cluster(name, project))

    @cached_property
    def address(self) -> Address:
        """It has the user that the environment names, so a job is found without that variable."""
        address = self.cluster.address
        named = self.project.variables.get(f"{variable_prefix(address.name)}_USERNAME")
        return self.rented or replace(address, user=address.user or named)

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.project.variables, self.cluster.python, self.password)

    @cached_property
    def host(self) -> Host:
        return connect(self.address, self.credentials)

    @property
    def backend(self) -> Backend:
        """A scheduler that is still to be detected is taken to be the usual one."""
        return backend_named(self.cluster.scheduler or ASSUMED, self.address)

    def connect_early(self, hold: Record | None) -> None:
        """If a login is kept, resolves our folders and reads the hold's state in the background."""
        if not self.cluster.is_here and type(self.backend).connect is Backend.connect:
            spans = Tracker(hold).spans() if hold else []
            cast(Agent, self.host).start_early(self._folders, spans)

    @property
    def _folders(self) -> list[str]:
        return [self.cluster.root, self.cluster.runs_root or f"{self.cluster.root}/runs"]

    def glibc(self, resources: Resources) -> int | None:
        """Returns None if a job with these resources may run on another system than the host."""
        can = self.backend.scheduler_type.capabilities
        is_elsewhere = can.is_rented or can.applies_image or not can.prepares
        is_elsewhere |= self.cluster.install == "job" or bool(resources.image)
        return None if is_elsewhere else self.host.facts().glibc

    def find_places(self, resources: Resources | None = None) -> Places:
        """Resolves the profile's folders, and the paths on the host that the resources name."""
        cluster, host = self.cluster, self.host
        try:
            platform = host.facts().platform
        except UnknownHost as error:
            others = [name for name in known_clusters(self.project) if name != cluster.name]
            raise HostError(
                error.message, suggest(cluster.name, others, error.hint or "")
            ) from None
        resources = resources or cluster.complete(Resources())
        is_pulled = self.backend.scheduler_type.capabilities.applies_image
        image = None if is_pulled or "://" in (resources.image or "") else resources.image
        expected = list(filter(None, (*resources.mounts.values(), resources.workdir, image)))
        root, runs, *paths = host.resolve([*self._folders, *expected])
        for folder in (root, runs):
            if re.search(r"[:\\\n]", folder):  # PYTHONPATH and job scripts cannot hold them.
                message = f"{folder!r} holds a colon, a backslash or a line break"
                raise BundleError(message, "set another `root`")
        given = dict(zip(expected, paths, strict=True))
        # With a slash, a file's name no longer leads anywhere.
        checked = [
            f"{path}/" if name == resources.workdir else path for name, path in given.items()
        ]
        for path, size in zip(checked, host.sizes(checked) if checked else (), strict=True):
            if size is None:
                hint = "check --mount, --workdir and --image"
                raise BundleError(f"{path} does not exist on {cluster.name}", hint)
        return Places(root, runs, platform, given)
