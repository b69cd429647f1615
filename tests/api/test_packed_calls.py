"""Calls that are packed to keep to a site's limit behave as if each had a job."""

import json
import math
import textwrap

import pytest

from bundle_runner.calls.stateless import is_stateless

WORK = """
    import os, pathlib, bundler
    HERE = pathlib.Path(__file__).resolve().parent
    IMPORTED_IN = os.getpid()
    def save(name):
        seen = sorted(set(os.listdir()) & {"out.txt", "made"}), open("input.txt").read()
        if name == "folder":
            os.mkdir("made")
        elif name != "nothing":
            (HERE / "out.txt").write_text(name)
            open("input.txt", "a").write(name)
        if name == "crash" and not seen[0]:
            os._exit(1)
        return seen, os.path.abspath("out.txt"), IMPORTED_IN
"""


@pytest.fixture
def run(user):
    settings = "[tool.bundle.clusters.local]\nmax_jobs = 1"
    user.write({"pyproject.toml": settings, "work.py": WORK, "input.txt": "in"})
    start = "import json, os, bundler, work\nsave = bundler.remote(work.save)\n"
    return lambda script: json.loads(user.script(start + textwrap.dedent(script)).stdout)


def test_no_call_sees_or_overwrites_the_files_of_another(run, user):
    seen, kept, processes, of_one = run("""
        calls = save.map(["nothing", "nothing", "a", "b", "folder", "nothing"])
        seen, paths, processes = zip(*calls)
        calls.pull(to="all")
        of_one = [os.path.relpath(path) for n in (1, 3) for path in calls.jobs[n].pull(to="one")]
        print(json.dumps([seen, [open(path).read() for path in paths[2:4]], processes, of_one]))
    """)
    assert (seen, kept) == ([[[], "in"]] * 6, ["a", "b"])
    assert (len(set(processes[:3])), len(set(processes))) == (1, 4)
    pulled = user.folder / "all"
    assert {str(f.relative_to(pulled)): f.read_text() for f in pulled.glob("*/*")} == {
        "job-2/out.txt": "a",
        "job-2/input.txt": "ina",
        "job-3/out.txt": "b",
        "job-3/input.txt": "inb",
    }
    assert sorted(of_one) == ["one/job-3/input.txt", "one/job-3/out.txt"]


def test_a_call_that_is_retried_has_its_own_files_again(run):
    assert run("""
        calls = save.map(["a", "crash", "b"])
        list(calls.as_completed())
        calls.retry()
        print(json.dumps([seen for seen, *_ in calls]))
    """) == [[[], "in"], [["out.txt"], "incrash"], [[], "in"]]


def test_a_later_job_takes_the_files_of_the_call_that_it_names(run):
    assert run("""
        calls = save.map(["nothing", "a", "b"])
        later = [save.options(inputs_from=[each]).submit("nothing") for each in calls.jobs]
        print(json.dumps([job.result()[0] for job in later]))
    """) == [[[], "in"], [["out.txt"], "ina"], [["out.txt"], "inb"]]


def test_calls_that_the_user_packs_are_kept_apart_too(run):
    assert (
        run("""
        calls = save.map(["a", "b"], calls_per_job=2)
        print(json.dumps([seen for seen, *_ in calls]))
    """)
        == [[[], "in"]] * 2
    )


def test_no_call_sees_what_another_did_to_a_global_or_has_cached(run, user):
    module = """
        import functools, os
        SEEN, IMPORTED_IN = [], os.getpid()
        @functools.cache
        def kept(): return []
        def note(item):
            SEEN.extend(item)
            kept().append(1)
            return list(SEEN), len(kept()), IMPORTED_IN
    """
    user.write({"lib.py": module})
    seen, kept, processes = run("""
        import lib
        print(json.dumps(list(zip(*bundler.remote(lib.note).map(["", "", "a", "b", ""])))))
    """)
    assert (seen, kept, len(set(processes))) == ([[], [], ["a"], ["b"], []], [1] * 5, 1)


@pytest.mark.parametrize(
    ("expression", "alone"),
    [
        ("os.environ.setdefault('ITEM', str(x))", ["1", "2"]),
        ("NUMBERS.append(x) or len(NUMBERS)", [1, 1]),
        ("next(COUNT) + next(ITEMS)", [0, 0]),
        ("next(GENERATOR), next(ZIPPED)[0], next(FILE)", [[0, 0, "i\n"]] * 2),
        ("filled().append(x) or filled()", [[1], [2]]),
        ("PARSER.add_argument(f'-{x}') and len(PARSER._actions)", [2, 2]),
        ("TABLE[7].append(x) or TABLE[7]", [[1], [2]]),
        ("[decimal.getcontext().prec, setattr(decimal.getcontext(), 'prec', x)][0]", [28, 28]),
        ("csv.field_size_limit(x)", [131072, 131072]),
        ("[mimetypes.guess_type('a.zz')[0], mimetypes.add_type('a/b', '.zz')][0]", [None, None]),
    ],
)
def test_nor_what_it_did_to_other_state(run, user, expression, alone):
    module = f"""
        import argparse, array, csv, decimal, functools, io, itertools, mimetypes, os
        GENERATOR, ZIPPED = (n for n in range(5)), zip(range(5), "abcde")
        FILE, PARSER = io.StringIO("i\\nn"), argparse.ArgumentParser()
        filled = functools.cache(lambda: [])
        filled()
        NUMBERS, COUNT, ITEMS = array.array("i"), itertools.count(), iter(range(5))
        TABLE = {{number: [] for number in range(100)}}
        def call(x): return {expression}
    """
    user.write({"lib.py": module})
    assert run("import lib; print(json.dumps(list(bundler.remote(lib.call).map([1, 2]))))") == alone


