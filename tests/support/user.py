"""A user's project, and the user at its command line."""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pexpect

from bundler.config.clusters import LOCAL, find_cluster
from bundler.config.project import Content, Project
from bundler.contents.arguments import Call
from bundler.contents.building import build_bundle
from bundler.contents.code import Code, ForJob
from bundler.contents.gathering import gather_contents
from bundler.jobs.site import Site
from bundler.launch.describing import describe_job
from bundler.launch.request import Request
from bundler.launch.steps import take_inventory
from bundler.scan.modules.environment import project_environment
from tests.support import CHECKOUT
from tests.support.forking import can_fork, run_forked

BUNDLE = str(Path(sys.executable).with_name("bundle"))


class User:
    def __init__(self, folder, prefix=(), may_fork=True):
        """Benchmarks set `may_fork=False`, since a fork skips the time that imports take."""
        self.folder = folder
        self.may_fork = may_fork
        self.prefix = list(prefix)
        self.command = [BUNDLE]
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, files):
        for name, content in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            is_text = isinstance(content, str)
            path.write_bytes(textwrap.dedent(content).lstrip("\n").encode() if is_text else content)
        return self

    def copy(self, name):
        source = CHECKOUT / name if "/" in name else CHECKOUT / "fixtures" / name
        skipped = shutil.ignore_patterns("__pycache__", ".venv", "*.bundle.tar.gz")
        shutil.copytree(source, self.folder, ignore=skipped, dirs_exist_ok=True)
        return self

    def argv(self, *arguments):
        return [*self.prefix, *self.command, *map(str, arguments)]

    def bundle(self, *arguments, expect=0, env=None):
        done = self.execute(self.argv(*arguments), expect, env)
        # A job's traceback is the user's; one through our own files is a fault.
        assert "/bundler/" not in done.stderr, done.stderr
        return done

    def execute(self, argv, expect=0, env=None):
        variables = os.environ | (env or {})
        prefix, own = argv[: len(self.prefix)], argv[len(self.prefix) :]
        if self.may_fork and own[:1] == [BUNDLE] and can_fork(prefix, variables):
            done = run_forked(prefix, own, self.folder, variables, timeout=240)
        else:
            streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            done = subprocess.run(argv, cwd=self.folder, env=variables, timeout=240, **streams)
        assert expect in (None, done.returncode), f"{done.stdout}\n{done.stderr}"
        return done

    def json(self, *arguments, expect=0, env=None):
        return json.loads(self.bundle(*arguments, "--json", expect=expect, env=env).stdout)

    def refused(self, *arguments, expect=2, env=None):
        """The message of a command that must fail, with a hint and nothing on stdout."""
        done = self.bundle(*arguments, expect=expect, env=env)
        assert done.stdout == ""
        assert "error: " in done.stderr
        assert "hint: " in done.stderr
        return done.stderr

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        # A test run that was started in the background ignores SIGINT, and would pass that on.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            self.argv(*arguments), cwd=self.folder, text=True, preexec_fn=heed, **pipes
        )

    def at_terminal(self, *arguments):
        program, *words = self.argv(*arguments)
        return pexpect.spawn(program, words, cwd=self.folder, encoding="utf-8", timeout=120)

    def script(self, text, expect=0, env=None):
        """Runs a Python script of the user's, and gives what it printed."""
        self.write({"script.py": text})
        return self.execute([*self.prefix, sys.executable, "script.py"], expect, env)

    def result(self, *arguments, env=None):
        return self.json("run", *arguments, env=env)["result"]

    def build(self, target="main:run", kwargs=None, output=None, **content):
        """As `bundle build`, in this process, which is quicker."""
        project = Project.around(self.folder)
        call = Call((), kwargs or {})
        code = Code(project, Content(**content), target, call, (), project_environment(project))
        return build_bundle(code, output and self.folder / output)

    def described(self, bundle, cluster=None, project=None, **fields):
        """The job that shipping a bundle would come to."""
        project = project or Project.around(self.folder)
        site = Site(project, cluster or find_cluster(LOCAL, project))
        request = Request(site, Code(project), **fields).with_bundle(bundle)
        return describe_job(request, bundle, take_inventory(request))

    def command_manifest(self, *words, **content):
        project = Project.around(self.folder)
        environment = project_environment(project)
        code = Code(project, Content(**content), commands=(words,), environment=environment)
        return gather_contents(code, ForJob()).manifest

    def output_of(self, *words, flags=(), expect=0, env=None):
        """What a command prints as a job, which must be built with no warning."""
        done = self.bundle("run", "--json", *flags, "--", *words, expect=expect, env=env)
        assert "warning: " not in done.stderr, done.stderr
        return Path(json.loads(done.stdout)["folder"], "job.log").read_text()

    def commit(self):
        """Makes the project a git repository that tracks all that it does not ignore."""
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
            self.execute([*git, *step])
        return self

    def manifest(self, target="main:run", **options):
        return self.build(target, **options).manifest

    def directly(self, target="main:run"):
        """What the function returns at home, as JSON would carry it."""
        module, name = target.split(":")
        code = f"import json, {module} as m; print(json.dumps(m.{name}()))"
        python = project_environment(Project.around(self.folder)).python
        env = {"PYTHONPATH": "src", "PYTHONDONTWRITEBYTECODE": "1"}
        return json.loads(self.execute([python, "-c", code], env=env).stdout.splitlines()[-1])


def paths(manifest):
    return {source.path for source in manifest.sources}


def direct_pins(manifest):
    return {pin.name for pin in manifest.requirements if pin.direct}


def pins(manifest):
    return {pin.name: pin.version for pin in manifest.requirements}


def codes(manifest):
    return [warning.code for warning in manifest.warnings]


def note_codes(manifest):
    return [note.code for note in manifest.notes]


def read_until(stream, text):
    for line in stream:
        if text in line:
            return line
    raise AssertionError(f"the output ended before {text!r}")


def eventually(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


def follow_guide(user, name, **replacements):
    """Runs a guide's shell lines in order, and gives all that they printed."""
    guide = (CHECKOUT / f"docs/guides/{name}.md").read_text()
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", guide))
    for old, new in replacements.items():
        script = script.replace(old, new)
    done = user.execute([*user.prefix, "bash", "-ec", script])
    assert not re.search("warning:|error:", done.stderr), done.stderr
    return done.stderr + done.stdout
