"""A loop is split only where the result must equal the serial run's."""

import itertools
import linecache
import pickle
import random
import re
import sqlite3
import sys
import textwrap
import types
from pathlib import Path

import numpy
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from bundle_runner.calls import ray_driver
from bundle_runner.errors import BundleError
from bundle_runner.wrappers.loop_rewriting import rewritten
from bundle_runner.wrappers.loops import Split
from bundler.parallel.main_loop import find_main_loop
from bundler.parallel.tree import NotSplittable

_NUMBERS = itertools.count()


def define(body, top=""):
    source = (
        "import math\nSHARED = []\ndef f(xs, table):\n"
        + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        + f"\n{top}\n"
    )
    name = f"<loop {next(_NUMBERS)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    names = {}
    exec(compile(source, name, "exec"), names)
    return names["f"]


def apart(body, items):
    """Backwards, each on its own copy of all that it can reach, as on another machine."""
    import dill

    frozen = dill.dumps(body, recurse=True)
    parts = [dill.loads(frozen)(pickle.loads(pickle.dumps(item))) for item in reversed(list(items))]
    return [addition for part in reversed(parts) for addition in pickle.loads(pickle.dumps(part))]


def both(function, xs):
    def outcome(call):
        try:
            return repr(call([list(x) for x in xs], {"k": [1]}))
        except Exception as error:
            return type(error)

    return outcome(rewritten(function, find_main_loop(function), apart)), outcome(function)


@pytest.mark.parametrize(
    "body",
    [
        "out = []\nfor x in xs:\n    y = math.sqrt(x[0])\n    out.append(y)\nreturn out",
        "total, out = 0.0, {}\nfor i, x in enumerate(xs):\n    if not x[0]:\n        continue\n    total += 0.1 / x[0]\n    out[i] = x\nreturn total, out",
        "best = -1\nfor x in xs:\n    best = max(best, sum(x))\nreturn best",
        "text = ''\nfor x in xs:\n    text = text + str(x)\nelse:\n    text += '.'\nreturn text",
        "out = [0] * len(xs)\nfor i in range(len(out)):\n    row = []\n    for j in range(i):\n        row.append(j)\n        if j > 1:\n            break\n    out[i] = row\nreturn out",
        "out = {0: [], 1: []}\nfor x in xs:\n    out[x[0] % 2].extend(v * x[0] for v in x)\nreturn out",
        "out = [0] * 8\nfor i, x in enumerate(xs):\n    out[i:i + 1] = sorted(x, key=lambda v: -v)\nreturn out",
        "out = []\nfor x in xs:\n    try:\n        y = 1 / x[0]\n    except ZeroDivisionError:\n        y = None\n    out.append(y)\nfor x in out:\n    pass\nreturn out",
        "scale = 2\nreturn [abs(v) * scale for x in xs if x[0] for v in x]",
        "keys = [x[0] for x in xs]\nreturn {k: str(abs(k)) for k in keys}",
        "return sum(\n    0.1 * abs(x[0]) for x in xs\n)",
        "return {len(x) for x in xs}",
        "'Doc.'\na = 'é'; return [[v for v in x] for x in xs], a, [math.exp(v) for x in xs for v in x]",
        "out = []\nfor x in xs:\n    row = [x[0]]\n    out.extend(row)\n    row.clear()\nreturn out",
        "out = []\nfor x in xs:\n    try:\n        out.append(1 / x[0])\n    except ZeroDivisionError:\n        print(table)\nreturn out, table",
    ],
)
def test_these_are_split(body):
    split, serial = both(define(body), [[3], [0], [4], [1]])
    assert split == serial
    assert isinstance(serial, str)


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        (
            "last = 0\nout = []\nfor x in xs:\n    out.append(last)\n    last = x",
            7,
            "`last` carries",
        ),
        ("out = []\nfor x in xs:\n    out.append(len(out))", 6, "`out` is read"),
        ("out = []\nfor x in xs:\n    out.append(x)\nreturn x", 7, "`x` is read after"),
        ("for x in xs:\n    SHARED.append(x)", 5, "`SHARED` is changed"),
        ("for x in xs:\n    table.n += 1", 5, "`table` is changed"),
        ("out = []\nfor x in xs:\n    out.append(xs.pop())", 6, "`xs` is changed"),
        ("for x in xs:\n    table['k'].append(x)", 5, "`table` is changed"),
        ("for x in xs:\n    x.append(1)\nreturn xs", 5, "`x` is changed"),
        ("for x in xs:\n    t = table.get('k')\n    t += x", 6, "`t` is changed"),
        ("model = dict()\nfor x in xs:\n    model.fit(x)", 6, "`model` is changed"),
        ("a = []\nb = a\nfor x in xs:\n    a.append(len(b))", 5, "`a` may have another name"),
        ("todo = [1]\nfor x in todo:\n    todo.append(x)", 5, "`todo` may have another name"),
        ("out = []\nfor x in xs:\n    out.append(lambda: x)", 6, "outlive"),
        ("it = iter(xs)\nreturn [next(it) for x in xs]", 5, "`it` is changed"),
        ("return [xs.pop() for x in range(2)]", 4, "`xs` is changed"),
        ("return any(print(x) for x in xs)", 4, "read to its end"),
        ("for x in xs:\n    if x:\n        break", 6, "end the loop"),
        ("for x in xs:\n    return x", 5, "return"),
        (
            "best = []\nfor x in xs:\n    math.push(best, x)\nreturn best",
            6,
            "`best` may be changed",
        ),
        (
            "out = []\nadd = out.append\nfor x in xs:\n    add(x)\nreturn out",
            7,
            "`add` may be changed",
        ),
        ("it = iter(xs)\nreturn [list(zip(range(2), it)) for x in xs]", 5, "`it` is used up"),
        ("for x in xs:\n    with table as t:\n        t.append(x)", 6, "`t` is changed"),
        (
            "c = {}\nfor x in xs:\n    with suppress(KeyError):\n        c[x] += 1",
            7,
            "error would be caught",
        ),
        ("while xs:\n    xs.pop()", 3, "no `for` loop"),
    ],
)
def test_these_are_not_and_the_line_and_variable_are_named(body, line, words):
    with pytest.raises(NotSplittable) as caught:
        find_main_loop(define(body))
    assert (caught.value.line, words in caught.value.reason) == (line, True), caught.value.reason


