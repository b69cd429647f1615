"""From what a job wants downloaded to the models of its manifest."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from bundle_runner.errors import BundleError, suggest
from bundle_runner.formats.manifest import MOST_LISTED_FILES, MOST_MODEL_FILES, Member, Model
from bundler.pin.models import library_calls
from bundler.pin.models.hub import Hub, Listing, NoAnswer, Refused
from bundler.pin.models.needed_files import needed
from bundler.pin.models.wanted import (
    REPOSITORY,
    Files,
    Wanted,
    from_call,
    from_flag,
    from_settings,
    name_in,
)
from bundler.project.inventory import is_settled, stamp_of
from bundler.scan.evaluation.program import LibraryCall
from bundler.scan.evaluation.values import External
from bundler.scan.findings import Findings, Severity
from bundler.scan.graph import UseSite
from bundler.scan.model_libraries import Loader, loader_of
from bundler.scan.scanner import Scan
from bundler.scan.workspace import Workspace

_NO_SUCH_NAME = r"Unknown encoding|Could not automatically map|not found in index|HTTP Error 404"
_AT_ONCE = 8
_TRACE = "`bundle trace --write` adds what a run downloads, as --model NAME does"


def pin_models(
    workspace: Workspace, found: Scan, findings: Findings, has_hub: bool
) -> tuple[tuple[Model, ...], tuple[str, ...]]:
    """Also returns the names that the Hub refuses. With `has_hub`, the job has its client."""
    pinner = _Pinner(workspace, findings)
    wanted = [from_flag(text, findings.root) for text in workspace.content.models]
    for call, site in found.downloads:
        wanted += pinner.wanted_by(call, site)
    if pinner.unknown_kinds:
        wanted += from_settings((*found.settings, *found.defaults), pinner.unknown_kinds)
    elif has_hub and not any(each.library == "hub" for each in wanted):
        wanted += from_settings(found.settings, set())
    models = pinner.pin(wanted)
    if pinner.unknown and not (workspace.content.models or any(m.library == "hub" for m in models)):
        message = "loads a model or a data set whose name is computed"
        findings.report("note", "unpinned-model", pinner.unknown[0], message, _TRACE)
    return models, pinner.absent()


class _Pinner:
    def __init__(self, workspace: Workspace, findings: Findings) -> None:
        self._workspace, self._findings = workspace, findings
        self._hub = Hub(workspace.project.variables)
        self._listings: dict[tuple[str, str, str], Listing | BundleError] = {}
        self.unknown: list[UseSite] = []
        self.unknown_kinds: set[str] = set()

    def wanted_by(self, call: LibraryCall, site: UseSite) -> Iterator[Wanted]:
        loader = loader_of(call.name)
        if not loader or loader.kind == "package" or library_calls.downloads_nothing(call, loader):
            return
        name = name_in(call, loader)
        is_named = call.name.endswith("pipeline") and name is not None
        if loader.kind in ("cache", "lookup") and not is_named:
            yield from self._ask_library(call, loader, site)
        elif type(name) is str:
            yield from from_call(call, loader, name, site)
        elif not (name is None or isinstance(name, PurePosixPath) or _is_loaded_model(name)):
            self.unknown.append(site)
            self.unknown_kinds.add("dataset" if loader.kind == "dataset" else "model")

    def _ask_library(self, call: LibraryCall, loader: Loader, site: UseSite) -> Iterator[Wanted]:
        if self._is_excluded(loader.library, str(name_in(call, loader))):
            return
        answer = library_calls.repeat(call, loader, self._workspace)
        if answer is None:
            message = f"calls {call.name}, whose downloads cannot be told here"
            self._findings.report("note", "unpinned-model", site, message, _TRACE)
        elif name := answer.get("repository"):
            yield Wanted(name, site, call.is_sure, revision=answer["revision"] or "main")
        else:
            folders = library_calls.library_folders(loader.library, self._workspace)
            names = library_calls.downloads_among(answer.get("paths", ()), loader.library, folders)
            yield from (Wanted(name, site, False, loader.library) for name in sorted(set(names)))
        if answer and (error := answer.get("error")):
            # Where `nltk.download` fails, the program goes on.
            is_wrong = re.search(_NO_SUCH_NAME, error) and call.name != "nltk.download"
            severity: Severity = "error" if is_wrong else "warning"
            hint = (
                "correct the name" if is_wrong else "run it here once, so that its files can travel"
            )
            message = f"calls {call.name}, which fails here: {error:.200}"
            self._findings.report(
                severity if call.is_sure else "note", "unpinned-model", site, message, hint
            )

    def _is_excluded(self, *names: str) -> bool:
        patterns = self._workspace.content.exclude
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    def _is_local(self, name: str) -> bool:
        """Libraries take a folder of that name first. A mount is among what is excluded."""
        cwd, selection = self._workspace.project.cwd, self._workspace.selection
        return os.path.exists(cwd / name) or selection.matches_exclude(cwd / name)

    def pin(self, wanted: list[Wanted]) -> tuple[Model, ...]:
        models: dict[tuple[str, ...], Model] = {}
        for each in wanted:  # It grows by the models that others are built on.
            is_flag = each.site == self._findings.root and each.is_sure
            if self._is_excluded(each.name, each.library):
                continue
            model: Model | None
            if each.library != "hub":
                model = self._from_folder(each)
            elif REPOSITORY.fullmatch(each.name) and (is_flag or not self._is_local(each.name)):
                model = self._from_hub(each)
                wanted += (new for new in self._bases_of(model, each) if new not in wanted)
            else:
                continue
            if model:
                key = (model.library, model.kind, model.name, model.revision)
                models[key] = _merged(models.get(key, model), model)
        return tuple(models[key] for key in sorted(models))

    def _where(self, wanted: Wanted) -> str:
        return self._findings.locate(wanted.site) or (
            "the command" if wanted.is_guess else "--model"
        )

    def _from_folder(self, wanted: Wanted) -> Model:
        folders = library_calls.library_folders(wanted.library, self._workspace)
        folder = next((Path(f) for f in folders if os.path.exists(f"{f}/{wanted.name}")), None)
        if folder is None:
            message = f"--model {wanted.library}:{wanted.name} is not in {folders[0]}"
            raise BundleError(message, "run the code here once, so that the library downloads it")
        place = folder / wanted.name
        files = [
            f for f in (place, *sorted(place.rglob("*"))) if f.is_file() and f.suffix != ".pyc"
        ]
        if len(files) > MOST_MODEL_FILES:
            message = f"{place} has over {MOST_MODEL_FILES:,} files, which is the limit"
            raise BundleError(message, f"send it with --data, and add --exclude {wanted.library}")
        members = (self._member(file.relative_to(folder).as_posix(), file) for file in files)
        return Model(wanted.name, self._where(wanted), tuple(members), wanted.library)

    def _from_hub(self, wanted: Wanted) -> Model | None:
        try:
            listing = self._listing_of(wanted)
            card = json.loads(listing.card)
            if not listing.is_whole and any(each.kind == "data" for each in wanted.files):
                raise NoAnswer("without the Hub, this machine's copy is not known to be whole")
            chosen = {name for each in wanted.files for name in needed(listing.sizes, each, card)}
            if len(chosen) > MOST_MODEL_FILES or len(listing.sizes) > MOST_LISTED_FILES:
                raise _too_many_files()
            self._refuse_absent_files(wanted, listing)
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                files = tuple(pool.map(lambda path: self._member_of(listing, path), sorted(chosen)))
        except (Refused, NoAnswer) as error:
            self._report(wanted, error)
            return None
        return Model(
            listing.name,
            self._where(wanted),
            files,
            kind=wanted.kind,
            revision=wanted.revision,
            commit=listing.commit,
            other_files=tuple(sorted(listing.sizes.keys() - chosen)) if listing.is_whole else None,
            needs_token=listing.needs_token,
        )

    def absent(self) -> tuple[str, ...]:
        refused = (key[0] for key, answer in self._listings.items() if isinstance(answer, Refused))
        return tuple(sorted(set(refused)))

    def _listing_of(self, wanted: Wanted) -> Listing:
        if wanted.organization and "/" not in wanted.name:
            with suppress(Refused, NoAnswer):
                return self._listing_of(
                    replace(wanted, name=f"{wanted.organization}/{wanted.name}")
                )
        key = (wanted.name, wanted.kind, wanted.revision)
        if key not in self._listings:
            try:
                self._listings[key] = self._hub.listing(*key)
            except (Refused, NoAnswer) as error:
                self._listings[key] = error
        if isinstance(listing := self._listings[key], BundleError):
            raise listing
        return listing

    def _refuse_absent_files(self, wanted: Wanted, listing: Listing) -> None:
        card = json.loads(listing.card)
        configs = [str(each.get("config_name")) for each in card.get("configs") or ()]
        for files in wanted.files if listing.is_whole else ():
            if files.kind == "patterns" and files.allow and not needed(listing.sizes, files, card):
                hint = suggest(files.allow[0], listing.sizes, "its page on the Hub lists its files")
                raise Refused(f"which has no file {files.allow[0]}", hint)
            if configs and files.config not in (None, "*", *configs) and not files.allow:
                hint = suggest(files.config or "", configs, f"it has {', '.join(configs[:12])}")
                raise Refused(f"which has no config {files.config!r}", hint)

    def _report(self, wanted: Wanted, error: BundleError) -> None:
        if wanted.is_guess:
            return
        subject = f"loads {wanted.name}" if wanted.site.file else f"--model names {wanted.name}"
        is_flag = not wanted.site.file
        if isinstance(error, Refused):
            severity: Severity = "error" if wanted.is_sure else "note"
            message, hint = f"{subject}, {error.message}", error.hint
            if wanted.is_sure and not is_flag and not (hint or "").startswith("did"):
                hint = f"{hint}; if the host supplies it, add --exclude {shlex.quote(wanted.name)}"
        else:
            severity = "error" if is_flag else "warning" if wanted.is_sure else "note"
            message = f"{subject}, which cannot be pinned: {error.message}"
            hint = "build where the Hub can be reached; on a node with no network, the job stops"
        self._findings.report(severity, "unpinned-model", wanted.site, message, hint)

    def _member_of(self, listing: Listing, path: str) -> Member:
        if path in listing.hashes:
            return Member(path, listing.hashes[path], listing.sizes[path])
        return self._member(path, self._hub.fetch(listing.name, listing.kind, listing.commit, path))

    def _member(self, path: str, file: Path) -> Member:
        def digest() -> str:
            found = hashlib.sha256()
            with open(file, "rb") as stream:
                while chunk := stream.read(1 << 20):
                    found.update(chunk)
            return found.hexdigest()

        status, parser = file.stat(), self._workspace.parser
        key = repr((file, stamp_of(status))).encode()
        sha256 = parser.remembered(key, "model", digest) if is_settled(status) else digest()
        return Member(path, sha256, status.st_size)

    def _bases_of(self, model: Model | None, wanted: Wanted) -> Iterator[Wanted]:
        """An adapter needs the model that it adapts, and a config may name another's code."""
        if not (model and any(each.kind in ("weights", "settings") for each in wanted.files)):
            return
        for path in {file.path for file in model.files} & {"adapter_config.json", "config.json"}:
            file = self._hub.copy_of(model.name, model.kind, model.commit, path)
            with suppress(ValueError, AttributeError):
                config = json.loads(file.read_bytes() if file else b"{}")
                other = replace(wanted, revision="main", is_sure=False, organization="")
                if path != "config.json" and (base := config.get("base_model_name_or_path")):
                    yield replace(other, name=str(base), revision=config.get("revision") or "main")
                for name in re.findall(r'"([^"]+)--', json.dumps(config.get("auto_map"))):
                    yield replace(other, name=name, files=(Files("settings"),))


def _is_loaded_model(value: object) -> bool:
    """`pipeline` also takes the model itself."""
    return isinstance(value, External) and "from_pretrained()" in value.name


def _too_many_files() -> Refused:
    limit = f"{MOST_MODEL_FILES:,} files to send, or {MOST_LISTED_FILES:,} in all"
    return Refused(
        f"which is over the limit of {limit}",
        "download what is needed, and send its folder with --data",
    )


def _merged(first: Model, second: Model) -> Model:
    files = {file.path: file for file in (*first.files, *second.files)}
    others = first.other_files and tuple(name for name in first.other_files if name not in files)
    return replace(
        first,
        files=tuple(files[path] for path in sorted(files)),
        other_files=others,
    )
