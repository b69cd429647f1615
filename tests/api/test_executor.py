"""`bundler.Executor` keeps the standard library's contract, with workers that are real jobs."""

import textwrap

import pytest

import bundler
from tests.support.user import eventually

HEADING = """
import asyncio, concurrent.futures as cf, functools, multiprocessing, logging, os, pickle, sys, time
import bundler

# These scripts have no main guard, which the standard pool needs unless it forks.
ForkingExecutor = functools.partial(cf.ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork"))

def pid(wait=0):
    time.sleep(wait)
    return os.getpid()

def until(condition):
    while not condition():
        time.sleep(0.02)
"""


def run(user, body, expect=0):
    return user.script(HEADING + textwrap.dedent(body), expect).stdout.splitlines()


def states(user):
    return [job["state"] for job in user.json("jobs")["jobs"]]


@pytest.mark.parametrize("executor", ["ForkingExecutor", "bundler.Executor"])
def test_the_same_program_gives_the_same_on_the_standard_executor(user, executor):
    assert run(
        user,
        f"""
        with {executor}(max_workers=2) as pool:
            futures, called = [pool.submit(divmod, 6, n) for n in (1, 0, 4)], []
            futures[0].add_done_callback(called.append)
            print(len(cf.wait(futures).done), len(list(cf.as_completed(futures))), futures[2].result())
            print(repr(futures[1].exception()).partition("(")[0], futures[0].cancel())
            print(list(pool.map(pow, range(7), [2] * 9, chunksize=3)), called == futures[:1])
            async def main():
                return await asyncio.get_running_loop().run_in_executor(pool, abs, -3)
            print(asyncio.run(main()))
            try:
                list(pool.map(pid, [2], timeout=0.1))
            except cf.TimeoutError:
                print("late")
            slow = [pool.submit(pid, 0.5) for _ in range(30)]
            pool.shutdown(cancel_futures=True)
            print(all(f.done() for f in slow), slow[-1].cancelled())
        try:
            pool.submit(pid)
        except RuntimeError as error:
            print(error)
    """,
    ) == [
        "3 3 (1, 2)",
        "ZeroDivisionError False",
        "[0, 1, 4, 9, 16, 25, 36] True",
        "3",
        "late",
        "True True",
        "cannot schedule new futures after shutdown",
    ]
    assert set(states(user)) <= {"succeeded", "cancelled"}


def test_workers_stay_or_serve_one_call_each(user):
    assert run(
        user,
        """
        for calls in (None, 1):
            with bundler.Executor(max_workers=1, calls_per_worker=calls) as pool:
                futures = [pool.submit(pid) for _ in range(3)]
            print(len({f.result() for f in futures}), len({f.job.id for f in futures}))
    """,
    ) == ["1 1", "3 3"]


def test_a_worker_that_is_ahead_of_need_takes_on_new_code_and_its_initializer(user):
    user.write(
        {
            "late.py": "import attr\ndef name(): return attr.__name__",
            "broken.py": "def f():\n    import no_such_package",
        }
    )
    assert run(
        user,
        """
        import broken
        def start(value):
            os.environ["SET"] = value
        def late_name():
            import late
            return late.name(), os.environ["SET"]
        with bundler.Executor(max_workers=1, min_workers=1, initializer=start, initargs=["yes"]) as pool:
            first = pool.submit(pid)
            first.result()
            print("no_such_package" in str(pool.submit(broken.f).exception()))
            second = pool.submit(late_name)
            print(second.result(), first.job.id == second.job.id)
            print(pool.options(env={"A": "b"}).submit(os.getenv, "A").result())
    """,
    ) == ["True", "('attr', 'yes') True", "b"]


def test_a_call_whose_worker_dies_fails_with_the_cause_or_is_retried(user, tmp_path):
    assert run(
        user,
        f"""
        def fragile(mark, whole_job):
            if not os.path.exists(mark):
                open(mark, "w").close()
                os.kill(os.getppid(), 9) if whole_job else os.abort()
                time.sleep(60)
            return "again"
        for retries in (0, 1):
            with bundler.Executor(max_workers=1, retries=retries) as pool:
                for whole_job in (False, True):
                    future = pool.submit(fragile, f"{tmp_path}/{{retries}}{{whole_job}}", whole_job)
                    print(future.exception() and future.exception().state or future.result())
                print(pool.submit(abs, -1).result())
    """,
    ) == ["failed", "lost", "1", "again", "again", "1"]


