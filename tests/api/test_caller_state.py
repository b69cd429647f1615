"""A call has its caller's seeds, settings and command line, or is refused."""

import functools
import pickle
import random
import textwrap

import numpy
import pytest

from bundle_runner.values.cache_entries import entries_of
from bundler.serialize.array_views import arrays_in, views_of
from bundler.serialize.seeded_generators import current_states

DRAW = """
    import random, sys, numpy as np, bundler
    def seed_all(number):
        random.seed(number)
        np.random.seed(number)
    def draw(_=None): return random.random(), np.random.rand()
    job = bundler.remote(draw)
"""


def run(user, script, start=""):
    return user.script(textwrap.dedent(start) + textwrap.dedent(script)).stdout.splitlines()


def test_blocking_calls_draw_what_they_would_at_home_and_so_does_the_caller(user):
    script = """
        for call, idle in ((draw, int), (job, bundler.remote(lambda: 0))):
            seed_all(0)
            print(draw(), call(), idle(), call(), draw())
    """
    at_home, in_jobs = run(user, script, DRAW)
    assert in_jobs == at_home


def test_calls_side_by_side_get_streams_that_differ_and_that_the_seed_repeats(user):
    script = """
        for _ in range(2):
            seed_all(0)
            drawn = [each.result() for each in (job.submit(), job.submit())]
            drawn += job.map(range(2), calls_per_job=2)
            with bundler.Executor(max_workers=1) as pool:
                drawn += pool.map(draw, range(2))
            print(*(number for pair in (*drawn, draw()) for number in pair))
        seed_all(0)
        print(*draw())
    """
    first, again, at_home = run(user, script, DRAW)
    assert (again, len(set(first.split()))) == (first, 14)
    assert first.startswith(at_home)


def test_an_unseeded_script_builds_the_same_bytes_though_its_function_seeds(user):
    script = "print(bundler.build(lambda: (seed_all(0), draw())).id)"
    assert run(user, script, DRAW) == run(user, script, DRAW)


@pytest.mark.parametrize("seed", [0, 2**70, 1.5, "text", None])
def test_a_seed_of_python_is_told_from_none(seed):
    before = random.getstate()
    random.seed(seed)
    try:
        assert ("random" in current_states()) == (seed is not None)
    finally:
        random.setstate(before)


def test_settings_reach_each_call_and_are_undone_on_a_worker(user):
    script = """
        import decimal, numpy as np, bundler
        def look(): return str(decimal.Decimal(1) / 3), np.geterr()["divide"]
        with bundler.Executor(max_workers=1) as pool:
            with decimal.localcontext() as context, np.errstate(all="raise"):
                context.prec = 4
                print(bundler.remote(look)() == pool.submit(look).result() == ("0.3333", "raise"))
            print(pool.submit(look).result() == look())
    """
    assert run(user, script) == ["True", "True"]


def test_the_command_line_reaches_only_code_that_reads_it_and_never_with_a_secret(user):
    script = """
        import argparse, sys, bundler
        def rate():
            parser = argparse.ArgumentParser()
            parser.add_argument("--lr")
            return parser.parse_args().lr
        sys.argv[1:] = ["--lr", "0.5"]
        print(bundler.remote(rate)())
        sys.argv[1:] = ["--password", "hunter22x"]
        bundler.build(lambda: argparse.ArgumentParser().parse_args([]))
        try:
            bundler.build(rate)
        except bundler.BundleError as error:
            print(error.message)
    """
    rate, refusal = run(user, script)
    assert (rate, refusal.startswith("sys.argv holds a value for --password")) == ("0.5", True)


def test_a_modules_closure_has_the_state_that_it_has_here(user):
    module = """
        def make():
            held = [1]
            return lambda: held[-1], held.append
        get, put = make()
    """
    script = "import bundler, lib\nlib.put(7)\nprint(bundler.remote(lambda: lib.get())())"
    assert run(user.write({"lib.py": module}), script) == ["7"]


def test_a_module_that_was_edited_since_its_import_is_refused_until_it_is_reloaded(user):
    script = """
        import importlib, pathlib, bundler, lib
        old = lib.f
        pathlib.Path("lib.py").write_text("def f(): return 'newer'")
        try:
            bundler.remote(lib.f)()
        except bundler.BundleError as error:
            print(error.hint)
        importlib.reload(lib)
        print(bundler.remote(lambda: (old(), lib.f()))())
    """
    assert run(user.write({"lib.py": "def f(): return 'old'"}), script) == [
        "call importlib.reload(lib), or start Python again",
        "('old', 'newer')",
    ]


