"""The run directory, which is the truth about a job: what was asked, and what came of it.

A run has tasks, each of which a scheduler starts once for each attempt. A plain job is one task
with one call. Where calls are many, a task reads them from an inbox and answers in a journal.
"""

# Annotations are not postponed here: every job would have to compile them to read its records.

import functools
import json
import re
from collections.abc import Iterable
from dataclasses import field
from pathlib import Path
from typing import Literal, Optional

from bundle_runner.errors import EXIT_FUNCTION_FAILED, EXIT_INFRASTRUCTURE, BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import MANIFEST
from bundle_runner.frozen import frozen

FORMAT = 1

# Inside ROOT.
UV_CACHE = "bundle-uv-cache"
CONDA_CACHE = "bundle-conda-cache"
DATA = "data"  # Has a folder for each version of a data set.
# In each version of a data set. `scripts/data_store.py` repeats these names.
DATA_FILES, DATA_READY = "files", "READY"
IMAGES = "images"
# Has the folders that libraries download into. A run has an empty file for each that it uses.
DOWNLOADS = "downloads"
RUNS_ELSEWHERE = "elsewhere"  # Has a file that names each other folder of runs.
SWEEP_RECORDS = "sweep-records"  # The laptops' records of sweeps, for other laptops to find.
SPARE = "spare"  # Has a folder for each run whose own disk was full.

# Writing this makes a host forget what it has cached about a folder, and shows a full disk.
PROBE = ".probe"
# NFS may go on showing a folder as it was for a minute.
STALE_SECONDS = 65

# Inside ROOT/runs/RUN/.
SPEC = "run.json"
RECORD = "record.json"  # The laptop's own record, for another laptop to find.
OVERRIDES = "overrides.pkl"
SECRETS = "secrets.json"
STDIN = "stdin"
PREPARE_SCRIPT = "prepare.sh"
JOB_SCRIPT = "job.sh"  # Sent last, so a run without it was never queued.
LOG = "job.log"  # Each of several tasks also has one of its own.
CANCELLED = "CANCELLED"
HEARTBEAT = "HEARTBEAT"  # Touched by the Executor that a worker serves.
VENVS = "venvs"  # An empty file, named for each venv that the job uses.
INBOXES = "inbox"
RECEIPTS = "receipts"  # What the scheduler answered to each submission.
TASKS = "calls"
SHELL_REQUEST = "shell-"  # With a task's number and a random name: asks for a shell beside it.
STACK_REQUEST = "stack-"  # Likewise. Each node answers in the task's folder, under that name.
DETACHED = "DETACHED"  # No terminal is attached any more, so breakpoints are skipped.
HOLD_QUEUE = "guests"  # Of a hold: a file for each submission that is to start in it.
EXPECTED = ".expected"  # After a job's id: a file there that is touched while the job is sent.
ARRAY_ID = "array-id"  # A link whose target is the id that all tasks of an `--array` share.
CLOSED = "CLOSED"  # The hold takes no more of them.

