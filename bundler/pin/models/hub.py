"""Asks the Hugging Face Hub, or else this machine's copy, what a repository holds."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bundle_runner.downloads.libraries import LIBRARIES, folders_of, repository_folder
from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundler.config.files import cache_folder

_SECONDS = 15
_LOG_IN = "log in here with `hf auth login`, or set HF_TOKEN in .env"


class Refused(BundleError):
    """The Hub has no such repository or revision, or does not give it to this user."""


class NoAnswer(BundleError):
    """The Hub cannot be reached, and this machine has no copy."""


@frozen
class Listing:
    """One commit of a repository."""

    name: str
    kind: str
    commit: str
    sizes: dict[str, int]
    hashes: dict[str, str]  # The Hub gives the SHA-256 of large files alone.
    card: str = "{}"  # The top of its README.md, as JSON.
    needs_token: bool = False
    is_whole: bool = True  # If not, it has only the files that were downloaded here.
    format: int = 1


class Hub:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """`variables` are the environment's, with the project's `.env`."""
        self._token = variables.get("HF_TOKEN") or None
        self._endpoint = variables.get("HF_ENDPOINT", "").rstrip("/") or None
        self._cache = Path(folders_of(LIBRARIES["hub"], variables)[0])
        self._is_down = variables.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
        self._why_down = "HF_HUB_OFFLINE is set"

    def listing(self, name: str, kind: str, revision: str) -> Listing:
        """The Hub is asked before the local copy is used, as the library itself does."""
        if not self._is_down:
            with suppress(NoAnswer), self._asking(name, kind, revision):
                listing = self._ask(name, kind, revision)
                for each in (revision, listing.commit):
                    records.publish(self._memo(name, kind, each), records.encode(listing))
                return listing
        reference = self._cache / repository_folder(name, kind) / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        with suppress(FileNotFoundError, BundleError):
            return records.decode(Listing, self._memo(name, kind, commit).read_bytes(), "memo", 1)
        folder = self._snapshot(name, kind, commit)
        files = (file for file in folder.rglob("*") if file.is_file())
        if sizes := {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}:
            return Listing(name, kind, commit, sizes, {}, is_whole=False)
        raise NoAnswer(f"{self._why_down}, and this machine has no copy")

    def _ask(self, name: str, kind: str, revision: str) -> Listing:
        from huggingface_hub import HfApi

        api = HfApi(self._endpoint, self._token)
        info: Any = api.repo_info(
            name, revision=revision, repo_type=kind, files_metadata=True, timeout=_SECONDS
        )
        if info.gated:  # Anyone may list it.
            api.auth_check(name, repo_type=kind)
        files = info.siblings or []
        sizes = {each.rfilename: each.size for each in files}
        if None in sizes.values():  # A mirror may give no sizes here.
            tree = api.list_repo_tree(name, recursive=True, revision=info.sha, repo_type=kind)
            files = [each for each in tree if hasattr(each, "blob_id")]
            sizes = {each.path: each.size for each in files}
        hashes = {
            path: each.lfs.sha256 for path, each in zip(sizes, files, strict=True) if each.lfs
        }
        card = {"configs": info.card_data.get("configs")} if info.card_data else {}
        is_closed = bool(info.gated or info.private)
        return Listing(
            name, kind, info.sha, sizes, hashes, json.dumps(card, default=str), is_closed
        )

    def copy_of(self, name: str, kind: str, commit: str, path: str) -> Path | None:
        file = self._snapshot(name, kind, commit) / path
        return file if file.is_file() else None

    def fetch(self, name: str, kind: str, commit: str, path: str) -> Path:
        """Into this machine's own cache, unless it is there."""
        if file := self.copy_of(name, kind, commit, path):
            return file
        if self._is_down:
            raise NoAnswer(f"{self._why_down}, and this machine has no copy of {path}")
        from huggingface_hub import hf_hub_download

        where: Any = {"cache_dir": self._cache, "endpoint": self._endpoint, "token": self._token}
        with self._asking(name, kind, commit):
            return Path(hf_hub_download(name, path, repo_type=kind, revision=commit, **where))

    def _snapshot(self, name: str, kind: str, commit: str) -> Path:
        return self._cache / repository_folder(name, kind) / "snapshots" / commit

    def _memo(self, *key: str) -> Path:
        return cache_folder("models") / f"{records.identify([self._endpoint, *key])}.json"

    @contextmanager
    def _asking(self, name: str, kind: str, revision: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            hint = f"accept its terms on its page, and {_LOG_IN}"
            raise Refused(
                "which is gated, and this machine has no token that opens it", hint
            ) from None
        except errors.RepositoryNotFoundError:
            hint = suggest(name, self._names_like(name, kind), f"if it is private, {_LOG_IN}", 0.8)
            raise Refused("which the Hub does not have", hint) from None
        except errors.RevisionNotFoundError:
            message = f"which has no revision {revision!r}"
            raise Refused(message, "give a branch, a tag or a commit of it") from None
        except Exception as error:  # Its versions use different libraries for HTTP.
            if isinstance(error, OSError) and error.filename:
                raise
            status: int | None = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                hint = suggest(
                    name, self._names_like(name, kind), f"check its name, or {_LOG_IN}", 0.8
                )
                raise Refused(f"for which the Hub answers {status}", hint) from None
            self._is_down = True
            self._why_down = f"the Hub cannot be reached ({status or type(error).__name__})"
            raise NoAnswer(self._why_down) from None

    def _names_like(self, name: str, kind: str) -> list[str]:
        from huggingface_hub import HfApi

        prefix = repository_folder("", kind)
        folders = os.listdir(self._cache) if self._cache.is_dir() else []
        names = [f.removeprefix(prefix).replace("--", "/") for f in folders if f.startswith(prefix)]
        with suppress(Exception):  # It is only for a hint.
            search = getattr(HfApi(self._endpoint, self._token), f"list_{kind}s")
            names += (each.id for each in search(search=name[: len(name) * 3 // 4], limit=50))
        return [each for each in names if each != name]
