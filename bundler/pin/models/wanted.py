"""What a job wants downloaded, from the calls that the scan has found and from `--model`."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import field, replace
from typing import Any, Literal

from bundle_runner.downloads.libraries import LIBRARIES
from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import is_inside
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.scan.entries.command_needs import ProgramArgument
from bundler.scan.evaluation.program import LibraryCall
from bundler.scan.graph import UseSite
from bundler.scan.model_libraries import Loader
from bundler.scan.source.expressions import PATH_LIKE_NAME

REPOSITORY = regex(r"(?!.*(--|\.\.))(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)
_FLAG = regex(r"(?P<name>[^@:]+)(@(?P<revision>[^:]+))?(:(?P<files>.+))?")
_MODEL_KEY = regex(
    r"(\w+_)?(model|tokenizer|encoder|backbone|llm|pretrained)(_?(name|id|path|name_or_path|ckpt))?"
    r"|(model_)?checkpoint|name_or_path|repo_id",
    re.IGNORECASE,
)
_FILE_NAME = regex(r".*\.(pt|pth|ckpt|bin|pkl|h5|json|ya?ml|py|onnx|safetensors|csv|txt)")
_WEIGHTS_BY_CLASS = {r"\.TF[A-Z]": "tf", r"\.Flax[A-Z]": "flax", r"\.ORT[A-Z]": "onnx"}
_HAS_OWN_LOADER = (
    "json jsonl csv tsv parquet arrow text pandas xml webdataset hdf5 lance generator"
    " imagefolder audiofolder videofolder pdffolder niftifolder"
)


@frozen
class Files:
    """Which files of a repository a call reads."""

    # "weights" and "settings" are what a model's library loads. "data" is what `datasets` does.
    kind: Literal["weights", "settings", "patterns", "data"]
    format: str = ""  # Of the weights: "bin", "tf", "flax" or "onnx". By default, the best.
    variant: str = ""
    subfolder: str = ""
    allow: tuple[str, ...] | None = None
    ignore: tuple[str, ...] = ()
    config: str | None = None  # Of a data set. "*" is all.


@frozen
class Wanted:
    """A repository of the Hub, or a path in another library's folder."""

    name: str
    site: UseSite
    is_sure: bool
    library: str = "hub"
    kind: Literal["model", "dataset"] = "model"
    revision: str = "main"
    files: tuple[Files, ...] = field(default=(Files("weights"),))
    organization: str = ""  # As in `Loader`.
    is_guess: bool = False  # Only a setting's name suggests it, so no fault is reported.


def from_flag(text: str, site: UseSite) -> Wanted:
    library, _, path = text.partition(":")
    if library in LIBRARIES.keys() - {"hub", "datasets"} and is_inside(path):
        return Wanted(path, site, True, library)
    found = _FLAG.fullmatch(text)
    name = found["name"].removeprefix("datasets/") if found else ""
    if not (found and REPOSITORY.fullmatch(name) and is_inside(found["revision"] or "main")):
        hint = "write OWNER/NAME[@REVISION][:FILES], and datasets/OWNER/NAME for a data set"
        raise BundleError(f"--model {text!r} names no repository of the Hub", hint)
    wanted = Wanted(name, site, True, revision=found["revision"] or "main")
    if name != found["name"]:
        wanted = replace(wanted, kind="dataset", files=(Files("data", config="*"),))
    if found["files"]:
        wanted = replace(wanted, files=(Files("patterns", allow=(found["files"],)),))
    return wanted


def name_in(call: LibraryCall, loader: Loader) -> Any:
    """Returns None if the call gives none."""
    given = dict[int | str, Any]([*enumerate(call.args), *call.keywords.items()])
    return next((given[key] for key in loader.argument if key in given), None)


def from_call(call: LibraryCall, loader: Loader, name: str, site: UseSite) -> Iterator[Wanted]:
    """For a call that names a repository of the Hub."""
    text = {key: value for key, value in call.keywords.items() if type(value) is str}
    revision = text.get("revision") or "main"
    if not is_inside(revision) or (loader.kind == "dataset" and name in _HAS_OWN_LOADER.split()):
        return
    is_data = loader.kind == "dataset" or text.get("repo_type") == "dataset"
    wanted = Wanted(name, site, call.is_sure, "hub", "dataset" if is_data else "model", revision)
    if text.get("repo_type", "model") in ("model", "dataset"):
        yield replace(
            wanted, files=tuple(_files_of(call, loader, text)), organization=loader.organization
        )
    if "tokenizer" in text:
        yield replace(wanted, name=text["tokenizer"], files=(Files("settings"),))


