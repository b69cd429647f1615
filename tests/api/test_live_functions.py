"""Functions that exist in a running program: a script's, a notebook's, lambdas and closures."""

import sys

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.pythons import find_python

CASES = "globals files classes closure lambdas partial method decorated library"
OTHER_PYTHON = "3.12" if sys.version_info[:2] != (3, 12) else "3.11"


def run_script(user, text, expect=0, env=None):
    user.write({"script.py": text})
    return user.execute([sys.executable, "script.py"], expect, env)


@pytest.mark.parametrize("python", [None, OTHER_PYTHON])
def test_each_kind_gives_the_same_result_as_at_home(user, tmp_path, python):
    env = {"PATH": f"{find_python(python).rpartition('/')[0]}:/usr/bin:/bin"} if python else None
    command = [
        sys.executable,
        "-W",
        "error::UserWarning",
        "script.py",
        tmp_path / "marks",
        *filter(None, [python]),
    ]
    assert user.copy("live").execute(command, env=env).stdout.split() == f"{CASES} 7 7: no".split()
    assert (tmp_path / "marks").read_text() == "the top level ran\n"


def test_only_what_the_function_uses_travels(user):
    script = """
        import tarfile
        import numpy as np, pytest
        import bundler
        PRIVATE = "not for the cluster"
        def total(): return np.arange(4).sum()
        if __name__ == "__main__":
            bundle = bundler.build(total)
            with tarfile.open(bundle.path) as archive:
                assert not any(PRIVATE.encode() in archive.extractfile(m).read() for m in archive)
                print(archive.extractfile("requirements.txt").read().decode().partition("=")[0])
            print(repr(bundler.ship(bundle, "local").result()))
    """
    assert run_script(user, script).stdout.split() == ["numpy", "np.int64(6)"]


def test_the_modules_of_pickled_arguments_join_the_graph(user):
    user.write(
        {
            "shapes.py": "class Box:\n    size = 3",
            "main.py": "def run(box, array): return box.size + int(array.sum())",
        }
    )
    script = """
        import numpy, shapes, bundler
        bundle = bundler.build("main:run", [shapes.Box()], {"array": numpy.ones(2)})
        print(bundler.ship(bundle, "local").result())
    """
    assert run_script(user, script).stdout == "5\n"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            "build(echo, kwargs={'value': [log]})",
            "the argument 'value' cannot be pickled: it holds an open file",
        ),
        ("build(echo, [socket.socket()])", "the argument 0 cannot be pickled: it holds a socket"),
        (
            "build(echo, kwargs={'value': threading.Lock()})",
            "'value' cannot be pickled: it holds a lock",
        ),
        (
            "build(echo, kwargs={'value': (x for x in [])})",
            "'value' cannot be pickled: it holds a generator",
        ),
        (
            "build(lambda: log.write('x'))",
            "the global 'log' cannot be pickled: it holds an open file",
        ),
        ("build(lambda: token)", "the global 'token' holds the value of HF_TOKEN"),
        (
            f"build(echo, [eval('lambda: 1')], python={OTHER_PYTHON!r})",
            f"the bundle is for Python {OTHER_PYTHON}",
        ),
    ],
)
def test_what_cannot_travel_is_refused_by_name(user, call, expected):
    script = f"""
        import os, socket, threading
        from bundler import BundleError, build
        log = open("log.txt", "w"); log.write("precious"); log.flush()
        token = os.environ["HF_TOKEN"]
        def echo(value): return value
        try:
            {call}
        except BundleError as error:
            print(error)
    """
    output = run_script(user, script, env={"HF_TOKEN": "0123456789"}).stdout
    assert expected in output
    assert "0123456789" not in output
    assert (user.folder / "log.txt").read_text() == "precious"


def test_code_with_no_source_travels_as_bytecode_to_the_same_python(user):
    code = """
import bundler
K = 2
class Box:
    def twice(self, x): return K * x
def make(x): return Box(), Box().twice(x)
box, value = bundler.ship(bundler.build(make, [4]), "local").result()
print(isinstance(box, Box), value)
"""
    assert user.execute([sys.executable, "-c", code]).stdout == "True 8\n"


def test_a_script_that_was_edited_while_running_ships_what_it_runs(user):
    script = """
        import pathlib, bundler
        def f(x): return x + 1
        path = pathlib.Path(__file__)
        path.write_text(path.read_text().replace("x + 1", "x - 1"))
        print(bundler.ship(bundler.build(f, [1]), "local").result())
    """
    assert run_script(user, script).stdout == "2\n"