RANDOM = """
import random, types, numpy as np
from random import gauss, seed
torch = types.ModuleType("torch")
RNG = np.random.default_rng(0)
def noisy(x): return x + RNG.normal()
def simulate(x): return x + np.random.rand()
def make(s): return np.random.default_rng(s)
def draw(r): return r.random()
def setup(s): random.seed(s); np.random.seed(s)
"""
EACH = "out = []\nfor x in xs:\n    {}\n    out.append({})\nreturn out".format


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("rng = np.random.default_rng(0)\n" + EACH("pass", "rng.gamma(x)"), "rng"),
        ("r: object = np.random.RandomState()\nreturn [r.rand() for x in xs]", "r"),
        ("return [RNG.normal() for x in xs]", "RNG"),
        ("random.seed(0)\nreturn [random.random() for x in xs]", "random"),
        ("torch.manual_seed(0)\nreturn [torch.rand(1) for x in xs]", "torch"),
    ],
)
def test_iterations_that_share_a_random_stream_are_not_split(body, name):
    with pytest.raises(NotSplittable, match=f"`{name}` .* same random numbers.* the loop variable"):
        find_main_loop(define(body, RANDOM))


@pytest.mark.parametrize(
    "body",
    [
        EACH("rng = np.random.default_rng(x)", "rng.normal()"),
        "np.random.seed(0)\n" + EACH("rng = np.random.default_rng(x)", "rng.normal()"),
        "np.random.seed(0)\n" + EACH("np.random.seed(x)", "simulate(x)"),
        EACH("seed(x)", "gauss(0, 1)"),
        "random.seed(0)\nreturn [random.Random(x).random() for x in xs]",
        "return [random.gauss(0, 1) + simulate(x) + np.random.normal() for x in xs]",
        "return [rng.normal() for rng in RNG.spawn(4)]",
        "data = np.random.default_rng(0).normal(size=9)\nreturn [pick(data, x) for x in xs]",
        "np.random.seed(0)\nreturn [abs(np.sqrt(x)) for x in np.random.rand(4)]",
    ],
)
def test_iterations_with_their_own_random_numbers_are_split(body):
    find_main_loop(define(body, RANDOM))


def test_a_generator_is_found_in_an_argument():
    with pytest.raises(NotSplittable, match="`table`"):
        find_main_loop(define("return [table.random() for x in xs]"), {"table": random.Random(0)})


