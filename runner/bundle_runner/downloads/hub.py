"""In the job: `huggingface_hub` and `datasets` get the pinned commit of each repository.

Variables alone would not do: with a network the library asks for the newest commit, and a call's
own `cache_dir` wins over them.
"""

from __future__ import annotations

import functools
import inspect
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bundle_runner.calls.import_hook import after_import
from bundle_runner.downloads.libraries import OFFLINE_VARIABLE, repository_folder
from bundle_runner.downloads.network import is_excluded, reaches, stop_for
from bundle_runner.formats.manifest import Manifest, Model

Arguments = dict[str, Any]
Original = Callable[[Arguments], Any]  # Makes the library's own call, with these arguments.
_UPLOADS = ("create_repo", "create_commit", "upload_file", "upload_folder")


class PinnedHub:
    def __init__(self, manifest: Manifest, cache: str | None, is_on_laptop: bool) -> None:
        self._models = [model for model in manifest.models if model.library == "hub"]
        self._manifest, self._cache = manifest, cache
        # Another machine's cache may hold another revision of a model that is not pinned.
        self._trusts_cache = is_on_laptop
        self._is_asking_hub = False  # For a part of a data set that did not travel.

    def install(self) -> None:
        """Is called once `huggingface_hub` is imported, which loads its own modules later."""
        after_import("huggingface_hub.constants", _go_offline_without_network)
        client = "huggingface_hub.hf_api:HfApi"
        answers: dict[str, Callable[[Arguments, Original], object]] = {
            "huggingface_hub.file_download:hf_hub_download": self._file,
            "huggingface_hub.file_download:try_to_load_from_cache": self._cached_file,
            "huggingface_hub._snapshot_download:snapshot_download": self._snapshot,
            f"{client}.resolve_revision": self._revision,
            f"{client}.list_repo_files": self._file_names,
            f"{client}.model_info": self._at_commit,
            f"{client}.list_repo_tree": self._at_commit,
            **{f"{client}.{name}": _try_network_again for name in _UPLOADS},
            "datasets.load:dataset_module_factory": self._data_set_folder,
            "datasets.load:load_dataset_builder": self._data_set_builder,
        }
        for name, answer in answers.items():
            after_import(name.partition(":")[0], functools.partial(_wrap, name, answer))

    def _pinned(self, given: Arguments) -> Model | None:
        name, kind, revision = _asked_for(given)
        for model in self._models:
            if (model.name, model.kind) == (name, kind) and revision in (
                model.revision,
                model.commit,
            ):
                return model
        return None

    def _folder(self, model: Model) -> Path:
        repository = repository_folder(model.name, model.kind)
        return Path(self._cache or "", repository, "snapshots", model.commit)

    def _redirected(self, model: Model, given: Arguments) -> Arguments:
        return given | {"revision": model.commit, "cache_dir": self._cache}

    def _file(self, given: Arguments, original: Original) -> object:
        if given.get("dry_run") or not (model := self._pinned(given)):
            return self._unforeseen(given, original)
        name = os.path.normpath(os.path.join(given.get("subfolder") or "", given["filename"]))
        if _lacks(model, name):
            from huggingface_hub import errors

            raise errors.LocalEntryNotFoundError(f"{model.name} has no file {name}")
        if (self._folder(model) / name).is_file():
            return os.path.join(self._deliver(model, [name], given), name)
        if model.other_files is not None:
            self._stop_if_offline(f"{name} of {model.name}", f"{model.flag}:{name}", model.name)
        return original(self._redirected(model, given))

    def _cached_file(self, given: Arguments, original: Original) -> object:
        model = self._pinned(given)
        if model and _lacks(model, given["filename"]):
            return sys.modules["huggingface_hub.file_download"]._CACHED_NO_EXIST  # noqa: SLF001
        return original(self._redirected(model, given) if model else given)

    def _snapshot(self, given: Arguments, original: Original) -> object:
        from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

        if given.get("dry_run") or not (model := self._pinned(given)):
            return self._unforeseen(given, original)
        patterns = {key: given.get(key) for key in ("allow_patterns", "ignore_patterns")}
        wanted = list(filter_repo_objects(_names_in(model), **patterns))
        lacking = [name for name in wanted if not (self._folder(model) / name).is_file()]
        # With no listing, only the Hub can say that the laptop's copy is whole.
        is_whole = not lacking and (model.other_files is not None or _constants().HF_HUB_OFFLINE)
        # Offline, libraries ask for the folder with no patterns, and then look at what it holds.
        if is_whole or given.get("local_files_only"):
            return self._deliver(model, [name for name in wanted if name not in lacking], given)
        if lacking:
            flag = f"{model.flag}:{'*' if lacking[1:] else lacking[0]}"
            self._stop_if_offline(f"{lacking[0]} of {model.name}", flag, model.name)
        return original(self._redirected(model, given))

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

    def _revision(self, given: Arguments, original: Original) -> object:
        own = {"cache_dir": self._cache, "local_files_only": True}
        return original(given | own if self._pinned(given) else given)

    def _file_names(self, given: Arguments, original: Original) -> object:
        model = self._pinned(given)
        is_listed = model and model.other_files is not None
        return sorted(_names_in(model)) if model and is_listed else original(given)

    def _at_commit(self, given: Arguments, original: Original) -> object:
        from huggingface_hub import errors, get_token

        if not (model := self._pinned(given)):
            return original(given)
        if model.needs_token and not (given.get("token") or get_token()):
            raise errors.OfflineModeIsEnabled(f"the job has no token for {model.name}")
        return original(given | {"revision": model.commit})

    def _data_set_folder(self, given: Arguments, original: Original) -> object:
        """Offline, `datasets` cannot list a repository, but it reads a folder in the same way."""
        name, packaged = given["path"], sys.modules["datasets.load"]._PACKAGED_DATASETS_MODULES  # noqa: SLF001
        if os.path.exists(name) or name in packaged:
            if "hf://" in str(given.get("data_files")):
                self._stop_if_offline(
                    "files at hf://", "datasets/NAME, and load it by that name", name
                )
            return original(given)
        if not (model := self._pinned(given)):
            converted = os.listdir(cache) if os.path.isdir(cache := _converted_cache()) else []
            is_there = self._trusts_cache and _squeezed(name) in map(_squeezed, converted)
            return original(given) if is_there else self._unforeseen(given, original)
        if model.other_files is None or "README.md" in model.other_files or self._is_asking_hub:
            self._stop_if_offline(f"this part of the data set {name}", model.flag, name)
            return original(given | {"revision": model.commit})
        return original(given | {"path": str(self._as_folder(model)), "revision": None})

    def _data_set_builder(self, given: Arguments, original: Original) -> object:
        """No file that did not travel may be read as if it were empty."""
        builder = original(given)
        model, splits = self._pinned(given), getattr(builder.config, "data_files", None) or {}
        files = {str(file) for listed in splits.values() for file in listed}
        if not model or not any(map(_is_placeholder, files)):
            return builder
        self._is_asking_hub = True
        try:
            return original(given)
        finally:
            self._is_asking_hub = False

    def _as_folder(self, model: Model) -> Path:
        """The folder has the data set's name, and an empty file for each that did not travel."""
        folder = self._folder(model).parents[1] / "as" / model.commit / model.name.split("/")[-1]
        for name in _names_in(model):
            place, file = folder / name, self._folder(model) / name
            if not place.exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    place.symlink_to(file) if file.is_file() else place.touch()
        return folder

    def _unforeseen(self, given: Arguments, original: Original) -> object:
        name, kind, revision = _asked_for(given)
        cache = os.path.expanduser(given.get("cache_dir") or _constants().HF_HUB_CACHE)
        is_there = os.path.isdir(os.path.join(cache, repository_folder(name, kind), "snapshots"))
        is_there &= not any((each.name, each.kind) == (name, kind) for each in self._models)
        is_there &= self._trusts_cache
        if not (is_there or os.path.isdir(given.get("local_dir") or "")):
            flag = f"{'' if kind == 'model' else f'{kind}s/'}{name}@{revision}"
            self._stop_if_offline(f"the {kind} {name}", flag.removesuffix("@main"), name)
        return original(given)

    def _stop_if_offline(self, what: str, flag: str, name: str) -> None:
        from huggingface_hub.errors import LocalEntryNotFoundError

        manifest = self._manifest
        is_allowed = name in manifest.absent_models or is_excluded(name, manifest.excluded)
        if OFFLINE_VARIABLE in os.environ and not is_allowed:
            word, _, rest = flag.partition(",")
            hint = f"add --model {shlex.quote(word)}{rest and ','}{rest}"
            stop_for(what, hint, LocalEntryNotFoundError)


