"""The methods of lists and dicts, and the built-in functions that look into objects."""

from __future__ import annotations

from functools import partial

from bundler.scan.evaluation.evaluator import Evaluator
from bundler.scan.evaluation.values import (
    ABSENT,
    CONSTANTS,
    ITEMS,
    OPEN,
    UNKNOWN,
    Call,
    External,
    Instance,
    Items,
    Mapping,
    Native,
    Value,
    items_of,
    join,
    plain_or,
)

_TYPES = {f"builtins.{kind.__name__}": kind for kind in (str, int, float, bool, list, dict, tuple)}


def method(evaluator: Evaluator, owner: Mapping | Items, name: str) -> Native | None:
    """Returns None if a list or a dict has no method of that name."""
    if isinstance(owner, Items):
        return Native(partial(_call_on_list, evaluator, owner, name))
    return Native(partial(_call_on_dict, evaluator, owner, name)) if hasattr(dict, name) else None


def _call_on_list(evaluator: Evaluator, owner: Items, name: str, call: Call) -> Value:
    if name in ("append", "add", "extend"):
        evaluator.extend(
            owner, items_of(call.get(0)) if name == "extend" else call.args[:1] or None
        )
    elif name not in ("index", "count", "copy"):
        evaluator.escape([owner, *call.values])
        evaluator.branches.write(owner, ITEMS, UNKNOWN)
    return UNKNOWN


def _call_on_dict(evaluator: Evaluator, owner: Mapping, name: str, call: Call) -> Value:
    key, is_open = call.get(0), OPEN in owner.table
    if name in ("keys", "values", "items") and not is_open:
        return tuple(getattr(owner.table, name)())
    if name == "copy":
        return Mapping(dict(owner.table))
    if name == "update":
        for other in (*call.args, Mapping(dict(call.keywords)), *([] if call.is_whole else [None])):
            evaluator.update(owner, other)
        return None
    if name in ("get", "pop", "setdefault") and type(key) in CONSTANTS:
        value, default = owner.table.get(key, ABSENT), call.get(1, "default")
        found = join([value, default, UNKNOWN]) if is_open else value
        found = default if found is ABSENT else found
        if name != "get":
            evaluator.branches.write(owner, key, ABSENT if name == "pop" else found)
        return found
    evaluator.escape([owner, *call.values])
    if name not in ("keys", "values", "items", "get"):
        evaluator.forget(owner)
    return UNKNOWN


def copied(evaluator: Evaluator, call: Call, is_copy: bool) -> Value:
    """A dict or a namespace with the call's keywords, or a copy of the call's first argument."""
    first = call.get(0, default=Mapping())
    if is_copy and type(first) is not Mapping:
        evaluator.escape(call.values)
        return first if type(first) in CONSTANTS else UNKNOWN
    made = Mapping()
    evaluator.update(made, first)
    if not is_copy:
        _call_on_dict(evaluator, made, "update", Call((), call.keywords, call.is_whole))
    return made


def call_builtin(evaluator: Evaluator, name: str, call: Call) -> Value:
    """Raises NotImplementedError for a function that has no model."""
    first, second = call.get(0), call.get(1)
    items = items_of(first) if call.args else ()
    if name == "len":
        return UNKNOWN if items is None else len(items)
    if name in ("list", "tuple") and items is not None:
        return Items(items) if name == "list" else items
    if name == "enumerate" and items is not None and not call.values[1:]:
        return tuple(enumerate(items))
    if name == "vars" and type(first) is Mapping:
        return first
    if (
        name in ("vars", "setattr", "delattr")
        and type(first) is Instance
        and type(second) is not str
    ):
        evaluator.escape(call.values)
        evaluator.forget(first)
        return UNKNOWN
    if name == "setattr":
        evaluator.store(first, second, call.get(2))
        return None
    if name in ("getattr", "hasattr") and type(second) is str:
        return _get_attribute(evaluator, name == "hasattr", call)
    if name == "getattr":
        evaluator.escape(call.values)
        return first if type(first) is External else UNKNOWN
    if name == "isinstance" and type(second) is External and second.name in _TYPES:
        # A Mapping may be a dict, a namespace or a config.
        value = UNKNOWN if type(first) is Mapping else plain_or(first)
        return UNKNOWN if value is UNKNOWN else isinstance(value, _TYPES[second.name])
    raise NotImplementedError


def _get_attribute(evaluator: Evaluator, is_test: bool, call: Call) -> Value:
    owner, name, *default = call.args
    if type(owner) is Mapping and OPEN not in owner.table and not hasattr(dict, name):
        is_there = name in owner.table
        return is_there if is_test else owner.table.get(name, default[0] if default else UNKNOWN)
    return UNKNOWN if is_test else join([evaluator.attribute(owner, name), *default])