def in_two_jobs(body, xs, top=RANDOM):
    """Each job defines the function anew, as it would by importing it."""
    loop = find_main_loop(define(body, top))

    def job(how, *given):
        holder = types.SimpleNamespace(rngs={"a": random.Random(0)})
        return Split(define(body, top), loop, how, ((xs, holder), {}))(*given)

    return job("merge", [job("share", n, 2) for n in (0, 1)])


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("rng = make(0)\nreturn [draw(rng) for x in xs]", "`rng`"),
        ("rng = make(0)\nreturn [rng.beta(1, 2, size=x + 1).sum() for x in xs]", "`rng`"),
        ("rng = make(0)\nreturn [draw(rng.spawn(1)[0]) for x in xs]", "`rng`"),
        ("d = make(0).random\nreturn [d() for x in xs]", "`d`"),
        ("return [draw(r) for r in [make(0)] * 4]", "`items[0]`"),
        ("return [noisy(x) for x in xs]", "`noisy: RNG`"),
        ("return [draw(table.rngs['a']) for x in xs]", "`table.rngs['a']`"),
        ("setup(0)\nreturn [gauss(0, 1) for x in xs]", "of random"),
        ("np.random.seed(0)\n" + EACH("random.seed(x)", "simulate(x)"), "of numpy.random"),
        ("setup(0)\n" + EACH("if x: random.seed(x)", "random.random()"), "of random"),
        ("setup(0)\n" + EACH("y = gauss(0, 1); seed(x + 1)", "y"), "of random"),
        ("setup(0)\n" + EACH("y = simulate(x); np.random.seed(x + 1)", "y"), "of numpy.random"),
        (EACH("if x == 1: np.random.seed(5)", "simulate(x)"), "of numpy.random"),
        ("setup(0)\n" + EACH("pass", "x and simulate(x)"), "of numpy.random"),
        ("setup(0)\n" + EACH("if x == 1: seed(x)", "x and random.random()"), "of random"),
        ("setup(0)\n" + EACH("random.seed(random.random())", "gauss(0, 1)"), "of random"),
    ],
)
def test_shares_that_drew_the_same_numbers_fail_the_call(body, name):
    with pytest.raises(BundleError, match=f"{re.escape(name)} gave the same random numbers"):
        in_two_jobs(body, [0, 1, 0, 3])


@pytest.mark.parametrize(
    "body",
    [
        "np.random.seed(0)\nrows = np.random.rand(4, 3)\nreturn [math.exp(r.sum()) for r in rows]",
        "setup(0)\n" + EACH("setup(x)", "simulate(x) + gauss(0, 1)"),
        "setup(0)\n" + EACH("seed(x)", "random.random()"),
        "rngs = make(0).spawn(4)\nreturn [draw(rngs[i]) for i in range(4)]",
        "return [draw(r) for r in [make(x) for x in xs]]",
        "setup(0)\nreturn [simulate(x) if x == 3 else x for x in xs]",
        EACH("setup(x)", "simulate(x)") + ", simulate(0), gauss(0, 1)",
        "import copy\nsetup(0)\n"
        + EACH(
            "setup(x)",
            "[copy.deepcopy(r).random() for r in (random._inst, np.random.mtrand._rand)]",
        ),
        "setup(0)\n" + EACH("if x: setup(x)", "x and simulate(x)"),
        "setup(0)\n" + EACH("np.random.seed(x)", "simulate(x)") + ", simulate(0)",
        "r = make(0)\nout = [x == 1 and draw(r.spawn(1)[0]) + draw(r) for x in xs]\nreturn out, draw(r), draw(r.spawn(1)[0])",
        "r = np.random.RandomState(0)\nreturn [(r.seed(x), r.rand()) for x in xs]",
    ],
)
def test_shares_with_their_own_numbers_give_the_serial_result(body):
    xs = [0, 1, 0, 3]  # Both shares begin with the seed that was also set before the loop.
    assert in_two_jobs(body, xs) == define(body, RANDOM)(xs, None)


@pytest.mark.parametrize("seeding", ["np.random.seed(x)", "setup(x)", "setup(0)"])
def test_each_iteration_runs_once(seeding, capsys):
    in_two_jobs("setup(0)\n" + EACH(seeding, "print(x, end='') or simulate(x)"), [0, 1, 2, 3])
    assert capsys.readouterr().out == "0123"


