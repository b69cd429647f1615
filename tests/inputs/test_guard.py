"""A job stops when it looks for what only the laptop has, and for nothing else."""

from pathlib import Path

import pytest

from bundler.project.inventory import MOST_FILES
from tests.inputs.cases import write
from tests.support.packages import make_wheel

# No scan can read these names.
HEAD = """import contextlib, glob, importlib, os, pathlib, shutil, sqlite3, subprocess, sys
FOLDER = "dlo"[::-1]
FILE = "txt.a/dlo"[::-1]
"""
EARLIER = {"old/a.txt": "1", "old/runs/0/b.txt": "2", ".gitignore": "old\nlocal_*"}
STOPS = {
    "pathlib.Path(FILE).is_file()": "--include old/a.txt",
    "open(FILE, 'a')": "--include old/a.txt",
    "subprocess.run(['cat', FILE], capture_output=True)": "--include old/a.txt",
    "import linecache; linecache.getline(FILE, 1)": "--include old/a.txt",
    "os.system(f'cat {FILE}')": "--include old/a.txt",
    "sqlite3.connect(FILE)": "--include old/a.txt",
    "import numpy; numpy.loadtxt(FILE)": "--include old/a.txt",
    "list(os.walk(FOLDER))": "--include old,",
    "list(pathlib.Path(FOLDER).rglob('b*.txt'))": "--include 'old/**/b*.txt'",
    "list(os.walk(os.getcwd()))": "--scope all",
    "subprocess.run([sys.executable, '-c', f'open({FILE!r})'], env=os.environ | {'PYTHONPATH': ''})": "--include old/a.txt",
    "os.environ.get('DEES'[::-1])": '--setenv SEED="$SEED"',
    "'NEKOT_YM'[::-1] in os.environ": "--secret MY_TOKEN",
    "importlib.import_module('lmay'[::-1])": "--require PyYAML",
    "importlib.import_module('bil_lacol'[::-1])": "--include local_lib.py",
    "open(os.environ['HERE'] + 'yp.t'[::-1])": "relative to the project",
    "os.makedirs('stluser/..'[::-1])": "--include ../results",
}
GOES_ON = """
open(FILE, "w").write("anew"); assert open(FILE).read() == "anew"
shutil.copy(__file__, FOLDER + "/runs/0/b.txt")
assert os.path.isdir(FOLDER) and not os.path.exists(FOLDER + "/never")
assert os.listdir(FOLDER + "/runs") == ["0"] and glob.glob(FOLDER + "/*.csv") == []
shutil.rmtree("eromdlo"[::-1]); assert not os.path.exists("c/eromdlo"[::-1])
os.remove("d/dlo"[::-1]); assert not os.path.exists("d/dlo"[::-1])
import importlib.metadata, pickle, pkgutil
list(importlib.metadata.distributions()), list(pkgutil.iter_modules())
class Holder: opener, look = open, os.stat
Holder().opener(__file__).close(), Holder().look(__file__)
assert pickle.loads(pickle.dumps([open, os.listdir])) == [open, os.listdir] and os.stat in os.supports_fd
dict(os.environ), os.environ.get("YALPSID"[::-1]), os.environ.get("REVEN"[::-1])
with contextlib.suppress(ImportError): importlib.import_module("erehwon"[::-1])
print("done")
"""


def project(user, line):
    body = f"try:\n    {line}\nexcept BaseException:\n    pass\nprint('went on')"
    return write(user, {"t.py": HEAD + body, "local_lib.py": "", **EARLIER})


@pytest.mark.parametrize("line", STOPS)
def test_a_look_at_what_is_lacking_stops_the_job(user, line):
    env = {"SEED": "3", "MY_TOKEN": "x9", "HERE": str(user.folder)[::-1]}
    said = project(user, line.replace("['HERE']", "['HERE'][::-1] + '/'")).refused(
        "run", "t.py", expect=3, env=env
    )
    assert STOPS[line] in said
    assert "t.py:5" in said or "sys.executable" in line


