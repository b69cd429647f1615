"""Holds generated scripts' answers in a job against those at home: `compare COUNT [FIRST SEED]`.

The bundle is a real one. A fresh interpreter, which has only the bundle's files, stands for the job.
"""

import builtins
import collections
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
SLOW_IMPORTS = ("attrs", "pydantic.main", "pydantic.fields", "bundler.api.building", "email.parser")
JOB = """
import os, sys, types
from bundle_runner.calls.invoking import invoke, imported, load
from bundle_runner.values.results import dump_result
sys.modules["__main__"] = types.ModuleType("__main__")
os.environ["BUNDLE_PROJECT_DIR"] = os.getcwd()
function = load("../calls/function.pkl") if os.path.exists("../calls/function.pkl") else None
function = function or imported(*sys.argv[1].split(":"), False)
dump_result(invoke(function, load("../calls/0.pkl")), sys.stdout.buffer)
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
    try:
        bundle = bundler.build(function, arguments)
    except bundler.BundleError as error:
        return "refused", str(error)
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

    def check(function, *arguments):
        try:
            report(*compare(function, arguments, Path(tempfile.mkdtemp(dir=folder))))
        except Exception:
            report("different", traceback.format_exc())

    builtins.check = check
    try:
        exec(compile(files["script.py"], main.__file__, "exec"), vars(main))
    except RecursionError:  # A function was made to call itself.
        report("fails at home", "")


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
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