STATEFUL = """
import argparse, enum, functools, hashlib, io, queue, sqlite3, numpy as np
__name__ = "__main__"
STATE, COUNT = {"n": 0}, 0
def step(x): STATE["n"] += x; return STATE["n"]
def count():
    global COUNT
    COUNT += 1
    return COUNT
def update(w, x): w += x; return float(w[0])
NUMBERS = (n for n in range(9))
def advance(): return next(NUMBERS)
def fit(model, x): return update(model.coef, x)
class Mean:
    __slots__ = ("value",)
    def __init__(self): self.value = 0
    def __call__(self, x): self.value += x; return self.value
class Table(dict):
    def next(self): self.n = vars(self).get("n", 0) + 1; return self.n
def tick(): tick.n += 1; return tick.n
tick.n = 0
class Mode(enum.Flag): R = 1; W = 2
class Text:
    @functools.cached_property
    def size(self): return 3
def rebind(p): p.coef = p.coef + 1
def hide(a, x): a[x - 1] = np.ma.masked
def use(thing, method, *args): return getattr(thing, method)(*args)
def peek(file, x): return file.seek(0) if x > 9 else file.read(1)
def relax(): np.seterr(all="ignore")
class Tally:
    n = 0
    def next(self): Tally.n += 1; return Tally.n
"""


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("return [step(x) for x in xs]", "step: STATE"),
        ("return [count() for x in xs]", "count: COUNT"),
        ("mean = Mean()\nreturn [mean(x) for x in xs]", "mean.value"),
        ("tally = Tally()\nreturn [tally.next() for x in xs]", "Tally.n"),
        ("t = Table()\nreturn [t.next() for x in xs]", "t.n"),
        ("return [tick() for x in xs]", "tick.n"),
        ("w = np.zeros(1)\nreturn [update(w, x) for x in xs]", "w"),
        ("return [x + advance() for x in xs]", "advance: NUMBERS"),
        ("p = np.poly1d([1.0])\nreturn [fit(p, x) for x in xs]", "p"),
        ("p = np.polynomial.Polynomial([1])\nreturn [rebind(p) for x in xs]", "p"),
        ("a = np.ma.zeros(4)\nreturn [hide(a, x) for x in xs]", "a"),
        ("s = io.StringIO('abcd')\nreturn [use(s, 'read', 1) for x in xs]", "s"),
        ("s = io.StringIO('ab')\nreturn [peek(s, x) for x in xs]", "s"),
        ("n = argparse.Namespace(cache=[])\nreturn [use(n.cache, 'append', x) for x in xs]", "n"),
        ("h = hashlib.md5()\nreturn [use(h, 'update', b'a') for x in xs]", "h"),
        ("q = queue.SimpleQueue()\nreturn [use(q, 'put', x) for x in xs]", "q"),
        (
            "c = sqlite3.connect('')\nc.execute('create table t(a)')\nreturn [use(c, 'execute', 'insert into t values (1)') for x in xs]",
            "c",
        ),
        ("return [update(w, 1) for w in [np.zeros(1)] * 4]", "items"),
    ],
)
def test_a_share_that_changes_what_is_from_before_the_loop_fails_the_call(body, name):
    with pytest.raises(BundleError, match=f"the loop changes `{re.escape(name)}`"):
        in_two_jobs(body, [1, 2, 3, 4], STATEFUL)


def test_so_does_one_that_changes_a_setting():
    with numpy.errstate(), pytest.raises(BundleError, match="the loop changes the numpy errors"):
        in_two_jobs("return [relax() for x in xs]", [1, 2], STATEFUL)


@pytest.mark.parametrize(
    ("made", "method", "expected"),
    [
        ("sqlite3.connect('').execute('select 1 union select 2')", "fetchone", [(1,), (2,)]),
        (
            "type('Own', (sqlite3.Cursor,), {})(sqlite3.connect('')).execute('select 1')",
            "fetchone",
            [(1,), None],
        ),
        ("io.FileIO(sqlite3.__file__)", "read", [Path(sqlite3.__file__).read_bytes(), b""]),
    ],
)
def test_a_loop_that_uses_what_cannot_be_compared_runs_serially(made, method, expected):
    body = f"r = {made}\nfound = [use(r, {method!r}) for x in xs]\nr.close()\nreturn found"
    with pytest.warns(UserWarning, match="runs serially, as a change would not show in `r`"):
        assert in_two_jobs(body, [1, 2], STATEFUL) == expected


