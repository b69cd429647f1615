"""Annotations, and the objects that only they use: type variables, new types and aliases."""

from __future__ import annotations

import sys
import types
from typing import Any

from bundle_runner import revive_classes

_DEFINITIONS = ("TypeVar", "ParamSpec", "TypeVarTuple", "NewType", "TypeAliasType")
_VARIANCE = ("covariant", "contravariant", "infer_variance")


def annotations_of(owner: Any) -> dict[str, Any]:
    """Of a function, or of a class without those of its bases."""
    if sys.version_info >= (3, 14):  # They are evaluated late, and may name what is not defined.
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    found = vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__
    return dict(found) if isinstance(found, dict) else {}


def of_function(function: types.FunctionType) -> dict[str, Any]:
    parameters = getattr(function, "__type_params__", ())
    hints = {"__annotations__": annotations_of(function), "__type_params__": parameters}
    return {name: value for name, value in hints.items() if value}


def is_definition(obj: object) -> bool:
    kind = type(obj)
    return kind.__name__ in _DEFINITIONS and kind.__module__ in ("typing", "typing_extensions")


def reduce(obj: Any) -> Any:
    kind = type(obj).__name__
    arguments = getattr(obj, "__constraints__", ())
    options = {name: True for name in _VARIANCE if getattr(obj, f"__{name}__", False)}
    if getattr(obj, "__bound__", None) not in (None, type(None)):
        options["bound"] = obj.__bound__
    if kind == "NewType":
        arguments = (obj.__supertype__,)
    elif kind == "TypeAliasType":
        arguments, options = (obj.__value__,), {"type_params": obj.__type_params__}
        if type(obj).__module__ == "typing":  # It cannot be weakly referenced, and so has no id.
            return revive_classes.make_alias, (obj.__name__, obj.__value__, obj.__type_params__)
    elif getattr(obj, "has_default", bool)():
        options["default"] = obj.__default__
    described = (revive_classes.id_of(obj), type(obj), obj.__module__, obj.__name__)
    return revive_classes.make_type_hint, (*described, arguments, options)
