"""What a front end asks for, and the folders that it gets on the host."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bundle_runner.errors import BundleError, HostError, suggest
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import JournalEntry
from bundle_runner.formats.manifest import DataSet
from bundler.backends.base import Backend, Credentials
from bundler.backends.held import HeldAllocation, HeldBackend
from bundler.backends.registry import ASSUMED, backend_named, backend_type, connect
from bundler.config.clusters import Address, Cluster, known_clusters, variable_prefix
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.jobs.job_records import Record
from bundler.jobs.work import OneCall, Work
from bundler.transport.base import Host, UnknownHost


class Prerequisite(NamedTuple):
    """A job, or one call of it, that another has to wait for."""

    record: Record
    call: int | None = None
    must_succeed: bool = True
    gives_files: bool = False


class Overrides(NamedTuple):
    """Arguments that replace a bundle's own."""

    pickled: bytes
    texts: Mapping[str, str]


class Input(NamedTuple):
    """What was piped or redirected into a command."""

    data: bytes | None = None
    is_withheld: bool = False  # `bundle` has an input that the job does not get.


class KnownCall(NamedTuple):
    """An earlier call's success, and the folder of the task that made it."""

    entry: JournalEntry
    folder: str


@dataclass(frozen=True)
class Request:
    """All that a submission needs beside its bundle."""

    project: Project
    cluster: Cluster
    resources: Resources
    work: Work = field(default_factory=OneCall)
    overrides: dict[int | str, object] = field(default_factory=dict)  # Of the bundle's arguments.
    orders: Sequence[bytes] = ()  # One for each call, where `work` has many.
    may_repack: bool = False  # The user has not said how many calls a job is to make.
    after: tuple[Prerequisite, ...] = ()
    pythons: tuple[str, ...] = ()  # Interpreters on this machine, for a job that stays here.
    password: str | None = field(default=None, repr=False)
    log_copy: str | None = None  # A further file on the host that gets the log.
    rented: Address | None = None  # What the back end has made for this job.
    has_old_runner: bool = False  # The bundle's own is from before --signal and --per task.
    lacks_staging: bool = False  # Likewise from before `stage_env`.
    earlier_overrides: Overrides | None = None  # Those of the job that is being shipped again.
    hold: Record | None = None  # That which `resources.on` names.
    is_attached: bool = False  # A terminal stays attached, so breakpoints stop in pdb.
    known: Mapping[int, KnownCall] = field(default_factory=dict)  # Calls that the cache answers.
    excluded: tuple[str, ...] = ()  # What the job may lack, beside what its bundle says.
    has_its_variables: bool = False  # `resources.env` has all that the job is to get.
    left_out: bytes | None = None  # The guard's table, from the job that is being shipped again.
    input: Input = field(default_factory=Input, repr=False)
    splits_output: bool = False  # The command's output is wanted apart from its errors.

    @property
    def address(self) -> Address:
        """With the user that the environment names, so that the job can be found without it."""
        address = self.cluster.address
        named = self.project.variables.get(f"{variable_prefix(address.name)}_USERNAME")
        return self.rented or replace(address, user=address.user or named)

    @property
    def has_inputs(self) -> bool:
        return any(each.gives_files for each in self.after)

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.project.variables, self.cluster.python, self.password)


@dataclass(frozen=True)
class Places:
    """What only the host knows."""

    root: str
    runs: str
    platform: str | None = None  # The login node's.
    paths: dict[str, str] = field(default_factory=dict)  # The user's, made absolute.

    def blob(self, sha256: str) -> str:
        return f"{self.root}/blobs/{sha256}"

    def data(self, data: DataSet) -> str:
        return f"{self.root}/{rundir.DATA}/{data.digest}"


def host_of(request: Request) -> Host:
    return connect(request.address, request.credentials)


def backend_for(request: Request, scheduler: str) -> Backend:
    """The one to submit to."""
    backend, hold = backend_named(scheduler, request.address), request.hold
    if hold is None:
        return backend
    has = request.cluster.complete(hold.resources)
    return HeldBackend(backend, HeldAllocation(hold.folder, hold.ticket or "", has))


def host_glibc(host: Host, request: Request) -> int | None:
    """None where the job may run on another system than the one that we can ask."""
    cluster = request.cluster
    can = backend_type(cluster.scheduler or ASSUMED).scheduler_type.capabilities
    is_elsewhere = can.is_rented or can.applies_image or not can.prepares
    is_elsewhere |= cluster.install == "job" or bool(cluster.complete(request.resources).image)
    return None if is_elsewhere else host.facts().glibc


def find_places(host: Host, request: Request, has_image_file: bool = True) -> Places:
    cluster = request.cluster
    try:
        platform = host.facts().platform
    except UnknownHost as error:
        others = [name for name in known_clusters(request.project) if name != cluster.name]
        raise HostError(error.message, suggest(cluster.name, others, error.hint or "")) from None
    resources = cluster.complete(request.resources)
    image = resources.image if has_image_file and "://" not in (resources.image or "") else None
    expected = list(filter(None, (*resources.mounts.values(), resources.workdir, image)))
    named = [cluster.root, cluster.runs_root or f"{cluster.root}/runs", *expected]
    root, runs, *paths = host.resolve(named)
    for folder in (root, runs):
        if re.search(r"[:\\\n]", folder):  # PYTHONPATH and job scripts cannot hold them.
            message = f"{folder!r} holds a colon, a backslash or a line break"
            raise BundleError(message, "set another `root`")
    given = dict(zip(expected, paths, strict=True))
    # With a slash, a file's name no longer leads anywhere.
    checked = [f"{path}/" if name == resources.workdir else path for name, path in given.items()]
    for path, size in zip(checked, host.sizes(checked) if checked else (), strict=True):
        if size is None:
            hint = "check --mount, --workdir and --image"
            raise BundleError(f"{path} does not exist on {cluster.name}", hint)
    return Places(root, runs, platform, given)
