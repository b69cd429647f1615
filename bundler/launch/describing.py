"""Resolves a request and its contents into a job: its work, variables, arguments and input."""

from __future__ import annotations

import functools
import os
import pickle
import select
import stat
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import Order
from bundle_runner.formats.manifest import Manifest
from bundler.config.resources import Resources
from bundler.contents.arguments import merged_pickles, spelled_out
from bundler.contents.listing import Contents
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record, Work
from bundler.jobs.poller import poller_for
from bundler.launch.left_out import list_left_out
from bundler.launch.planning import is_guarded
from bundler.launch.request import (
    Dependencies,
    JobDescription,
    Orders,
    Prerequisite,
    Request,
    RunInputs,
)
from bundler.launch.variables import variables_to_send
from bundler.project.inventory import Inventory
from bundler.scan.entries.command_line import refuse_secrets
from bundler.transfer.fetch import read_whole

MOST_BYTES = 100_000_000
SILENT_SECONDS = 5
_AS_A_FILE = "write it to a file in the project, and give the job a line such as -- 'CMD < FILE'"


def describe_job(request: Request, contents: Contents, inventory: Inventory) -> JobDescription:
    manifest, work = contents.manifest, _work(request, contents.manifest)
    # The command and the arguments may have been given after the build, which checks its own.
    variables = request.site.project.variables
    refuse_secrets(work.command or [""], variables)
    for name, value in request.overrides.items():
        refuse_secrets([repr(value)], variables, f"the argument {name!r}")
    asked = _asked(request, manifest)
    work, orders = _with_array(replace(work, script=_script_options(request)), request, asked)
    inputs = RunInputs(orders, guard_table=_guard_table(request, asked, contents, inventory))
    inputs = _with_input(_with_arguments(inputs, request, contents), request, manifest, work)
    environment = request.code_for_site.activated or request.code.environment
    # If stdout and stderr go to one terminal or file, the log keeps their order.
    is_shown_apart = request.terminal.shows_output and not os.path.sameopenfile(1, 2)
    after = _dependencies(request, contents, work)
    points = tuple(each for each in after if isinstance(each, rundir.AwaitedPoint))
    built_with = None if request.bundle and not work.homes else request.code.content
    return JobDescription(
        site=request.site,
        contents=contents,
        asked=asked,
        work=replace(work, has_overrides=inputs.overrides is not None, after_points=points),
        after=tuple(each for each in after if isinstance(each, Prerequisite)),
        hold=request.hold,
        inputs=inputs,
        pythons=(environment.base_python if environment else sys.executable,),
        runner_lacks=contents.runner_lacks(),
        is_attached=request.terminal.is_attached,
        splits_output=bool(is_shown_apart and work.command and work.is_single and manifest.runner),
        given=request.wanted,
        content=request.earlier.content if request.earlier else built_with,
        repeats=request.earlier.id if request.earlier else None,
    )


def _work(request: Request, manifest: Manifest) -> Work:
    """A job that is given nothing to do repeats the earlier job, or runs the bundle's entry."""
    work, earlier = request.work, request.earlier
    if earlier and not request.given.array:
        work = replace(work, whole_array=earlier.work.whole_array)
    if work.command or not work.is_single:
        return work
    if earlier and not (earlier.work.is_single or earlier.resources.array):
        hint = "start it as you did the first time; for a map, `bundle retry` repeats what failed"
        raise BundleError(f"job {earlier.id} is not one call or command", hint)
    return replace(work, command=(earlier and earlier.work.command) or manifest.entry.command)


def _script_options(request: Request) -> rundir.ScriptOptions | None:
    script = request.script
    if not (script and (request.header or script.uses_slurm)):
        return None
    options = request.header.options if request.header else rundir.ScriptOptions("slurm")
    if options.output or not script.uses_own_log:
        return options
    default = "slurm-%A_%a.out" if request.wanted.array else "slurm-%j.out"
    return replace(options, output=default, error=options.error or default)


def _with_array(work: Work, request: Request, asked: Resources) -> tuple[Work, Orders]:
    """An array is a map, with a call of the command for each index."""
    if not asked.array:
        return work, request.orders
    if not (work.is_single and work.command) or work.is_notebook:
        hint = "for a function, use .map or a sweep; a sweep's own script must ask for no array"
        raise BundleError("--array is for one command or script", hint)
    array, arguments = rundir.parse_array(asked.array), pickle.dumps({}, 5)
    orders = [
        Order(call, size=len(arguments)).line() + arguments for call in range(len(array.indices))
    ]
    work = replace(work, calls=rundir.Calls(len(orders)), throttle=array.throttle)
    return work, Orders(orders, may_repack=True)


def _asked(request: Request, manifest: Manifest) -> Resources:
    """The variables join those of --setenv, so that records, retries and the cache cover them."""
    if request.earlier:
        had = request.earlier.resources
        kept = Resources(env=had.env, secrets=had.secrets, guard=had.guard, array=had.array)
        return request.asked.over_earlier(replace(kept, metrics=had.metrics))
    return replace(request.asked, env=variables_to_send(manifest, request) | request.asked.env)


