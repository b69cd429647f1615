"""`--cache`: finds an earlier job that was given exactly the same, and has not failed."""

from __future__ import annotations

from collections.abc import Iterator

from bundle_runner.formats import rundir
from bundler.config.units import describe_notice
from bundler.jobs import job_records
from bundler.jobs.handle import JobHandle
from bundler.jobs.outputs import list_outputs
from bundler.launch.cache_keys import CacheKey, stored_keys
from bundler.launch.request import JobDescription, Progress
from bundler.launch.staging import KnownCall, KnownCalls


def look_up(
    job: JobDescription, key: CacheKey, progress: Progress
) -> tuple[JobHandle | None, KnownCalls]:
    """As `_find`, and tells the user what is reused."""
    for notice in (each for each in job.manifest.notes if each.code == "host-path"):
        if not any(each.path in notice.message for each in job.manifest.host_inputs):
            progress.warn(f"--cache cannot see a change there: {describe_notice(notice)}")
    earlier, known = (None, {}) if job.asked.rebuild_env else _find(key)
    if earlier:
        how = "gives its result" if earlier.known().has_ended else "is still going"
        progress.cached(f"nothing has changed since job {earlier.id}, which {how}")
        job_records.note_cache_hit(earlier.record, job.site.project.root)
        earlier.is_from_cache, earlier.origin = True, job.contents.provenance.origin
        earlier.pulls = bool(job.resources.pull)
    elif known:
        progress.cached(f"{len(known):,} of {len(key.calls):,} calls have been made before")
    return earlier, known


def _find(key: CacheKey) -> tuple[JobHandle | None, dict[int, KnownCall]]:
    """Returns an earlier job with this key, even if unfinished, or else the finished calls."""
    known: dict[int, KnownCall] = {}
    for job, its_key in _earlier_jobs(key):
        calls = its_key.calls
        missing = {call for number, call in enumerate(key.calls) if number not in known}
        if calls != key.calls and missing.isdisjoint(calls):
            continue
        status = job.look()
        has_failed_call = any(e.state != "succeeded" for e in job.tracker.entries.values())
        is_going = not (status.has_ended or job.tracker.was_cancelled or has_failed_call)
        # The user may have corrected a limit with which that job would never start, or finish.
        is_going &= its_key.limits == key.limits
        if calls == key.calls and (is_going or status.state == "succeeded") and _has_all_files(job):
            return job, {}
        successes = _successes(job, calls)
        known |= {n: successes[c] for n, c in enumerate(key.calls) if c in successes}
    return None, known


def _earlier_jobs(key: CacheKey) -> Iterator[tuple[JobHandle, CacheKey]]:
    for file, earlier in stored_keys(f"{key.shared}/*"):
        if record := job_records.recorded(file.stem):
            yield JobHandle(record), earlier
        else:
            file.unlink(missing_ok=True)


def _has_all_files(job: JobHandle) -> bool:
    """A scratch purge may have taken a result, and left the outcome."""
    record, tracker = job.record, job.tracker
    paths = [
        record.task_file(entry.file, tracker.task_of(call))
        for call, entry in tracker.entries.items()
        if entry.file
    ]
    if tracker.has_ended and not record.work.calls:
        paths += [
            record.task_file(name) for name in (rundir.RESULT, rundir.RESULT_VIEW, rundir.WORK)
        ]
    return (not paths or None not in job.host.sizes(paths)) and _has_all_outputs(job)


def _has_all_outputs(job: JobHandle) -> bool:
    outcomes = {task: job.tracker.traces_of(task).outcome for task in job.tracker.verdicts}
    return all(
        sum(not each.file.is_hidden for each in list_outputs(job.host, job.tracker, [task]))
        >= outcome.outputs
        for task, outcome in outcomes.items()
        if outcome and outcome.outputs
    )


def _successes(job: JobHandle, calls: tuple[str, ...]) -> dict[str, KnownCall]:
    return {
        calls[call]: KnownCall(entry, job.record.task_file("", job.tracker.task_of(call))[:-1])
        for call, entry in (job.tracker.entries.items() if calls and _has_all_files(job) else ())
        if entry.state == "succeeded"
    }
