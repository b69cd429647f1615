"""Queues an ended run again in its own folder, from what is already on the host."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundler.backends.capacity import in_requested_partitions
from bundler.config.clusters import find_cluster
from bundler.config.files import locked
from bundler.config.project import Project
from bundler.config.resources import Resources, as_flags
from bundler.config.units import counted, show_time
from bundler.contents.code import Code
from bundler.contents.listing import Payload
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.poller import observe, poller_for
from bundler.jobs.site import Site
from bundler.jobs.status import Status
from bundler.jobs.stored_bundle import StoredContents
from bundler.jobs.survey import node_groups
from bundler.jobs.tracker import Tracker
from bundler.jobs.watching import poll
from bundler.launch.cache_keys import forget_if_changed
from bundler.launch.fitting import fit_to_site
from bundler.launch.planning import Round, check_offline
from bundler.launch.preparing import provide_venv
from bundler.launch.queueing import enqueue
from bundler.launch.request import (
    JobDescription,
    Prerequisite,
    Progress,
    Request,
    RunInputs,
)
from bundler.launch.staging import send_models_and_data, spec_files, tell_hold, uploads_to
from bundler.launch.variables import refuse_secret_settings
from bundler.transfer.send import Places, link_listing
from bundler.transport.base import Host
from bundler.transport.connect import with_reconnect

_LEAVING_SECONDS = 60
_CODE_AND_CONFIGS = (".py", ".sh", ".sbatch", ".slurm", ".ipynb", ".yaml", ".yml", ".toml")
_MARKS = (rundir.CANCELLED, rundir.DETACHED)
_OF_THE_LAST_ROUND = (
    *(rundir.OUTCOME, rundir.STARTED, rundir.INTERRUPTION, rundir.WAITING, rundir.EXCEPTION),
    rundir.CANCELLED_CALLS,
)


def retry(
    record: Record,
    call: int | None,
    resources: Resources,
    progress: Progress,
    is_attached: bool = False,
) -> Record:
    if call is not None:
        hint = f"retry {record.id}, which makes only the calls that have not succeeded"
        raise BundleError(f"{record.name_of(call)} is one call of many", hint)
    if resources.array:
        hint = f"leave it out; `bundle ship {record.id} --array {resources.array}` runs others"
        raise BundleError("a retry repeats the tasks that failed, and takes no --array", hint)
    poller = poller_for(record)
    host, tracker = poller.host, poller.track(job_records.recorded(record.id) or record)
    with_reconnect(lambda: poller.look([tracker]), progress.doing)
    if record.work.calls and len(tracker.entries) == record.work.calls.count:
        with suppress(TimeoutError):  # Every call has ended, so the tasks will end soon.
            next(_ for _ in poll(poller, [tracker], _LEAVING_SECONDS) if tracker.has_ended)
    record, tasks = tracker.record, _unfinished_tasks(tracker)
    stored = StoredContents.of(host, record)
    _refuse_if_cleaned(stored)
    _refuse_if_inputs_are_gone(stored, tasks)
    _refuse_if_in_use(host, record, tasks)
    mention_changed_code(stored, progress)
    job = replace(job_to_repeat(stored, resources), is_attached=is_attached)
    refuse_secret_settings(resources.env, job.site.project)
    check_offline(replace(job, after=()))  # Prerequisites are checked once their states are fresh.
    forget_if_changed(record.id, job)
    round = Round(record.id, max(stored.spec.round, record.round) + 1, tasks)
    fitted = fit_to_site(job, round, progress)
    shipment = replace(fitted.shipment, spec=_as_first_sent(fitted.shipment.spec, stored.spec))
    stale = [record.task_file(name, task) for task in tasks for name in _OF_THE_LAST_ROUND]
    with_reconnect(
        lambda: host.put(uploads_to(record.folder, spec_files(shipment))), progress.doing
    )
    tell_hold(fitted)
    with_reconnect(lambda: provide_venv(fitted.job, shipment, progress), progress.doing)
    send_models_and_data(fitted, progress)  # The host may have lost some since.
    with_reconnect(lambda: host.remove([*stale, *(f"{record.folder}/{mark}" for mark in _MARKS)]))
    origin = {name: getattr(record, name) for name in ("project", "project_name", "subfolder")}
    return enqueue(replace(fitted, record=replace(fitted.record, **origin)), progress)


def mention_changed_code(stored: StoredContents, progress: Progress, name: str = "") -> None:
    record, manifest = stored.record, stored.manifest
    top = Path(os.path.normpath(Path(record.project, *[".."] * len(Path(record.cwd).parts))))
    hashes = manifest.source_hashes
    is_cut = bool(record.content and record.content.slim)

    def has_changed(place: str) -> bool:
        file = top / place
        if is_cut or place.endswith(".ipynb"):  # What travelled is not the file as it was.
            return file.stat().st_mtime > record.submitted
        return Payload.of(place, file).member.sha256 != hashes[place]

    code = (s.place for s in manifest.sources if s.module or s.place.endswith(_CODE_AND_CONFIGS))
    if changed := [place for place in code if os.path.isfile(top / place) and has_changed(place)]:
        more = f" and {counted(len(changed) - 1, 'other file')} have" if changed[1:] else " has"
        progress.note(
            f"{os.path.relpath(top / changed[0])}{more} changed since job {record.id} was shipped, "
            f"and a retry runs the code as it was\n"
            f"  for today's code: bundle ship --resume {name or record.id}"
        )


def _refuse_if_inputs_are_gone(stored: StoredContents, tasks: list[int]) -> None:
    """A task that has begun has its own copies of them."""
    record = stored.record
    givers = (each.job for each in record.after if each.gives_files)
    gone = next((job for job in givers if not job_records.recorded(job.partition(".")[0])), None)
    if gone and None in stored.host.sizes([record.task_file(rundir.INPUTS, n) for n in tasks]):
        message = f"job {record.id} needs the files of job {gone}, which has been removed"
        raise BundleError(message, f"`bundle ship {record.id} --inputs-from JOB` takes another's")


def _refuse_if_in_use(host: Host, record: Record, tasks: list[int]) -> None:
    """The retry would wait on its node, for a later job that may follow a path into these files."""
    # A point's working folder is a link, so `..` leads to the point's own folder.
    pattern = f"{rundir.TASKS}/*/{rundir.WORK}/../{rundir.USED_BY}*"
    own = set(map(rundir.task_folder, tasks))
    for mark in host.matching(record.folder, pattern):
        task, name = posixpath.split(mark.path)
        later = job_records.recorded(rundir.user_named_by(name)) if task in own else None
        if later and not observe([later])[0].has_ended:
            message = f"job {later.id} is using the files of job {record.id}"
            raise BundleError(message, "wait for it, or cancel it first")


def _refuse_if_cleaned(stored: StoredContents) -> None:
    spec, record, code = stored.spec, stored.record, stored.manifest.code_files
    with suppress(HostError):  # Retention takes the folder, and leaves its files among the blobs.
        link_listing(code, stored.host, Places(spec.root, ""))
    needed = [spec.code, *spec.arguments, *filter(None, [spec.function])]
    if None in stored.host.touch([*needed, *(f"{spec.code}/{file.path}" for file in code)]):
        message = f"the bundle of job {record.id} has been cleaned from {record.address.name}"
        raise HostError(message, f"`bundle ship --resume {record.id}` goes on with today's code")


def _as_first_sent(new: rundir.RunSpec, old: rundir.RunSpec) -> rundir.RunSpec:
    """Returns the new spec, with the fields that only the first submission could fill."""
    sent = {name: getattr(old.packages, name) for name in ("pip", "uploaded", "private", "conda")}
    new = replace(new, packages=replace(new.packages, **sent), stdin=old.stdin)
    return replace(new, laptop_root=old.laptop_root, relocations=old.relocations)


def _unfinished_tasks(tracker: Tracker) -> list[int]:
    record, state = tracker.record, tracker.status.state
    if record.work.terminal or record.work.is_worker or record.work.hold_seconds:
        message = (
            f"job {record.id} served a shell, an Executor or a hold, and has nothing to repeat"
        )
        raise BundleError(message, "start a new one")
    if state in rundir.UNFINISHED:
        raise BundleError(f"job {record.id} is still {state}", "wait for it, or cancel it first")
    if state == "succeeded":
        raise BundleError(
            f"job {record.id} has succeeded", f"`bundle ship {record.id}` runs it anew"
        )
    return [
        task for task, status in sorted(tracker.verdicts.items()) if status.state != "succeeded"
    ]


def job_to_repeat(stored: StoredContents, resources: Resources) -> JobDescription:
    record, old = stored.record, stored.spec
    folder = Path(record.project)
    project = Project.around(folder if folder.is_dir() else None)
    cluster = replace(
        find_cluster(record.address.name, project),
        scheduler=record.scheduler,
        root=old.root,
        runs_root=posixpath.dirname(record.folder),
    )
    awaited = ((job_records.recorded(each.job.partition(".")[0]), each) for each in record.after)
    after = tuple(Prerequisite.of(each, other) for other, each in awaited if other)
    given = resources.over_earlier(replace(record.resources, rebuild_env=None, on=None))
    request = Request(Site(project, cluster, rented=record.address), Code(project), given)
    return JobDescription(
        site=request.site,
        contents=stored,
        asked=request.asked,
        work=record.work,
        after=after,
        hold=request.hold,
        inputs=RunInputs(argument_texts=record.arguments),
        pythons=old.packages.pythons,
        runner_lacks=stored.runner_lacks(),
        is_attached=old.is_attached,
        splits_output=old.splits_output,
        given=resources,
        content=record.content,
        repeats=record.repeats,
    )


def escalate(host: Host, record: Record, status: Status) -> tuple[Record, str] | None:
    """The new record, and what was done. Returns None if the ending stands."""
    if status.state == "succeeded":
        return None
    # While another command queues the job again, it can seem to have ended in any way.
    with locked(f"escalation-{record.id}"):
        latest = job_records.recorded(record.id) or record
        if latest.round > record.round:
            return latest, "another command has queued it again"
        if status.state not in ("timeout", "out_of_memory") or not record.retries:
            return None
        job = job_to_repeat(StoredContents.of(host, record), Resources())
        more = _doubled(job, status)
        if more is None:
            return None
        asked = replace(more, retries=record.retries - 1)
        again = retry(record, None, asked, _Quiet(), job.is_attached)
    what = "time" if status.state == "timeout" else "memory"
    flags = " ".join(word for words in as_flags(more).values() for word in words)
    return again, f"it ran out of {what}, and is queued again with {flags or 'the same'}"


def _doubled(job: JobDescription, status: Status) -> Resources | None:
    """Returns None if the job had the most memory. With the most time, it can still resume."""
    host, had = job.site.host, job.resources
    groups = in_requested_partitions(had, node_groups(host, job.cluster, had))
    if status.state == "out_of_memory":
        used = had.mem_mib or (status.usage and status.usage.mem_mib) or 0
        mib = min(2 * used, max((g.mem_mib for g in groups), default=2 * used))
        return Resources(mem=f"{mib}M") if mib > used else None
    if not had.seconds:
        return Resources()
    queue = job.backend().queue(host).for_job(had)
    wanted = 2 * had.seconds
    longest = max((g.seconds or wanted for g in groups), default=wanted)
    seconds = int(min(wanted, longest, queue.longest_time(had) or wanted))
    return Resources(time=show_time(max(seconds, had.seconds)))


class _Quiet(Progress):
    def warn(self, text: str) -> None:
        """The warnings were given when the job was first shipped."""

    def note(self, text: str) -> None:
        """An automatic retry gives no note about changed code."""