def test_a_map_whose_jobs_would_draw_from_copies_of_one_generator_is_refused(user):
    script = """
        import random, numpy, bundler
        RNG, WHOLE = random.Random(0), numpy.random.default_rng()
        class Model:
            def __init__(self): self.rng = random.Random(0)
            def draw(self, i): return self.rng.random()
            def predict(self, i): return i
            seed = 0
        def reseeding(i):
            RNG.seed(i)
            return RNG.random()
        for function, shared in [
            (lambda i: Model.seed + RNG.random(), {}),
            (lambda i, g: g.random(), {"g": random.Random(0)}),
            (Model().draw, {}),
            (lambda i: WHOLE.spawn(1)[0].random(), {}),
            (reseeding, {}),
            (Model().predict, {}),
        ]:
            try:
                print(len(set(bundler.remote(function).map(range(2), **shared))))
            except bundler.BundleError as error:
                print(error.message.partition(" is a random generator")[0])
        with bundler.Executor(max_workers=1) as pool:
            print(*(bool(pool.submit(random.Random.random, RNG).exception()) for _ in range(2)))
    """
    refused = ["the global 'RNG'", "the argument 'g'", "'rng'", "the global 'WHOLE'"]
    assert run(user, script) == [*refused, "2", "2", "False True"]


def test_packed_calls_each_get_their_own_copy_of_a_large_argument(user):
    script = """
        import bundler
        def change(i, data):
            data[0] += 1
            return data[0]
        print(list(bundler.remote(change).map(range(3), data=bytearray(2 << 20), calls_per_job=3)))
    """
    assert run(user, script) == ["[1, 1, 1]"]


def test_a_reload_reaches_an_executors_workers(user):
    script = """
        import importlib, pathlib, bundler, lib
        def use(): return lib.f()
        with bundler.Executor(max_workers=1) as pool:
            print(pool.submit(use).result())
            pathlib.Path("lib.py").write_text("def f(): return 'newer'")
            print(pool.submit(use).result())
            importlib.reload(lib)
            print(pool.submit(use).result())
    """
    assert run(user.write({"lib.py": "def f(): return 'old'"}), script) == ["old", "old", "newer"]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 8])
def test_what_a_cache_holds_can_be_read(maxsize, typed):
    cached = functools.lru_cache(maxsize, typed)(lambda *args, **kwargs: {"n": len(args)})
    calls = [((), {}), ((1,), {}), (((1, 2),), {}), (("a", 2.0), {"b": 3, "c": ()}), ((), {"d": 1})]
    expected = [(args, kwargs, cached(*args, **kwargs)) for args, kwargs in calls]
    assert entries_of(cached) == expected


def test_a_cache_answers_as_at_home_unless_it_holds_what_the_machine_said(user):
    module = """
        import functools, os, sys
        SCALE = 1
        @functools.cache
        def scale(by=1): return SCALE * by
        @functools.lru_cache(2)
        def settings(): return {"lr": 1}
        @functools.cache
        def process(): return os.getpid()
        @functools.cache
        def set_up(): sys.setrecursionlimit(4321)
        class Box:
            size = 1
            @functools.cache
            def first_size(self): return self.size
    """
    script = """
        import os, sys, bundler, lib
        from lib import settings
        box = lib.Box()
        lib.scale(), lib.process(), lib.set_up(), box.first_size()
        lib.SCALE = box.size = settings()["lr"] = 5
        def look():
            lib.set_up()
            is_own = lib.process() == os.getpid() and sys.getrecursionlimit() == 4321
            return lib.scale(), lib.scale(by=2), settings()["lr"], box.first_size(), is_own
        def afresh():
            lib.scale.cache_clear()
            return lib.scale()
        print(bundler.remote(look)(), bundler.remote(afresh)())
        with bundler.Executor(max_workers=1) as pool:
            first = pool.submit(look).result()[0]
            lib.scale.cache_clear()
            print(first, pool.submit(look).result()[0])
    """
    assert run(user.write({"lib.py": module}), script) == ["(1, 10, 5, 1, True) 5", "1 5"]