def _guard_table(
    request: Request, asked: Resources, contents: Contents, inventory: Inventory
) -> bytes:
    resources, work = request.site.cluster.complete(asked), request.work
    if work.hold_seconds or not (contents.manifest.runner and is_guarded(resources, work)):
        return b""
    if request.earlier and not request.code.content.exclude:
        # The earlier job's table is reused, so that files made here since do not stop this one.
        return _earlier_file(request.earlier, rundir.left_out_file(request.earlier.bundle))
    return list_left_out(contents, request, resources, inventory)


def _with_arguments(inputs: RunInputs, request: Request, contents: Contents) -> RunInputs:
    texts = {each.name: each.summary for each in contents.manifest.arguments}
    texts |= contents.provenance.arguments | spelled_out(request.overrides)
    earlier, overrides = request.earlier, request.overrides
    pickled = pickle.dumps(overrides, 5) if overrides else None
    if earlier and earlier.work.has_overrides and request.code.is_called:
        if not (pickled := _earlier_file(earlier, rundir.OVERRIDES)):
            raise HostError(f"the arguments of job {earlier.id} are gone", "ship its code afresh")
        if overrides:  # The earlier ones are not unpickled here, so the job merges the two.
            pickled = merged_pickles(pickled, pickle.dumps(overrides, 5))
    return replace(inputs, overrides=pickled, argument_texts=texts)


def _with_input(inputs: RunInputs, request: Request, manifest: Manifest, work: Work) -> RunInputs:
    data, is_withheld, earlier = None, False, request.earlier or request.resumed
    if request.terminal.passes_input and work.command and manifest.runner:
        own = manifest.entry.command
        is_entry = own and work.command[: len(own)] == own
        data, is_withheld = _take_input(manifest.reads_stdin or not is_entry)
    if earlier and request.code.is_called and not data:
        data = _earlier_file(earlier, rundir.STDIN) or data
    return replace(inputs, stdin=data, withholds_stdin=is_withheld and data is None)


def _earlier_file(earlier: Record, name: str) -> bytes:
    return read_whole(poller_for(earlier).host, f"{earlier.folder}/{name}")


@functools.cache  # A pipe can be read only once, and a launch may start again for another platform.
def _take_input(may_be_read: bool) -> tuple[bytes | None, bool]:
    """Returns this process's input, and whether it has one that the job does not get.

    A pipe that the job is not seen to read is left alone, as a `while read` loop needs.
    """
    try:
        mode = os.fstat(0).st_mode
    except OSError:  # Stdin is closed.
        return None, False
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return None, os.isatty(0)  # Nobody can type into the job.
    if not may_be_read:
        return None, True
    is_file = stat.S_ISREG(mode)
    data = os.pread(0, MOST_BYTES + 1, os.lseek(0, 0, os.SEEK_CUR)) if is_file else _read_pipe()
    if data is None:
        note = (
            f"nothing was piped in for {SILENT_SECONDS} s, so the job fails if it reads its input"
        )
        print(f"note: {note}", file=sys.stderr)
    elif len(data) > MOST_BYTES:
        raise BundleError("the input is over the limit of 100 MB", _AS_A_FILE)
    return data, data is None


def _read_pipe() -> bytes | None:
    """Returns None if nobody writes to the pipe."""
    data = bytearray()
    while len(data) <= MOST_BYTES:
        if not select.select([0], [], [], SILENT_SECONDS)[0]:
            if not data:
                return None
            message = f"the piped input stopped for {SILENT_SECONDS} s, and the pipe is still open"
            raise BundleError(message, _AS_A_FILE)
        if not (chunk := os.read(0, 1 << 20)):
            break
        data += chunk
    return bytes(data)


def read_dependencies(options: Mapping[str, object], cluster: str | None) -> Dependencies:
    if all(options.get(key) in (None, ()) for key in ("after", "after_any", "inputs_from")):
        return ()
    from bundler.launch import following

    return following.read_dependencies(options, cluster)


def _dependencies(request: Request, contents: Contents, work: Work) -> Dependencies:
    after, jobs, earlier = request.after, contents.provenance.input_jobs, request.earlier
    if not (jobs or earlier):
        return after
    from bundler.launch.following import inputs_of, runs_named

    if earlier and request.code.is_called and not any(each.gives_files for each in after):
        after += inputs_of(earlier)
    # A map starts even if a job among its arguments fails: only the calls that need it fail.
    # The scheduler waits for whole runs, so single calls matter only for their outcomes.
    handles = cast("list[JobHandle]", runs_named(jobs))
    calls = {(job.record.id, None if work.calls else job.call): job.record for job in handles}
    return (*after, *(Prerequisite(r, call, not work.calls) for (_, call), r in calls.items()))
