"""Composes Hydra configs: a line of JSON in, and a line out. It imports none of the project's code.

An answer has `configs`, `exits`, an `error` that the command is sure to cause, or none of those.
"""

import json
import os
import re
import sys
import warnings
from itertools import islice
from typing import Any, NoReturn

UNRESOLVED = "\0"
_MOST_RUNS = 64
_MOST_FOLLOWED = 16
_FILES_READ: set[str] = set()


class _Refused(Exception):
    def __init__(self, error: str, word: str, known: Any, what: str, **hints: Any) -> None:
        self.answer = {"error": error, "word": word, "known": list(known), "what": what, **hints}


def answer(request: dict[str, Any]) -> dict[str, Any]:
    from hydra import initialize_config_dir
    from omegaconf import OmegaConf

    flags = _flags(request["words"])
    if flags.help or flags.hydra_help or flags.cfg or flags.info or flags.shell_completion:
        return {"exits": True}
    if flags.config_dir or getattr(flags, "experimental_rerun", None):
        return {}
    folder = os.path.normpath(os.path.join(request["base"], flags.config_path or request["folder"]))
    name = flags.config_name or request["name"]
    # Hydra's own settings may name plug-ins, whose configs only the job has.
    words = [word for word in flags.overrides if not re.match(r"[+~]*hydra[./]", word)]
    if any("hydra.searchpath" in word for word in flags.overrides):
        return {}
    with initialize_config_dir(folder, version_base=request["version_base"]):
        for resolver in ("oc.env", "now", "hydra"):  # These give other values in the job.
            OmegaConf.clear_resolver(resolver)
        runs = [_compose(name, run, folder) for run in _runs(words)]
    return {"configs": runs[:_MOST_FOLLOWED]}


def _flags(words: list[str]) -> Any:
    from hydra._internal.utils import get_args_parser

    parser: Any = get_args_parser()

    def fail(message: str) -> NoReturn:
        raise ValueError(message)

    parser.error = fail
    flags, rest = parser.parse_known_args(words)
    for flag in (word for word in rest if word.startswith("--")):
        key, _, value = flag[2:].partition("=")
        hint = f"Hydra takes overrides, as {key}={value or 'VALUE'}"
        raise _Refused(f"has no option --{key}", flag, (), "", hint=hint)
    flags.overrides += rest
    return flags


def _runs(words: list[str]) -> list[list[str]]:
    """Enough runs to show each value that a sweep gives."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import OverrideParseException

    choices = []
    for word in words:
        try:
            override = OverridesParser.create().parse_override(word)
        except OverrideParseException:
            hint = "write KEY=VALUE, and quote a value with special characters, as KEY=\\'a=b\\'"
            raise _Refused(f"cannot read the override {word}", word, (), "", hint=hint) from None
        if not override.is_sweep_override():
            choices.append([word])
        elif override.is_choice_sweep() or override.is_range_sweep():  # A config may turn on -m.
            values = islice(override.sweep_string_iterator(), _MOST_RUNS)
            choices.append([f"{override.get_key_element()}={value}" for value in values])
        else:
            raise ValueError(word)
    count = min(max(map(len, choices), default=1), _MOST_RUNS)
    return [[each[min(run, len(each) - 1)] for each in choices] for run in range(count)]


def _compose(name: str, words: list[str], folder: str) -> Any:
    from hydra import compose
    from hydra.errors import ConfigCompositionException, MissingConfigException

    try:
        config = compose(name, words)
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file or "").rpartition("/")
        if any(option in w and re.match(rf"\+?/?{re.escape(group)}[@=]", w) for w in words):
            message = f"has no {option!r} in its config group {group}"
            known = error.options or ()
            raise _Refused(message, option, known, "options", lacks_file=True) from None
        if error.missing_cfg_file == name:
            known = [file.removesuffix(".yaml") for file in os.listdir(folder) if ".yaml" in file]
            message = f"has no config named {name!r}"
            raise _Refused(message, name, known, "configs", lacks_file=True) from None
        raise
    except ConfigCompositionException as error:
        found = re.match(
            r"Could not (override|append to config)\W+(?:An item is already at ')?([^']+)'",
            str(error),
        )
        keys = [w.partition("=")[0] for w in words]
        if not found or (key := found[2]) not in (each.lstrip("+") for each in keys):
            raise
        if found[1] != "override":
            hint = f"write {key}= or ++{key}="
            raise _Refused(f"already has {key} in its config", key, (), "", hint=hint) from None
        if meant := re.search(r"Did you mean to override (\S+)\?", str(error)):
            raise _Refused(f"has no group {key}", key, (), "", hint=f"write {meant[1]}=") from None
        others = [word for word in words if word.partition("=")[0] != key]
        known = [*_groups(folder), *_keys(_compose(name, others, folder), "")]
        more = f" (+{key}= would add a new key)"
        raise _Refused(
            f"has no {key} in its config", key, set(known) - {key}, "keys", more=more
        ) from None
    return _plain(config)


def _groups(folder: str) -> list[str]:
    return [name for name in os.listdir(folder) if os.path.isdir(os.path.join(folder, name))]


def _keys(config: Any, prefix: str) -> list[str]:
    items = config.items() if isinstance(config, dict) else ()
    return [k for key, item in items for k in (f"{prefix}{key}", *_keys(item, f"{prefix}{key}."))]


def _plain(config: Any, depth: int = 0) -> Any:
    """With a mark for each value that takes a resolver or another key, and so may differ."""
    from omegaconf import DictConfig, ListConfig, OmegaConf

    def item(key: Any) -> Any:
        try:
            value = _plain(config[key], depth + 1)
            is_copied = OmegaConf.is_interpolation(config, key) and type(value) not in (dict, list)
            return {UNRESOLVED: value} if is_copied else value
        except Exception:
            return UNRESOLVED

    if isinstance(config, DictConfig) and depth < 20 and all(type(k) is str for k in config):
        return {key: item(key) for key in config}
    if isinstance(config, ListConfig) and depth < 20:
        return [item(index) for index in range(len(config))]
    return config if isinstance(config, (str, int, float, type(None))) else UNRESOLVED


class _RefusesProject:
    """A plug-in or a `pkg://` search path of the project's would run its code."""

    def __init__(self, root: str) -> None:
        self._root = os.path.join(root, "")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        origin = getattr(next(filter(None, specs), None), "origin", None) or ""
        if origin.startswith(self._root) and "-packages/" not in origin:
            raise SystemExit


def _note_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and str(arguments[0]).endswith(".yaml"):
        _FILES_READ.add(str(arguments[0]))


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    warnings.simplefilter("ignore")
    sys.meta_path.insert(0, _RefusesProject(sys.argv[1]))
    sys.addaudithook(_note_file)
    for line in sys.stdin:
        _FILES_READ.clear()
        try:
            reply = answer(json.loads(line))
        except _Refused as refusal:
            reply = refusal.answer
        except (Exception, SystemExit):  # The app is not understood, so nothing is refused.
            reply = {}
        print(json.dumps({**reply, "files": sorted(_FILES_READ)}), file=replies, flush=True)


if __name__ == "__main__":
    main()
