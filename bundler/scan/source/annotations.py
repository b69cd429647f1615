"""What a parameter's annotation, as text, says of the values that `--arg` should give it."""

from __future__ import annotations

import re
from typing import Any

from bundle_runner.formats.manifest import Parameter

_PLAIN_TYPES = ("str", "bool", "int", "float", "Path")


def annotated(
    name: str, kind: Any, required: bool, annotation: str, defaults_to_none: bool
) -> Parameter:
    """With the annotation's type, if it is a single plain one, with or without None."""
    bare = re.sub(r"""['"\s]|\b(typing|t|pathlib(\._local)?)\.""", "", annotation)
    bare = re.sub(r"^Annotated\[(\w+(?:\[.*?\])?(?:\|\w+)*),.*\]$", r"\1", bare)
    bare = re.sub(r"^Optional\[(.*)\]$", r"\1|None", bare)
    members = set(re.split(r"[|,]", re.sub(r"^Union\[(.*)\]$", r"\1", bare)))
    plain: Any = next((each for each in _PLAIN_TYPES if members - {"None"} == {each}), None)
    takes_none = bool(plain) and (defaults_to_none or "None" in members)
    return Parameter(name, kind, required, plain, takes_none)
