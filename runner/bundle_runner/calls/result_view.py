"""A result as text and as JSON, made where its classes are installed."""

from __future__ import annotations

import json
import math
import pprint

from bundle_runner.formats.rundir import ResultView

_LONGEST_TEXT = 1_000_000
_LONGEST_PRETTY = 20_000


def view_of(value: object) -> ResultView:
    try:
        as_json = json.dumps(value) if _is_json(value) else None
    except (RecursionError, ValueError):
        as_json = None
    return ResultView(_text(value), as_json)


def listed(views: list[ResultView]) -> ResultView:
    """The view of a list, from those of its items."""
    texts = [repr(view.text) if (view.json or "").startswith('"') else view.text for view in views]
    text = f"[{', '.join(texts)}]"
    items = [view.json or json.dumps(view.text) for view in views]
    return ResultView(
        text if len(text) < 100 else "[" + ",\n ".join(texts) + "]", f"[{','.join(items)}]"
    )


def _text(value: object) -> str:
    try:
        text = value if isinstance(value, str) else repr(value)
        if len(text) < _LONGEST_PRETTY and not isinstance(value, str):
            text = pprint.pformat(value, width=100, sort_dicts=False, compact=True)
    except Exception as error:
        return f"<a {type(value).__name__} whose repr raised {type(error).__name__}>"
    if len(text) > _LONGEST_TEXT:
        return f"{text[:_LONGEST_TEXT]}… (cut: Job.result() has all {len(text):,} characters)"
    return text


def _is_json(value: object) -> bool:
    """`json.dumps` also takes NaN and keys that are not text, and changes their meaning."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, (list, tuple)):
        return all(map(_is_json, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return value is None or isinstance(value, (str, int))
