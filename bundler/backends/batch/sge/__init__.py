"""Grid Engine, on a host that a shell reaches."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence

from bundle_runner.errors import HostError, quoted
from bundle_runner.formats import rundir
from bundler.backends.base import Backend
from bundler.backends.batch.sge import parse
from bundler.backends.batch.sge.options import GridEngineSettings, qsub_options
from bundler.backends.scheduler import (
    Capabilities,
    Limits,
    Plan,
    Question,
    Reports,
    Scheduler,
    SchedulerJobId,
    Task,
    Unanswered,
)
from bundler.backends.script import ELEMENT, RANK, RESTARTS, job_script
from bundler.transport.base import Command, Host, Reply

_CPUS, _GPUS = "BUNDLE_CPUS", "BUNDLE_GPUS"

# To Grid Engine, exit status 99 asks for a requeue and 100 for the error state. A user's command
# may end with either. With -notify, USR1 comes before a suspension and USR2 before a kill.
_RUN = 'trap : USR2 TERM; "$@"; status=$?; case $status in 99 | 100) exit 1 ;; esac; exit $status'
_REQUEUE = "exit 99"
# The script's own host, which is listed first, makes the call. A host has a line for each queue.
_SPREAD = f"""nodes=$1; shift
hosts=($(awk '!seen[$1]++ {{ print $1 }}' "$PE_HOSTFILE"))
if [ ${{#hosts[@]}} != "$nodes" ]; then
  echo "error: the job asked for $nodes nodes, and $PE gave it ${{#hosts[@]}}" >&2
  echo "  hint: multi_node_pe must name one whose allocation_rule is the number in --cpus" >&2
  exit 3
fi
for ((rank = 1; rank < nodes; rank++)); do
  ({RANK}=$rank qrsh -inherit -nostdin -noshell -V "${{hosts[rank]}}" "$@" &)
done
{RANK}=0 exec "$@"
"""
_LIST = 'qstat -xml -g d -s prs -u "$(id -un)"'
# Only `qstat -j` says why a job is in the error state.
_LIST_WITH_REASONS = f"""queue=$({_LIST}); echo "$queue"
case $queue in *"<state>E"*) qstat -j "$1" | grep -E '^(job_number|error reason)' ;; esac"""
_DELETE = """said=$(qdel "$@" 2>&1) && exit
case $said in *"does not exist"* | *"already in deletion"*) exit 0 ;; esac
echo "$said"; exit 1"""

_SILENCES = ("unable to contact qmaster", "unable to send message", "failed receiving gdi")
_NOT_FOUND = "Grid Engine is not set up in the login shell there: check `host` and `scheduler`"
_ASK_FOR_LESS = (
    "ask for less (a queue must allow a minute more than --time), or queue it with --option w=n"
)
_REJECTIONS = (
    ("not found", _NOT_FOUND),
    ("sge_root", _NOT_FOUND),
    ("unknown queue", "give another with --partition; `qconf -sql` lists them"),
    ("parallel environment", "set single_node_pe or multi_node_pe; `qconf -spl` lists them"),
    ("unknown resource", "set memory_resource or gpu_resource; `qconf -sc` lists them"),
    ("project", "give one of your projects with --account; `qconf -sprjl` lists them"),
    ("no suitable queues", _ASK_FOR_LESS),
)
_CHECK_THE_REST = "check --constraint and each --option; --dry-run shows what qsub is given"


class GridEngine(Scheduler):
    """Renders `qsub`, `qstat`, `qacct` and `qdel`, and reads their replies."""

    capabilities = Capabilities(
        title="Grid Engine",
        # Ray's workers wait for their head to start, and -hold_jid can only wait for an end.
        refuses=frozenset({"qos", "workers", "shell", "dashboard"}),
        advisory=frozenset(),
        enforces_time=False,
        has_runner_queue=False,
        variables=rundir.Variables(
            rank=RANK, cpus=_CPUS, gpus=_GPUS, ticket="JOB_ID", element=ELEMENT, restarts=RESTARTS
        ),
        id_label="Grid Engine",
        header="sge",
        tested_against="The real service: Son of Grid Engine 8.1.9, with GPUs only counted",
    )

    def __init__(self, settings: GridEngineSettings | None = None) -> None:
        self._settings = settings or GridEngineSettings()

    def plan(self, task: Task) -> Plan:
        launcher = ["bash", "-c", _RUN, "bundle"]
        if task.on_every_node:
            launcher += ["bash", "-c", _SPREAD, "bundle", str(task.resources.nodes or 1)]
        script = job_script(task, (), launcher, list(_variables(task)), _REQUEUE)
        # The script is named and not sent, since qsub would obey a `#$` in a user's text. A login
        # shell gives it an environment: with -V, `qstat -j` would show ours to every user.
        command = ("-b", "y", "-shell", "n", "/bin/bash", "-l", task.script)
        options = qsub_options(task, self._settings)
        argv = ("qsub", "-terse", "-cwd", "-notify", *options, *command)
        return Plan(script, Command(argv, task.folder))

    def submitted(self, reply: Reply) -> str:
        # An array is given as `7.1-4:1`. Sites add banners, before and after.
        ids = re.findall(r"^([1-9]\d*)(?:\.\d+-\d+:\d+)?\s*$", reply.output, re.MULTILINE)
        if reply.status == 0 and ids:
            return str(ids[-1])
        said = reply.output.lower()
        if any(sign in said for sign in _SILENCES):
            message = f"Grid Engine did not answer{quoted(reply.output)}"
            raise Unanswered(message, "its qmaster is down or busy: try again later")
        hint = next((hint for sign, hint in _REJECTIONS if sign in said), _CHECK_THE_REST)
        raise HostError(f"Grid Engine rejected the job{quoted(reply.output)}", hint)

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        command = _shell(_LIST_WITH_REASONS, ",".join(map(_checked, tickets)))
        return Question(command, lambda reply: parse.queue_reports(reply.output, tickets))

    def ask_history(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        command = _shell('for id; do qacct -j "$id"; done', *map(_checked, tickets))
        return Question(command, lambda reply: parse.accounting_reports(reply.output, tickets))

    def ask_marked(self, marker: str) -> Question[str | None]:
        def read(reply: Reply) -> str | None:
            rows = parse.queue_rows(reply.output) or ()
            ids = (row["JB_job_number"] for row in rows if row["JB_name"].endswith(marker))
            return min(ids, key=int, default=None)

        return Question(_shell(_LIST), read)

    def ask_in_error(self, job_id: str) -> Question[set[str]]:
        def read(reply: Reply) -> set[str]:
            rows = filter(parse.is_in_error, parse.queue_rows(reply.output) or ())
            return {r["JB_job_number"] for r in rows if parse.is_named_for(job_id, r["JB_name"])}

        return Question(_shell(_LIST), read)

    def ask_limits(self) -> Question[Limits]:
        def read(reply: Reply) -> Limits:
            size = re.search(r"^max_aj_tasks +([1-9]\d*)", reply.output, re.MULTILINE)
            return Limits(int(size[1]) if size else None)

        return Question(Command(("qconf", "-sconf")), read)

    def cancel(self, ticket: SchedulerJobId) -> Command:
        return self.delete({_checked(ticket)})

    def delete(self, ids: set[str]) -> Command:
        return _shell(_DELETE, *sorted(ids))


def _variables(task: Task) -> Iterator[str]:
    """Script lines for what the runner needs to know and Grid Engine does not say."""
    asked, starts = task.resources, shlex.quote(f"{task.folder}/starts")
    yield "trap '' USR1; trap : USR2"  # The job must outlive one, and its teardown the other.
    yield f"export {_CPUS}={asked.cpus or 1} {_GPUS}={asked.gpus or 0}"
    if task.elements > 1:
        yield f"export {ELEMENT}=$((SGE_TASK_ID - 1))"
    # $RESTARTED says whether the job was requeued, and not how often.
    count = f'{starts}/"$JOB_ID.$SGE_TASK_ID"'
    yield f"mkdir -p {starts} && echo >>{count}"
    yield f"export {RESTARTS}=$(($(wc -l <{count}) - 1))"


def _shell(script: str, *arguments: str) -> Command:
    return Command(("bash", "-c", script, "bundle", *arguments))


def _checked(ticket: SchedulerJobId) -> str:
    """To qdel, any other word is a name or a pattern, which could match other jobs."""
    if not re.fullmatch(r"[1-9][0-9]*", ticket.id):
        message = f"the record of job {ticket.job} holds {ticket.id!r}, which is no Grid Engine id"
        raise HostError(message, "find the job with `qstat`")
    return ticket.id


class GridEngineBackend(Backend):
    """The back end of `scheduler = "sge"`."""

    scheduler_type = GridEngine
    detected_by = "qconf"  # PBS has a qsub too.

    @property
    def scheduler(self) -> GridEngine:
        return GridEngine(self.read_settings(GridEngineSettings))

    def check(self) -> None:
        self.read_settings(GridEngineSettings)

    def release(self, host: Host, job_id: str, folder: str | None) -> None:
        """A job in the error state would stay queued, and hold the jobs that wait for it."""
        if folder is None:
            return
        question = self.scheduler.ask_in_error(job_id)
        if ids := question.parse(host.run(question.command)):
            host.run(self.scheduler.delete(ids))
