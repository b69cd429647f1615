"""Holds generated scripts' answers in a job against those at home: `compare COUNT [FIRST SEED]`.

Maps and Executors have real jobs. For a single call the bundle is a real one, and a fresh interpreter,
which has only the bundle's files, stands for the job.
"""

import builtins
import collections
import functools
import importlib
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
import traceback
import types
import warnings
from pathlib import Path

import bundler
from tests.serialize import grammar

# Each forked script would import these again.
SLOW_IMPORTS = (
    "attrs",
    "pydantic.main",
    "pydantic.fields",
    "numpy.random",
    "bundler.api.building",
    "email.parser",
)
JOB = """
import os, sys, types
from bundle_runner.calls.invoking import invoke, imported, load
from bundle_runner.values import process_state
from bundle_runner.values.results import dump_result
sys.modules["__main__"] = types.ModuleType("__main__")
os.environ["BUNDLE_PROJECT_DIR"] = os.getcwd()
function = load("../calls/function.pkl") if os.path.exists("../calls/function.pkl") else None
function = function or imported(*sys.argv[1].split(":"), False)
arguments = load("../calls/0.pkl")
process_state.enter_call()
dump_result(invoke(function, arguments), sys.stdout.buffer)
"""


def described(value):
    """An instance must come back as one of the very same class."""
    if type(value) is list:
        return [described(item) for item in value]
    return (id(type(value)), value.value) if hasattr(value, "value") else repr(value)


def in_a_job(bundle, folder):
    with tarfile.open(bundle.path) as archive:
        archive.extractall(folder, filter="data")
    (folder / "src").mkdir(exist_ok=True)
    entry = json.loads((folder / "manifest.json").read_text())["entry"]["name"]
    command = [sys.executable, "-c", JOB, entry]
    return subprocess.run(command, cwd=folder / "src", capture_output=True, check=False)


def compare(function, arguments, folder):
    bundle = bundler.build(function, arguments)
    job = in_a_job(bundle, folder)
    if job.returncode:
        try:
            function(*arguments)
        except RecursionError:
            return "fails at home", ""
        return "different", job.stderr.decode()
    # The job's objects are read after the call at home, which may change what they read.
    here = function(*arguments)
    here, there = described(here), described(pickle.loads(job.stdout))
    return ("same", "") if here == there else ("different", f"{here} here, {there} there")


def alone(function, argument):
    """What the call gives at home, on its own copy of everything."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, answer_of(function, argument).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        os.waitpid(child, 0)
        return answer.read()


def answer_of(function, *arguments):
    try:
        return repr(function(*arguments))
    except RecursionError:
        return "RecursionError"


def compare_map(function, items):
    here = [alone(function, item) for item in items]
    calls = bundler.remote(function, cluster="local").map(items, calls_per_job=len(items))
    there = [answer_of(job.result) for job in calls.jobs]
    return ("same", "") if here == there else ("different", f"{here} here, {there} there")


def compare_on_worker(pool, function, argument):
    there, here = answer_of(pool.submit(function, argument).result), answer_of(function, argument)
    return ("same", "") if here == there else ("different", f"{here} here, {there} there")


def run_script(seed, folder, report):
    """In a forked process, as `python script.py` would."""
    project = folder / "project"
    project.mkdir()
    files = {"pyproject.toml": "", "library.py": grammar.LIBRARY, "script.py": grammar.script(seed)}
    for name, text in files.items():
        (project / name).write_text(text)
    os.chdir(project)
    sys.path[0] = str(project)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(project / "script.py")

    def checking(comparison):
        def check(*arguments):
            try:
                report(*comparison(*arguments))
            except bundler.BundleError as error:
                report(
                    "different" if isinstance(error, bundler.JobError) else "refused", str(error)
                )
            except Exception:
                report("different", traceback.format_exc())

        return check

    pool = functools.cache(lambda: bundler.Executor("local", max_workers=1))
    builtins.check = checking(
        lambda f, *given: compare(f, given, Path(tempfile.mkdtemp(dir=folder)))
    )
    builtins.check_map = checking(compare_map)
    builtins.check_executor = checking(lambda *call: compare_on_worker(pool(), *call))
    try:
        exec(compile(files["script.py"], main.__file__, "exec"), vars(main))
    except RecursionError:  # A function was made to call itself.
        report("fails at home", "")
    finally:
        if pool.cache_info().currsize:
            pool().shutdown()


def outcomes(seed):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        if (child := os.fork()) == 0:

            def report(*outcome):
                print(json.dumps(outcome), file=log, flush=True)

            try:
                run_script(seed, Path(folder).resolve(), report)
            except BaseException:
                report("broken script", traceback.format_exc())
            os._exit(0)
        os.waitpid(child, 0)
        log.seek(0)
        return [json.loads(line) for line in log]


def main(count, first=0):
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for seed in range(first, first + count):
        for outcome, detail in outcomes(seed):
            counts[outcome] += 1
            if detail:
                print(f"seed {seed}: {outcome}: {detail[-600:]}", file=sys.stderr, flush=True)
    print(json.dumps(counts))
    return counts["different"] + counts["broken script"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.setdefault("BUNDLE_HOME", home)
        sys.exit(bool(main(*map(int, sys.argv[1:]))))
