"""When `ray.is_initialized()` must say no, so that a guarded `ray.init()` keeps its settings."""

import sys
import textwrap
import types

import pytest

from bundle_runner.calls.ray_guards import is_guard

HELPERS = """
def start(): ray.init()
def is_up(): return ray.is_initialized()
class Starter:
    def start(self): ray.init()
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if not ray.is_initialized(): ray.init()", True),
        ("if ray.is_initialized(): return\nray.init()", True),
        ("up = ray.is_initialized()\nif not up: ray.init()", True),
        ("ray.is_initialized() or ray.init()", True),
        ("assert not ray.is_initialized()\nray.init()", True),
        ("if not ray.is_initialized(): start()", True),
        ("if not ray.is_initialized(): Starter().start()", True),
        ("if not is_up(): ray.init()", True),
        ("if not ray.is_initialized():\n    from stand_in import init as go\n    go()", True),
        ("return ray.is_initialized()", False),
        ("if not ray.is_initialized(): raise RuntimeError", False),
        ("if ray.is_initialized(): other.init()", False),
        ("up = ray.is_initialized()\nray.init()", False),
        ("assert ray.is_initialized(), 'down'\nray.init()", False),
    ],
)
def test_only_a_question_that_may_decide_on_init_is_a_guard(monkeypatch, body, expected):
    ray, verdicts = types.ModuleType("stand_in"), []

    def is_initialized():
        verdicts.append(is_guard(ray.init, sys._getframe(1)))
        return not verdicts[-1]

    ray.init, ray.is_initialized = lambda: None, is_initialized
    monkeypatch.setitem(sys.modules, "stand_in", ray)
    scope = {"__name__": "main", "ray": ray, "other": types.SimpleNamespace(init=lambda: None)}
    exec(f"{HELPERS}def run():\n{textwrap.indent(body, '    ')}", scope)
    # The search ends at the runner's own frames.
    exec("run()", {"__name__": "bundle_runner.calls", "run": scope["run"]})
    assert verdicts == [expected]
