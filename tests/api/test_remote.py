"""The decorator, maps, batches and dependencies, on a machine with no configuration."""

import subprocess
import sys

import pytest

import bundler
from tests.support import CHECKOUT

LIBRARY = """
    import os, time
    import bundler

    @bundler.remote
    def double(x):
        return 2 * x

    @bundler.remote(cpus=1)
    def nested(x):
        try:
            double.submit(x)
        except bundler.BundleError as error:
            return double(x), error.message

    @bundler.remote
    def shaky(x, gate):
        print("call", x)
        if x == 1 and not os.path.exists(gate):
            raise KeyError(x)
        if x == 2 and not os.path.exists(gate):
            os.abort()
        return x, bundler.context().attempt, bundler.context().task_index

    @bundler.remote
    def stamp(wait=0, fail=False):
        time.sleep(wait)
        assert not fail
        return time.time()
"""


@pytest.fixture
def user(user):
    return user.write({"lib.py": LIBRARY})


def lines(user, script):
    return user.script(script).stdout.splitlines()


def test_each_way_to_call(user):
    done = user.script("""
        import asyncio, pickle, bundler
        from lib import double, nested

        class Box:
            def __init__(self, n): self.n = n

            @bundler.remote
            def grown(self, by): return Box(self.n + by)

        @bundler.remote
        def factorial(n):
            print("at", n)
            return n * factorial(n - 1) if n else 1

        async def both():
            return await asyncio.gather(double.submit(1), double.options(name="two").submit(2))

        print(factorial(3), double.local(4), nested(5), asyncio.run(both()))
        print(isinstance(Box(1).grown(2), Box), pickle.loads(pickle.dumps(double.submit(6))).result())
    """)
    assert done.stdout == "6 8 (10, 'a job cannot build or submit other jobs') [2, 4]\nTrue 12\n"
    assert done.stderr.count("jobs run on this machine") == 1
    assert "at 3\nat 2\n" in done.stderr


def test_mistakes_fail_before_any_job(user):
    assert lines(
        user,
        """
        import os, bundler
        from lib import double
        for wrong in (lambda: double(1, 2), lambda: double.options(gpu=1), lambda: double.map([1], throttle=0)):
            try:
                wrong()
            except (TypeError, bundler.BundleError) as error:
                print(getattr(error, "hint", error))
        print(list(double.map([])), double.map([]).result())
    """,
    ) == [
        "double(): too many positional arguments",
        "did you mean 'gpus'?",
        "give a whole number, 1 or more",
        "[] []",
    ]
    assert user.json("jobs") == {"jobs": []}


def test_a_runaway_loop_is_stopped(user):
    done = user.script(
        "from lib import double\nwhile True: double.submit(1)", 1, {"BUNDLE_MAX_JOBS": "2"}
    )
    assert "runaway loop" in done.stderr
    assert len(user.json("jobs")["jobs"]) == 2


def test_one_failure_loses_no_other_result_and_retry_makes_only_what_is_missing(user, tmp_path):
    *states, job = lines(
        user,
        f"""
        from lib import shaky
        calls = shaky.map(range(6), gate={str(tmp_path / "gate")!r}, calls_per_job=4)
        for job in sorted(calls.as_completed(), key=lambda job: job.id):
            try:
                print(job.result()[0])
            except Exception as error:
                print(type(error).__name__, "shaky" in str(error.__cause__))
        print(calls.id)
    """,
    )
    assert states == ["0", "KeyError True", "JobError True", "3", "4", "5"]
    assert f"job {job}.1 raised KeyError" in user.bundle("status", job).stdout
    assert user.json("result", f"{job}.3")["result"] == [3, 0, 3]
    (tmp_path / "gate").touch()
    assert user.json("retry", job)["result"] == [[n, int(n in (1, 2)), n] for n in range(6)]
    assert user.bundle("logs", f"{job}.0").stdout.count("call 0") == 1
    assert "has succeeded" in user.refused("retry", job)


def test_many_calls_need_few_jobs_and_files(user, tmp_path):
    user.write({"pyproject.toml": "[tool.bundle.clusters.local]\nmax_jobs = 3"})
    done = user.script("""
        import itertools, bundler
        big = bytes(1_000_000)
        add = bundler.remote(lambda x, data: x + len(data))
        print(list(add.map(range(5000), itertools.repeat(big))) == list(range(10**6, 10**6 + 5000)))
    """)
    assert done.stdout == "True\n"
    assert "each makes 1,667 calls" in done.stderr
    files = [file for file in (tmp_path / "home/host/runs").rglob("*") if file.is_file()]
    assert len(files) < 50
    assert sum(file.stat().st_size for file in files) < 5_000_000


def test_a_batch_groups_functions_by_their_options(user):
    assert lines(
        user,
        """
        import bundler
        from lib import double, nested, stamp
        with bundler.batch(calls_per_job=10):
            jobs = [double.submit(1), stamp.submit(), nested.submit(2), double.submit(3)]
            later = double.submit(jobs[0])
        print(len({job.id.partition(".")[0] for job in jobs}), jobs[2].result()[0], later.result())
        try:
            with bundler.batch():
                never = double.submit(1)
                raise KeyError
        except KeyError:
            try:
                never.result()
            except bundler.BundleError as error:
                print(error.message)
    """,
    ) == ["2 4 4", "this call was never queued: its batch failed"]
    assert len(user.json("jobs")["jobs"]) == 3


def test_a_pipeline_runs_on_after_its_script_has_gone(user):
    [last] = lines(
        user,
        """
        import dataclasses, time, bundler
        from lib import double

        @dataclasses.dataclass
        class Sample:
            values: list

        @bundler.remote
        def make():
            time.sleep(2)
            return Sample([1, 2])

        @bundler.remote
        def total(sample, more):
            return sum(sample.values) + sum(more["doubled"])

        print(total.submit(make.submit(), {"doubled": double.map(double.map([1, 2]))}).id)
    """,
    )
    assert user.json("result", last)["result"] == 15


