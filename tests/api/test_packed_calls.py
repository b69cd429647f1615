"""Calls that are packed to keep to a site's limit behave as if each had a job."""

import json
import textwrap

import pytest

WORK = """
    import os, pathlib, bundler
    HERE = pathlib.Path(__file__).resolve().parent
    def save(name):
        seen = sorted(set(os.listdir()) & {"out.txt", "made"}), open("input.txt").read()
        if name == "folder":
            os.mkdir("made")
        elif name != "nothing":
            (HERE / "out.txt").write_text(name)
            open("input.txt", "a").write(name)
        if name == "crash" and not seen[0]:
            os._exit(1)
        return seen, os.path.abspath("out.txt"), os.getpid()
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
        SEEN = []
        @functools.cache
        def kept(): return []
        def note(item):
            SEEN.extend(item)
            kept().append(1)
            return list(SEEN), len(kept()), os.getpid()
    """
    user.write({"lib.py": module})
    seen, kept, processes = run("""
        import lib
        print(json.dumps(list(zip(*bundler.remote(lib.note).map(["", "", "a", "b", ""])))))
    """)
    assert (seen, kept, len(set(processes[:3]))) == ([[], [], ["a"], ["b"], []], [1] * 5, 1)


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
    ],
)
def test_nor_what_it_did_to_other_state(run, user, expression, alone):
    module = f"""
        import argparse, array, decimal, functools, io, itertools, os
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


def test_calls_that_only_import_and_compute_share_one_process(run):
    assert (
        run("""
        @bundler.remote
        def process(x):
            import colorsys
            return bundler.context().task_index, os.getpid(), os.environ.get("HOME")
        print(json.dumps(len({pid for _, pid, _ in process.map(range(3))})))
    """)
        == 1
    )


@pytest.mark.parametrize(
    ("body", "alone", "processes"),
    [
        ("from lib import SEEN; SEEN.append(x); value = SEEN", [[1], [2]], 2),
        ("from lib import table; table()[x] = 0; value = list(table())", [[1], [2]], 1),
        ("import lib, plugin; value = list(lib.table())", [[0], [0]], 2),
        ("import lib; __import__('plug' + 'in'); value = list(lib.table())", [[0], [0]], 2),
    ],
)
def test_nor_what_it_did_to_a_module_that_it_imports(run, user, body, alone, processes):
    user.write(
        {
            "lib.py": "import functools\nSEEN = []\n@functools.cache\ndef table(): return {}",
            "plugin.py": "import lib\nlib.table()[0] = 0",
        }
    )
    values, pids = run(f"""
        def call(x):
            {body}
            return value, os.getpid()
        print(json.dumps(list(zip(*bundler.remote(call, include=["plugin.py"]).map([1, 2])))))
    """)
    assert (values, len(set(pids))) == (alone, processes)