def test_a_change_is_seen_among_any_number_of_objects():
    top = STATEFUL + "ROWS = [[0] for _ in range(210_000)]\ndef bump(): ROWS[-1][0] += 1"
    with pytest.raises(BundleError, match="the loop changes `bump: ROWS`"):
        in_two_jobs("return [bump() for x in xs]", [1], top)


def test_what_python_caches_by_itself_is_no_change():
    body = "t = Text()\nreturn [abs(x) * t.size * (~Mode.R | Mode.R).value for x in xs]"
    assert in_two_jobs(body, [1, 2], STATEFUL) == [9, 18]


@pytest.fixture
def on_ray(monkeypatch):
    """Ray's tasks are made here in turn, each on a copy of what it is sent."""
    import cloudpickle

    ray = types.SimpleNamespace(
        cluster_resources=dict,
        cloudpickle=cloudpickle,
        remote=lambda **_: lambda task: types.SimpleNamespace(remote=task),
        put=bytes,
        get=bytes,
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(ray_driver, "connected", lambda: ray)

    def run(body, xs, top):
        function = define(body, top)
        return Split(function, find_main_loop(function), "cpu", ((xs, None), {}))()

    return run


def test_a_stored_share_opens():
    stored = b"cbundle_runner.wrappers.loops\nShare\n(Vdigest\n(I7\nlc__builtin__\nfrozenset\n)RNV\nt\x81."
    assert pickle.loads(stored).additions == [7]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("rng = make(0)\nreturn [draw(rng) for x in xs]", "`rng`"),
        ("return [draw(r) for r in [make(0)] * 4]", "`items[0]`"),
    ],
)
def test_copies_of_a_generator_on_ray_fail_the_call(on_ray, body, name):
    with pytest.raises(BundleError, match=f"{re.escape(name)} gave the same"):
        on_ray(body, [1, 2], RANDOM)


OBJECTS = """
import numpy as np
__name__ = "__main__"
class Node:
    def __init__(self, name, parent=None): self.name, self.parent = name, parent
def family(xs):
    root = Node("root")
    return root, [Node(x, root) for x in xs]
def chain(length): return Node(length, chain(length - 1)) if length else None
def first(nodes): return min(nodes, key=lambda node: node.name)
"""


@pytest.mark.parametrize(
    "body",
    [
        "r, ns = family(xs)\nd = {n: abs(n.name) for n in ns}\nreturn [*map(d.get, ns)]",
        "r, ns = family(xs)\nd = {r: 0}\nfor n in ns:\n    d[n.parent] += abs(1)\nreturn d[r]",
        "r, ns = family(xs)\nreturn [abs(n.parent is r) for n in ns]",
        "r, ns = family(xs)\ns = set(ns[1:])\nreturn [abs(n in s) for n in ns]",
        "s = set(family(xs)[1])\nfound = {first(s) for x in xs}\nreturn found <= s, len(found)",
        "rs = [{'x': x} for x in xs]\nkept = [r for r in rs if abs(r['x']) > 2]\nkept[0].clear()\nreturn rs",
        "fs = [lambda: 1, lambda: 2]\nd = {f: abs(f()) for f in fs}\nreturn d[fs[1]]",
        "c = {}\nrows = [np.array([c, abs(x)]) for x in xs]\nc[1] = 2\nreturn rows[3][0]",
        "c = {}\nrows = [(c, chain(200)) for x in xs]\nreturn rows[3][0] is c",
        "a = np.eye(4)\nrows = [a[abs(x) - 1] for x in xs]\nreturn np.stack(rows).tolist()",
    ],
)
def test_an_object_from_before_the_loop_stays_that_object(on_ray, body):
    serial = define(body, OBJECTS)([1, 2, 3, 4], None)
    assert in_two_jobs(body, [1, 2, 3, 4], OBJECTS) == serial
    assert on_ray(body, [1, 2, 3, 4], OBJECTS) == serial


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a = np.eye(4)\nrows = [a[abs(x)] for x in xs]\nrows[0].fill(7)\nreturn a", "adds views"),
        ("a = np.eye(4)\nrows = [a[abs(x)] for x in xs]\na.fill(7)\nreturn rows", "adds views"),
        (
            "p = np.poly1d(np.random.default_rng().random(2))\nreturn [p(x) for x in xs]",
            "in another: `p`",
        ),
        ("s = set(family([0, 0])[1])\nreturn {first(s) for x in xs}", "one of a set's members"),
        (
            "n = Node(np.random.default_rng().random())\nreturn [abs(n.name) for x in xs]",
            "in another: `n`",
        ),
    ],
)
def test_where_it_cannot_the_call_fails(body, words):
    with pytest.raises(BundleError, match=words):
        in_two_jobs(body, [1, 2], OBJECTS)


