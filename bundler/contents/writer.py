"""Writes a bundle: sorted members, and no clock, owner or host."""

from __future__ import annotations

import itertools
import os
import tarfile
import weakref
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import MANIFEST, Member
from bundler.config.folders import cache_folder
from bundler.contents.gzip_stream import GZIP_HEADER, GzipStream
from bundler.contents.listing import Chunks, Contents, Payload, listed_files
from bundler.contents.reader import BundleFile

SAMPLE = 1 << 15
# 1980, the earliest that a zip file can hold: some tools refuse to pack files that are older.
_TIME = 315532800


def write_bundle(contents: Contents, output: Path | None, most_mode: int = 0o600) -> BundleFile:
    """With no `output`, the file is temporary, and lasts as long as the BundleFile does."""
    path = output or cache_folder("building") / f"{os.urandom(8).hex()}.bundle.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    manifest = Payload.of(MANIFEST, contents.raw_manifest)
    with records.replacing(path) as file:
        os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & most_mode)
        stream = GzipStream(file)
        for member, chunks in itertools.chain(listed_files([manifest]), contents.files()):
            _write_member(stream, member, chunks)
        stream.write(bytes(2 * tarfile.BLOCKSIZE))
        stream.finish()
    bundle = BundleFile(
        contents.manifest, contents.raw_manifest, contents.provenance, path=path.absolute()
    )
    if output is None:
        weakref.finalize(bundle, _remove, bundle.path, os.getpid())
    return bundle


def refuse_to_replace(output: Path) -> None:
    """Only an empty file or a bundle may be replaced, and not a source file named by mistake."""
    if output.is_file() and not output.name.endswith(".bundle.tar.gz"):
        with open(output, "rb") as content:
            if content.read(len(GZIP_HEADER)) not in (b"", GZIP_HEADER):
                raise BundleError(f"{output} exists, and is no bundle", "write to another file")


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child that is exiting.
        path.unlink(missing_ok=True)


def _write_member(stream: GzipStream, member: Member, chunks: Chunks) -> None:
    header = tarfile.TarInfo(member.path)
    header.size, header.mtime = member.size, _TIME
    header.mode = 0o755 if member.executable else 0o644
    stream.write(header.tobuf(tarfile.PAX_FORMAT))
    is_sampled = False
    for chunk in chunks:
        # A pickle may open with a few bytes of names, which say nothing of the rest.
        if not is_sampled and len(chunk) >= min(member.size, SAMPLE):
            stream.adapt(member.size, chunk[-SAMPLE:])
            is_sampled = True
        stream.write(chunk)
    stream.write(bytes(-member.size % tarfile.BLOCKSIZE))
