"""What a scheduler is given, and what it must answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Generic, Literal, NamedTuple, TypeVar

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure, State, Variables
from bundle_runner.frozen import frozen
from bundler.config.clusters import GpuRequest, MemRequest
from bundler.config.resources import Resources
from bundler.transport.base import Command, Reply

T = TypeVar("T")


class Unanswered(HostError):
    """The scheduler neither took the job nor refused it, so it may be queued."""


class QueueFull(HostError):
    """The user has as many jobs queued as the site allows, so it may be taken later."""


@frozen
class Capabilities:
    """What a scheduler can do, and what it is called."""

    title: str
    # Resources that it has no meaning for, and any of: after, map, executor, shell, dashboard.
    refuses: frozenset[str]
    advisory: frozenset[str]  # Resources that it tells Ray of, and cannot enforce.
    enforces_time: bool  # Otherwise the runner does.
    has_runner_queue: bool  # The runners queue among themselves.
    variables: Variables
    tested_against: str
    prepares: bool = True  # The venv can be made before queueing. Otherwise the job makes it.
    applies_image: bool = False  # It starts the job in --image itself, with no Apptainer.
    is_rented: bool = False  # Each job gets a new machine, which has no other job's files.
    after_caveat: str | None = None  # Said of each job that has to wait for another.
    shares_nodes: bool = False  # Its nodes are shared out among calls, not given to each.
    id_label: str | None = None  # As in "Slurm job 12", where users know jobs by such ids.
    header: str | None = None  # Whose header and variables its jobs have: slurm, lsf or sge.
    # Any of: gpu_type, all_memory, tasks. Without its entry, each is refused.
    supports: frozenset[str] = frozenset()
    task_launcher: tuple[str, ...] = ()  # Starts MPI ranks, in a job that has no `mpiexec`.
    # Runs in a job, and exits with `rundir.PREEMPTED_STATUS` once that is to be preempted.
    preemption_watch: tuple[str, ...] = ()
    # Runs a command on each of a job's {nodes}, with its input.
    node_launcher: tuple[str, ...] = ()
    # Starts a runner on each of the {nodes} of an allocation, with all that the node was granted.
    step_launcher: tuple[str, ...] = ()


class Dependency(NamedTuple):
    """A job to wait for, by the scheduler's id."""

    ticket: str
    until: Literal["succeeded", "ended", "started"]


@frozen
class Task:
    """One submission: a job, or an array of jobs that are alike."""

    id: str
    entry: str
    folder: str  # The run directory.
    runner: tuple[str, ...]  # The command that starts the runner.
    resources: Resources
    setup: tuple[str, ...]
    teardown: tuple[str, ...]
    on_every_node: bool
    after: tuple[Dependency, ...] = ()
    array: str = rundir.FIRST_ARRAY  # Its name in the run's spec.
    elements: int = 1
    throttle: int | None = None  # How many elements may run at once.
    is_whole_run: bool = True
    gpu_request: GpuRequest = "gres"
    mem_request: MemRequest = "node"
    pulled_image: str | None = None  # For an --image in a registry: PROCESSOR/NAME.sif, in full.
    is_hold: bool = False
    # For a queue that has no scheduler to keep these: its elements' tasks, and what it waits for.
    tasks: tuple[int, ...] = (0,)
    awaited: tuple[rundir.Awaited, ...] = ()

    @property
    def script(self) -> str:
        """Where the plan's script is put."""
        number = self.array.partition("-")[2]
        return f"{self.folder}/{rundir.JOB_SCRIPT if number == '0' else f'job-{number}.sh'}"

    @property
    def marker(self) -> str:
        return marker_of(self.id, self.array)


def marker_of(job_id: str, array: str) -> str:
    """Names a submission among all others."""
    return f"bundle-{job_id}-{array}"


@frozen
class Plan:
    """A job's script, and the command that submits it. With an API, that is only shown."""

    script: str
    submit: Command


class SchedulerJobId(NamedTuple):
    """A scheduler's id for a job, beside our own."""

    id: str
    job: str


def element_of(ticket: str, element: int) -> str:
    """The key of a report on one element of an array, counted from 0."""
    return f"{ticket}_{element}"


@frozen
class Report:
    """What a scheduler says of one job or element."""

    state: State
    detail: str = ""  # Why it waits, where it runs, or how it ended.
    granted: str = ""
    may_return: bool = False  # It was preempted or lost its node, and a requeue may follow.
    failure: Failure | None = None  # Where only the scheduler can know the cause.
    never_starts: bool = False  # It is pending, and no amount of waiting will change that.


@frozen
class NodeGroup:
    """Nodes that are alike. The amounts count per node."""

    partition: str
    nodes: int
    cpus: int
    mem_mib: int
    gpus: int
    seconds: int | None = None
    is_default: bool = False
    gpus_by_type: dict[str, int] = field(default_factory=dict)


@frozen
class Limits:
    """How much may be queued. None is unknown."""

    array_size: int | None = None
    jobs: int | None = None  # How many more this user may queue now, at most.
    queued: int | None = None  # How many this user has in the queue.


@frozen
class Question(Generic[T]):
    """A command, and how to read its reply."""

    command: Command
    parse: Callable[[Reply], T]


# A report for each id that is known, or None if the scheduler did not answer. A report on an
# array stands for those of its elements that have none of their own.
Reports = dict[str, Report] | None


class Scheduler(ABC):
    """Renders scripts and commands, and parses replies. It does no I/O.

    One behind a shell must have `submitted`, `ask_queue` and `cancel`. A service with an API
    needs only `plan`, and its back end gives a `JobQueue` of its own.
    """

    capabilities: Capabilities

    @abstractmethod
    def plan(self, task: Task) -> Plan: ...

    def submitted(self, reply: Reply) -> str:
        """The new job's id. Raises `Unanswered`, or `HostError` if the job was rejected."""
        raise NotImplementedError

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        raise NotImplementedError

    def cancel(self, ticket: SchedulerJobId) -> Command:
        raise NotImplementedError

    def ask_history(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports] | None:
        """Asks about jobs that the queue has forgotten."""
        return None

    def ask_marked(self, marker: str) -> Question[str | None] | None:
        """The id of the job that was submitted with this `Task.marker`, if there is one."""
        return None

    def ask_capacity(self) -> Question[list[NodeGroup]] | None:
        return None

    def ask_limits(self) -> Question[Limits] | None:
        return None

    def ask_acceptance(self, task: Task) -> Question[HostError | None] | None:
        """The error that submitting this would give now. Nothing is queued."""
        return None

    def ask_longest_time(self, resources: Resources) -> Question[float | None] | None:
        """Seconds that the user's limits surely allow such a job, or None if that is unknown."""
        return None

    def for_job(self, resources: Resources) -> Scheduler:
        """The scheduler that such a job goes to, where its options can name another."""
        return self

    def state_from_log(self, log: str) -> Report | None:
        """How a job ended, from what the scheduler wrote at the end of its log."""
        return None

    def enter(self, ticket: SchedulerJobId, node: str) -> Sequence[str]:
        """The words that run a command on a job's node, with its input and output passed on."""
        return ()