def _asked_for(given: Arguments) -> tuple[str, str, str]:
    """A repository's name, kind and revision. A `ResolvedRevision` remembers what was asked for."""
    revision = getattr(given.get("revision"), "initial", given.get("revision")) or "main"
    if "repo_id" not in given:
        return str(given["path"]), "dataset", str(revision)
    return given["repo_id"], given.get("repo_type") or "model", str(revision)


def _names_in(model: Model) -> list[str]:
    return [*(file.path for file in model.files), *(model.other_files or ())]


def _lacks(model: Model, name: str) -> bool:
    """Whether the repository is known to have no such file."""
    return model.other_files is not None and os.path.normpath(name) not in _names_in(model)


def _is_placeholder(file: str) -> bool:
    """In a folder of `_as_folder`, each file that travelled is a link."""
    is_plain = os.path.isfile(file) and not os.path.islink(file)
    return is_plain and "/as/" in file and not os.path.getsize(file)


def _converted_cache() -> str:
    return str(sys.modules["datasets.config"].HF_DATASETS_CACHE)


def _squeezed(name: str) -> str:
    """`datasets` keeps `lab/OpenMath` as `lab___open_math`."""
    return "".join(filter(str.isalnum, name.lower()))


def _constants() -> Any:
    return sys.modules["huggingface_hub.constants"]


