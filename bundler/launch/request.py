"""What a front end asks for, how it hears of the progress, and the job that this comes to."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats.manifest import JobScript, Manifest
from bundle_runner.formats.rundir import Awaited, AwaitedPoint
from bundle_runner.frozen import frozen
from bundler.backends.base import Backend
from bundler.backends.registry import backend_named
from bundler.config.clusters import Cluster
from bundler.config.project import Content
from bundler.config.resources import Resources, as_flags, with_signal_read
from bundler.config.units import describe_notice
from bundler.contents.code import Code
from bundler.contents.listing import Contents
from bundler.jobs import job_records
from bundler.jobs.job_records import Record, Work
from bundler.jobs.site import Site
from bundler.serialize import Arguments

if TYPE_CHECKING:
    from bundler.launch.header import FittedHeader

_FOR_THE_QUEUE = ("partition", "account", "qos", "constraint", "options")
_AMOUNTS = {"nodes": "nodes", "cpus": "cpus", "gpus": "gpus", "mem_mib": "mem"}


class Prerequisite(NamedTuple):
    """A job, or one call of it, that another has to wait for."""

    record: Record
    call: int | None = None
    must_succeed: bool = True
    gives_files: bool = False
    checkpoint: str | None = None  # As in `Awaited`.

    @classmethod
    def of(cls, awaited: Awaited, record: Record) -> Prerequisite:
        return cls(
            record, awaited.call, awaited.must_succeed, awaited.gives_files, awaited.checkpoint
        )

    @property
    def is_resumed(self) -> bool:
        return self.checkpoint is not None


Dependencies = tuple[Prerequisite | AwaitedPoint, ...]


class ResumedFiles(NamedTuple):
    """What is known of this machine's files, compared with the resumed run's."""

    left_here: tuple[str, ...]  # Patterns for the files and variables that must not travel.
    settled: frozenset[str]  # The paths in the project that are known to be inputs, or outputs.
    sent: Mapping[str, str]  # The start of each hash in its bundle, by the file's path there.


class Resumption(NamedTuple):
    record: Record
    call: int | None
    words: tuple[str, ...] = ()  # These words extend the earlier command, or replace it.


@frozen
class Orders:
    """What the calls of a map are given."""

    pickled: Sequence[bytes] = ()  # The function and the arguments of each.
    may_repack: bool = False  # The user has not said how many calls a job is to make.


@frozen
class Terminal:
    """How the process that submits a job stays connected to it."""

    is_attached: bool = False  # Breakpoints stop in pdb.
    passes_input: bool = False  # A command gets this process's standard input.
    shows_output: bool = False  # The job's output is printed as it comes.


@frozen
class Request:
    """All that a front end says of a job."""

    site: Site
    code: Code
    given: Resources = field(default_factory=Resources)
    work: Work = field(default_factory=Work)
    after: Dependencies = ()
    bundle: Contents | None = None  # It is sent as it is, and `code` is not built.
    earlier: Record | None = None  # The job that is shipped again, with its variables and input.
    to_resume: Resumption | None = None  # `launch` fills the request in from this job.
    resumed: Record | None = None  # That job, once the request has all that it takes from it.
    resumed_files: ResumedFiles | None = None
    overrides: Arguments = field(default_factory=dict)  # These replace the bundle's arguments.
    orders: Orders = field(default_factory=Orders)
    terminal: Terminal = field(default_factory=Terminal)

    @property
    def script(self) -> JobScript | None:
        """The entry's job script, unless the job does something else among its files."""
        work, manifest = self.work, self.bundle.manifest if self.bundle else None
        own = manifest.entry.command if manifest else next(iter(self.code.commands), ())
        command = work.command or (self.earlier.work.command if self.earlier else ())
        is_other = command and command[: len(own)] != own
        if is_other or work.terminal or work.import_only or work.hold_seconds:
            return None
        return manifest.script if manifest else self.code.script

    @cached_property
    def header(self) -> FittedHeader | None:
        if not (self.script and self.script.header):
            return None
        from bundler.launch.header import fit_header

        can = self.site.backend.scheduler.capabilities
        return fit_header(self.script, self.given, self.site.cluster, can)

    @property
    def wanted(self) -> Resources:
        """The flags, over the job script's header."""
        return self.header.resources if self.header else self.given

    @cached_property
    def hold(self) -> Record | None:
        if self.given.on is None:
            return None
        hold, cluster = _hold_named(self.given.on), self.site.cluster
        if hold.address.name != cluster.name:
            message = f"the hold {hold.id} is on {hold.address.name}, and not on {cluster.name}"
            raise BundleError(message, "leave out --cluster, or use `bundle ship`")
        _refuse_more(self.wanted, cluster.complete(hold.resources), hold.id)
        return hold

    @cached_property
    def asked(self) -> Resources:
        """A job in a hold gets the hold's resources, unless it asks for less."""
        if self.hold is None:
            return self.wanted
        held = replace(self.hold.resources, time=None, name=None)
        return replace(self.wanted.over(held), on=self.hold.id)

    @cached_property
    def resources(self) -> Resources:
        """What is asked for, with the cluster's defaults."""
        return self.site.cluster.complete(self.asked)

    @cached_property
    def code_for_site(self) -> Code:
        """The code, to be pinned for the compute nodes and without what the host mounts."""
        code, mounted = self.code, tuple(f"/{name}" for name in self.resources.mounts)
        platform = code.project.content.platform or self.site.cluster.platform_for(self.resources)
        of_site = self.site.cluster.gpu_build if self.resources.gpus else None
        gpu_build = code.project.content.gpu_build or of_site
        left_here = self.resumed_files.left_here if self.resumed_files else ()
        defaults = Content(exclude=(*mounted, *left_here), platform=platform, gpu_build=gpu_build)
        return replace(code, content=code.content.over(defaults))

    def with_code(self, **changes: Any) -> Request:
        return replace(self, code=replace(self.code, **changes))

    def with_bundle(self, bundle: Contents) -> Request:
        """Names the bundle's platform, so that a mismatch is refused and starts no new build."""
        content = replace(self.code.content, platform=bundle.manifest.platform)
        return replace(self.with_code(content=content), bundle=bundle)

    def for_platform(self, error: WrongPlatform) -> Request:
        """Raises the error if the user or the profile has named the platform."""
        if self.code_for_site.content.platform:
            raise error
        content = replace(self.code.content, platform=error.platform)
        return replace(self.with_code(content=content), bundle=None)


