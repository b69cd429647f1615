"""The run directory, which is the truth about a job: what was asked, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, Optional

from bundle_runner import records

FORMAT = 1

UV_CACHE = "bundle-uv-cache"  # Inside ROOT.

# Inside ROOT/runs/RUN/.
SPEC = "run.json"
OVERRIDES = "overrides.pkl"
SECRETS = "secrets.json"
PREPARE_SCRIPT = "prepare.sh"
JOB_SCRIPT = "job.sh"  # Sent last, so a run without it was never queued.
LOG = "job.log"
WAITING = "WAITING"  # Says why, where the runner itself does the queueing.
STARTED = "STARTED"
CANCELLED = "CANCELLED"
VENVS = "venvs"  # An empty file, named for each venv that the job uses.

# Inside the folder of a call, ROOT/runs/RUN/calls/N/.
FIRST_CALL = "calls/0"
OUTCOME = "outcome.json"
VERDICT = "verdict.json"  # What the call says of itself: the outcome, once nothing is left running.
RESULT = "result.pkl"
RESULT_VIEW = "result.json"
EXCEPTION = "exception.pkl"
INPUTS = "inputs.json"
WORK = "work"
CHECKPOINT = "checkpoint"

# Marks the lines of `runner.pyz prepare` that are meant for the laptop, among a shell's chatter.
REPORT_PREFIX = "@bundle "

State = Literal[
    "pending",
    "running",
    "succeeded",
    "failed",
    "cancelled",
    "timeout",
    "out_of_memory",
    "lost",
    "unknown",
]
UNFINISHED = ("pending", "running", "unknown")


@dataclass(frozen=True)
class Variables:
    """The environment variables in which a scheduler says what it granted on a node.

    They are data, so that an old bundle's runner can serve a scheduler that it never heard of.
    """

    rank: Optional[str] = None
    cpus: Optional[str] = None
    gpus: Optional[str] = None
    node_mib: Optional[str] = None
    cpu_mib: Optional[str] = None


@dataclass(frozen=True)
class Packages:
    """Where a host finds Python and packages."""

    find_links: tuple[str, ...] = ()
    index_url: Optional[str] = None
    modules: tuple[str, ...] = ()
    pythons: tuple[str, ...] = ()
    uv: Optional[str] = None
    pip: Optional[str] = None  # A zip of pip that the laptop has sent.
    uploaded: Optional[str] = None  # A folder of wheels that the laptop has sent.
    image: Optional[str] = None


@dataclass(frozen=True)
class HostQueue:
    """On a host with no scheduler. Where an amount is None, the machine's own counts."""

    folder: str
    cpus: Optional[int] = None
    mem_mib: Optional[int] = None
    ledger: Optional[str] = None


@dataclass(frozen=True)
class RunSpec:
    id: str
    root: str
    code: str
    arguments: tuple[str, ...]  # Pickles; a later one overrides an earlier one's arguments.
    function: Optional[str] = None
    packages: Packages = field(default_factory=Packages)
    variables: Variables = field(default_factory=Variables)
    ray: bool = False
    nodes: int = 1
    cpus: Optional[int] = None
    gpus: Optional[int] = None
    mem_mib: Optional[int] = None
    seconds: Optional[int] = None
    enforce_seconds: bool = False
    env: tuple[str, ...] = ()  # The names that the job script sets at the user's word.
    mounts: dict[str, str] = field(default_factory=dict)
    workdir: Optional[str] = None
    venv: Optional[str] = None
    queue: Optional[HostQueue] = None
    # For the host's queue to wait on: run directories, with the scheduler's id for each.
    after: dict[str, str] = field(default_factory=dict)
    rebuild_env: bool = False
    install_in_job: bool = False
    import_only: bool = False  # Load the function and its arguments, and do not call it.
    format: int = FORMAT


@dataclass(frozen=True)
class Failure:
    # exception and exit are the function's doing; the others are not.
    kind: Literal["exception", "exit", "result", "crash", "killed", "environment", "dependency"]
    message: str
    type: Optional[str] = None
    traceback: Optional[str] = None
    hint: Optional[str] = None

    @property
    def exit_code(self) -> int:
        return 1 if self.kind in ("exception", "exit", "result") else 3


@dataclass(frozen=True)
class Outcome:
    state: State
    failure: Optional[Failure] = None
    seconds: dict[str, float] = field(default_factory=dict)  # By phase.
    format: int = FORMAT


@dataclass(frozen=True)
class ResultView:
    """A result as text, for a reader that lacks the result's classes or does not trust pickles."""

    text: str
    json: Optional[str]
    format: int = FORMAT


@dataclass(frozen=True)
class Inputs:
    """The size and time of each file as it was laid out. Whatever differs later is an output."""

    files: dict[str, tuple[int, ...]]
    format: int = FORMAT


def parse(kind: type[records.T], data: bytes) -> records.T:
    return records.decode(kind, data, f"the job's {kind.__name__} record", FORMAT)