# Inside the folder of a task, ROOT/runs/RUN/calls/N/.
WAITING = "WAITING"  # Says why, where the runner itself does the queueing.
STARTED = "STARTED"
WARNED = "WARNED"
SIGNALLED = "SIGNALLED"  # The job's code was told to stop, so an exit may be an early one.
CHILD_SIGNALLED = "CHILD_SIGNALLED"  # The same, of a program that the function has started.
RESERVE = "reserve-"  # With a number. It holds space for the task's last writes.
ATTEMPTS = "attempts"
CANCELLED_CALLS = "cancelled"  # An empty file, named for each.
OUTCOME = "outcome.json"
INTERRUPTION = "interruption.json"  # The outcome of an attempt that another is to follow.
VERDICT = "verdict.json"  # The outcome as the call's process reports it, before it has exited.
JOURNAL = "journal.jsonl"
MORE_FOLDERS = "more"  # For calls that are kept apart: 1/, 2/, ..., each with WORK and INPUTS.
RESULT = "result.pkl"
RESULT_VIEW = "result.json"
GENERATORS = "generators.pkl"  # The states that the call has left the caller's generators in.
EXCEPTION = "exception.pkl"
CRASH = "crash.txt"
ENDPOINT = "door"  # The port or socket, on the task's first node, of its dashboard or shell.
BREAKPOINT = "BREAKPOINT"  # The number of the stop, and the socket of the debugger that waits.
TOKEN = "token"
INPUTS = "inputs.json"
WRITING = "writing-"  # With a node's number: its `Writing`, while the call runs.
WRITING_FILES = f"{WRITING}*[0-9]"  # The pattern that matches those reports.
USAGE = "usage-"  # With a name for the node: its `Usage` so far.
GUARD_STOP = "stopped"  # What the guard has stopped the task for, and a hint.
STDOUT = "stdout-"  # With a node's number, where the command's output is kept apart from the log.
SHELL_SETUP = "setup.bash"  # Each bash of a job script reads it first.
STAND_INS = "stand-ins"  # Programs that a job script gets in place of the host's.
CODE_PLACES = "code-places"  # A line for each Python file of a job script's bundle.
PRUNED = "PRUNED"  # Beside a working folder: the user has had some of its files removed.
BACKUP = ".backup"  # A copy of its files, while later jobs could write to them. Also of a point.
BACKUP_RECORD = ".backup.json"  # Written once that copy is whole.
USED_BY = ".used-by-"  # With the id and the task of such a job, which touches it while it runs.
# For the guard, a line each: the runs that it resumes, all runs, and pairs of `Inputs.earlier`.
EARLIER_RUNS = ".earlier-runs"
UNRELOCATED = ".unrelocated.json"
BLOBS = "blobs"  # In the root: each uploaded file, named by its SHA-256.
HOME = "home"
WORK = "work"
CHECKPOINT = "checkpoint"
RANK = "rank-"  # With a number: the folder of one rank, inside that of its attempt.
SIGNAL = "signal-"  # Beside those, with its turn, purpose and number. Each MPI rank reads it.

# Inside the folder of a sweep's point, beside LOG, INPUTS, WORK and CHECKPOINT.
POINT = "point.json"
POINT_CONFIG = "config.json"
POINT_RESULT = "result.json"  # The point is done once this exists.

# In `Inputs`, the stamp of a file of the run that is resumed. No file has it, so it is an output.
RESUMED = (-1, -1)

# Of a notebook that a job has run. It lies beside the user's own, which is never replaced.
EXECUTED_SUFFIX = ".executed.ipynb"

NOTEBOOK_RUNNER = "bundle_runner.calls.notebook"
JUPYTER_RUNNER = "bundle_runner.calls.jupyter"  # The module that `bundle notebook` runs.

# Marks the lines of `runner.pyz prepare` that are meant for the laptop, among other output.
REPORT_PREFIX = "@bundle "

# From a command beside a job: 1 or 2 and the length of that stream's next bytes, or 0 and a status.
FRAME = "!BI"

WANTS_INPUT = "\0"  # Follows each of the debugger's prompts.

# Between the job's script and the runner.
REQUEUE_STATUS = 75
INTERRUPTED_STATUS = 76  # After a signal, with retries left.
PREEMPTED_STATUS = 77  # Of a spec's `preemption_watch`.
ELAPSED_VARIABLE = "BUNDLE_ELAPSED"  # Seconds of the time limit that went before the runner.
TIME_LEFT_VARIABLE = "BUNDLE_TIME_LEFT"  # As [[D-]H:]M:S, where only the scheduler knows the limit.

# Prints what a `Card` is read from. Drivers before 510 do not know `compute_cap`.
LIST_CARDS = """
nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv,noheader \\
  || nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
PATH=$PATH:/opt/rocm/bin rocm_agent_enumerator || :"""

FIRST_ARRAY = "0-0"
MOST_ARRAY_TASKS = 100_000

# The name of a variable that holds a line of a `.env` file: the file's number, `E` if the line
# starts with `export`, and the line's own name.
DOTENV_VARIABLE = r"BUNDLE_DOTENV(\d+)(E?)_(\w+)"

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