@pytest.mark.parametrize(
    ("body", "alone"),
    [
        ("from lib import SEEN; SEEN.append(x); value = SEEN", [[1], [2]]),
        ("from lib import table; table()[x] = 0; value = list(table())", [[1], [2]]),
        ("import lib; __import__('plug' + 'in'); value = list(lib.table())", [[0], [0]]),
    ],
)
def test_nor_what_it_did_to_a_module_that_it_imports(run, user, body, alone):
    user.write(
        {
            "lib.py": "import functools\nSEEN = []\n@functools.cache\ndef table(): return {}",
            "plugin.py": "import lib\nlib.table()[0] = 0",
        }
    )
    script = f"""
        def call(x):
            {body}
            return value
        print(json.dumps(list(bundler.remote(call, include=["plugin.py"]).map([1, 2]))))
    """
    assert run(script) == alone


def mapped(run, user, top, expression):
    """What three packed calls give, and how often their module was imported."""
    module = f"import os\nIMPORTED_IN = os.getpid()\n{top}\n"
    user.write({"lib.py": module + f"def call(x): return {expression}, IMPORTED_IN"})
    values, imports = run("""
        import lib
        print(json.dumps(list(zip(*bundler.remote(lib.call).map([1, 2, 3])))))
    """)
    return values, len(set(imports))


@pytest.mark.parametrize(
    ("top", "expression", "imports"),
    [
        ("import numpy, random", "numpy.random.rand()", 1),
        ("import random", "random.random()", 1),
        ("import random, json\njson.own = random.Random()", "vars(json)['o' + 'wn'].random()", 3),
        (
            "import numpy, json\njson.own = numpy.random.default_rng()",
            "vars(json)['o' + 'wn'].random()",
            3,
        ),
    ],
)
def test_calls_never_repeat_each_others_unseeded_numbers(run, user, top, expression, imports):
    values, count = mapped(run, user, top, expression)
    assert (len(set(values)), count) == (3, imports)


@pytest.mark.parametrize(
    ("top", "expression"),
    [
        (
            "import concurrent.futures as c\nPOOL = c.ThreadPoolExecutor(1)\nPOOL.submit(int)",
            "POOL.submit(int, 1).result(10)",
        ),
        ("R, W = map(open, os.pipe(), 'rw')\nW.write('a')\nW.close()", "len(R.read())"),
        ("import tempfile\nTOP = tempfile.TemporaryDirectory()", "int(os.path.isdir(TOP.name))"),
        ("import multiprocessing as m\nONE = m.Semaphore()", "int(ONE.acquire(False))"),
        ("import signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)", "int(bool(os.name))"),
        ("import threading", "threading.Timer(0.2, int).start() or 1"),
    ],
    ids=["thread", "pipe", "temporary folder", "semaphore", "SIGCHLD", "thread of a call"],
)
def test_what_a_fork_would_lose_or_share_is_imported_for_each_call(run, user, top, expression):
    assert mapped(run, user, top, expression) == ([1, 1, 1], 3)


def test_a_projects_module_may_have_the_name_of_one_that_forking_needs(run, user):
    user.write({"resource.py": "SIZE = 7"})
    assert mapped(run, user, "import resource", "resource.SIZE") == ([7] * 3, 1)


def test_each_call_reads_an_open_file_from_where_the_import_left_it(run, user):
    top = "FILE = open(__file__, 'rb', 0)"
    assert mapped(run, user, top, "FILE.read(6).decode()") == (["import"] * 3, 1)


def test_what_a_call_leaves_in_a_buffer_or_for_its_exit_is_written(run, user, tmp_path):
    top = f"""KEPT = []
def leave(x):
    import atexit
    KEPT.append(open(f"{tmp_path}/{{x}}.open", "w"))
    KEPT[0].write("kept")
    atexit.register(lambda: open(f"{tmp_path}/{{x}}.exit", "w").write("last"))"""
    mapped(run, user, top, "leave(x)")
    written = [(tmp_path / f"{x}.{end}").read_text() for x in (1, 2, 3) for end in ("open", "exit")]
    assert written == ["kept", "last"] * 3


def test_a_call_that_crashes_in_its_fork_fails_alone_and_by_its_signal(run):
    assert run("""
        import ctypes
        calls = bundler.remote(lambda x: x or ctypes.string_at(0)).map([1, 0, 2])
        try:
            calls.jobs[1].result()
        except bundler.JobError as error:
            print(json.dumps([calls[0], "SIGSEGV" in error.message, calls[2]]))
    """) == [1, True, 2]


def test_a_forked_call_gets_the_jobs_signal(run):
    assert run("""
        import signal, threading
        def wait(x):
            got = threading.Event()
            signal.signal(signal.SIGUSR1, lambda *_: got.set())
            return x and got.wait(20)
        calls = bundler.remote(wait, time="30s", signal="USR1@29s").map([0, 1], calls_per_job=2)
        print(json.dumps(list(calls)))
    """) == [0, True]


SCALE, TABLE = 2, {}


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1

    return step


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: [math.sqrt(x) * SCALE * n for n in range(x)], True),
        (lambda x, by=(1, 2): sorted(map(abs, by)), True),
        (abs, True),
        (lambda x: TABLE.get(x), False),
        (lambda x, seen=[]: seen, False),
        (lambda x: json.dumps(x), False),
        (lambda x: globals(), False),
        (lambda x: x.__globals__, False),
        (lambda x: open(x), False),  # noqa: SIM115
        (counter(), False),
        (TABLE.get, False),
        (None, False),
    ],
)
def test_only_a_function_that_can_leave_nothing_behind_goes_without_a_fork(function, expected):
    assert is_stateless(function) == expected
