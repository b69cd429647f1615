"""A result as text and as JSON, made where its classes are installed."""

from __future__ import annotations

import json
import pprint

from bundle_runner.formats.rundir import ResultView

_LONGEST_TEXT = 1_000_000
_LARGEST_SHOWN = 32_000_000  # Its text would take several times its own memory.
_LONGEST_PRETTY = 20_000
_LARGEST_ARRAY = 1000  # Where NumPy's own text begins to leave numbers out.


def view_of(value: object, size: int = 0) -> ResultView:
    """`size` is that of its pickle."""
    if size > _LARGEST_SHOWN and not hasattr(value, "shape"):  # An array shortens its own text.
        kind = type(value).__name__
        return ResultView(f"<{size / 1e6:,.0f} MB of {kind}: Job.result() has it all>", None)
    try:
        as_json = json.dumps(_as_json(value), allow_nan=False)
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


def _as_json(value: object) -> object:
    """Raises ValueError if JSON would change its meaning, as with keys that are not text."""
    if type(value).__module__ == "numpy" and getattr(value, "size", 0) <= _LARGEST_ARRAY:
        is_number = getattr(getattr(value, "dtype", None), "kind", "O") in "biuf"
        value = value.tolist() if is_number and hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple)):
        return list(map(_as_json, value))
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item) for key, item in value.items()}
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise ValueError