def task_folder(task: int) -> str:
    return f"{TASKS}/{task}"


def outputs_of_point(names: Iterable[str]) -> list[str]:
    """Those names in a point's folder that its code has written. It may replace our config."""
    ours = (WORK, CHECKPOINT, HOME, LOG, INPUTS, PRUNED, POINT, POINT_RESULT)
    own = [name for name in names if name not in ours and not name.startswith((".", WRITING))]
    return own if own != [POINT_CONFIG] else []


def dotenv_variable(number: int, is_exported: bool, name: str) -> str:
    return f"BUNDLE_DOTENV{number}{'E' if is_exported else ''}_{name}"


def left_out_file(bundle_id: str) -> str:
    """The guard's table. An Executor's worker has one for each bundle that it is given."""
    return f"left-out-{bundle_id}"


@frozen
class Variables:
    """The environment variables in which a scheduler says what it granted on a node.

    They are data, so that an old bundle's runner can serve a scheduler that it never heard of.
    """

    rank: Optional[str] = None
    cpus: Optional[str] = None
    gpus: Optional[str] = None
    node_mib: Optional[str] = None
    cpu_mib: Optional[str] = None
    ticket: Optional[str] = None
    element: Optional[str] = None  # The place in an array, from 0.
    restarts: Optional[str] = None  # Unset at first.
    node: Optional[str] = None  # The scheduler's name for this node.
    granted: Optional[str] = None  # For the whole job, as cpu=8,mem=64G,node=2.
    # Those that must agree with ours in each rank, as templates such as "{RANK}".
    of_ranks: dict[str, str] = field(default_factory=dict)


@frozen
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
    private: Optional[str] = None  # As `uploaded`, for the pins that the host cannot get itself.
    conda: Optional[str] = None  # As `uploaded`, for conda packages and micromamba.


@frozen
class Card:
    """A kind of GPU that a node has. None is unknown."""

    name: str
    vendor: Literal["NVIDIA", "AMD"] = "NVIDIA"
    capability: Optional[int] = None  # NVIDIA's compute capability, as 86 for 8.6.
    driver: Optional[int] = None  # The first number of its version.

    def __str__(self) -> str:
        return self.name + (f" (driver {self.driver})" if self.driver else "")


@frozen
class GpuBuild:
    """A build of a framework, and what it needs of a card."""

    label: str  # As `--gpu-build` takes it.
    vendor: str
    least_driver: int = 0
    least_capability: int = 0
    most_capability: int = 999

    def fault_on(self, cards: Iterable[Card]) -> Optional[str]:
        """Why it cannot use one of the cards. Returns None if no reason is known."""
        for card in cards:
            capability = card.capability or self.least_capability
            if card.vendor != self.vendor:
                return f"{self.label} is for {self.vendor}'s GPUs"
            if card.driver and card.driver < self.least_driver:
                return f"{self.label} needs driver {self.least_driver}"
            if not self.least_capability <= capability <= self.most_capability:
                return f"{self.label} has no code for compute capability {capability / 10}"
        return None


@frozen
class GpuCheck:
    """A framework that must be able to use the job's GPU."""

    framework: str  # The name that it is imported by.
    title: str  # Its distribution and version.
    build: Optional[GpuBuild]  # None is unknown.
    others: tuple[GpuBuild, ...]  # The builds that its version has, the best first.


@frozen
class HostQueue:
    """On a host with no scheduler. Where an amount is None, the machine's own counts."""

    folder: str
    cpus: Optional[int] = None
    mem_mib: Optional[int] = None
    ledger: Optional[str] = None


@frozen
class Awaited:
    """Another run, or one call of it, that must end first."""

    job: str
    folder: str
    tasks: tuple[int, ...]
    call: Optional[int] = None
    tickets: tuple[str, ...] = ()
    must_succeed: bool = True
    gives_files: bool = False  # Its outputs are laid out for the job that waits.
    checkpoint: Optional[str] = None  # If that job resumes it: its checkpoints, in its task.