def _files_of(call: LibraryCall, loader: Loader, text: dict[str, str]) -> Iterator[Files]:
    given, subfolder = call.keywords, text.get("subfolder", "")
    second = next(iter(call.args[1:2]), None)
    if loader.kind == "dataset":
        yield from _files_of_data_set({"name": second, **given})
    elif loader.kind == "snapshot":
        allow, ignore = (_patterns(given.get(key)) for key in ("allow_patterns", "ignore_patterns"))
        if allow is not None or given.get("allow_patterns") is None:
            yield Files("patterns", allow=allow, ignore=ignore or ())
    elif loader.kind == "file" and type(name := given.get("filename", second)) is str:
        yield _one_file(subfolder, name)
    elif name := text.get("gguf_file") or text.get("file_name"):
        yield from (Files("settings"), _one_file(subfolder, name))
    elif loader.kind == "settings":
        yield Files("settings")
    else:
        by_class = (form for sign, form in _WEIGHTS_BY_CLASS.items() if re.search(sign, call.name))
        form = "bin" if given.get("use_safetensors") is False else next(by_class, "")
        form = "onnx" if text.get("backend") == "onnx" else form
        yield Files("weights", form, text.get("variant", ""), subfolder)


def _files_of_data_set(given: dict[str, Any]) -> Iterator[Files]:
    """One that is streamed is meant to be too large to copy, so only its revision is pinned."""
    config, folder, named = (given.get(key) for key in ("name", "data_dir", "data_files"))
    if given.get("streaming") is True:
        return
    lists = named.values() if isinstance(named, dict) else [named]
    patterns = [_patterns(each) for each in lists]
    if not all(each is None or type(each) is str for each in (config, folder)) or (
        named is not None and None in patterns
    ):
        yield Files("data", config="*")
        return
    prefix = f"{os.path.normpath(folder)}/" if folder else ""
    allow = tuple(prefix + each for listed in patterns for each in listed or ())
    allow = allow or ((f"{prefix}**",) if folder else ())
    yield Files("data", config=config, allow=allow or None)


def _one_file(subfolder: str, name: str) -> Files:
    return Files("patterns", allow=(glob.escape(os.path.normpath(os.path.join(subfolder, name))),))


def _patterns(value: object) -> tuple[str, ...] | None:
    listed = [value] if type(value) is str else value
    is_known = isinstance(listed, (list, tuple)) and all(type(each) is str for each in listed)
    return tuple(listed) if is_known and isinstance(listed, (list, tuple)) else None


def from_settings(settings: Iterable[ProgramArgument], kinds: set[str]) -> Iterator[Wanted]:
    """Where a name cannot be followed, the values of settings such as `model_name` stand for it.

    `kinds` are those of the calls whose names are unknown. With none, a library may make the call.
    """
    settings = [each for each in settings if each.text]
    values = {each.key.rpartition(".")[2]: each.text for each in settings}
    config = values.get("dataset_config_name") or values.get("dataset_config")
    for key, text, site, *_ in settings:
        key, wanted = key.rpartition(".")[2], Wanted(text, site, False, is_guess=True)
        if not re.search("[A-Za-z]", text) or _FILE_NAME.fullmatch(text):
            continue
        has_owner = "/" in text and not PATH_LIKE_NAME.search(key)
        if re.fullmatch(r"dataset(_name|_id|_path)?", key, re.IGNORECASE):
            if "dataset" in kinds or (not kinds and has_owner and key == "dataset_name"):
                files = tuple(_files_of_data_set({"name": config}))
                yield replace(wanted, kind="dataset", files=files)
        elif _is_model(key, has_owner, kinds):
            yield replace(wanted, files=(Files("settings" if "tokenizer" in key else "weights"),))


def _is_model(key: str, has_owner: bool, kinds: set[str]) -> bool:
    if kinds:
        return "model" in kinds and (has_owner or bool(_MODEL_KEY.fullmatch(key)))
    return bool(_MODEL_KEY.fullmatch(key)) and (has_owner or key.endswith("name_or_path"))
