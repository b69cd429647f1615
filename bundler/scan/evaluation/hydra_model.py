"""Has Hydra compose an app's config with the command's overrides, and follows its `_target_`s."""

from __future__ import annotations

import posixpath
from functools import partial

from bundle_runner.lazy import regex
from bundler.scan.evaluation.branches import Leaving
from bundler.scan.evaluation.command_words import hint_for, words_for
from bundler.scan.evaluation.libraries import Libraries
from bundler.scan.evaluation.program import Target, Where
from bundler.scan.evaluation.values import (
    OPEN,
    UNKNOWN,
    Call,
    External,
    Function,
    Items,
    Mapping,
    Native,
    Value,
    items_of,
    join,
    plain_or,
    wrapped,
)
from bundler.scan.source.patterns import GAP

# With any of these, Python code adds configs that the files do not show.
_REGISTERS = regex(rb"ConfigStore|SearchPathPlugin|hydra_zen|Plugins\.instance")
_UNRESOLVED = "\0"  # As in `scripts/compose.py`.


def call_hydra(evaluator: Libraries, name: str, call: Call) -> Value:
    if name == "main":
        where = evaluator.where
        return Native(lambda given: Native(partial(_start, evaluator, where, call, given.get(0))))
    if name in ("utils.instantiate", "utils.call") and type(call.get(0)) in (Mapping, Items):
        return _instantiate(evaluator, call.get(0), call)
    raise NotImplementedError


def _start(evaluator: Libraries, where: Where, options: Call, app: Value, call: Call) -> Value:
    if call.values:  # The app is given a config, and Hydra composes none.
        return evaluator.call(app, call)
    evaluator.where, evaluator.may_have_written = where, True  # Hydra may also change the folder.
    configs = _compose(evaluator, options, app)
    evaluator.is_guessing |= not configs
    for config in configs or [UNKNOWN]:
        evaluator.call(app, Call((config,), {}))
    return None


def _compose(evaluator: Libraries, options: Call, app: Value) -> list[Value]:
    """A config for each run. The list is empty if they are unknown."""
    folder, name = plain_or(options.get(0, "config_path")), plain_or(options.get(1, "config_name"))
    base = plain_or(options.get(2, "version_base", "1.1"))
    words, sources = words_for(evaluator, None), evaluator.program.modules.values()
    is_known = type(folder) is str and UNKNOWN not in (name, base) and type(app) is Function
    if words is None or not is_known or any(_REGISTERS.search(each.text) for each in sources):
        return []
    exact = [word for word in words if GAP not in word]
    request = {"folder": folder, "name": name, "version_base": base, "words": exact}
    answer = evaluator.surroundings.compose(
        request | {"base": posixpath.dirname(evaluator.where.file)}
    )
    if answer.get("exits"):
        raise Leaving("exit")
    may_be_made = answer.get("lacks_file") and not evaluator.program.is_first
    if "error" in answer and exact == words and not may_be_made:
        hint = hint_for(answer["word"], answer["known"], answer["what"])
        evaluator.refuse(answer["error"], answer.get("hint") or f"{hint}{answer.get('more', '')}")
    evaluator.is_guessing |= exact != words
    return [_config(each) for each in answer.get("configs", ())]


def _config(value: object) -> Value:
    if isinstance(value, dict) and _UNRESOLVED in value:  # The app may change what it refers to.
        return join([_config(value[_UNRESOLVED]), UNKNOWN])
    if isinstance(value, dict):
        return Mapping({key: _config(item) for key, item in value.items()})
    if isinstance(value, list):
        return Items(map(_config, value))
    return UNKNOWN if value == _UNRESOLVED else wrapped(value)


def _instantiate(evaluator: Libraries, config: Value, call: Call, depth: int = 0) -> Value:
    if depth > 20 or type(config) not in (Mapping, Items):
        return config
    nested = partial(_instantiate, evaluator, call=Call((), {}), depth=depth + 1)
    if isinstance(config, Items):
        return UNKNOWN if (items := items_of(config)) is None else Items(map(nested, items))
    given = config.table | call.keywords
    target, where = given.pop("_target_", None), evaluator.where
    is_whole = not given.pop(OPEN, False) and call.is_whole
    is_partial, is_recursive = given.pop("_partial_", False), given.pop("_recursive_", True)
    if is_recursive is True:
        given = {key: nested(value) for key, value in given.items()}
    if target is None:
        return Mapping(given if is_whole else {**given, OPEN: True})
    if type(target) is not str:
        return evaluator.call_unknown(Call((), given))
    evaluator.found.targets.append(Target(target, where, evaluator.is_sure and is_whole))
    function = evaluator.located(target)
    args = call.args[1:] or items_of(given.pop("_args_", ())) or ()
    own = Call(args, {k: v for k, v in given.items() if k != "_convert_"}, is_whole)
    evaluator.where = where
    if is_partial is False:
        return evaluator.call(function, own)
    return evaluator.call(External("functools.partial"), own.after(function))