def test_arrays_that_share_memory_here_share_it_in_the_job(user):
    script = """
        import gzip, numpy as np, bundler
        WHOLE = np.zeros((3, 4))
        PARTS = {"row": WHOLE[::-1][0], "fixed": np.broadcast_to(WHOLE[2], (2, 4))}
        def fill(column):
            PARTS["row"][:] = 1
            column += 2
            return WHOLE.sum().item(), PARTS["fixed"].sum().item(), PARTS["fixed"].flags.writeable
        print(bundler.remote(fill)(WHOLE[:, 1]), fill(WHOLE[:, 1]))
        table = np.random.default_rng(0).random((1000, 1000))
        columns = bundler.build(lambda a, b: 0, (table[:, 0], table[:900, 0]))
        print(len(gzip.open(columns.path).read()) < 2 << 20)
        def shift(top, bottom):
            top += 1
            return float(bottom.sum())
        slices = table[:600, 0], table[400:, 0]
        is_small = len(gzip.open((built := bundler.build(shift, slices)).path).read()) < 2 << 20
        print(is_small and bundler.remote(shift)(*slices) == shift(*slices))
    """
    assert run(user, script) == ["(10.0, 12.0, False) (10.0, 12.0, False)", "True", "True"]


def test_what_a_cache_has_read_from_outside_stays_here_unless_the_code_changes_it(user, tmp_path):
    (tmp_path / "private").write_text("hunter22x")
    module = f"""
        import functools, json, pathlib
        def text_of(path): return pathlib.Path(path).read_text()
        @functools.cache
        def phrase(): return text_of({str(tmp_path / "private")!r})
        @functools.cache
        def options(): return json.loads(text_of("options.json"))
        def use(given): return given or phrase(), options()
    """
    script = """
        import gzip, bundler, lib
        def main():
            lib.use("")
            chosen = lib.options()
            chosen["lr"] = 5
            print(b"hunter22x" in gzip.open((built := bundler.build(lib.use, ["x"])).path).read())
            print(bundler.remote(lib.use, guard=False)("x"))
        main()
    """
    user.write({"lib.py": module, "options.json": '{"lr": 1}'})
    assert run(user, script) == ["False", "('x', {'lr': 5})"]


@pytest.mark.parametrize(
    "change",
    [
        "lib.override(5)",
        "lib.apply(lib.options(), 5)",
        "lib.options().update(lr=5)",
        "chosen = lib.options(); chosen |= {'lr': 5}",
    ],
)
def test_any_of_the_users_code_may_have_changed_what_a_cache_has_read(user, change):
    module = """
        import functools, json
        @functools.cache
        def options(): return json.load(open("options.json"))
        def apply(settings, lr): settings["lr"] = lr
        def use(): return options()["lr"]
    """
    more = "def override(lr):\n    found = options()\n    found['lr'] = lr" * ("override" in change)
    user.write({"lib.py": textwrap.dedent(module) + more, "options.json": '{"lr": 1}'})
    script = (
        f"import bundler, lib\ndef main():\n    {change}\nmain()\nprint(bundler.remote(lib.use)())"
    )
    assert run(user, script) == ["5"]


def test_so_it_may_have_changed_what_a_default_remembers(user):
    module = """
        import json
        def options(name="options.json", memo={}):
            if name not in memo:
                memo[name] = json.load(open("options.json"))
            return memo[name]
    """
    user.write({"lib.py": module, "options.json": '{"lr": 1}'})
    script = "import bundler, lib\nlib.options()['lr'] = 5\nprint(bundler.remote(lib.options)())"
    assert run(user, script) == ["{'lr': 5}"]


def test_what_a_modules_function_keeps_in_its_defaults_is_as_at_home(user):
    module = """
        import collections, random
        UNSET, CONFIG = object(), {"opt": {"lr": 1}}
        def note(item, seen=[], other=UNSET, opt=CONFIG["opt"], *, turns=collections.Counter()):
            seen.append(item)
            turns[item] = len(turns)
            CONFIG["opt"]["lr"] = item if item == "b" else 1
            return list(seen), turns[item], other is UNSET, opt["lr"]
        def noise(_, rng=random.Random()): return rng.random()
    """
    script = """
        import bundler, lib
        lib.note("a")
        print(bundler.remote(lib.note)("b"), len(set(bundler.remote(lib.noise).map(range(2)))))
        with bundler.Executor(max_workers=1) as pool:
            pool.submit(lib.note, "c").result()
            lib.note("d")
            print(pool.submit(lib.note, "e").result())
    """
    assert run(user.write({"lib.py": module}), script) == [
        "(['a', 'b'], 1, True, 'b') 2",
        "(['a', 'd', 'e'], 2, True, 1)",
    ]