def test_a_call_can_be_aborted_at_any_time(user):
    assert run(
        user,
        """
        with bundler.Executor(max_workers=1) as pool:
            early = pool.submit(pid, 600)
            print(early.job, early.abort(), early.cancelled())
            running = pool.submit(pid, 600)
            until(running.running)
            time.sleep(1)
            print(running.cancel(), running.abort(), type(running.exception()).__name__)
            print(pool.submit(abs, -2).result())
    """,
    ) == ["None True True", "False True CancelledError", "2"]


def test_logs_are_forwarded(user):
    assert sorted(
        run(
            user,
            """
        logging.basicConfig(stream=sys.stdout, level="INFO", format="%(name)s %(levelname)s %(message)s")
        def talk():
            logging.getLogger("mine").warning("%d%%", 5)
            print("said")
        with bundler.Executor() as pool:
            pool.submit(talk)
    """,
        )
    ) == ["bundler.worker INFO said", "mine WARNING 5%"]


def test_workers_end_when_idle_or_near_their_limit_and_are_replaced(user):
    assert run(
        user,
        """
        with bundler.Executor(max_workers=1, idle_timeout=0.5) as pool:
            first = pool.submit(pid)
            first.result()
            until(lambda: first.job.status() == "succeeded")
            print(pool.submit(pid).result() != first.result())
        with bundler.Executor(max_workers=1, time="6s") as pool:
            print(len(set(pool.map(pid, [0.3] * 22))) > 1)
    """,
    ) == ["True", "True"]
    assert set(states(user)) <= {"succeeded", "cancelled"}


def test_a_busy_worker_ends_when_its_client_is_gone(user):
    run(
        user,
        """
        future = bundler.Executor(idle_timeout=1).submit(pid, 600)
        until(future.running)
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    """,
        expect=-9,
    )
    eventually(lambda: states(user) == ["cancelled"], pause=1)
    assert "Executor has been silent" in user.json("status")["error"]["message"]


def test_python_waits_at_exit_and_many_calls_share_round_trips(user):
    assert run(
        user,
        """
        from bundler.transport.agent import Agent
        appends, append = [], Agent.append
        Agent.append = lambda *a: (appends.append(1), append(*a))
        gate = os.path.abspath("../gate")
        def wait_for_gate(): until(lambda: os.path.exists(gate))
        pool = bundler.Executor(max_workers=2, initializer=wait_for_gate)
        results = pool.map(abs, range(5000))
        open(gate, "w").close()  # Until now no call ends, so none is sent alone for want of others.
        print(sum(results), len(appends) < 500)
        pool.submit(pid, 1).add_done_callback(lambda future: print("waited"))
    """,
    ) == ["12497500 True", "waited"]
    assert set(states(user)) <= {"succeeded", "cancelled"}


def test_workers_that_cannot_start_fail_the_calls(user):
    assert run(
        user,
        """
        with bundler.Executor(cpus=4096) as pool:
            error = pool.submit(pid).exception()
            print(error.message.partition(";")[0])
            for each in (error, pickle.loads(pickle.dumps(error))):
                print(isinstance(each, cf.BrokenExecutor), isinstance(each, bundler.BundleError), str(each) == str(error))
            unsent = pool.submit(pid, open(__file__)).exception()
            print(type(unsent).__name__, isinstance(unsent, cf.BrokenExecutor))
    """,
    ) == ["local can never grant --cpus 4096", *["True True True"] * 2, "BundleError False"]


def test_workers_that_die_as_they_start_break_the_executor(user):
    only_in_jobs = "case $0 in */runs/*) false; esac"
    user.write({"pyproject.toml": f"[tool.bundle.clusters.local]\nsetup = ['{only_in_jobs}']"})
    assert run(
        user,
        """
        with bundler.Executor(max_workers=1) as pool:
            error = pool.submit(pid).exception()
        print(isinstance(error, cf.BrokenExecutor), isinstance(error, bundler.JobError), error.state)
    """,
    ) == ["True True lost"]


