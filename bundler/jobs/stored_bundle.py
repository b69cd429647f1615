"""A job in place of a bundle's file: the host keeps all that it was built from."""

from __future__ import annotations

import hashlib
import tempfile
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import Argument, Manifest, Member
from bundler.archive.builder import temporary, temporary_path
from bundler.archive.reader import BundleFile, parse_and_validate
from bundler.archive.writer import Payload, write_bundle
from bundler.config.resources import Resources
from bundler.jobs.handle import JobHandle
from bundler.jobs.request import Input, Overrides, Places, Request
from bundler.jobs.submitting.retrying import read_raw_run
from bundler.jobs.tracking.watching import read_file, read_files
from bundler.jobs.work import OneCall, RunCommand
from bundler.transport.base import Span


def described_bundle(job: JobHandle) -> BundleFile:
    """With no file behind it."""
    _, raw = read_raw_run(job.host, job.record)
    return BundleFile(Path(job.id), _as_given(parse_and_validate(raw), job), raw)


def fetched_bundle(job: JobHandle) -> BundleFile:
    """Byte for byte as it was shipped, in a temporary file."""
    record, (spec, raw) = job.record, read_raw_run(job.host, job.record)
    manifest, places, path = parse_and_validate(raw), Places(spec.root, ""), temporary_path()
    wanted = [(places.blob(file.sha256), file.size) for file in manifest.files]
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        payloads: list[Payload] = []
        for member, chunks in zip(manifest.files, read_files(job.host, wanted), strict=True):
            digest, copy = hashlib.sha256(), Path(folder, str(len(payloads)))
            with open(copy, "wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
            if digest.hexdigest() != member.sha256:
                raise _gone(member, job)
            payloads.append(Payload(member, copy))
        write_bundle(path, raw, payloads, 0o600)
    given = _as_given(manifest, job)
    return temporary(BundleFile(path, given, raw, git=record.git, arguments=record.arguments))


def repeating(job: JobHandle, request: Request) -> Request:
    """Adds to the request the job's variables and input, and its arguments or its command."""
    record, work = job.record, job.record.work.typed()
    table = Span(f"{record.folder}/{rundir.left_out_file(record.bundle)}")
    asked = record.resources
    repeated = Resources(env=asked.env, secrets=asked.secrets, guard=asked.guard)
    request = replace(
        request,
        resources=request.resources.over_earlier(repeated),
        has_its_variables=True,
        # The job's own table is reused, so that files made here since do not stop it.
        left_out=None if request.excluded else b"".join(read_file(job.host, table)),
    )
    if request.work != OneCall():  # A shell or another command, among its files.
        return request
    if not isinstance(work, (OneCall, RunCommand)):
        hint = "start it as you did the first time; for a map, `bundle retry` repeats what failed"
        raise BundleError(f"job {record.id} is not one call or command", hint)
    if stdin := b"".join(read_file(job.host, Span(f"{record.folder}/{rundir.STDIN}"))):
        request = replace(request, input=Input(stdin))
    if not record.work.has_overrides:
        return replace(request, work=work)
    pickled = b"".join(read_file(job.host, Span(f"{record.folder}/{rundir.OVERRIDES}")))
    if not pickled:
        raise HostError(f"the arguments of job {record.id} are gone", "ship its code afresh")
    return replace(request, work=work, earlier_overrides=Overrides(pickled, record.arguments))


def _as_given(manifest: Manifest, job: JobHandle) -> Manifest:
    """With the arguments or the command that the job had in place of the bundle's own."""
    record, entry = job.record, manifest.entry
    if record.work.command not in ((), entry.command):
        entry = replace(entry, name=record.entry, command=record.work.command)
    elif not record.work.has_overrides:
        return manifest
    arguments = tuple(Argument(*each) for each in record.arguments.items()) or manifest.arguments
    return replace(manifest, entry=entry, arguments=arguments)


def _gone(member: Member, job: JobHandle) -> HostError:
    message = f"{job.record.address.name} no longer has {member.path} of job {job.id}"
    return HostError(message, "it was cleaned up or purged: ship the code afresh, from its commit")
