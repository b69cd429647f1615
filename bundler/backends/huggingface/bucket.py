"""A private bucket as a store. It answers to the paths that its files have in a job's container."""

from __future__ import annotations

import fnmatch
import functools
import hashlib
import itertools
import os
import re
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from bundle_runner.errors import BundleError, HostError
from bundler.backends.huggingface.hub import Hub, Refused
from bundler.backends.huggingface.scheduler import ROOT
from bundler.transport.base import FileInfo, Span, Upload

if TYPE_CHECKING:
    from huggingface_hub import BucketFile

_REMEMBERED_BYTES = 4096
_REPEAT_SECONDS = 0.5
_USED = ".bundle-used"  # A ship writes this file whenever it reuses a stored one.
_REMOVED = f"{ROOT}/.bundle-removed"
_HOUR = 3600 * 10**9


class Bucket:
    def __init__(self, hub: Hub, name: str) -> None:
        self.hub, self._name = hub, name
        self._is_private = False
        self._due: dict[tuple[Span, ...], float] = {}
        # The small marks of a run are read at every look, and seldom change.
        self._remembered = functools.lru_cache(4096)(self._download)

    @property
    def id(self) -> str:
        return f"{self.hub.namespace}/{self._name}"

    def resolve(self, paths: Sequence[str]) -> list[str]:
        return [re.sub(r"^~/\.bundle(?=/|$)", ROOT, path) for path in paths]

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        files = self._look_up(paths)
        return [
            files[path].size if path in files else 0 if self._under(path, most=1) else None
            for path in paths
        ]

    def put(self, uploads: Iterable[Upload]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            added = []
            for number, upload in enumerate(uploads):
                digest = hashlib.sha256()
                with open(copy := Path(folder, str(number)), "wb") as file:
                    for chunk in upload.chunks:
                        file.write(chunk)
                        digest.update(chunk)
                if upload.sha256 not in (None, digest.hexdigest()):
                    raise HostError(f"{_key(upload.path)} has another hash", "build it again")
                added.append((copy, _key(upload.path)))
            self._change(add=added)

    def append(self, path: str, offset: int, data: bytes) -> None:
        raise HostError(
            "a file in a bucket cannot be added to", "use a map in place of an Executor"
        )

    def linger(self, span: Span, lines: int, seconds: float) -> None:
        """A bucket cannot wait."""

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def read(self, spans: Sequence[Span]) -> list[bytes | None]:
        # A job's watcher asks the same many times a second, which would use up the Hub's limit.
        time.sleep(max(self._due.get(tuple(spans), 0) - time.monotonic(), 0))
        now = time.monotonic()
        recent = {asked: due for asked, due in self._due.items() if due > now}
        self._due = recent | {tuple(spans): now + _REPEAT_SECONDS}
        files = self._look_up([span.path for span in spans])
        return [self._read(files[s.path], s) if s.path in files else None for s in spans]

    def link(self, folder: str, files: Mapping[str, str]) -> None:
        originals = self._look_up(list(set(files.values())))
        if missing := set(files.values()) - originals.keys():
            path = min(missing)
            raise HostError(f"{_key(path)} has gone from the bucket {self.id}", "ship it again")
        self._use({f"{folder}/{name}": originals[path] for name, path in files.items()})

    def files_in(self, folder: str) -> list[FileInfo]:
        start = len(_key(f"{folder}/"))
        return sorted(
            FileInfo(file.path[start:], file.size, _nanoseconds(file), bool((file.mode or 0) & 64))
            for file in self._under(folder)
        )

    def matching(self, folder: str, pattern: str) -> list[FileInfo]:
        """A folder is no more than the start of some names, and is as new as its newest file."""
        parts = pattern.split("/")
        plain = list(itertools.takewhile(lambda part: not re.search(r"[*?[]", part), parts))
        if plain == parts and (file := self._look_up([path := f"{folder}/{pattern}"]).get(path)):
            return [FileInfo(pattern, file.size, _nanoseconds(file))]
        found: dict[str, FileInfo] = {}
        below = self.files_in("/".join([folder, *plain]))
        for each in sorted(below, key=lambda each: each.modified):
            names = [*plain, *each.path.split("/")][: len(parts)]
            if len(names) == len(parts) and all(map(fnmatch.fnmatchcase, names, parts)):
                found["/".join(names)] = each._replace(path="/".join(names))
        return sorted(found.values())

    def touch(self, paths: Sequence[str]) -> list[int | None]:
        files = self._look_up(paths)
        self._use(files)  # A copy onto itself moves no bytes, and has the current time.
        # Blobs are many, and none is a folder.
        others = [path for path in paths if path not in files and "/blobs/" not in path]
        sizes = dict(zip(others, self.sizes(others), strict=True))
        return [files[path].size if path in files else sizes.get(path) for path in paths]

    def remove(self, paths: Sequence[str]) -> None:
        self._change(delete=[file.path for files in self._files_of(paths) for file in files])

    def remove_unused(self, paths: Sequence[str], since: int) -> list[str]:
        """A bucket has no rename, so a ship may touch a file between the look and the removal.

        A copy is therefore kept until it is clear that no ship has used anything meanwhile.
        """
        last_use, aside = self.matching(ROOT, _USED), f"{_REMOVED}/{os.urandom(6).hex()}"
        found = zip(paths, self._files_of(paths), strict=True)
        unused = {path: its for path, its in found if all(_nanoseconds(f) < since for f in its)}
        files = [file for its in unused.values() for file in its]
        self._copy({f"{aside}/{file.path}": file for file in files})
        self._change(delete=[file.path for file in files])
        if self.matching(ROOT, _USED) != last_use:
            self._copy({f"{ROOT}/{file.path}": file for file in files})
            unused = {}
        # Copies that are over an hour old were left by a clean-up that was killed.
        left = [file.path for file in self._under(_REMOVED) if _nanoseconds(file) < since - _HOUR]
        self._change(delete=[*left, *(_key(f"{aside}/{file.path}") for file in files)])
        return list(unused)

    def require_private(self) -> None:
        """Makes the bucket if there is none."""
        if not self._is_private:
            name = self.id
            with self.hub.asking() as api:
                api.create_bucket(name, private=True, exist_ok=True)
                self._is_private = api.bucket_info(name).private
        if not self._is_private:
            message = f"the bucket {self.id} is public, and would show your code and results"
            raise BundleError(message, "make it private, or name another as `bucket`")

    def _files_of(self, paths: Sequence[str]) -> list[list[BucketFile]]:
        files = self._look_up(paths)
        return [[files[path]] if path in files else self._under(path) for path in paths]

    def _use(self, files: Mapping[str, BucketFile]) -> None:
        """Copies the files, and renews `_USED` by one more copy, which saves an upload."""
        if files:
            self._copy({f"{ROOT}/{_USED}": min(files.values(), key=lambda f: f.size), **files})

    def _copy(self, files: Mapping[str, BucketFile]) -> None:
        self._change(copy=[("bucket", self.id, f.xet_hash, _key(to)) for to, f in files.items()])

    def _change(self, **operations: list[Any]) -> None:
        if not any(operations.values()):
            return
        self.require_private()
        from huggingface_hub.utils.tqdm import disable_progress_bars

        try:
            with self.hub.asking() as api, disable_progress_bars():
                api.batch_bucket_files(self.id, **operations)  # type: ignore[arg-type]
        except (RuntimeError, OSError) as error:  # As the uploader's native code raises them.
            message = f"the upload to {self.id} failed: {error}"
            raise HostError(message, "check the network and your storage quota") from None

    def _look_up(self, paths: Sequence[str]) -> dict[str, BucketFile]:
        """Those that are files."""
        by_key, name = {_key(path): path for path in paths}, self.id
        if not by_key:
            return {}
        try:
            with self.hub.asking() as api:
                found = list(api.get_bucket_paths_info(name, list(by_key)))
        except Refused as error:
            if error.status != 404:  # There is no bucket before the first job.
                raise
            found = []
        return {by_key[f.path]: f for f in found if f.type == "file" and f.path in by_key}

    def _under(self, folder: str, most: int | None = None) -> list[BucketFile]:
        prefix, name = _key(f"{folder.rstrip('/')}/"), self.id
        try:
            with self.hub.asking() as api:
                listed = api.list_bucket_tree(name, prefix, recursive=True)
                files = (f for f in listed if f.type == "file" and f.path.startswith(prefix))
                return list(itertools.islice(files, most))
        except Refused as error:
            if error.status != 404:
                raise
            return []

    def _read(self, file: BucketFile, span: Span) -> bytes | None:
        start = span.offset if span.offset >= 0 else max(file.size + span.offset, 0)
        end = min(start + span.limit, file.size)
        if start >= end:
            return b""
        download = self._remembered if file.size <= _REMEMBERED_BYTES else self._download
        try:
            return download(file.path, file.xet_hash, start, end)
        except Refused as error:
            if error.status not in (404, 416):  # It has been removed or replaced meanwhile.
                raise
            return None

    def _download(self, key: str, version: str, start: int, end: int) -> bytes:
        """`download_bucket_files` would fetch a whole log for each new line."""
        from huggingface_hub import get_session, hf_raise_for_status

        # Downloads have a limit of their own, far above that of the other requests.
        with self.hub.asking(is_paced=False) as api:
            reply = get_session().get(
                f"{api.endpoint}/buckets/{self.id}/resolve/{quote(key)}",
                headers={
                    "Authorization": f"Bearer {api.token}",
                    "Range": f"bytes={start}-{end - 1}",
                    "Accept-Encoding": "identity",
                },
                follow_redirects=True,
                timeout=60,
            )
            hf_raise_for_status(reply)
        return reply.content if reply.status_code == 206 else reply.content[start:end]


def _key(path: str) -> str:
    if not path.startswith(f"{ROOT}/"):
        message = f"{path} is outside {ROOT}, which is all that a job's bucket holds"
        raise BundleError(message, "leave `root` unset, or give one under ~/.bundle")
    return path.removeprefix(f"{ROOT}/")


def _nanoseconds(file: BucketFile) -> int:
    moment = file.mtime or file.uploaded_at
    return round(moment.timestamp() * 1000) * 10**6 if moment else 0