@pytest.mark.parametrize("flags", [("--no-guard",), ("--exclude", "old", "--exclude", "SEED")])
def test_the_user_may_allow_the_difference(user, flags):
    project(user, "print(os.path.exists(FILE), os.getenv('DEES'[::-1]))")
    assert user.bundle("run", "t.py", *flags, env={"SEED": "3"}).stdout == "False None\nwent on\n"


def test_what_makes_no_difference_is_no_reason_to_stop(user):
    write(user, {"t.py": HEAD + GOES_ON, **EARLIER}).write({"oldmore/c": "", "old/d": ""})
    assert user.bundle("run", "t.py", env={"DISPLAY": ":0"}).stdout == "done\n"


def test_a_library_may_save_a_model_over_an_earlier_one(user, install, index):
    lister = "import os\ndef save_pretrained(folder): os.listdir(folder)\ndef from_pretrained(folder): os.listdir(folder)"
    make_wheel(index, "nets", files={"nets.py": lister})
    install("nets")
    done = project(user, "import nets; nets.save_pretrained(FOLDER)").bundle("run", "t.py")
    assert done.stdout == "went on\n"
    project(user, "import nets; model = nets.from_pretrained(FOLDER)")
    assert "lists old" in user.refused("run", "t.py", expect=3)


def test_a_stop_keeps_the_outputs_and_the_host_learns_no_name(user):
    project(user, "open('partial', 'w').close(); open(FILE)").write({"salaries.csv": ""})
    folder = Path(user.json("run", "t.py", expect=3)["folder"])
    assert user.json("pull")["fetched"] == ["partial"]
    stored = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert b"salaries" not in stored


def test_only_the_call_that_looks_is_stopped(user):
    script = """
        import os, bundler
        def look(name): return os.path.exists(name[::-1])
        with bundler.Executor("local", 1) as pool:
            for future in [pool.submit(look, name) for name in ("x", "txt.a/dlo", "y")]:
                print(future.exception() or future.result())
    """
    lines = write(user, EARLIER).script(script).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("False", "False")
    assert "script.py:2 looks for old/a.txt" in lines[1]


def test_an_environment_of_the_hosts_is_guarded_too(user, research_venv):
    said = project(user, "open(FILE)").refused("run", "t.py", "--venv", research_venv, expect=3)
    assert "t.py:5 looks for old/a.txt" in said


def test_a_bundles_file_is_guarded_and_a_repeated_job_is_as_it_was(user):
    write(user, {"t.py": HEAD + "print(os.path.exists(FILE))"}).bundle(
        "build", "t.py", "-o", "b.tgz"
    )
    job = user.json("run", "b.tgz")["job"]
    user.write(EARLIER)
    assert "old/a.txt" in user.refused("run", "b.tgz", expect=3)
    assert user.bundle("run", "b.tgz", "--exclude", "old").stdout == "False\n"
    assert user.bundle("run", job).stdout == "False\n"


def test_a_traceback_has_no_frame_of_the_guard(user):
    said = (
        user.write({"t.py": "import os\nopen(os.sep + 'gone')"})
        .bundle("run", "t.py", expect=1)
        .stderr
    )
    assert ("FileNotFoundError" in said, "guard" in said.replace("of_the_guard", "")) == (
        True,
        False,
    )


def test_a_large_data_set_leaves_earlier_runs_listed_and_is_guarded_itself(user):
    line = "pathlib.Path('wen/0/snur/dlo'[::-1]).mkdir(parents=True); assert not os.path.exists('x/0/snur/dlo'[::-1]); open('9/9/a'[::-1], 'a')"
    project(user, line).write({f"a/{kind}/{n}": "" for kind in range(10) for n in range(400)})
    assert "adds to a/9/9," in user.refused("run", "t.py", expect=3)


def test_a_root_that_is_too_large_to_list_is_guarded(user):
    project(user, "os.path.exists('7_lacol'[::-1])")
    for number in range(MOST_FILES):
        (user.folder / f"local_{number}").touch()
    assert "looks for local_7," in user.refused("run", "t.py", expect=3)
