"""Repeats one call of a library's, to learn what it downloads. It imports none of the project.

It reads the call as JSON. It prints the repository that the library asks the Hub for, or else the
files that the library has looked at in its own folders.
"""

import functools
import glob
import importlib
import importlib.util
import json
import os
import sys
from typing import Any

_SAMPLES = {"word_tokenize": "a", "sent_tokenize": "a", "pos_tag": ["a"]}


def _located(name: str) -> Any:
    def inside(owner: Any, part: str) -> Any:
        if hasattr(owner, part):
            return getattr(owner, part)
        return importlib.import_module(f"{owner.__name__}.{part}")

    top, *rest = name.split(".")
    return functools.reduce(inside, rest, importlib.import_module(top))


def _value(stored: Any) -> Any:
    return _located(stored["$"]) if isinstance(stored, dict) and "$" in stored else stored


def _call(name: str, args: list[Any], keywords: dict[str, Any], seen: set[str]) -> None:
    last = name.rpartition(".")[2]
    if name == "nltk.download":
        wanted = args[0] if isinstance(args[0], list) else args[:1]
        for each in wanted:  # It would look for a newer one, and fail with no network.
            patterns = (
                f"{glob.escape(p)}/*/{glob.escape(each)}" for p in _located("nltk.data.path")
            )
            found = [path for p in patterns for end in ("", ".zip") for path in glob.glob(p + end)]
            seen.update(found)
            if not found:
                _located(name)(each, quiet=True, raise_on_error=True)
    elif name.startswith("nltk.corpus."):
        _located(name.rpartition(".")[0]).ensure_loaded()
    elif last in _SAMPLES:
        _located(name)(_SAMPLES[last])
    elif last == "WordNetLemmatizer":
        _located(name)().lemmatize("a")
    elif last.endswith("_url"):  # These would also unpickle the file.
        hub, address = _located("torch.hub"), args[0]
        file_name = keywords.get("file_name") or os.path.basename(address.partition("?")[0])
        seen.add(file := os.path.join(hub.get_dir(), "checkpoints", file_name))
        if not os.path.exists(file):
            os.makedirs(os.path.dirname(file), exist_ok=True)
            hub.download_url_to_file(address, file, progress=False)
    elif name == "torch.hub.load" and not _is_cloned(args[0]):
        raise RuntimeError("its code comes from GitHub, and has never been run here")
    else:
        _located(name)(*map(_value, args), **{key: _value(each) for key, each in keywords.items()})


def _is_cloned(repository: str) -> bool:
    name, _, branch = repository.partition(":")
    folder = os.path.join(_located("torch.hub.get_dir")(), name.replace("/", "_"))
    branches = [branch.replace("/", "_")] if branch else ["main", "master"]
    return any(os.path.isdir(f"{folder}_{each}") for each in branches)


def main() -> None:
    request, seen = json.load(sys.stdin), set[str]()
    replies, folders, stat = os.fdopen(os.dup(1), "w"), tuple(request["folders"]), os.stat
    os.dup2(2, 1)

    def reply(**answer: object) -> None:
        print(json.dumps(answer), file=replies, flush=True)
        os._exit(0)

    def note(path: object) -> None:
        if isinstance(path, (str, os.PathLike)) and str(path).startswith(folders):
            seen.add(str(path))

    def noting_stat(path: Any, *args: Any, **kwargs: Any) -> Any:
        note(path)
        return stat(path, *args, **kwargs)

    def instead_of_download(repo_id: str, *args: Any, revision: Any = None, **kwargs: Any) -> None:
        reply(repository=repo_id, revision=getattr(revision, "initial", revision))

    error = ""
    try:
        if not folders:
            _located("huggingface_hub.file_download").hf_hub_download = instead_of_download
            _located("huggingface_hub.file_download").try_to_load_from_cache = lambda *a, **k: None
        if "keras" in request["name"] and not importlib.util.find_spec("tensorflow"):
            backends = filter(importlib.util.find_spec, ("jax", "torch"))
            os.environ.setdefault("KERAS_BACKEND", next(backends, "numpy"))
        os.stat = noting_stat
        sys.addaudithook(lambda event, arguments: note(arguments[0]) if event == "open" else None)
        _call(request["name"], request["args"], request["keywords"], seen)
    except Exception as failure:
        lines = [line.strip() for line in str(failure).splitlines() if line.strip("* ")]
        error = f"{type(failure).__name__}: {''.join(lines[:1])}"
    reply(paths=sorted(filter(os.path.exists, list(seen))), error=error)


if __name__ == "__main__":
    main()