@frozen
class RunInputs:
    """What a job's run directory gets beside its bundle."""

    orders: Orders = field(default_factory=Orders)
    overrides: bytes | None = None  # The pickle of the arguments that replace the bundle's.
    argument_texts: dict[str, str] = field(default_factory=dict)  # All of them, for the record.
    stdin: bytes | None = field(default=None, repr=False)
    withholds_stdin: bool = False  # This process has an input that the job does not get.
    guard_table: bytes = b""


@frozen
class JobDescription:
    """A job with everything resolved that takes no login."""

    site: Site
    contents: Contents
    asked: Resources  # With the variables that travel. The job's record keeps these.
    work: Work
    after: tuple[Prerequisite, ...]
    hold: Record | None
    inputs: RunInputs
    pythons: tuple[str, ...]  # Interpreters on this machine, for a job that stays here.
    runner_lacks: frozenset[str]  # The features that an old bundle's runner does not have.
    is_attached: bool
    splits_output: bool  # The command's output is kept apart from its errors.
    given: Resources  # As `asked`, without what the job takes over from its hold.
    content: Content | None = None  # As in its record.
    repeats: str | None = None

    @property
    def manifest(self) -> Manifest:
        return self.contents.manifest

    @property
    def script(self) -> JobScript | None:
        """The bundle's job script, if this job runs it."""
        own, work = self.manifest.entry.command, self.work
        return self.manifest.script if work.homes or work.command[: len(own)] == own else None

    @property
    def cluster(self) -> Cluster:
        return self.site.cluster

    @cached_property
    def resources(self) -> Resources:
        """What is asked for, with the cluster's defaults."""
        resources = self.cluster.complete(self.asked)
        # An old runner cannot take over sbatch's --signal, so that stays an option of sbatch.
        return resources if "signals" in self.runner_lacks else with_signal_read(resources)

    @cached_property
    def has_ray(self) -> bool:
        is_command = bool(self.work.command or self.manifest.entry.command)
        return not self.work.hold_seconds and starts_ray(self.manifest, self.resources, is_command)

    @property
    def secrets(self) -> dict[str, str]:
        variables = self.site.project.variables
        for name in self.resources.secrets:
            if name not in variables:
                hint = f"set {name} in the environment or in .env"
                raise BundleError(f"--secret {name} has no value here", hint)
        return {name: variables[name] for name in self.resources.secrets}

    def backend(self, scheduler: str | None = None) -> Backend:
        """The back end to submit to. `scheduler` is the host's own, once that is detected."""
        backend = backend_named(scheduler, self.site.address) if scheduler else self.site.backend
        if self.hold is None:
            return backend
        from bundler.backends.held import HeldAllocation, HeldBackend

        has = self.cluster.complete(self.hold.resources)
        held = HeldAllocation(self.hold.folder, self.hold.ticket or "", has, self.given)
        return HeldBackend(backend, held)


