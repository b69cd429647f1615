"""LSF, on a host that a shell reaches."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence

from bundle_runner.errors import HostError, quoted
from bundle_runner.formats import rundir
from bundle_runner.frozen import frozen
from bundler.backends.base import Backend
from bundler.backends.batch.lsf import parse
from bundler.backends.batch.lsf.options import MemoryPer, bsub_options, is_exclusive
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
    marker_of,
)
from bundler.backends.script import ELEMENT, RANK, RESTARTS, job_script, script_command
from bundler.transport.base import Command, Reply

_CPUS, _GPUS = "BUNDLE_CPUS", "BUNDLE_GPUS"
_STARTS = "starts"  # In the run directory.

# BSUB_QUIET would hide the new job's id, and the others are those of a job that we are inside.
_INHERITED = rf"BSUB_(QUIET2?|CHK_RESREQ|BLOCK)|LSB_JOB(ID|INDEX)|{_CPUS}"
# By default a command waits for a silent mbatchd for a day.
_BRIEFLY = ("env", "LSB_NTRIES=2")

# blaunch would start a task for each slot, so each further host is named. The script's own host,
# which is listed first, makes the call. LSF ends whatever is left when that has ended.
_SPREAD = f"""rank=0
for host in $(printf "%s %s\\n" $LSB_MCPU_HOSTS | cut -d" " -f1 | tail -n +2); do
  rank=$((rank + 1))
  (blaunch -no-shell -z "$host" env {RANK}=$rank "$@" </dev/null &)
