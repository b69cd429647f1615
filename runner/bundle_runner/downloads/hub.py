"""In the job: `huggingface_hub` and `datasets` get the pinned commit of each repository.

Variables alone would not do: with a network the library asks for the newest commit, and a call's
own `cache_dir` wins over them.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from bundle_runner.calls.import_hook import after_import
from bundle_runner.downloads.libraries import repository_folder
from bundle_runner.downloads.network import is_excluded, reaches, stop_for
from bundle_runner.formats.manifest import Manifest, Model

Arguments = dict[str, Any]
_FOUND_OFFLINE = "BUNDLE_HUB_OFFLINE"  # Tells child processes that it was not the user's choice.
_NO_ANSWER = object()


class PinnedHub:
    def __init__(self, manifest: Manifest, cache: str | None) -> None:
        self._models = [model for model in manifest.models if model.library == "hub"]
        self._excluded, self._cache = manifest.excluded, cache

    def install(self) -> None:
        """Is called once `huggingface_hub` is imported, which loads its own modules later."""
        after_import("huggingface_hub.constants", _go_offline_without_network)
        answers = {
            "huggingface_hub.file_download:hf_hub_download": self._file,
            "huggingface_hub.file_download:try_to_load_from_cache": self._cached_file,
            "huggingface_hub._snapshot_download:snapshot_download": self._snapshot,
            "huggingface_hub.hf_api:HfApi.resolve_revision": self._revision,
            "huggingface_hub.hf_api:HfApi.model_info": self._at_commit,
            "huggingface_hub.hf_api:HfApi.list_repo_tree": self._at_commit,
            "datasets.load:load_dataset": self._data_set,
        }
        for name, answer in answers.items():
            after_import(name.partition(":")[0], functools.partial(_wrap, name, answer))

    def _pinned(self, name: object, given: Arguments, kind: str = "model") -> Model | None:
        # A `ResolvedRevision` remembers what was asked for.
        revision = getattr(given.get("revision"), "initial", given.get("revision")) or "main"
        for model in self._models:
            is_it = (model.name, model.kind) == (name, given.get("repo_type") or kind)
            if is_it and revision in (model.revision, model.commit):
                return model
        return None

    def _folder(self, model: Model) -> Path:
        repository = repository_folder(model.name, model.kind)
        return Path(self._cache or "", repository, "snapshots", model.commit)

    def _redirect(self, model: Model, given: Arguments) -> None:
        given.update(revision=model.commit, cache_dir=self._cache)

    def _file(self, given: Arguments) -> object:
        name = "/".join(filter(None, (given.get("subfolder"), given["filename"])))
        if given.get("dry_run") or not (model := self._pinned(given["repo_id"], given)):
            return self._unforeseen(given["repo_id"], given)
        if (self._folder(model) / name).is_file():
            return os.path.join(self._deliver(model, [name], given), name)
        if _lacks(model, name):
            from huggingface_hub import errors

            raise errors.LocalEntryNotFoundError(f"{model.name} has no file {name}") from None
        if model.other_files is not None:
            self._stop_if_offline(f"{name} of {model.name}", f"{model.flag}:{name}", model.name)
        self._redirect(model, given)
        return _NO_ANSWER

    def _cached_file(self, given: Arguments) -> object:
        if model := self._pinned(given["repo_id"], given):
            if _lacks(model, given["filename"]):
                return sys.modules["huggingface_hub.file_download"]._CACHED_NO_EXIST  # noqa: SLF001
            self._redirect(model, given)
        return _NO_ANSWER

    def _snapshot(self, given: Arguments) -> object:
        from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

        if given.get("dry_run") or not (model := self._pinned(given["repo_id"], given)):
            return self._unforeseen(given["repo_id"], given)
        patterns = {key: given.get(key) for key in ("allow_patterns", "ignore_patterns")}
        names = [*(file.path for file in model.files), *(model.other_files or ())]
        wanted = list(filter_repo_objects(names, **patterns))
        lacking = [name for name in wanted if not (self._folder(model) / name).is_file()]
        # Offline, libraries ask for the folder with no patterns, and then look at what it holds.
        if not lacking or given.get("local_files_only"):
            return self._deliver(model, [name for name in wanted if name not in lacking], given)
        files = lacking[0] if not lacking[1:] else "*"
        self._stop_if_offline(f"{lacking[0]} of {model.name}", f"{model.flag}:{files}", model.name)
        self._redirect(model, given)
        return _NO_ANSWER

    def _deliver(self, model: Model, names: Iterable[str], given: Arguments) -> str:
        """The folder in which the caller finds these files."""
        if given.get("local_dir") is None:
            return str(self._folder(model))
        folder = Path(given["local_dir"]).expanduser()
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            partial = folder / f"{name}.{os.urandom(6).hex()}"  # Other ranks may be reading it.
            os.replace(shutil.copyfile(self._folder(model) / name, partial), folder / name)
        return str(folder.resolve())

    def _revision(self, given: Arguments) -> object:
        if self._pinned(given["repo_id"], given):
            given.update(cache_dir=self._cache, local_files_only=True)
        return _NO_ANSWER

    def _at_commit(self, given: Arguments) -> object:
        from huggingface_hub import errors, get_token

        if model := self._pinned(given["repo_id"], given):
            given["revision"] = model.commit
            if model.needs_token and not (given.get("token") or get_token()):
                raise errors.OfflineModeIsEnabled(f"the job has no token for {model.name}")
        return _NO_ANSWER

    def _data_set(self, given: Arguments) -> object:
        """Offline, `datasets` cannot list a repository, but it reads a folder in the same way."""
        name, kind = given["path"], "dataset"
        if os.path.exists(name) or name in sys.modules["datasets.load"]._PACKAGED_DATASETS_MODULES:  # noqa: SLF001
            return _NO_ANSWER
        if not (model := self._pinned(name, given, kind)):
            converted = os.environ.get("HF_DATASETS_CACHE", "")
            if not os.path.isdir(os.path.join(converted, name.replace("/", "___"))):
                self._unforeseen(name, {**given, "repo_type": kind})
            return _NO_ANSWER
        is_whole = model.parts == ("*",) or part_of_data_set(given) in model.parts
        if is_whole and all((self._folder(model) / file.path).is_file() for file in model.files):
            given.update(path=str(self._as_data_folder(model)), revision=None)
        else:
            self._stop_if_offline(f"this part of the data set {name}", model.flag, name)
            given["revision"] = model.commit
        return _NO_ANSWER

    def _as_data_folder(self, model: Model) -> Path:
        """Named as the data set is. The library also lists files that it will not read."""
        folder = self._folder(model).parents[1] / "as" / model.commit / model.name.split("/")[-1]
        for name in (*(file.path for file in model.files), *(model.other_files or ())):
            place, file = folder / name, self._folder(model) / name
            if not place.exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    place.symlink_to(file) if file.is_file() else place.touch()
        return folder

    def _unforeseen(self, name: str, given: Arguments) -> object:
        kind, constants = (
            given.get("repo_type") or "model",
            sys.modules["huggingface_hub.constants"],
        )
        cache = os.path.expanduser(given.get("cache_dir") or constants.HF_HUB_CACHE)
        is_other_revision = any((m.name, m.kind) == (name, kind) for m in self._models)
        is_there = os.path.isdir(os.path.join(cache, repository_folder(name, kind), "snapshots"))
        is_there = is_there and not is_other_revision
        if not (is_there or os.path.isdir(given.get("local_dir") or "")):
            revision = given.get("revision") or "main"
            flag = Model(name, "", revision=revision).flag
            flag = f"{kind}s/{flag}" if kind != "model" else flag
            self._stop_if_offline(f"the {kind} {name}", flag, name)
        return _NO_ANSWER

    def _stop_if_offline(self, what: str, flag: str, name: str) -> None:
        if _FOUND_OFFLINE in os.environ and not is_excluded(name, self._excluded):
            _stop(what, flag)


def _go_offline_without_network() -> None:
    constants: Any = sys.modules["huggingface_hub.constants"]
    if not constants.HF_HUB_OFFLINE and not reaches(constants.ENDPOINT):
        constants.HF_HUB_OFFLINE = True
        os.environ.update({"HF_HUB_OFFLINE": "1", _FOUND_OFFLINE: "1"})


def _stop(what: str, flag: str) -> NoReturn:
    from huggingface_hub.errors import LocalEntryNotFoundError

    stop_for(what, f"add --model {shlex.quote(flag)}", LocalEntryNotFoundError)


def _lacks(model: Model, name: str) -> bool:
    """Whether the repository is known to have no such file."""
    is_listed = model.other_files is None or name in model.other_files
    return not (is_listed or any(file.path == name for file in model.files))


def part_of_data_set(given: Arguments) -> str:
    """What a call of `load_dataset` chooses, as a model's `parts` have it."""
    return json.dumps([given.get(key) for key in ("name", "data_dir", "data_files")], default=str)


def _wrap(name: str, answer: Callable[[Arguments], object]) -> None:
    """`answer` may change the call's arguments, or give its result."""
    module, _, qualified = name.partition(":")
    *classes, last = qualified.split(".")
    owner = functools.reduce(getattr, classes, sys.modules[module])
    if (original := getattr(owner, last, None)) is None:  # Older versions have fewer functions.
        return
    parameters = inspect.signature(original).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(positional, args), **kwargs)
        if len(given) != len(args) + len(kwargs) or not given.keys() & {"repo_id", "path"}:
            return original(*args, **kwargs)  # It has its own words for a wrong call.
        if (result := answer(given)) is not _NO_ANSWER:
            return result
        first = [given.pop(each) for each in positional[: len(args)]]
        return original(*first, **given)

    setattr(owner, last, wrapper)
    # `huggingface_hub.model_info` and its like are methods of one client, bound on import.
    if classes and hasattr(bound := getattr(sys.modules[module], last, None), "__self__"):
        setattr(sys.modules[module], last, wrapper.__get__(bound.__self__))  # type: ignore[union-attr]
