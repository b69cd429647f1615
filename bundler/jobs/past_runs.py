"""An earlier job, point or task as a bundle: to ship it again, or to give it to someone."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import Manifest
from bundler.config.resources import as_flags
from bundler.contents.building import write_file
from bundler.contents.listing import Contents
from bundler.contents.reader import BundleFile
from bundler.contents.writer import write_bundle
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record, Work, earlier_runs
from bundler.jobs.stored_bundle import StoredContents
from bundler.project.variables import plain_name


def record_of_call(job: JobHandle) -> Record:
    """The record that a point, or a task of an array, would have had as a job by itself."""
    record, work, call = job.record, job.record.work, job.call
    if call is not None and record.resources.array:
        work = replace(work, whole_array=work.whole_array or record.resources.array)
        resources = replace(record.resources, array=str(record.indices[call]))
        return replace(record, work=work, resources=resources)
    if call is None or not work.homes:
        return record
    if not (work.point_commands and work.point_names) or work.has_injected:
        hint = f"`bundle ship --resume {job.name}` goes on with it, and `bundle retry` repeats it"
        raise BundleError(f"the point {job.name} runs only as a part of its sweep", hint)
    points = (replace(p, for_task=None) for p in work.after_points if p.for_task in (None, call))
    own = Work(command=tuple(shlex.split(work.point_commands[call])), after_points=tuple(points))
    return replace(record, entry=work.point_commands[call], work=own)


def bundle_to_repeat(job: JobHandle, is_called: bool = True) -> tuple[Record, Contents]:
    """For a ship of an earlier job's bundle. Unless `is_called`, something else runs in it."""
    record = record_of_call(job) if is_called else job.record
    stored = StoredContents.of(job.host, record)
    is_point = job.record.work.homes and not record.work.homes
    return record, stored.standalone() if is_point else stored.as_given().copied()


def write_bundle_of(job: JobHandle, output: Path | None) -> BundleFile:
    """With no `output`, the file is temporary."""
    contents = StoredContents.of(job.host, record_of_call(job)).standalone()
    return write_file(contents, None, output) if output else write_bundle(contents)


def lacking_in_bundle(job: JobHandle, manifest: Manifest, file: str) -> Iterator[str]:
    """What the job had that no bundle holds, for whoever is to run its file."""
    record = record_of_call(job)
    variables = {plain_name(name): text for name, text in record.resources.env.items()}
    asked = replace(record.resources, env=variables, on=None, name=None, account=None, cache=None)
    if flags := [word for words in as_flags(asked).values() for word in words]:
        yield f"to run it as the job ran: {shlex.join(['bundle', 'ship', file, *flags])}"
    earlier = earlier_runs(record, None)
    needs = [f"--data {each.path}" for each in manifest.data]
    needs += (
        f"the files of {run}" for run in filter(None, [earlier["resumes"], *earlier["inputs_from"]])
    )
    if job.host.sizes([f"{record.folder}/{rundir.STDIN}"]) not in ([None], [0]):
        needs.append("what was piped in")
    if needs:
        yield f"the job also had what no bundle holds: {', '.join(needs)}"