done
{RANK}=0 exec "$@"
"""
_KILL = """said=$(bkill "$1" 2>&1) && exit
case $said in *"already finished"* | *"No matching job"* | *"in progress"*) exit 0 ;; esac
echo "$said"; exit 1"""

_SILENCES = ("not responding", "lsf is down", "cannot connect", "timeout", "failed in an lsf lib")
_REJECTIONS = (
    ("command not found", "LSF is not on the login shell's PATH there: check `host`"),
    ("no such file", "LSF is not on the login shell's PATH there: check `host`"),
    ("dependency", "LSF has forgotten a job that --after names: ship it again"),
    ("project", "give one of your projects with --account"),
    ("exclusive", "give a queue that allows exclusive jobs with --partition"),
    ("limit", "ask for less; `bqueues -l` shows each queue's limits"),
    ("queue", "give another with --partition; `bqueues` lists them"),
    ("rusage", 'if the site counts memory per slot, set memory_per = "slot" under its `backend`'),
)
_CHECK_THE_REST = "check --constraint and each --option; --dry-run shows what bsub is given"


class Lsf(Scheduler):
    """Renders bsub, bjobs and their kin, and parses what they print."""

    capabilities = Capabilities(
        title="LSF",
        id_label="LSF",
        header="lsf",
        refuses=frozenset({"qos", "shell", "dashboard"}),
        advisory=frozenset(),
        enforces_time=True,
        has_runner_queue=False,
        variables=rundir.Variables(
            rank=RANK,
            cpus=_CPUS,
            gpus=_GPUS,
            ticket="LSB_JOBID",
            element=ELEMENT,
            restarts=RESTARTS,
        ),
        tested_against="A stand-in: commands that print what IBM documents, and run the job",
    )

    def __init__(self, memory_per: MemoryPer = "host") -> None:
        self._memory_per = memory_per

    def plan(self, task: Task) -> Plan:
        launcher = ["bash", "-c", _SPREAD, "bundle"] if task.on_every_node else []
        script = job_script(task, (), launcher, list(_variables(task)))
        # The script is named and not sent, since bsub would obey a `#BSUB` in a user's text.
        # LSF keeps a job's output back until the end, so the job writes the log itself.
        log = shlex.quote(f"{task.folder}/{rundir.LOG}")
        command = f"exec {shlex.join(script_command(task))} >>{log} 2>&1"
        argv = (*_BRIEFLY, "bsub", *bsub_options(task, self._memory_per), command)
        return Plan(script, Command(argv, task.folder, _INHERITED))

    def submitted(self, reply: Reply) -> str:
        if ids := re.findall(r"^Job <([1-9]\d*)> is submitted to ", reply.output, re.MULTILINE):
            return str(ids[-1])
        said = reply.output.lower()
        if any(sign in said for sign in _SILENCES):
            message = f"LSF did not answer{quoted(reply.output)}"
            raise Unanswered(message, "its mbatchd is down or busy: try again later")
        hint = next((hint for sign, hint in _REJECTIONS if sign in said), _CHECK_THE_REST)
        raise HostError(f"LSF rejected the job{quoted(reply.output)}", hint)

    def ask_queue(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        def read(reply: Reply) -> Reports:
            records = parse.records_in(reply.output)
            if records is None:
                return None
            # LSF uses its ids again, for others' jobs.
            marks = tuple(marker_of(ticket.job, "") for ticket in tickets)
            return {
                parse.key_of(each["JOBID"], each.get("JOBINDEX")): parse.report_of(each)
                for each in records
                if each.get("JOB_DESCRIPTION", marks[0]).startswith(marks)
            }

        ids = map(_checked, tickets)
        return Question(_command("bjobs", "-a", "-json", "-o", parse.FIELDS, *ids), read)

    def ask_history(self, tickets: Sequence[SchedulerJobId]) -> Question[Reports]:
        command = _command("bhist", "-l", *map(_checked, tickets))
        return Question(command, lambda reply: parse.history_in(reply.output))

    def ask_marked(self, marker: str) -> Question[str | None]:
        def read(reply: Reply) -> str | None:
            records = parse.records_in(reply.output) or ()
            return min((each["JOBID"] for each in records), key=int, default=None)

        return Question(_command("bjobs", "-a", "-Jd", marker, "-json", "-o", "jobid"), read)

    def ask_limits(self) -> Question[Limits]:
        def read(reply: Reply) -> Limits:
            size = re.search(r"\bMAX_JOB_ARRAY_SIZE\s*=\s*([1-9]\d*)", reply.output)
            return Limits(int(size[1]) if size else 1000)  # LSF's default.

        return Question(_command("bparams", "-a"), read)

    def cancel(self, ticket: SchedulerJobId) -> Command:
        return _command("bash", "-c", _KILL, "bundle", _checked(ticket))


def _variables(task: Task) -> Iterator[str]:
    """Script lines for what the runner needs to know and LSF does not say."""
    asked, starts = task.resources, shlex.quote(f"{task.folder}/{_STARTS}")
    yield "trap : INT USR2"  # LSF's first signals, which the teardown must outlive.
    yield f"export {_GPUS}={asked.gpus or 0}"
    if not is_exclusive(asked):
        yield f"export {_CPUS}={asked.cpus or 1}"
    if task.elements > 1:
        yield f"export {ELEMENT}=$((LSB_JOBINDEX - 1))"
    # A requeued job keeps its id, and nothing counts its starts.
    count = f'{starts}/"$LSB_JOBID.$LSB_JOBINDEX"'
    yield f"mkdir -p {starts} && echo >>{count}"
    yield f"export {RESTARTS}=$(($(wc -l <{count}) - 1))"


def _command(*argv: str) -> Command:
    return Command((*_BRIEFLY, *argv), unset=_INHERITED)


def _checked(ticket: SchedulerJobId) -> str:
    """To bkill, 0 means all of the user's jobs."""
    if not re.fullmatch(r"[1-9][0-9]*", ticket.id):
        message = f"the record of job {ticket.job} holds {ticket.id!r}, which is no id of LSF's"
        raise HostError(message, "find the job with `bjobs`")
    return ticket.id


@frozen
class LsfSettings:
    memory_per: MemoryPer = "host"


class LsfBackend(Backend):
    scheduler_type = Lsf
    detected_by = "bsub"

    @property
    def scheduler(self) -> Lsf:
        return Lsf(self.read_settings(LsfSettings).memory_per)

    def check(self) -> None:
        self.read_settings(LsfSettings)