def test_a_notebook(user):
    cells = [
        "import bundler, numpy as np\nfrom dataclasses import dataclass\n%time OFFSET = 1",
        "@dataclass\nclass Score:\n    value: float",
        "def f(x):\n    return Score(float(np.sqrt(x)) + OFFSET)",
        "first = bundler.build(f, [4])",
        "OFFSET = 10\ndef f(x):\n    if x < 0:\n        raise ValueError('negative')\n    return Score(x + OFFSET)",
        "jobs = [bundler.ship(b, 'local') for b in (first, bundler.build(f, [4]))]\n"
        "assert [job.result() for job in jobs] == [Score(3.0), Score(14)]",
        f"bundler.build(f, [1], python={OTHER_PYTHON!r})",
        "try:\n    bundler.ship(bundler.build(f, [-1]), 'local').result()\n"
        "except ValueError as error:\n    shown = str(error.__cause__)\n"
        "assert \"raise ValueError('negative')\" in shown",
    ]
    manager, client = start_new_kernel(cwd=str(user.folder))
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=120)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_changes_to_an_imported_module_travel(user):
    user.write(
        {
            "config.py": "import os\nLR = 1\nDATA = os.environ.get('UNSET', 'a')\nclass C:\n    lr = 1"
        }
    )
    script = """
        import functools, bundler, config
        from config import C
        C.lr, config.LR = 5, 6
        config.DATA = "b"
        @functools.singledispatch
        def kind(x): return "other"
        @kind.register
        def _(x: int): return "int"
        def f():
            import config as late
            return C.lr, late.LR, late.DATA, kind(1)
        print(bundler.ship(bundler.build(f), "local").result())
    """
    assert run_script(user, script).stdout == "(5, 6, 'b', 'int')\n"


def test_a_lost_setting_that_changes_no_result_warns(user):
    script = """
        import logging, random, warnings, bundler
        logging.basicConfig()
        warnings.simplefilter("ignore", SyntaxWarning)
        random.seed(0)
        bundler.build(lambda: warnings.warn(random.random()))
    """
    said = run_script(user, script).stderr
    assert "script.py:3 uses warnings.simplefilter in code that does not run in the job" in said
    assert ("basicConfig" in said, "seed" in said) == (False, False)


@pytest.mark.parametrize(
    "setting",
    ["csv.register_dialect('a')", "csv.excel.delimiter = ';'", "warnings.simplefilter('error')"],
)
def test_any_other_is_refused_unless_the_function_sets_it_too(user, setting):
    script = f"""
        import csv, warnings, bundler, tables
        {setting}
        def again():
            {setting}
            return tables.read()
        bundler.build(again)
        try:
            bundler.build(tables.read)
        except bundler.BundleError as error:
            print(error.message)
    """
    user.write({"tables.py": "import csv\ndef read(): return next(csv.reader(['a;b']))"})
    assert run_script(user, script).stdout.startswith("script.py:2 uses ")


BUILD = "bundler.build(read)"


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (
            f"if sys.argv: csv.register_dialect('a')\n{BUILD}",
            "script.py:3 uses csv.register_dialect",
        ),
        (f"helpers.prepare()\n{BUILD}", "helpers.py:3 uses csv.register_dialect"),
        (f"helpers.Setup()\n{BUILD}", "helpers.py:3 uses csv.register_dialect"),
        (f"import on_import\n{BUILD}", "on_import.py:2 uses csv.register_dialect"),
        (
            f"for _ in 'ab':\n {BUILD}\n csv.register_dialect('a')",
            "script.py:5 uses csv.register_dialect",
        ),
        (f"own = csv.excel\nown.delimiter = ';'\n{BUILD}", "script.py:4 uses own.delimiter"),
        (f"joblib.precision(3)\n{BUILD}", "script.py:3 uses joblib.precision"),
        (f"before = joblib.configure(3)\n{BUILD}", "script.py:3 uses joblib.configure"),
        (f"print(joblib.digits(3))\n{BUILD}", "script.py:3 uses joblib.digits"),
        (f"with joblib.exactly():\n {BUILD}", "script.py:3 uses joblib.exactly"),
        (f"with joblib.exactly(): pass\n{BUILD}", ""),
        (f"{BUILD}\nhelpers.prepare()", ""),
        (f"joblib.dump(1, 'one')\n{BUILD}", ""),
        ("joblib.precision(3)\nbundler.build(read, exclude=['joblib.precision'])", ""),
    ],
)
def test_a_setting_is_refused_wherever_it_may_have_run(user, lines, said):
    helpers = """\
        import contextlib, csv, joblib
        def prepare():
            csv.register_dialect("a")
        class Setup:
            def __init__(self): prepare()
        def digits(count):
            global DIGITS
            DIGITS = count
        vars(joblib).__ior__(dict(digits=digits, precision=abs, configure=abs, exactly=contextlib.nullcontext))
    """
    user.write({"helpers.py": helpers, "on_import.py": "import csv\ncsv.register_dialect('a')"})
    top = (
        "import csv, sys, bundler, helpers, joblib\ndef read(): return csv.excel.delimiter, joblib"
    )
    done = run_script(user, f"{top}\n{lines}", expect=int(bool(said)))
    assert f"BundleError: {said} in code" in done.stderr if said else not done.stderr


def test_a_setting_that_is_a_function_travels(user):
    script = """
        import sys, bundler, numpy
        numpy.set_printoptions(formatter={"int": lambda n: f"<{n}>"})
        show = bundler.remote(lambda n: str(numpy.arange(n)), cluster="local", venv=sys.prefix)
        print(show(2), *show.map([1]))
    """
    assert run_script(user, script).stdout == "[<0> <1>] [<0>]\n"


def test_a_setting_in_the_function_that_submits_is_refused_too(user):
    script = """
        import csv, bundler
        def main():
            csv.register_dialect("a")
            bundler.build(lambda: csv.reader([], "a"))
        main()
    """
    assert "script.py:3 uses csv.register_dialect" in user.script(script, expect=1).stderr