def test_an_attribute_that_the_loop_never_reads_may_differ_between_jobs():
    body = "n = Node(1, np.random.default_rng().random())\nreturn [abs(n.name) for x in xs]"
    assert in_two_jobs(body, [1, 2], OBJECTS) == [1, 1]


VALUES = st.sampled_from(
    [
        "x[0]",
        "0.1 * x[0]",
        "x[0]",
        "len(x)",
        "t",
        "len(table['k'])",
        "len(u)",
        "total",
        "len(out)",
        "len(alias)",
        "x.pop()",
    ]
)
FORMS = [
    *["out.append({})", "total += {}", "seen[x[0] % 2] = {}", "total = max(total, {})"] * 3,
    *[
        "t = {}",
        "t = {}",
        "u = [{}]",
        "u.append({})",
        "t += {}",
        "total = total * {}",
        "seen[0] += {}",
    ],
    *["u = x", "u = table['k']", "x.append({})", "table['k'].append({})", "continue", "total = {}"],
]
SIMPLE = st.builds(str.format, st.sampled_from(FORMS), VALUES)
BLOCKS = [
    "{}",
    "{}",
    "{}",
    "if x[0] % 2:\n    {}",
    "for _ in range(x[0]):\n    {}",
    "try:\n    {}\nexcept KeyError:\n    pass",
]


@settings(max_examples=120)
@given(
    alias=st.sampled_from(["[]", "[]", "[]", "out"]),
    statements=st.lists(
        st.builds(str.format, st.sampled_from(BLOCKS), SIMPLE), min_size=1, max_size=4
    ),
    also=st.sampled_from(["0", "0", "0", "t", "u"]),
    xs=st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=2), min_size=2, max_size=4),
)
def test_whatever_is_split_gives_the_serial_result(alias, statements, also, xs):
    body = textwrap.indent("\n".join(statements), "    ")
    function = define(
        f"out, seen, total, t, u = [], {{}}, 1, 5, []\nalias = {alias}\nfor x in xs:\n{body}\nreturn out, seen, total, xs, table, {also}"
    )
    try:
        split, serial = both(function, xs)
    except NotSplittable:
        return
    event("split")
    # Of two errors, the one that an addition raises is met later than it would be.
    assert split == serial or not (isinstance(split, str) or isinstance(serial, str))


def test_the_loop_that_does_the_work_is_chosen():
    body = (
        "out = []\nfor x in xs:\n    out.append(math.exp(x))\nreturn [round(float(v)) for v in out]"
    )
    assert find_main_loop(define(body)).accumulators == ("out",)


def test_jobs_agree_on_groups_and_notice_what_is_random():
    def over_jobs(body):
        function = define(body)
        arguments = (function, find_main_loop(function))
        given = (([1, -1, 2, 3, -3], {}), {})
        return Split(*arguments, "merge", given)(
            [Split(*arguments, "share", given)(n, 2) for n in (0, 1)]
        )

    assert over_jobs(
        "import itertools\nreturn {k: len(list(g)) for k, g in itertools.groupby(xs, abs)}"
    ) == {1: 2, 2: 1, 3: 2}
    with pytest.raises(BundleError, match="other items or values"):
        over_jobs("import random\nw = random.random()\nreturn [abs(w) for x in xs]")


def test_a_loop_whose_helper_changes_a_cached_value_runs_serially(user):
    done = user.script("""
        import functools, bundler
        @functools.cache
        def seen(): return []
        def note(x):
            seen().append(x)
            return len(seen())
        @bundler.remote(parallel=2)
        def count(xs):
            return [note(x) for x in xs]
        print(count([1, 2]))
    """)
    assert (done.stdout, "runs serially, as what `seen`" in done.stderr) == ("[1, 2]\n", True)


def test_jobs_notice_a_global_that_is_random(user):
    script = """
        import os, bundler
        OPTIONS = {}
        def prepare(): OPTIONS["salt"] = os.urandom(8)
        def salted(x): return OPTIONS["salt"]
        @bundler.remote(parallel=2)
        def run(xs):
            prepare()
            return [salted(x) for x in xs]
        try:
            run([1, 2])
        except bundler.BundleError as error:
            print(error.message)
    """
    assert user.script(script).stdout.endswith("in another: `OPTIONS`\n")
