"""Looks after all of this process's jobs on one cluster.

Run directories are read as often as anyone asks. The scheduler is asked about every job at once,
and ever more rarely.
"""

from __future__ import annotations

import os
import platform
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats import records, rundir
from bundle_runner.formats.rundir import Failure
from bundle_runner.system.lease import is_dead
from bundler.backends.base import Credentials
from bundler.backends.queue import NO_ACCOUNTING
from bundler.backends.registry import backend_named, connect
from bundler.backends.scheduler import Report, SchedulerJobId, marker_of
from bundler.config.files import read_variables
from bundler.jobs import job_records
from bundler.jobs.job_records import Record
from bundler.jobs.status import GONE, SILENT, Status
from bundler.jobs.tracker import Tracker
from bundler.jobs.unexplained import explain, is_deleted, refresh_folders
from bundler.transport.base import DeadlineLock, DiskFull, Host, Upload, seconds_left

SHORTEST_PAUSE = 2.0
LONGEST_PAUSE = 60.0
_NEW_JOB_PAUSE = 10.0
# How long a shared file system may take to show an outcome that a compute node has written.
_SETTLE_SECONDS = 5
_LEAVING_SECONDS = 30
_SUBMITTING_SECONDS = 3600
_LONGEST_READING_PAUSE = 30.0
_NEVER_QUEUED = Status(
    "failed",
    failure=Failure(
        "environment",
        "it was never queued: its submission was cut off",
        hint="`bundle retry` queues it",
    ),
)

_POLLERS: weakref.WeakValueDictionary[tuple[int, str], Poller] = weakref.WeakValueDictionary()
_LOCK = threading.Lock()


def poller_for(record: Record) -> Poller:
    folder = Path(record.project if os.path.isdir(record.project) else ".")  # It may be absent.
    with _LOCK:
        # The project's root, where `.env` usually lies, is as far up as `cwd` is deep.
        variables = read_variables(folder, *folder.parents[: len(Path(record.cwd).parts)])
        host = connect(record.address, Credentials(variables, record.host_python))
        key = (id(host), record.scheduler)
        poller = _POLLERS[key] = _POLLERS.get(key) or Poller(host, record)
    return poller


def observe(records: Sequence[Record]) -> list[Status]:
    """For jobs of one cluster, with one question to its scheduler however many they are."""
    if not records:
        return []
    poller = poller_for(records[0])
    trackers = [poller.track(record) for record in records]
    poller.look(trackers)
    return [tracker.status for tracker in trackers]


