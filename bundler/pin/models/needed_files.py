"""Which files of a repository are needed. Many hold the same weights in five formats."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from bundle_runner.lazy import regex
from bundler.pin.models.wanted import Files

_LARGE_KINDS = regex(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|keras|msgpack|ot|onnx|onnx_data|gguf|ggml|tflite|pb|npz"
    r"|nemo|mlmodel|tar|gz|zip|pkl|parquet)"
)
_NEVER_LOADED = regex(
    r".*\.(png|jpe?g|gif|webp|svg|mp[34]|wav|flac|pdf|ipynb)|\.git.*|.*tfevents.*"
    r"|(.*/)?(onnx|openvino|coreml|original|runs|checkpoint-\d+)/.*"
)
_SHARD = r"(-\d+-of-\d+)?"
# For each format, the names that libraries look for. `{}` is the place of a variant, as `.fp16`.
_WEIGHTS = {
    "safetensors": rf"(model|(diffusion_pytorch|adapter|open_clip)_model){{}}{_SHARD}\.safetensors",
    "bin": rf"((diffusion_|open_clip_)?pytorch|adapter)_model{{}}{_SHARD}\.bin",
    "tf": rf"tf_model{{}}{_SHARD}\.h5",
    "flax": rf"(diffusion_)?flax_model{{}}{_SHARD}\.msgpack",
    "onnx": r"((en|de)coder_\w*)?model(_merged)?{}\.onnx(_data)?",
}
_HAS_PARTS = {"model_index.json", "modules.json"}  # diffusers and sentence-transformers.
_SMALL_BYTES = 1 << 20


def needed(sizes: Mapping[str, int], files: Files, card: Mapping[str, Any]) -> set[str]:
    """`sizes` lists the repository, and `card` is the top of its README.md."""
    if files.kind == "patterns":
        from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

        allow = None if files.allow is None else list(files.allow)
        return set(
            filter_repo_objects(sizes, allow_patterns=allow, ignore_patterns=[*files.ignore])
        )
    if files.kind == "data":
        patterns = list(files.allow or _patterns_of_config(card, files.config)) or ["*"]
        patterns = [each.removeprefix("./").replace("**/", "*") for each in patterns]
        data = {name for name in sizes if any(fnmatchcase(name, each) for each in patterns)}
        return data | {
            n for n in sizes if n in ("README.md", ".huggingface.yaml", "dataset_infos.json")
        }
    loaded = [name for name in sizes if not _NEVER_LOADED.fullmatch(name)]
    settings = {n for n in loaded if sizes[n] < _SMALL_BYTES or not _LARGE_KINDS.fullmatch(n)}
    settings = {name for name in settings if not _is_weights(name)}
    return settings if files.kind == "settings" else settings | _weights(sizes, loaded, files)


def _is_weights(name: str) -> bool:
    patterns = (each.format(r"(\.\w+)?") for each in _WEIGHTS.values())
    return any(re.fullmatch(each, posixpath.basename(name)) for each in patterns)


def _weights(sizes: Mapping[str, int], loaded: list[str], files: Files) -> set[str]:
    names = list(sizes) if files.format == "onnx" or files.subfolder else loaded
    folders = {files.subfolder.strip("./"), *(["onnx"] if files.format == "onnx" else [])}
    if not files.subfolder and _HAS_PARTS & sizes.keys():
        folders.update(map(posixpath.dirname, names))
    found: set[str] = set()
    for folder in folders:
        own = [name for name in names if posixpath.dirname(name) == folder]
        found.update(next(filter(None, _candidates(own, files)), ()))
    # A library of another kind has names of its own.
    return found or {name for name in names if posixpath.dirname(name) in folders}


def _candidates(names: list[str], files: Files) -> Iterator[list[str]]:
    """The best first."""
    for variant in dict.fromkeys([files.variant, ""]):
        for form in dict.fromkeys([files.format or "safetensors", "safetensors", "bin"]):
            pattern = _WEIGHTS[form].format(re.escape(f".{variant}") if variant else "")
            yield [name for name in names if re.fullmatch(pattern, posixpath.basename(name))]
    if any(name.endswith("model.safetensors.index.json") for name in names):
        yield [name for name in names if name.endswith(".safetensors")]


def _patterns_of_config(card: Mapping[str, Any], name: str | None) -> Iterator[str]:
    configs = [each for each in card.get("configs") or () if isinstance(each, dict)]
    defaults = [c for c in configs if c.get("default") or c.get("config_name") == "default"]
    chosen = [c for c in configs if c.get("config_name") == name] if name else defaults or configs
    for config in chosen:
        listed, folder = config.get("data_files") or "**", config.get("data_dir") or ""
        for each in listed if isinstance(listed, list) else [listed]:
            paths = each.get("path", "**") if isinstance(each, dict) else each
            for path in paths if isinstance(paths, list) else [paths]:
                yield posixpath.join(folder, str(path))