def _go_offline_without_network() -> None:
    if not _constants().HF_HUB_OFFLINE and not reaches(_constants().ENDPOINT):
        _constants().HF_HUB_OFFLINE = True
        os.environ.update({"HF_HUB_OFFLINE": "1", OFFLINE_VARIABLE: "found"})


def _try_network_again(given: Arguments, original: Original) -> object:
    """An upload must not fail because the network was down when the job began."""
    reaches.cache_clear()
    if os.environ.get(OFFLINE_VARIABLE) == "found" and reaches(_constants().ENDPOINT):
        _constants().HF_HUB_OFFLINE = False
        del os.environ["HF_HUB_OFFLINE"], os.environ[OFFLINE_VARIABLE]
        # Before version 1, a session that was made offline stays so.
        getattr(sys.modules.get("huggingface_hub.utils"), "reset_sessions", dict)()
    return original(given)


def _wrap(name: str, answer: Callable[[Arguments, Original], object]) -> None:
    module, _, qualified = name.partition(":")
    *classes, last = qualified.split(".")
    owner = functools.reduce(getattr, classes, sys.modules[module])
    if (function := getattr(owner, last, None)) is None:  # Older versions have fewer functions.
        return
    parameters = inspect.signature(function).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        def original(arguments: Arguments) -> Any:
            rest = dict(arguments)
            first = [rest.pop(each) for each in positional[: len(args)]]
            return function(*first, **rest)

        given = dict(zip(positional, args), **kwargs)
        if len(given) != len(args) + len(kwargs) or not given.keys() & {"repo_id", "path"}:
            return function(*args, **kwargs)  # The library reports a wrong call itself.
        return answer(given, original)

    setattr(owner, last, wrapper)
    # `huggingface_hub.model_info` and its like are methods of one client, bound on import.
    if classes and hasattr(bound := getattr(sys.modules[module], last, None), "__self__"):
        setattr(sys.modules[module], last, wrapper.__get__(bound.__self__))  # type: ignore[union-attr]