def test_further_modules_add_to_an_executors_and_replace_a_functions(user):
    recorder = 'module() { shift; export LOADED="$LOADED $*"; }'
    profile = f"[tool.bundle.clusters.local]\nsetup = ['{recorder}']\nmodules = ['site']"
    assert run(
        user.write({"pyproject.toml": profile}),
        """
        def loaded(): return " ".join(os.environ["LOADED"].split())
        print(bundler.remote(modules=["a"], venv=sys.prefix)(loaded).options(modules=["b"])())
        with bundler.Executor(modules=["a"], venv=sys.prefix) as pool:
            print(pool.options(modules=["b"]).submit(loaded).result())
            print(pool.options(modules=["b"]).options(modules=["c"]).submit(loaded).result())
    """,
    ) == ["site b", "site a b", "site a c"]


def test_a_kept_worker_makes_way_and_one_calls_missing_import_spoils_no_other(user):
    user.write({"broken.py": "def f():\n    import no_such_package"})
    assert run(
        user,
        """
        import broken
        late = bundler.remote(pid).submit(2)
        with bundler.Executor(max_workers=1, min_workers=1) as pool:
            futures = [pool.submit(bool, late), pool.submit(broken.f), pool.options(time="5m").submit(abs, -2)]
            print([future.exception() is None for future in futures])
    """,
    ) == ["[True, False, True]"]
    assert len(states(user)) < 7


def test_a_reloaded_module_is_run_as_it_now_is(user):
    user.write({"mod.py": "def f(): return 'old'"})
    assert run(
        user,
        """
        import importlib, mod
        with bundler.Executor(max_workers=1) as pool:
            print(pool.submit(mod.f).result())
            open("mod.py", "w").write("def f(): return 'brand new'")
            print(pool.submit(importlib.reload(mod).f).result())
    """,
    ) == ["old", "brand new"]


def test_slow_calls_that_were_sent_ahead_are_handed_back(user):
    assert run(
        user,
        """
        with bundler.Executor(max_workers=1) as pool:
            list(pool.map(pid, [0] * 20))
            slow = [pool.submit(pid, 1.5) for _ in range(20)]
            slow[0].result()
            pool.shutdown(cancel_futures=True)
        print(sum(not future.cancelled() and not future.exception() for future in slow) < 5)
    """,
    ) == ["True"]


def test_an_idle_worker_does_not_hold_this_machines_queue(user):
    user.write({"pyproject.toml": "[tool.bundle.clusters.local]\ntotal_cpus = 1"})
    assert run(
        user,
        """
        with bundler.Executor(idle_timeout="1h") as pool:
            pool.submit(pid).result()
            job = bundler.remote(pid).submit(1)
            bundler.barrier()
            print(pool.submit(abs, -1).result(), job.status())
    """,
    ) == ["1 succeeded"]


def test_a_call_sees_globals_as_they_were_bound_when_it_was_submitted(user):
    module = "SCALE = 2\nclass Config:\n    size = 2\ndef read(): return SCALE, Config.size"
    assert run(
        user.write({"mod.py": module}),
        """
        import mod
        SCALE = 2
        def one(): return SCALE
        def other(): return one()
        with bundler.Executor(max_workers=1) as pool:
            futures = []
            for SCALE, function in [(2, one), (2, other), (3, one), (2, other), (2, one)]:
                futures.append(pool.submit(function))
            print([future.result() for future in futures])
            for mod.SCALE, mod.Config.size in [(2, 2), (3, 2), (3, 4), (2, 2)]:
                print(pool.submit(mod.read).result())
    """,
    ) == ["[2, 2, 3, 2, 2]", "(2, 2)", "(3, 2)", "(3, 4)", "(2, 2)"]


def test_a_call_that_was_overtaken_keeps_its_globals(user, tmp_path):
    assert run(
        user.write({"mod.py": "SCALE = 2\ndef read(_): return SCALE"}),
        f"""
        import mod
        def gate(): until(lambda: os.path.exists("{tmp_path}/open"))
        with bundler.Executor(max_workers=1) as pool:
            early = pool.submit(mod.read, bundler.remote(gate).submit())
            mod.SCALE = 3
            print(pool.submit(mod.read, 0).result())
            open("{tmp_path}/open", "w").close()
            print(early.result())
    """,
    ) == ["3", "2"]


def test_a_global_that_the_initializer_sets_is_kept(user):
    assert run(
        user,
        """
        MODEL = None
        def start():
            global MODEL
            MODEL = "loaded"
        def use(): return MODEL, SCALE
        with bundler.Executor(max_workers=1, initializer=start) as pool:
            for SCALE in (1, 2):
                print(*pool.submit(use).result())
    """,
    ) == ["loaded 1", "loaded 2"]


