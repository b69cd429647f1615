"""A job in place of a bundle's file: the host keeps all that it was built from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from bundle_runner.errors import BundleError, HostError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import CALL, RUNNER, Argument, Member
from bundler.contents.arguments import merged_pickles
from bundler.contents.listing import Contents, ListedFiles, Payload, Provenance
from bundler.contents.reader import parse_and_validate
from bundler.jobs.job_records import Record
from bundler.transfer.fetch import read_files, read_whole
from bundler.transfer.send import Places
from bundler.transport.base import Host


@dataclass(frozen=True, eq=False)
class StoredContents(Contents):
    """Contents that lie on the host of the job that they were sent for."""

    host: Host = field(kw_only=True)
    record: Record = field(kw_only=True)
    spec: rundir.RunSpec = field(kw_only=True)

    @classmethod
    def of(cls, host: Host, record: Record) -> StoredContents:
        data = read_whole(host, f"{record.folder}/{rundir.SPEC}")
        if not data:
            message = f"{record.folder} is no longer on {record.address.name}"
            raise HostError(message, "it may have been purged: ship the job again")
        spec = rundir.parse(rundir.RunSpec, data)
        raw = read_whole(host, f"{record.folder}/{spec.manifest}")
        provenance = Provenance(git=record.git, arguments=record.arguments)
        return cls(parse_and_validate(raw), raw, provenance, host=host, record=record, spec=spec)

    def files(self) -> ListedFiles:
        listing, places = self.manifest.files, Places(self.spec.root, "")
        wanted = [(places.blob(member.sha256), member.size) for member in listing]
        for member, pieces in zip(listing, read_files(self.host, wanted), strict=True):
            yield member, self._checked(member, (piece.data for piece in pieces))

    def as_given(self) -> StoredContents:
        """Returns the contents with the arguments or the command that the job really had."""
        record, manifest, entry = self.record, self.manifest, self.manifest.entry
        if record.work.command not in ((), entry.command):
            entry = replace(entry, name=record.entry, command=record.work.command)
        elif not record.work.has_overrides:
            return self
        given = tuple(Argument(*each) for each in record.arguments.items()) or manifest.arguments
        return replace(self, manifest=replace(manifest, entry=entry, arguments=given))

    def standalone(self) -> Contents:
        """A copy that runs by itself what the job ran, as a bundle's file does."""
        record, given, copy = self.record, self.as_given(), self.copied()
        own = self.manifest.entry.command
        is_entry = record.work.command[:1] == own[:1] and (
            record.work.is_single or record.resources.array
        )
        if not is_entry:
            hint = "build its function, script or sweep's file instead"
            raise BundleError(f"job {record.id} is not one call or command", hint)
        if given is self:
            return copy
        payloads = {payload.member.path: payload for payload in copy.payloads}
        if record.work.has_overrides:
            stored = b"".join(payloads[CALL].chunks())
            overrides = read_whole(self.host, f"{record.folder}/{rundir.OVERRIDES}")
            payloads[CALL] = Payload.of(CALL, merged_pickles(stored, overrides))
        files = tuple(payload.member for payload in payloads.values())
        manifest, raw = replace(given.manifest, files=files).sealed()
        return Contents(manifest, raw, self.provenance, tuple(payloads.values()))

    def _runner(self) -> bytes:
        return read_whole(self.host, f"{self.spec.code}/{RUNNER}")

    def _checked(self, member: Member, chunks: Iterable[bytes]) -> Iterator[bytes]:
        digest, record = hashlib.sha256(), self.record
        for chunk in chunks:
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != member.sha256:
            raise HostError(
                f"{record.address.name} no longer has {member.path} of job {record.id}",
                "it was cleaned up or purged: ship the code afresh, from its commit",
            )
