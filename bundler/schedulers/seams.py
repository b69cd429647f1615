"""What a scheduler is given, and what it must answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from bundle_runner.rundir import State, Variables
from bundler.config.resources import Resources
from bundler.transport.seams import Command, Reply

T = TypeVar("T")


@dataclass(frozen=True)
class Capabilities:
    title: str
    refuses: frozenset[str]  # Resources that it has no meaning for.
    advisory: frozenset[str]  # Resources that it tells Ray of, and cannot enforce.
    enforces_time: bool  # Otherwise the runner does.
    has_runner_queue: bool  # The runners queue among themselves.
    variables: Variables


@dataclass(frozen=True)
class Task:
    id: str
    entry: str
    folder: str  # The run directory.
    runner: tuple[str, ...]  # The command that starts the runner.
    resources: Resources
    setup: tuple[str, ...]
    teardown: tuple[str, ...]
    on_every_node: bool
    after: tuple[str, ...]  # The scheduler's ids.


@dataclass(frozen=True)
class Plan:
    script: str
    submit: Command


class Ticket(NamedTuple):
    """A scheduler's id for a job, beside our own."""

    id: str
    job: str


@dataclass(frozen=True)
class Report:
    state: State
    detail: str = ""  # Why it waits, where it runs, or how it ended.
    granted: str = ""


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that are alike. The amounts count per node."""

    partition: str
    nodes: int
    cpus: int
    mem_mib: int
    gpus: int
    seconds: int | None = None


@dataclass(frozen=True)
class Question(Generic[T]):
    command: Command
    parse: Callable[[Reply], T]


# A report for each id that is known, or None if the scheduler did not answer.
Reports = dict[str, Report] | None


class Scheduler(Protocol):
    capabilities: Capabilities

    def plan(self, task: Task) -> Plan: ...

    def submitted(self, reply: Reply) -> str:
        """The new job's id. Raises if the job was rejected."""

    def ask_queue(self, tickets: Sequence[Ticket]) -> Question[Reports]: ...

    def ask_history(self, tickets: Sequence[Ticket]) -> Question[Reports] | None:
        """About jobs that the queue has forgotten."""

    def ask_capacity(self) -> Question[list[NodeGroup]] | None: ...

    def cancel(self, ticket: Ticket) -> Command: ...