def test_what_was_read_from_outside_and_is_only_used_stays_here(user, tmp_path):
    (tmp_path / "private").write_text('{"url": "hunter22x"}')
    module = f"""
        import functools, json
        def read(): return json.load(open({str(tmp_path / "private")!r}))
        @functools.cache
        def settings(): return read()
        def remembered(memo={{}}): return memo.setdefault("all", read())
        def history(seen=[]): return seen.append(read())
        def once(function):
            value, times = None, []
            @functools.wraps(function)
            def wrapper():
                nonlocal value
                times.append(1.5)
                if value is None:
                    value = function()["url"]
                return value
            return wrapper
        @once
        def address(): return read()
        def state(known=dict(loaded=False)):
            if not known["loaded"]:
                known.update(read(), loaded=True)
        def connect(given, tries=0):
            tries += 1
        def use():
            url = settings()["url"].removeprefix("http")
            part = settings()["url"]
            part += url
            connect(settings(), 1)
            return remembered(), address(), state()
    """
    script = """
        import gzip, bundler, lib
        lib.use()
        print(b"hunter22x" in gzip.open((built := bundler.build(lib.use)).path).read())
        bundler.build(lib.history)
        lib.history()
        try:
            bundler.build(lib.history)
        except bundler.BundleError as error:
            print(error.message.partition(",")[0])
    """
    refusal = "history keeps values from earlier calls in 'seen'"
    assert run(user.write({"lib.py": module}), script) == ["False", refusal]


def test_what_is_kept_behind_a_decorator_is_as_at_home(user):
    module = """
        import functools
        def counted(function):
            calls, seen = 0, []
            @functools.wraps(function)
            def wrapper(*args):
                nonlocal calls
                calls += 1
                seen.append(calls)
                return list(seen), function(*args)
            return wrapper
        @counted
        @counted
        def note(item, items=[]):
            items.append(item)
            return list(items)
        class Tally:
            @classmethod
            def add(cls, items=[]):
                items.append(1)
                return len(items)
    """
    script = """
        import bundler, lib
        def use(): return lib.note("b"), lib.Tally.add()
        use()
        print(bundler.remote(use)() == use())
        with bundler.Executor(max_workers=1) as pool:
            print(*(pool.submit(use).result() == use() for _ in range(2)))
    """
    assert run(user.write({"lib.py": module}), script) == ["True", "True True"]


@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.parametrize("where", ["global", "argument"])
def test_a_modules_container_stays_one_object_with_all_that_holds_it(user, is_changed, where):
    module = """
        import collections, types
        CONFIG, LISTS, OPTIONS = {"lr": 1}, collections.defaultdict(list), types.SimpleNamespace(n=1)
        class Model:
            LAYERS = [1]
        def look(config=CONFIG): return config["lr"], len(LISTS[0]), OPTIONS.n, len(Model.LAYERS)
    """
    script = f"""
        import bundler, lib
        HELD = ((lib.CONFIG, lib.LISTS), [lib.OPTIONS, lib.Model.LAYERS])
        if {is_changed}:
            lib.CONFIG.update(lr=5, held=HELD)
        def change(held=None):
            (config, lists), (options, layers) = held{" or HELD" * (where == "global")}
            config["lr"] += 1
            options.n += 1
            lists[0].append(1), layers.append(1)
            return lib.look()
        given = [HELD] * {where == "argument"}
        print(bundler.remote(change, cache=True)(*given), change(*given), sep="\\n")
    """
    assert run(user.write({"lib.py": module}), script) == [f"({2 + 4 * is_changed}, 1, 2, 2)"] * 2


@pytest.mark.parametrize("seed", range(50))
def test_any_slices_of_a_wide_table_keep_their_values_and_overlaps(seed):
    chance = random.Random(seed)
    table = numpy.arange(40_000.0).reshape(40, 1000)

    def cut(size):
        start, step = chance.randrange(size // 2), chance.choice([1, 1, 2, -1])
        return slice(start, size, step) if step > 0 else slice(size, start, step)

    views = [table[cut(40), chance.choice([cut(6), 3, 999])] for _ in range(3)]
    steps = views_of(arrays_in(views))
    copies = pickle.loads(pickle.dumps([steps.get(id(view), view) for view in views]))
    for turn in range(3):
        views[turn] += turn + 1
        copies[turn] += turn + 1
    assert all(map(numpy.array_equal, views, copies))