class Poller:
    """Keeps the trackers of one cluster up to date."""

    def __init__(self, host: Host, record: Record) -> None:
        self.host = host
        self.backend = backend_named(record.scheduler, record.address)
        self.scheduler = self.backend.scheduler
        self.queue = self.backend.queue(host)
        self.lock = DeadlineLock()
        self._trackers: weakref.WeakValueDictionary[str, Tracker] = weakref.WeakValueDictionary()
        self._asked_at = self._next_question = float("-inf")
        self._quiet_since = time.monotonic()

    def track(self, record: Record, is_fresh: bool = False) -> Tracker:
        """`is_fresh` says that it was queued just now, so that there is nothing to ask yet."""
        with self.lock:
            tracker = self._trackers.get(record.id)
            if tracker and tracker.record.round >= record.round:
                return tracker
            if tracker:
                tracker.restart(record)
            tracker = self._trackers[record.id] = tracker or Tracker(record)
            self._track_awaited(tracker)
            soon = max(self._asked_at + _NEW_JOB_PAUSE, time.monotonic() + SHORTEST_PAUSE)
            if not is_fresh:
                self._next_question = min(self._next_question, self._asked_at + SHORTEST_PAUSE)
            elif self._next_question > soon or len(self._trackers) == 1:
                self._next_question = soon
            return tracker

    def _track_awaited(self, tracker: Tracker) -> None:
        """Tracks the jobs that this one waits for, and theirs, since any may never start."""
        unlinked = [tracker]
        for waiting in unlinked:
            waiting.awaited = []
            for job in (
                each.job.partition(".")[0] for each in waiting.record.after if each.tickets
            ):
                other = self._trackers.get(job)
                if other is None and (record := job_records.recorded(job)) and not record.ended:
                    unlinked.append(other := self._trackers.setdefault(job, Tracker(record)))
                waiting.awaited += [other] if other else []

    def hurry(self) -> None:
        """Asks the scheduler sooner, after a change that only it can explain."""
        self._quiet_since = time.monotonic()
        self._next_question = min(self._next_question, self._asked_at + SHORTEST_PAUSE / 2)

    def least_pause(self, waited: float) -> float:
        """The shortest pause between two polls, given all the jobs that are followed there."""
        with self.lock:
            going = [tracker for tracker in self._trackers.values() if not tracker.has_ended]
            tasks = sum(max(len(t.begun - t.verdicts.keys()), 1) for t in going)
        return reading_pause(tasks, waited)

    def look(self, trackers: Sequence[Tracker]) -> None:
        with self.lock:
            self._read([tracker for tracker in trackers if not _is_settled(tracker)])
            if time.monotonic() >= self._next_question and not all(t.has_ended for t in trackers):
                self._ask_about([t for t in self._trackers.values() if not t.has_ended])
            for tracker in trackers:
                self._await_last_exit(tracker)
                if tracker.has_ended and not tracker.is_wound_up:
                    self._clean_up(tracker)

    def _await_last_exit(self, tracker: Tracker) -> None:
        """A caller with a map's last result may not poll again, so release its machine now."""
        calls, deadline = tracker.record.work.calls, time.monotonic() + _LEAVING_SECONDS
        if self.scheduler.capabilities.is_rented and calls and len(tracker.entries) == calls.count:
            while not tracker.has_ended and time.monotonic() < deadline:
                time.sleep(0.1)
                self._read([tracker])

    def _read(self, trackers: Sequence[Tracker]) -> None:
        for tracker in trackers:
            if len(tracker.begun) < tracker.record.tasks:
                found = self.host.matching(f"{tracker.record.folder}/{rundir.TASKS}", "[0-9]*")
                tracker.begun.update(int(task.path) for task in found if task.path.isdecimal())
        while trackers:
            needed_before = list(map(_needs_scheduler, trackers))
            data = iter(self.host.read([span for tracker in trackers for span in tracker.spans()]))
            for tracker, was in zip(trackers, needed_before, strict=True):
                cards = len(tracker.cards)
                tracker.absorb(data)
                if len(tracker.cards) > cards:
                    from bundler.jobs.gpu_cards import remember

                    remember(tracker.record.address, tracker.cards, tracker.record.submitted)
                if _needs_scheduler(tracker) and not was:
                    self.hurry()
            trackers = [tracker for tracker in trackers if tracker.has_more]

    def _ask_about(self, trackers: Sequence[Tracker]) -> None:
        for tracker in trackers:
            self._recover_ids(tracker)
        places = [
            (t, n, *place)
            for t in trackers
            for n, place in t.places().items()
            if n not in t.verdicts
        ]
        answers = self._ask(places)
        self._asked_at = time.monotonic()
        pause = min(max((self._asked_at - self._quiet_since) / 2, SHORTEST_PAUSE), LONGEST_PAUSE)
        self._next_question = self._asked_at + pause
        for tracker, task, ticket, key in places:
            report = SILENT if answers is None else answers.get(key) or answers.get(ticket) or GONE
            is_unseen = report.state == "running" and not tracker.traces_of(task).started
            if is_unseen and task == 0 and is_deleted(self.host, tracker.record):
                report = Report("unknown", "it runs, but its run directory has been deleted")
            tracker.hear(task, report)
        for tracker in sorted(trackers, key=lambda each: each.record.submitted):
            tracker.judge_chances()
        if any(count == 1 for tracker in trackers for count in tracker.stuck.values()):
            self._next_question = self._asked_at + SHORTEST_PAUSE
        self._settle([(t, n) for t, n, *_ in places if _has_left(t.reports[n])])

    def _settle(self, ending: list[tuple[Tracker, int]]) -> None:
        """Decides the final state of tasks that have left the scheduler's queue."""
        deadline = time.monotonic() + min(_SETTLE_SECONDS, seconds_left() / 2)
        while ending:  # A job may have ended between the two looks.
            self._read(list({tracker: None for tracker, _ in ending}))
            ending = [(t, n) for t, n in ending if n not in t.verdicts]
            is_due = any(t.reports.get(n, GONE).state == "succeeded" for t, n in ending)
            if not is_due or time.monotonic() > deadline:
                break
            time.sleep(0.2)
        for tracker in {tracker: None for tracker, _ in ending}:
            tasks = [task for other, task in ending if other is tracker]
            doubted = tracker.record.doubted
            is_rented = self.scheduler.capabilities.is_rented
            fault = None if is_rented else refresh_folders(self.host, tracker, tasks)
            self._read([tracker])
            for task in (task for task in tasks if task not in tracker.verdicts):
                if status := explain(self.host, self.scheduler, tracker, task, fault):
                    tracker.verdicts[task] = self._unmet(tracker, task) or status
            saved = tracker.record.doubted != doubted and job_records.recorded(tracker.record.id)
            if saved and saved.round == tracker.record.round:
                job_records.save_if_possible(replace(saved, doubted=tracker.record.doubted))

    def _ask(self, places: Sequence[tuple[Tracker, int, str, str]]) -> dict[str, Report] | None:
        tickets = {
            SchedulerJobId(ticket, tracker.record.ticket_owner): None
            for tracker, _, ticket, _ in places
        }
        if not tickets:
            return {}
        answers = self.queue.reports(list(tickets))
        if answers is None:
            return None
        forgotten = {
            SchedulerJobId(ticket, tracker.record.ticket_owner): None
            for tracker, _, ticket, key in places
            if key not in answers and ticket not in answers
        }
        if forgotten:
            return (self.queue.history(list(forgotten)) or {}) | answers
        return answers

    def _recover_ids(self, tracker: Tracker) -> None:
        record = job_records.recorded(tracker.record.id) if tracker.record.submitter else None
        if record is None or record.round != tracker.record.round:
            record = tracker.record
        # A submitter on this machine can be checked, and may be waiting for room in the queue.
        is_here = (record.submitter or "").startswith(f"{platform.node()} ")
        is_old = not is_here and time.time() - record.submitted > _SUBMITTING_SECONDS
        has_gone = record.submitter and (is_dead(record.submitter) or is_old)
        submissions = []
        for each in record.submissions:
            receipt = record.receipt(each)
            if record.submitter and not each.ticket and (has_gone or self.host.sizes([receipt])[0]):
                marker = marker_of(record.id, each.name)
                each = replace(each, ticket=self.backend.recover(self.host, receipt, marker))
            submissions.append(each)
            if not (each.ticket or each.array.of_ray_workers):
                for task in each.array.members:
                    if has_gone or not record.submitter:
                        tracker.verdicts.setdefault(task, _NEVER_QUEUED)
                    tracker.reports[task] = Report("unknown", "it is being submitted")
        is_done = has_gone or all(each.ticket for each in submissions)
        submitter = None if is_done else record.submitter
        tracker.record = replace(record, submissions=tuple(submissions), submitter=submitter)
        if is_done and record.submitter:
            job_records.save_if_possible(tracker.record)

    def _unmet(self, waiting: Tracker, task: int) -> Status | None:
        """Returns the status of a task that never started because a prerequisite failed."""
        record, traces = waiting.record, waiting.traces_of(task)
        if traces.started or traces.was_cancelled:
            return None
        for awaited in record.after:
            if awaited.must_succeed and (
                other := job_records.recorded(awaited.job.partition(".")[0])
            ):
                tracker = self.track(other)
                self._read([tracker])
                if not tracker.has_ended:
                    self._ask_about([tracker])
                status = (
                    tracker.status if awaited.call is None else tracker.call_status(awaited.call)
                )
                if status.has_ended and status.state != "succeeded":
                    return Status("cancelled", failure=rundir.failure_of(awaited, status.state))
                if waiting.reports.get(task, GONE).state == "cancelled" and self._was_killed(
                    tracker
                ):
                    message = (
                        f"it waited for job {awaited.job}, which succeeded and then was killed"
                    )
                    hint = f"the scheduler took that for a failure: `bundle retry {record.id}`"
                    return Status("cancelled", failure=Failure("dependency", message, hint=hint))
        return None

    def _was_killed(self, tracker: Tracker) -> bool:
        """Whether the scheduler saw a job fail, whose outcome says that it succeeded."""
        if tracker.status.state != "succeeded":
            return False
        answers = self._ask([(tracker, n, *place) for n, place in tracker.places().items()]) or {}
        return any(each.state not in ("succeeded", *rundir.UNFINISHED) for each in answers.values())

    def _clean_up(self, tracker: Tracker) -> None:
        record, state = tracker.record, tracker.status.state
        latest = job_records.recorded(record.id)
        if not record.ended and not (latest and latest.round > record.round):
            # The runner removes a job's secrets, unless it never ran or was killed.
            if record.tasks > 1 or not tracker.traces_of(0).outcome:
                self.host.remove([f"{record.folder}/{rundir.SECRETS}"])
            for each in record.submissions:
                if each.ticket and each.array.of_ray_workers:  # Some may still be waiting.
                    self.queue.cancel(SchedulerJobId(each.ticket, record.id))
            self._save_failures(tracker)
            self.backend.release(self.host, record.id, record.folder)
            if state != "lost" and latest:  # A lost job's outcome may yet turn up.
                tracker.record = replace(record, ended=state)
                job_records.save_if_possible(tracker.record)
        tracker.is_wound_up = True

    def _save_failures(self, tracker: Tracker) -> None:
        """A failure that only the scheduler knew of must outlast its memory."""
        uploads = [
            Upload.of(
                tracker.record.task_file(rundir.OUTCOME, task),
                records.encode(rundir.Outcome(report.state, report.failure)),
            )
            for task, report in tracker.reports.items()
            if report.failure and report.failure == tracker.verdicts[task].failure
        ]
        with suppress(DiskFull):
            if uploads:
                self.host.put(uploads)


def reading_pause(tasks: int, waited: float) -> float:
    """After a minute, the login node reads about one task a second."""
    return min(tasks * min(waited / 60, 1), waited / 10, _LONGEST_READING_PAUSE)


def _has_left(report: Report) -> bool:
    return report.state not in rundir.UNFINISHED or report == NO_ACCOUNTING


def _is_settled(tracker: Tracker) -> bool:
    return tracker.has_ended and all(v.state != "lost" for v in tracker.verdicts.values())


def _needs_scheduler(tracker: Tracker) -> bool:
    stopped = (n for n, traces in tracker.traces.items() if traces.outcome or traces.interruption)
    return tracker.was_cancelled or any(task not in tracker.verdicts for task in stopped)
