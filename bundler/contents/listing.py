"""A bundle's contents: its manifest, which lists each file by hash, and where the bytes are."""

from __future__ import annotations

import hashlib
import itertools
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bundle_runner.errors import BundleError, is_disk_full
from bundle_runner.formats.manifest import RUNNER, Manifest, Member
from bundle_runner.frozen import frozen
from bundler.serialize import Origin

Chunks = Iterable[bytes | memoryview]
ListedFiles = Iterable[tuple[Member, Chunks]]

CHUNK = 1 << 20


@contextmanager
def reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        is_full = is_disk_full(error)
        hint = (
            "this machine's disk is full: free some space" if is_full else "check its permissions"
        )
        raise BundleError(f"the bundle could not be built: {where}{error.strerror}", hint) from None


@frozen
class Payload:
    """One file of a listing, in memory or on disk."""

    member: Member
    content: bytes | Path | list[memoryview]
    modified: int | None = None  # The file's time when it was hashed, which shows a later edit.
    original: Path | None = None  # The project's file that it is a copy of.

    @classmethod
    def of(
        cls, path: str, content: bytes | Path | list[memoryview], executable: bool = False
    ) -> Payload:
        modified = content.stat().st_mtime_ns if isinstance(content, Path) else None
        digest, size = hashlib.sha256(), 0
        for chunk in _chunks_of(content):
            digest.update(chunk)
            size += len(chunk)
        return cls(Member(path, digest.hexdigest(), size, executable), content, modified)

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Raises if a file on disk is no longer what was hashed."""
        if not isinstance(self.content, Path):
            yield from _chunks_of(self.content)
            return
        path, member, modified = self.content, self.member, self.modified
        changed = BundleError(f"{path} has changed since the bundle was built", "try again")
        try:
            if path.stat().st_mtime_ns != modified:  # The file may only have been touched.
                now = Payload.of(member.path, path, member.executable)
                modified = now.modified if now.member == member else None
            for chunk in itertools.chain(_chunks_of(path), [b""]):
                if path.stat().st_mtime_ns != modified:
                    raise changed
                yield chunk
        except FileNotFoundError:
            raise changed from None


@frozen
class GitState:
    """The commit that a job came from. It stays out of the bundle, which is reproducible."""

    commit: str
    is_dirty: bool  # A tracked file differs from the commit, or bundled code is not in it.
    remote_url: str = ""  # It is looked up only for a job with W&B, which records it.


@frozen
class Provenance:
    """What a job needs to know of the build, and a bundle's file does not keep."""

    origin: Origin | None = None
    input_jobs: tuple[object, ...] = ()  # The Jobs among the arguments.
    import_path: tuple[Path, ...] = ()  # The `sys.path` of the project's environment.
    data_files: dict[Path, str] = field(default_factory=dict)  # With the hash of each.
    used_data: frozenset[Path] = frozenset()  # Those of them that the code or the command names.
    listings: dict[Path, frozenset[Path]] = field(default_factory=dict)  # As the scan has them.
    git: GitState | None = None
    arguments: dict[str, str] = field(
        default_factory=dict
    )  # As text. The manifest cuts them short.


@dataclass(frozen=True, eq=False)
class Contents:
    """All that a bundle holds, whether or not it has been written as a tarball."""

    manifest: Manifest
    raw_manifest: bytes
    provenance: Provenance = field(default_factory=Provenance)
    payloads: tuple[Payload, ...] = ()  # In the manifest's order.

    @property
    def id(self) -> str:
        return self.manifest.id

    def files(self) -> ListedFiles:
        """Each file with its bytes, which must be read before the next file is asked for."""
        return listed_files(self.payloads)

    def checked_files(self) -> Iterator[tuple[Member, Iterator[bytes]]]:
        """As `files`. Contents that anyone may have written also check each hash."""
        return ((member, map(bytes, chunks)) for member, chunks in self.files())

    def verify(self) -> None:
        """Raises if the files are not those that the manifest lists."""
        for _ in self.checked_files():
            pass

    @reporting_disk_errors()
    def copied(self) -> Contents:
        """With every file read now, into a temporary file, so that no later change affects it."""
        import tempfile  # These imports are late, so that `inspect` starts sooner.

        from bundler.config.files import cache_folder

        with tempfile.TemporaryFile(dir=cache_folder("building")) as file:
            places = {}
            for member, chunks in self.files():
                places[member] = slice(file.tell(), file.tell() + member.size)
                file.writelines(chunks)
            file.flush()
            copy = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        payloads = tuple(Payload(member, [copy[place]]) for member, place in places.items())
        return Contents(self.manifest, self.raw_manifest, self.provenance, payloads)

    def runner_lacks(self) -> frozenset[str]:
        """The features that an old bundle's runner does not have."""
        if self.manifest.runner:
            return frozenset()
        from bundler.archive.reader import lacking_features

        return lacking_features(self._runner())

    def _runner(self) -> bytes:
        return next(b"".join(chunks) for member, chunks in self.files() if member.path == RUNNER)


def listed_files(payloads: Iterable[Payload]) -> ListedFiles:
    return ((payload.member, payload.chunks()) for payload in payloads)


def _chunks_of(content: bytes | Path | list[memoryview]) -> Iterator[bytes | memoryview]:
    if isinstance(content, Path):
        with open(content, "rb", 0) as file:
            yield from iter(lambda: file.read(CHUNK), b"")
        return
    for piece in [memoryview(content)] if isinstance(content, bytes) else content:
        yield from (piece[start : start + CHUNK] for start in range(0, len(piece), CHUNK))
