"""Holds generated projects' jobs against the run at home: `compare COUNT [FIRST SEED]`.

The bundle, the job's description, its working folder, its variables and its guard are the real
ones. A plain subprocess stands for the scheduler, and the project is moved away while it runs.
"""

import collections
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from dataclasses import replace
from pathlib import Path
from unittest import mock

from bundle_runner.errors import BundleError
from bundle_runner.formats.rundir import left_out_file
from bundle_runner.relocation import relocate
from bundle_runner.run import Run
from bundle_runner.supervision.guarding import guard_outcome
from bundle_runner.supervision.node import task_environment
from bundle_runner.supervision.workspace import lay_out, open_home
from bundler.config.clusters import Cluster
from bundler.config.project import Project
from bundler.contents.building import build_bundle
from bundler.contents.code import Code
from bundler.jobs.site import Site
from bundler.launch.describing import describe_job
from bundler.launch.planning import PLACEHOLDERS, Round, plan_shipment
from bundler.launch.request import Request
from bundler.launch.steps import take_inventory
from bundler.scan.data import policy
from bundler.scan.modules.environment import project_environment
from tests.inputs import grammar

CALL = ("python", "-c", "import main; main.run()")
HOST = {"PATH": os.defpath, "HOME": "/nonexistent"}


def write(made, root):
    for age, (name, text) in enumerate(made.files.items()):
        path = root / name
        (path if text is None else path.parent).mkdir(parents=True, exist_ok=True)
        if text is not None:
            path.write_text(text.replace(grammar.ROOT, str(root)))
            os.utime(path, (1e9 + age * 10,) * 2)
    if made.has_git:
        skipped = [f":(exclude,literal){name}" for name in made.untracked]
        for words in (["init"], ["add", "--", ".", *skipped]):
            subprocess.run(["git", *words], cwd=root, capture_output=True, check=False)


def files_in(folder):
    """Each with its content and its time."""
    files = (
        f for f in folder.rglob("*") if f.is_file() and not {".git", "__pycache__"} & {*f.parts}
    )
    return {f.relative_to(folder): (f.read_bytes(), f.stat().st_mtime_ns) for f in files}


def observe(words, folder, variables):
    """How it ends, what it prints, and what it writes."""
    before = files_in(folder)
    done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, check=False)
    written = {name: now[0] for name, now in files_in(folder).items() if before.get(name) != now}
    return done.returncode, done.stdout, written, done.stderr


def prepare_job(made, root, words, folder, python):
    project = Project.around(root)
    target, commands = ("main:run", ()) if made.is_function else (None, (words,))
    code = Code(project, target=target, commands=commands, environment=project_environment(project))
    bundle = build_bundle(code, None)
    request = Request(Site(project, Cluster("site", "site", scheduler="slurm")), code)
    job = describe_job(request, bundle, take_inventory(request))
    with tarfile.open(bundle.path) as archive:
        archive.extractall(folder / "code", filter="data")
    spec = plan_shipment(job, job.backend().scheduler, PLACEHOLDERS, Round("job")).spec
    run = Run(folder, replace(spec, code=str(folder / "code"), venv=str(python)), bundle.manifest)
    (folder / left_out_file(bundle.id)).write_bytes(job.inputs.guard_table)
    open_home(run)
    lay_out(run, python, ())
    with mock.patch.dict(os.environ, HOST | job.asked.env, clear=True):
        return run, task_environment(run, python)


def compare(seed, folder, python):
    """A verdict, and its details."""
    made, root = grammar.project(seed), folder / "project"
    write(made, root)
    words = CALL if made.is_function else ("python", "main.py", *made.words)
    words = tuple(word.replace(grammar.ROOT, str(root)) for word in words)
    own = {name: value.replace(grammar.ROOT, str(root)) for name, value in made.variables.items()}
    at_home = {**HOST, "PATH": f"{python}/bin:{os.defpath}", **own}
    for _ in range(made.earlier_runs):
        observe(words, root, at_home)
    try:
        with mock.patch.dict(os.environ, own):
            run, variables = prepare_job(made, root, words, folder / "run", python)
    except BundleError as error:
        return "refused", error.message.splitlines()[0]
    if leaked := {source.place for source in run.manifest.sources} & {*grammar.PRIVATE}:
        return "leaked", str(leaked)
    root.rename(folder / "away")
    *there, said = observe([relocate(word, run.relocations) for word in words], run.cwd, variables)
    (folder / "away").rename(root)
    *here, _ = observe(words, root, at_home)
    if stop := guard_outcome(run):
        return "stopped", stop.failure.message
    if here[0]:
        return "fails at home", ""
    if there[0]:
        return "fails in the job", said.decode().splitlines()[-1]
    return ("same", "") if here == there else ("different", f"{here} here, {there} there"[:600])


def compare_many(seeds):
    """The seeds and details of each verdict."""
    verdicts = collections.defaultdict(dict)
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(policy, "MOST_BYTES", grammar.LIMIT),
    ):
        top = Path(name).resolve()
        venv.create(top / "venv", symlinks=True)
        own = {"VIRTUAL_ENV": str(top / "venv"), "BUNDLE_HOME": str(top / "home")}
        with mock.patch.dict(os.environ, own):
            for seed in seeds:
                verdict, details = compare(seed, top / "case", top / "venv")
                verdicts[verdict][seed] = details
                shutil.rmtree(top / "case")
    return verdicts


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    found = compare_many(range(first, first + count))
    for verdict in found.keys() - {"same"}:
        for seed, details in found[verdict].items():
            print(f"{verdict}, seed {seed}: {details}")
    print({verdict: len(seeds) for verdict, seeds in found.items()})