def test_after_and_barriers_order_jobs(user):
    assert lines(
        user,
        """
        import bundler
        from lib import stamp
        bad = stamp.submit(3, fail=True)
        needs = stamp.options(after=bad).submit()
        anyway = stamp.options(after_any=[bad]).submit(1)
        bundler.barrier()
        print(stamp() > anyway.result(), bad.status())
        try:
            needs.result()
        except bundler.JobError as error:
            print(error.state, bad.id in error.message)
    """,
    ) == ["True failed", "cancelled True"]


def test_a_loop_is_split_over_jobs_or_runs_serially_with_a_warning(user):
    done = user.script("""
        import os, bundler

        @bundler.remote(parallel=3)
        def inverses(xs):
            out, pids = [], set()
            for x in xs:
                out.append(1 / x)
                pids.add(os.getpid())
            return out, len(pids)

        @bundler.remote(parallel=3)
        def running(xs):
            total, out = 0, []
            for x in xs:
                total += x
                out.append(total)
            return out

        print(inverses([1, 2, 4, 5]), running([1, 2]))
        try:
            inverses([1, 0])
        except ZeroDivisionError as error:
            print("1 / x" in str(error.__cause__))
    """)
    assert done.stdout == "([1.0, 0.5, 0.25, 0.2], 3) [1, 3]\nTrue\n"
    assert "script.py:16: running runs serially, as `total` is read" in done.stderr


def test_decorating_loads_none_of_the_machinery(user):
    [loaded] = lines(user, "import sys, lib; print(*sys.modules)")
    assert not {"libcst", "bundler.jobs", "bundler.config", "dataclasses", "json"} & set(
        loaded.split()
    )


def test_types_survive(user):
    user.write(
        {
            "typed.py": """
        import bundler

        @bundler.remote(cpus=2)
        def fit(lr: float) -> str: ...

        reveal_type(fit.options(gpus=1).submit(0.1).result())
        reveal_type(list(fit.map([0.1])))
        fit("fast")
        bundler.remote(gpu=1)
    """.replace("...", "return ''")
        }
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", user.folder / "typed.py"]
    said = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout.replace(
        "builtins.", ""
    )
    for expected in (
        'type is "str"',
        'type is "list[str]"',
        "typed.py:8: error",
        "typed.py:9: error",
    ):
        assert expected in said


def test_calls_that_share_a_job_do_not_share_a_fate_or_their_arguments(user):
    assert lines(
        user,
        """
        import time, bundler
        from lib import double
        G = 0
        invert = bundler.remote(lambda x: 1 / x)
        fed = double.map(first := invert.map([1, 0, 4]), calls_per_job=3)
        print([job.status() for job in sorted(fed.as_completed(), key=lambda job: job.id)], fed[2:])
        first.retry()

        @bundler.remote
        def grown(x, seen=()):
            seen += [x]
            return seen if x else G
        print(list(grown.map([1, 2], seen=[], calls_per_job=2)))
        jobs = []
        with bundler.batch(calls_per_job=9):
            for G in (1, 2):
                jobs.append(grown.submit(0, []))
        print([job.result() for job in jobs])

        naps = bundler.remote(lambda s: time.sleep(s), time="3s", retries=1).map([100, 0], calls_per_job=2)
        print([job.status() for job in naps.as_completed()])
    """,
    ) == [
        "['succeeded', 'failed', 'succeeded'] [0.5]",
        "[[1], [2]]",
        "[1, 2]",
        "['succeeded', 'timeout']",
    ]


def test_map_refuses_a_keyword_that_the_function_has_too():
    limited = bundler.remote(lambda x, throttle=0, *, calls_per_job=0: x)
    for name in ("throttle", "calls_per_job"):
        with pytest.raises(bundler.BundleError, match=f"{name} is both an option of map"):
            limited.map([], **{name: 2})
    assert list(limited.options(throttle=2).map([])) == []
    assert list(bundler.remote(lambda x, **more: x).map([], throttle=2)) == []


OPTIONED = """
    import bundler
    from bundler import remote as far

    class other:
        def remote(**options): return lambda function: function

    @far(cpus=1, time="2h", env={"A": "1"}, include=["opt.py"], throttle=2)
    def g(x=0): return x

    @other.remote(cpus=1)
    def foreign(): pass

    class Box:
        @bundler.remote(mem="1G", gpus=0, ray=False, qos=None, name="", secrets=[], env={})
        def method(self): pass
"""


def test_the_decorators_options_are_read_from_the_source(user):
    user.write({"opt.py": OPTIONED, "again.py": "from opt import g"})
    left = user.manifest("again:g", include=("opt.py",)).entry.unapplied
    assert left == ("cpus", "env", "throttle", "time")
    assert user.manifest("opt:Box.method").entry.unapplied == ("mem",)
    assert user.manifest("opt:foreign").entry.unapplied == ()


def test_shipping_warns_of_the_decorators_options_that_it_lacks(user):
    user.write({"opt.py": OPTIONED})
    said = user.bundle("ship", "opt:g", "--cluster", "local", "--cpus", "1").stderr
    assert "opt:g: env, include, time; give --setenv, --include, --time" in said
    done = user.script("""
        import sys, bundler
        from opt import g
        g(), list(g.map([1]))
        print("built", file=sys.stderr)
        bundler.ship(bundler.build(g), "local", time="1h", env={"A": "2"}).result()
    """)
    called, built = done.stderr.split("built\n")
    assert "@bundler.remote" not in called
    assert "opt:g: cpus, include; give --cpus, --include" in built