def test_what_the_initializer_fills_in_place_is_kept(user):
    assert run(
        user,
        """
        TABLE = {}
        class Settings: model = None
        def start(): TABLE["model"], Settings.model = "a", "b"
        def use(): return TABLE.get("model"), Settings.model
        with bundler.Executor(max_workers=1, initializer=start) as pool:
            print(*pool.submit(use).result())
    """,
    ) == ["a b"]


def test_code_among_the_arguments_has_its_globals_on_every_path(user):
    user.write({"lib.py": "K = 1\ndef k(): return K\nclass Box:\n    def __call__(self): return K"})
    assert run(
        user,
        """
        import lib
        def apply(function): return function()
        with bundler.Executor(max_workers=1) as pool:
            for lib.K, given in ((2, int), (3, lib.k), (4, lib.Box()), (1, lib.k)):
                print(pool.submit(apply, given).result())
        lib.K, remote = 5, bundler.remote(apply)
        with bundler.batch():
            held = remote.submit(lib.k)
        print(remote(lib.k), *remote.map([lib.Box(), lib.Box()], calls_per_job=2), held.result())
    """,
    ) == ["0", "3", "4", "1", "5 5 5 5"]


def test_code_among_the_initializers_arguments_has_its_globals(user):
    assert run(
        user.write({"lib.py": "K = 1\ndef k(): return K"}),
        """
        import lib
        lib.K = 5
        def start(function): os.environ["SEEN"] = str(function())
        with bundler.Executor(max_workers=1, initializer=start, initargs=[lib.k]) as pool:
            print(pool.submit(os.getenv, "SEEN").result())
    """,
    ) == ["5"]


def test_a_functions_own_options_are_said_once_to_be_ignored(user):
    assert run(
        user,
        """
        import warnings
        with warnings.catch_warnings(record=True) as said, bundler.Executor(max_workers=1, time="5m") as pool:
            warnings.simplefilter("always", UserWarning)
            list(pool.map(bundler.remote(time="5m")(until), [object]))
            list(pool.map(bundler.remote(time="5m", gpus=1)(pid), [0, 0]))
        print(*(str(each.message).partition(":")[0] for each in said))
    """,
    ) == ["the Executor ignores the options of pid (gpus)"]


@pytest.mark.parametrize(
    ("keyword", "fix"),
    [("workers", "max_workers=2"), ("n_workers", "max_workers=2"), ("min_worker", "min_workers")],
)
def test_a_wrong_keyword_fails_at_once_with_the_right_one(keyword, fix):
    with pytest.raises(bundler.BundleError, match=keyword) as caught:
        bundler.Executor(**{keyword: 2})
    assert fix in caught.value.hint


def test_a_call_sees_a_change_in_place_of_any_size_or_kind(user):
    assert run(
        user,
        """
        LARGE, CONFIG = bytearray(1 << 20), {"lr": 0, "schedule": lambda: 1}
        def counter():
            count = 0
            def step(by):
                nonlocal count
                count += by
                return count
            return step
        step = counter()
        def read(): return LARGE[-1], CONFIG["lr"], step(0)
        with bundler.Executor(max_workers=1) as pool:
            print(pool.submit(read).result())
            LARGE[-1] = 1
            print(pool.submit(read).result())
            CONFIG["lr"] = 1
            print(pool.submit(read).result())
            step(1)
            print(pool.submit(read).result())
    """,
    ) == ["(0, 0, 0)", "(1, 0, 0)", "(1, 1, 0)", "(1, 1, 1)"]


def test_a_call_sees_files_as_they_are_now_and_modules_as_they_were_imported(user):
    module = "import pathlib\ndef read(): return sorted(f.read_text() for f in pathlib.Path('data').iterdir())"
    assert run(
        user.write({"data/a": "1", "mod.py": module}),
        """
        import pathlib, mod
        with bundler.Executor(max_workers=1) as pool:
            print(pool.submit(mod.read).result())
            pathlib.Path("mod.py").write_text("def read(): return 'edited'")
            for name, text in (("a", "2"), ("b", "3")):
                pathlib.Path("data", name).write_text(text)
                print(pool.submit(mod.read).result())
            os.remove("data/a")
            print(pool.submit(mod.read).result())
    """,
    ) == ["['1']", "['2']", "['2', '3']", "['3']"]
