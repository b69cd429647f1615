"""A job gives the answer that the same call gives at home."""

import json
import re
import sys

from tests.support import CHECKOUT
from tests.support.pythons import find_python

OTHER_PYTHON = "3.12" if sys.version_info[:2] != (3, 12) else "3.11"


def run_script(user, text, **files):
    user.write({f"{name}.py": content for name, content in files.items()})
    return user.script(text)


def test_generated_scripts(user, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    done = user.execute([sys.executable, "-m", "tests.serialize.compare", "20"])
    assert json.loads(done.stdout) == {"same": 40}


def test_values_travel_both_ways(user):
    done = user.copy("same_answer").execute([sys.executable, "values.py", "--epochs", "500"])
    assert done.stdout == "15 cases\n"


def test_classes_and_closures_travel_both_ways_between_pythons(user):
    script = f"""
        import dataclasses, enum, typing, bundler
        class Mode(enum.Flag):
            A, B = 1, 2
        def make():
            @dataclasses.dataclass(frozen=True, order=True)
            class Pair:
                mode: Mode
                row: typing.Any = typing.NamedTuple("Row", [("n", int)])(3)
            return Pair(Mode.A | Mode.B), lambda n: n + 1
        def check(pair, add): return (pair.mode, add(pair.row.n)), make()
        bundle = bundler.build(check, make(), python={OTHER_PYTHON!r})
        seen, (pair, add) = bundler.ship(bundle, "local").result()
        print(seen == (pair.mode, add(pair.row.n)) == (Mode.A | Mode.B, 4), pair <= pair)
    """
    env = {"PATH": f"{find_python(OTHER_PYTHON).rpartition('/')[0]}:/usr/bin:/bin"}
    assert user.script(script, env=env).stdout == "True True\n"


def test_child_processes_see_the_script(user):
    done = user.copy("same_answer").execute([sys.executable, "children.py"])
    each_method = "Score(value=20.5), -20, Score(value=20.5)"
    # joblib's workers import the library afresh, as they do at home.
    expected = f"[[Score(value=0.1), Score(value=10.1)], {each_method}, {each_method}]"
    assert done.stdout.splitlines() == [expected, expected]


def test_a_worker_gets_each_new_definition_of_a_class(user):
    script = """
        import dataclasses, enum, bundler
        def ask(): return Config().lr, [colour.name for colour in Colour]
        with bundler.Executor("local", max_workers=1) as pool:
            @dataclasses.dataclass
            class Config: lr: float = 0.1
            class Colour(enum.Enum): RED = 1
            print(pool.submit(ask).result())
            @dataclasses.dataclass
            class Config: lr: float = 0.5
            class Colour(enum.Enum): BLUE = 1
            print(pool.submit(ask).result())
    """
    assert run_script(user, script).stdout == "(0.1, ['RED'])\n(0.5, ['BLUE'])\n"


def test_an_executor_notices_a_change_in_place(user):
    script = """
        import bundler, config
        OPTIONS = {"lr": 0}
        def ask(): return OPTIONS["lr"], len(config.SEEN)
        def other(): return OPTIONS["lr"]
        with bundler.Executor("local", max_workers=1) as pool:
            futures = []
            for OPTIONS["lr"] in (1, 2, 1):
                config.SEEN.append(0)
                futures += [pool.submit(ask), pool.submit(other)]
            print(*(future.result() for future in futures))
    """
    assert run_script(user, script, config="SEEN = []").stdout == "(1, 1) 1 (2, 2) 2 (1, 3) 1\n"


def test_an_argument_that_is_a_global_stays_that_object(user):
    script = """
        import bundler
        SEEN = []
        def add(seen):
            seen.append(1)
            return SEEN
        print(bundler.remote(add, cluster="local")(SEEN))
    """
    assert run_script(user, script).stdout == "[1]\n"


def test_a_later_job_knows_the_classes_that_an_earlier_one_was_given(user):
    script = """
        import dataclasses, bundler
        @dataclasses.dataclass
        class Config: lr: int
        same = bundler.remote(lambda value: value, cluster="local")
        print(same(same.submit(same.submit(Config(1)))))
    """
    assert run_script(user, script).stdout == "Config(lr=1)\n"


def test_a_bundle_is_reproducible_and_holds_nothing_that_only_a_word_names(user):
    script = """
        from __future__ import annotations
        import os, typing, bundler
        data = os.urandom(8)
        def main():
            class Config:
                mode: typing.Literal["data"]
                size: typing.Annotated[int, "size of the data"]
            def run():
                "Reads the data."
                return Config, eval("1")
            print(bundler.build(run).id)
        main()
    """
    assert run_script(user, script).stdout == run_script(user, script).stdout


def test_a_result_that_exits_when_loaded_fails_its_own_call(user):
    tool = """
        import os, sys
        if "IN_THE_JOB" not in os.environ: sys.exit("not on this machine")
        class Report: pass
    """
    script = """
        import bundler
        def work():
            import tool
            return tool.Report()
        with bundler.Executor("local", max_workers=1, env={"IN_THE_JOB": "1"}) as pool:
            bad, good = pool.submit(work), pool.submit(abs, -1)
            print(good.result(), bad.exception())
    """
    said = run_script(user, script, tool=tool).stdout
    assert said.startswith("1 the result of job")
    assert "cannot be loaded here: not on this machine" in said


def test_inspect_says_which_globals_were_sent(user):
    config = (
        "import os\nLR = 1\nSEED = 2\nUSER = os.environ.get('USER')\ndef f(): return LR, SEED, USER"
    )
    script = """
        import bundler, config
        config.LR, SCALE = 5, 3
        bundler.build(lambda: (SCALE, config.f()), output="b.tar.gz")
    """
    run_script(user, script, config=config)
    listed = json.loads(user.bundle("inspect", "b.tar.gz", "--json").stdout)["global_values"]
    assert {each["name"]: each["value"] for each in listed} == {
        "__main__.SCALE": "sent",
        "__main__.config": "imported",
        "config.LR": "sent",
        "config.SEED": "imported",
        "config.USER": "imported",
        "config.f": "imported",
    }
    assert "  sent        SCALE  config.LR\n" in user.bundle("inspect", "b.tar.gz").stdout


def test_a_change_to_what_cannot_be_pickled_travels_by_itself_or_is_refused(user):
    config = "import threading, types\nLOCK, MODEL = None, types.SimpleNamespace(k=1, lock=threading.Lock())"
    script = """
        import threading, bundler, config
        config.LOCK, config.MODEL.k = threading.Lock(), 5
        print(bundler.remote(lambda: config.MODEL.k)())
        try:
            bundler.build(lambda: config.LOCK)
        except bundler.BundleError as error:
            print(error.message)
    """
    said = run_script(user, script, config=config).stdout
    assert said.startswith("5\nthe script sets config.LOCK, which cannot be pickled")


STORE = """
    import itertools, os, sqlite3, threading
    class Registry:
        def __init__(self):
            self.lock, self.names, self.process = threading.Lock(), [], [str(os.getpid())]
        def add(self, name):
            with self.lock:
                self.names.append(name * len(self.process))
    class Counter:
        def __init__(self, start): self.count = len(start)
        def tick(self): self.count += 1
    REGISTRY, TICKS = Registry(), Counter(os.environ.get("UNSET", ""))
    NUMBERS, UNUSED, DB = (n for n in itertools.count()), sqlite3.connect(""), None
    add = REGISTRY.add
    def number(): return next(NUMBERS)
    def db():
        global DB
        if DB is None:
            DB = sqlite3.connect("")
        return DB
    def look(): return REGISTRY.names, TICKS.count, db().total_changes, UNUSED.total_changes
    paths = {"own": os.getpid()}
    def is_jobs_own(): return REGISTRY.process == [str(paths["own"])] == [str(os.getpid())]
"""


def test_what_a_method_has_changed_travels_though_its_object_has_a_lock(user):
    script = """
        import bundler, store
        store.add("a"), store.TICKS.tick(), store.db()
        def helper():
            paths = {}
            paths["own"] = 1
        helper()
        print(bundler.remote(lambda: (store.look(), store.is_jobs_own()), cluster="local")())
    """
    assert run_script(user, script, store=STORE).stdout == "((['a'], 1, 0, 0), True)\n"


def test_a_global_with_no_pickle_is_refused_once_the_script_may_have_changed_it(user):
    script = """
        import bundler, store
        bundler.build(store.number)
        store.number()
        bundler.build(store.number, exclude=["store.NUMBERS"])
        try:
            bundler.build(store.number)
        except bundler.BundleError as error:
            print(error.message)
        store.db().executescript("create table t(a); insert into t values (1)")
        try:
            bundler.build(store.db)
        except bundler.BundleError as error:
            print(error.message)
    """
    first, second = run_script(user, script, store=STORE).stdout.splitlines()
    assert first.startswith("store.NUMBERS holds a generator that cannot be pickled")
    assert second.startswith("store.DB holds a Connection")


def test_so_is_one_that_was_made_on_first_use(user):
    store = """
        import queue
        WAITING = None
        def waiting():
            global WAITING
            if WAITING is None:
                WAITING = queue.Queue()
            return WAITING
    """
    script = """
        import bundler, store
        store.waiting().put(1)
        try:
            bundler.build(store.waiting)
        except bundler.BundleError as error:
            print(error.message)
    """
    assert run_script(user, script, store=store).stdout.startswith("store.WAITING holds a Queue")


def test_check_reads_which_global_a_pickle_imports(user):
    script = """
        import dataclasses, bundler
        from os import environ
        @dataclasses.dataclass
        class Row: size: int | None = None
        bundler.build(lambda: (Row(), environ), output="b.tar.gz")
    """
    user.write({"pyproject.toml": "[tool.bundle.check]\npickle_classes = []"})
    user.script(script)
    said = user.bundle("check", "b.tar.gz", expect=1)
    assert re.findall(r"pkl names (\S+)", said.stdout + said.stderr) == ["os.environ"]


def test_a_time_zone_and_a_context_variable_are_never_lost(user):
    script = """
        import contextvars, os, time, bundler
        level = contextvars.ContextVar("level", default=0)
        level.set(3)
        os.environ["TZ"] = "Asia/Tokyo"
        time.tzset()
        for function in (lambda: level.get(), lambda: time.localtime(0).tm_hour):
            try:
                print(bundler.remote(function, cluster="local")() == function())
            except bundler.BundleError as error:
                print(error.exit_code == 2)
    """
    assert user.script(script).stdout == "True\nTrue\n"