class WrongPlatform(BundleError):
    """The bundle is pinned for another platform than the cluster's, which is `platform`."""

    def __init__(self, message: str, hint: str | None = None, platform: str = "") -> None:
        super().__init__(message, hint)
        self.platform = platform


def starts_ray(manifest: Manifest, resources: Resources, is_command: bool = False) -> bool:
    if resources.ray is not None:
        return resources.ray
    # A command that does not import Ray has a launcher of its own, or wants --per.
    is_spread = ((resources.nodes or 1) > 1 and not is_command) or bool(resources.workers)
    return not (resources.per or resources.tasks) and (manifest.uses_ray or is_spread)


def cluster_of_hold(resources: Resources) -> str | None:
    return _hold_named(resources.on).address.name if resources.on is not None else None


def _hold_named(name: str) -> Record:
    named = job_records.named_here(name)
    hold = job_records.find_record(named.id if named else name)
    if not hold.work.hold_seconds:
        hint = "take one with `bundle hold`; `shell --on` and `exec --on` reach any running job"
        raise BundleError(f"job {hold.id} is no hold, so nothing can be started in it", hint)
    return hold


def _refuse_more(asked: Resources, has: Resources, hold_id: str) -> None:
    flags, held = as_flags(asked), as_flags(has)
    has = has.over(Resources(nodes=1, gpus=0))
    more = [
        name
        for amount, name in _AMOUNTS.items()
        if getattr(has, amount) is not None and (getattr(asked, amount) or 0) > getattr(has, amount)
    ]
    more += [name for name in _FOR_THE_QUEUE if name in flags and flags[name] != held.get(name)]
    if more:
        message = f"the hold {hold_id} cannot give {' '.join(flags[more[0]])}"
        raise BundleError(message, "leave out --on, or take a hold that has what the job needs")


class Progress:
    """Is told of each step of a submission."""

    def built(self, contents: Contents) -> None:
        for notice in contents.manifest.warnings:
            warn(describe_notice(notice))
        for notice in contents.manifest.notes:
            if notice.code in ("gpu-build", "edited-package"):
                self.note(notice.message)

    def done(self, phase: str, text: str) -> None:
        """A phase has ended."""

    def doing(self, text: str) -> None:
        """Something slow has begun."""

    def sending(self, sent: int, total: int, what: str = "upload") -> None:
        """In bytes."""

    def warn(self, text: str) -> None:
        warn(text)

    def note(self, text: str) -> None:
        print(f"note: {text}", file=sys.stderr)

    def cached(self, text: str) -> None:
        """Printed by default, since the user must know that a result is reused."""
        self.note(f"from the cache: {text}")

    def confirm(self, question: str) -> bool:
        """Asks the user to agree to a step that costs money."""
        from bundler.backends.rented import AGREEMENT_VARIABLE

        if os.environ.get(AGREEMENT_VARIABLE) == "1":
            return True
        if not (sys.stdin and sys.stdin.isatty()):
            raise BundleError(
                f"{question} There is no terminal to ask on",
                f"set {AGREEMENT_VARIABLE}=1 to agree beforehand",
            )
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def queued(self, record: Record) -> None:
        """Called before any signal can interrupt, so that no job goes unaccounted for."""