@frozen
class AwaitedPoint:
    """A sweep's point that must end first. Its folder outlasts the job that has run it."""

    name: str
    home: str
    cluster: str
    task: Optional[str] = None  # The folder of its latest task, if that job is still known.
    must_succeed: bool = True
    gives_files: bool = False
    has_own_folder: bool = False  # Its outputs go into a folder of its name.
    is_resumed: bool = False
    for_task: Optional[int] = None  # Only this task of the job that waits depends on it.


@frozen
class Calls:
    """How many calls are spread over a run's tasks."""

    count: Optional[int]  # None for an Executor's worker, whose inbox grows.
    per_task: int = 1
    idle_seconds: Optional[float] = None
    spread: bool = False  # Over Ray, several at once.
    are_apart: bool = False  # No call gets a working folder that another has changed.

    @property
    def tasks(self) -> int:
        return 1 if self.count is None else -(-self.count // self.per_task)

    def task_of(self, call: int) -> int:
        return 0 if self.count is None else call // self.per_task

    def of_task(self, task: int) -> range:
        return range(self.count or 0)[task * self.per_task : (task + 1) * self.per_task]


@frozen
class ArrayRange:
    """The indices that sbatch's `--array` spells."""

    indices: tuple[int, ...]  # In rising order. A task's call has the number of its place here.
    throttle: Optional[int]

    @property
    def step(self) -> int:
        """Slurm gives 1 for indices that are unevenly spaced."""
        steps = {after - before for before, after in zip(self.indices, self.indices[1:])}
        return steps.pop() if len(steps) == 1 else 1


@functools.cache
def parse_array(text: str, flag: str = "--array") -> ArrayRange:
    error = BundleError(
        f"{flag} {text!r} is not a range of indices",
        "write 1-10, 0,4,8 or 0-20:5, and add %4 to run four at a time",
    )
    listed, has_throttle, throttle = text.partition("%")
    if has_throttle and not re.fullmatch(r"[0-9]{1,9}", throttle):
        raise error
    indices: set[int] = set()
    for part in listed.removeprefix("[").removesuffix("]").rstrip(",").split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", part)
        own = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not own:
            raise error
        indices.update(own[: MOST_ARRAY_TASKS + 1])
        if len(indices) > MOST_ARRAY_TASKS:
            message = f"{flag} {text} has over {MOST_ARRAY_TASKS:,} tasks, which is the limit"
            raise BundleError(message, "have each task do the work of several")
    return ArrayRange(tuple(sorted(indices)), int(throttle or 0) or None)


@frozen
class RayShape:
    workers: int = 0  # Jobs of their own, beside the head's.
    head_cpus: Optional[int] = None
    head_gpus: Optional[int] = None
    head_mem_mib: Optional[int] = None
    store_mib: Optional[int] = None
    join_seconds: Optional[int] = None


@frozen
class Array:
    """One submission. Its elements serve these tasks, or are Ray workers with these ranks."""

    members: tuple[int, ...]
    of_ray_workers: bool = False


@frozen
class ScriptOptions:
    """The part of a job script's header that the runner carries out."""

    scheduler: Optional[str] = None  # The one whose variables the script reads.
    # These three are patterns of file names, as sbatch takes them.
    output: Optional[str] = None
    error: Optional[str] = None
    input: Optional[str] = None
    appends: bool = False
    signals_shell: bool = False  # As with `--signal=B:`, the warning goes to the script itself.


@frozen
class ScriptSpec:
    """What a job script is told of its job, and the array that a command is run for."""

    array: Optional[str] = None  # As sbatch's --array.
    script: ScriptOptions = field(default_factory=ScriptOptions)
    scheduler: Optional[str] = None  # The one that has started the job, if it has a header.
    shape: dict[str, str] = field(default_factory=dict)  # The job's name, tasks, CPUs and memory.
    # For a module that the script loads, the one to load instead. An empty name loads none.
    replaced_modules: dict[str, str] = field(default_factory=dict)
    # The retries are only for when the scheduler or the script requeues the job.
    leaves_requeueing: bool = False
    whole_array: Optional[str] = None  # Its size and bounds count, so that a task keeps its share.


@frozen
class WorkSpec:
    """What a job runs, and when it is started again."""

    id: str
    root: str
    code: str
    arguments: tuple[str, ...]  # Pickles; a later one overrides an earlier one's arguments.
    manifest: str = MANIFEST
    function: Optional[str] = None
    command: tuple[str, ...] = ()  # Run in place of the function.
    terminal: bool = False  # Likewise, a shell.
    import_only: bool = False  # Load the function and its arguments, and do not call it.
    hold_seconds: Optional[int] = None  # It only holds an allocation, until it is idle this long.
    calls: Optional[Calls] = None
    homes: tuple[str, ...] = ()  # For each task, a folder that its work, checkpoints and log go to.
    log_copy: Optional[str] = None  # A file that also gets the log. %j is the scheduler's id.
    round: int = 0  # How often the user has retried it.
    arrays: dict[str, Array] = field(default_factory=lambda: {FIRST_ARRAY: Array((0,))})
    after: tuple[Awaited, ...] = ()
    after_points: tuple[AwaitedPoint, ...] = ()
    retries: int = 0
    escalates: bool = False  # The laptop queues it again after a time limit, with more time.


@frozen
class EnvironmentSpec:
    """A job's venv, its variables, and the host's files that it is given."""

    packages: Packages = field(default_factory=Packages)
    venv: Optional[str] = None
    rebuild_env: bool = False
    install_in_job: bool = False
    preflight: bool = False  # Try the sure imports and programs while preparing.
    stage_env: Optional[str] = None  # A folder on each node's own disk, for a copy of the venv.
    # Runs a command once on each of the job's nodes, where the runner is only on the first.
    node_launcher: tuple[str, ...] = ()
    launched_nodes: int = 0
    env: tuple[str, ...] = ()  # The names that the job script sets because the user asked.
    later_variables: dict[str, str] = field(default_factory=dict)  # A newer bundle's variables.
    secrets: tuple[str, ...] = ()  # The names of the secrets, without their values.
    mounts: dict[str, str] = field(default_factory=dict)
    workdir: Optional[str] = None
    data: dict[str, str] = field(default_factory=dict)  # By place, where each data set is.
    fetches_models: bool = False  # The job's machine is its own, and downloads the Hub's files.


@frozen
class AllocationSpec:
    """What a job was granted, and how its processes are started and warned there."""

    variables: Variables = field(default_factory=Variables)
    queue: Optional[HostQueue] = None
    nodes: int = 1
    cpus: Optional[int] = None
    gpus: Optional[int] = None
    gpu_checks: tuple[GpuCheck, ...] = ()
    partition: str = ""  # As it was asked for.
    mem_mib: Optional[int] = None
    seconds: Optional[int] = None
    enforce_seconds: bool = False
    ray: bool = False
    ray_shape: RayShape = field(default_factory=RayShape)
    per: Optional[Literal["node", "gpu", "task"]] = None
    ranks_per_node: int = 1  # With `per` "task".
    task_launcher: tuple[str, ...] = ()  # Starts those if there is no mpiexec. It may name {cpus}.
    signal: Optional[str] = None  # The name of the one that warns the job's code.
    signal_seconds: Optional[int] = None  # How long before it is stopped.
    preemption_watch: tuple[str, ...] = ()


@frozen
class LaptopSpec:
    """What a job knows of the laptop that sent it, so that it behaves as it would there."""

    is_attached: bool = False  # A terminal is attached, so breakpoints stop in pdb.
    is_guarded: bool = False
    is_on_laptop: bool = False  # The job runs on the laptop, as under `bundle run`.
    laptop_root: str = ""  # The project's folder on the laptop.
    relocations: dict[str, str] = field(default_factory=dict)  # These add to the manifest's.
    hidden_path: tuple[str, ...] = ()  # Of the laptop's PATH and PYTHONPATH, what a cluster lacks.
    hidden_variables: tuple[str, ...] = ()  # The laptop's variables that a cluster would lack.
    # "sent": the input is in STDIN. "withheld": it stayed on the laptop, so reading must fail.
    stdin: Optional[Literal["sent", "withheld"]] = None
    splits_output: bool = False  # The command's output goes to STDOUT, and not to the log.
    commit: str = ""  # The project's, for trackers.
    remote_url: str = ""


@frozen
class RunSpec(ScriptSpec, LaptopSpec, AllocationSpec, EnvironmentSpec, WorkSpec):
    """What the runner is to do for one job. It is stored as one flat table."""

    format: int = FORMAT

    @property
    def tasks(self) -> int:
        return self.calls.tasks if self.calls else 1

    @property
    def requeues(self) -> bool:
        """Whether the runner has the job requeued at its time limit."""
        return bool(self.retries) and not self.leaves_requeueing


@frozen
class Started:
    """Written by the runner when an attempt begins."""

    host: str
    attempt: int = 0
    ticket: Optional[str] = None
    node: Optional[str] = None  # The scheduler's name for `host`.
    stops_at: Optional[float] = None  # Its time limit, by the node's clock.
    cards: tuple[Card, ...] = ()  # If the job has GPUs.
    partition: str = ""  # As in the spec.
    format: int = FORMAT


@frozen
class HoldSubmission:
    """A submission to a hold. Its command is run once for each of its tasks."""

    folder: str
    command: tuple[str, ...]
    tasks: tuple[int, ...]
    element_variable: str
    at_once: int = 1
    after: tuple[Awaited, ...] = ()
    # What each task is to have to itself. If `gpus` is None, it sees all of the hold's GPUs.
    cpus: int = 0
    gpus: Optional[int] = None
    mem_mib: int = 0
    format: int = FORMAT


@frozen
class Failure:
    """Why a task or a call did not succeed."""

    # The first four are the function's doing; the others are not.
    kind: Literal[
        "exception", "exit", "result", "calls", "crash", "killed", "environment", "dependency"
    ]
    message: str
    type: Optional[str] = None
    traceback: Optional[str] = None
    hint: Optional[str] = None

    @property
    def exit_code(self) -> int:
        is_functions = self.kind in ("exception", "exit", "result", "calls")
        return EXIT_FUNCTION_FAILED if is_functions else EXIT_INFRASTRUCTURE


@frozen
class GpuUsage:
    """Of one GPU, by all programs. A percentage is None where the driver gives none."""

    index: int
    name: str
    mean_percent: Optional[float]
    now_percent: Optional[int]
    peak_mib: int
    now_mib: int
    total_mib: int


@frozen
class Usage:
    """On one node, beside what that node was granted. An outcome has the first node's."""

    peak_mib: int
    cpu_seconds: float
    cpus: Optional[int] = None
    mem_mib: Optional[int] = None
    node: str = ""
    seconds: float = 0  # For how long it has been measured.
    limit_seconds: Optional[int] = None
    now_mib: int = 0
    gpus: tuple[GpuUsage, ...] = ()
    format: int = FORMAT


@frozen
class Stack:
    """Where one Python process is. The text is empty if the process did not answer."""

    pid: int
    command: str
    text: str


@frozen
class Stacks:
    """A node's answer to a STACK_REQUEST."""

    node: str
    processes: tuple[Stack, ...]
    format: int = FORMAT


@frozen
class Outcome:
    """Written by the runner when a task ends."""

    state: State
    failure: Optional[Failure] = None
    seconds: dict[str, float] = field(default_factory=dict)  # By phase.
    usage: Optional[Usage] = None
    outputs: Optional[int] = None  # How many files it has written, unless it was killed.
    inherited: int = 0  # How many of earlier jobs' files it has kept, to pass them on.
    next_folder: int = 0  # With "running": the working folder that the next process is to have.
    format: int = FORMAT


@frozen
class ResultView:
    """A result as text, for a reader that lacks the result's classes or does not trust pickles."""

    text: str
    json: Optional[str]
    format: int = FORMAT

    @property
    def value_or_text(self) -> object:
        """The value, if JSON can hold it."""
        return self.text if self.json is None else json.loads(self.json)


@frozen
class Inputs:
    """The size and time of each file as it was laid out. Whatever differs later is an output."""

    files: dict[str, tuple[int, ...]]
    inherited: tuple[str, ...] = ()  # Those that are earlier jobs' outputs, and are passed on.
    links: tuple[str, ...] = ()  # To mounts, data sets and the venv.
    project: str = "."  # As in the manifest.
    hashes: dict[str, str] = field(default_factory=dict)  # A prefix of each data file's SHA-256.
    # The hashes of the bundled files that the job has removed.
    removed: dict[str, str] = field(default_factory=dict)
    # Whether the unchanged copies are still there, so that a missing one was removed by the job.
    has_copies: bool = False
    resumed: tuple[str, ...] = ()  # The folders of all the runs that this one goes on from.
    # For the folder of each run that its files have come from or through: paths there, each with
    # its place here. Earlier releases have not recorded them.
    earlier: Optional[dict[str, dict[str, str]]] = None
    # Those of these runs that a path in this one's files may lead into.
    reachable: tuple[str, ...] = ()
    relocated: tuple[str, ...] = ()  # The inherited files in which such a path was changed.
    format: int = FORMAT


@frozen
class SavedPaths:
    """Paths into one earlier run that stay in a job's files, each with a file that holds it."""

    top: str  # The folder of that run, which is left off each path.
    giver: str  # The job or sweep that those files came from, as `EarlierRun.giver`.
    folders: dict[str, str]  # As in `Inputs.earlier`.
    existing: dict[str, str]
    # For each folder, the names that it lacks. Each may be a later file, or the start of a pattern.
    missing: dict[str, dict[str, str]]


@frozen
class Unrelocated:
    saved: tuple[SavedPaths, ...]
    givers: dict[str, str]  # The giver of each inherited path, if the job has several.
    format: int = FORMAT


@frozen
class BackedUp:
    """What a run had when it was backed up, by the paths in its task's or point's folder."""

    layout: str  # If the run's `layout_of` differs, it has made a further attempt since.
    files: dict[str, tuple[int, ...]]  # The size, time and inode of each.
    links: dict[str, str]  # The target of each.
    folders: tuple[str, ...]
    format: int = FORMAT

    def is_of(self, inputs: Optional[Inputs]) -> bool:
        """Whether it is of the run's latest attempt. None is a record that a job has removed."""
        return inputs is None or self.layout == layout_of(inputs)


@frozen
class Writing:
    """The outputs that a node has lately had open for writing, and whether each still is.

    The paths are relative to the folder of the task or of the sweep's point.
    """

    files: dict[str, bool]
    sees_all: bool = True  # If not, the job has processes whose open files nobody reports.
    format: int = FORMAT


def numbered_folder(number: int) -> str:
    """Inside a task's folder: what holds its working folder of that number, with its INPUTS."""
    return f"{MORE_FOLDERS}/{number}" if number else ""


def layout_of(inputs: Inputs) -> str:
    return records.identify(inputs.files)


def user_named_by(mark: str) -> str:
    """The id of the job whose `USED_BY` file has this name."""
    return mark.removeprefix(USED_BY).rpartition("-")[0]


def stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def parse(kind: type[records.T], data: bytes) -> records.T:
    return records.decode(kind, data, f"the job's {kind.__name__} record", FORMAT)


def failure_of(awaited: Awaited, state: str) -> Failure:
    message = f"it waited for job {awaited.job}, which did not succeed ({state})"
    return Failure("dependency", message, hint=hint_for_awaited(awaited.job))


def failure_of_point(point: AwaitedPoint, state: str) -> Failure:
    message = f"it waited for the point {point.name}, which did not succeed ({state})"
    return Failure("dependency", message, hint=hint_for_awaited(point.name))


def hint_for_awaited(job: str) -> str:
    return f"`bundle result {job}` says why; retry that job, and then this one"
