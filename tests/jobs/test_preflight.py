"""What cannot run is not queued, and what still fails names the flag that would help."""

import pytest

from tests.support.packages import make_wheel

pytestmark = pytest.mark.own_root


def assert_not_queued(user):
    assert user.json("jobs")["jobs"] == []


@pytest.mark.parametrize("entry", ["main.py", "main:run"])
def test_an_import_that_fails_is_refused_before_the_queue(user, entry):
    user.write(
        {"main.py": "open('/dev/null/ran')\nfrom collections import Iterable\ndef run(): pass"}
    )
    said = user.refused("run", entry)
    assert "main.py:2 `from collections import Iterable` fails" in said
    assert "--no-preflight" in said
    assert_not_queued(user)
    user.bundle("run", entry, "--no-preflight", expect=1)


def test_a_profile_turns_it_off(user):
    user.write(
        {
            "go.py": "from os import nothing",
            "pyproject.toml": "[tool.bundle.clusters.local]\npreflight = false",
        }
    )
    assert "submit" in user.bundle("run", "go.py", expect=1).stderr


def test_a_librarys_undeclared_dependency_is_named(user, install, index):
    make_wheel(index, "lib", files={"lib.py": "import yaml"})
    install("lib", "pyyaml")
    said = user.write({"go.py": "import lib"}).refused("run", "go.py")
    assert "No module named 'yaml'" in said
    assert "--require PyYAML" in said


@pytest.mark.parametrize(
    ("library", "script"),
    [
        (
            "import os\nif not os.path.exists('go.py'): raise ImportError('libcuda.so.1: cannot open shared object file')",
            "",
        ),
        ("import os\nif not os.path.exists('go.py'): os.abort()", ""),
        (
            "import os; __import__(os.environ.get('BACKEND', 'absent'))",
            "import os; os.environ['BACKEND'] = 'json'",
        ),
        ("from collections import Iterable", "import collections; collections.Iterable = list"),
        ("import settings", "import settings"),
    ],
)
def test_what_may_work_in_the_job_is_not_refused(user, install, index, library, script):
    make_wheel(index, "lib", files={"lib.py": library})
    install("lib")
    user.write({"go.py": f"{script}\nimport lib; print('ok')", "settings.py": ""})
    assert user.output_of("python", "go.py").endswith("ok\n")


def test_it_is_remembered_for_the_venv_and_the_names(user, install, index, tmp_path):
    make_wheel(
        index, "lib", files={"lib.py": "import os; open(os.environ['COUNTER'], 'a').write('x')"}
    )
    install("lib")
    counter = tmp_path / "counter"
    for script, imports in (("import lib", 2), ("import lib, json", 3), ("from lib import os", 5)):
        user.write({"go.py": script}).bundle("run", "go.py", "--setenv", f"COUNTER={counter}")
        assert len(counter.read_text()) == imports


@pytest.mark.parametrize(
    ("words", "where"),
    [
        (["no-such-tool", "x"], "the command"),
        (["bash", "steps.sh"], "steps.sh:3"),
        (["python", "go.py"], "go.py:2"),
    ],
)
def test_a_program_that_the_host_lacks_is_refused(user, words, where):
    user.write({"steps.sh": "set -e\ncommand -v other || true\nno-such-tool\ntrue"})
    user.write({"go.py": "import subprocess\nsubprocess.run(['no-such-tool', 'x'], check=True)"})
    assert f"{where} starts no-such-tool, which is neither" in user.refused("run", "--", *words)
    assert_not_queued(user)


def test_a_gpu_tool_that_the_login_node_lacks_is_no_reason(user):
    assert "submit" in user.bundle("run", "--", "rocm-smi", "-a", expect=1).stderr


LACKS = {
    "open('dat.corpus'[::-1])": "--include suproc.tad",
    "open(__file__[:-7] + 'dat.corpus'[::-1])": "--include suproc.tad",
    "__import__('lmay'[::-1])": "--require PyYAML",
    "__import__('etavirp'[::-1])": "--include private.py",
}


@pytest.mark.parametrize("line", LACKS)
def test_a_job_that_lacks_something_names_the_flag_that_brings_it(user, line):
    user.write({"main.py": f"def run():\n    {line}\nif __name__ == '__main__': run()"})
    user.write({"suproc.tad": "", "private.py": "", ".gitignore": "*.tad\nprivate.py"})
    for entry in ("main.py", "main:run"):
        assert f"add {LACKS[line]}\n" in user.bundle("run", entry, "--no-guard", expect=1).stderr
        user.bundle("run", entry, *LACKS[line].split())
