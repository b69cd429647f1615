import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from bundle_runner.system import lease
from bundle_runner.venvs.provisioning import install_python, installed_pythons
from tests.support.packages import make_venv
from tests.support.user import eventually


@pytest.fixture
def prepare(user, tmp_path):
    """Starts `runner.pyz prepare` on a run whose venv is not there yet."""
    user.write({"main.py": "import yaml\ndef run(): return yaml.safe_load('1')"})
    folder = user.json("run", "main:run")["folder"]
    root = tmp_path / "home/host"
    (root / "envs").rename(root / "old")
    [runner] = root.glob("code/*/runner.pyz")

    # The real uv, behind a script that can hold it up once the empty venv is there.
    slow_uv, spec = tmp_path / "uv", Path(folder, "run.json")
    slow_uv.write_text(f'#!/bin/sh\n[ "$1$HANG" = pip1 ] && sleep 999\nexec {find_uv_bin()} "$@"')
    slow_uv.chmod(0o755)
    spec.write_text(spec.read_text().replace(find_uv_bin(), str(slow_uv)))

    def start(**variables):
        command, env = [sys.executable, runner, "prepare", folder], os.environ | variables
        return subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True
        )

    return start


def test_eight_cold_starts_share_one_venv_though_its_builder_is_killed(user, prepare, tmp_path):
    envs = tmp_path / "home/host/envs"
    doomed = prepare(HANG="1")
    eventually(lambda: list(envs.glob("*/*/pyvenv.cfg")))
    [half_made] = envs.glob("*/*/pyvenv.cfg")
    others = [prepare() for _ in range(8)]
    assert all("waiting" in other.stdout.readline() + other.stdout.readline() for other in others)
    os.killpg(doomed.pid, signal.SIGKILL)
    doomed.wait()
    reports = [other.communicate()[0] for other in others]
    assert [other.returncode for other in others] == [0] * 8
    assert any("made with" in report for report in reports)
    assert next(envs.glob("*/READY")).read_text() != half_made.parent.name
    assert user.result("main:run") == 1


def test_a_failed_install_leaves_nothing_in_use(user, tmp_path):
    user.write({"main.py": "import yaml\ndef run(): return 1"})
    assert "the venv could not be made" in user.refused(
        "run", "main:run", expect=3, env={"PIP_FIND_LINKS": ""}
    )
    assert not list((tmp_path / "home/host").glob("envs/*/*"))
    assert not list((tmp_path / "home/host").glob("runs/*"))
    assert user.json("jobs") == {"jobs": []}
    assert user.result("main:run") == 1


def test_rebuilding_leaves_the_old_venv_to_the_jobs_that_use_it(user):
    user.write({"main.py": "import sys\ndef run(): return sys.prefix"})
    first = user.result("main:run")
    second = user.result("main:run", "--rebuild-env")
    assert first != second == user.result("main:run")
    assert os.path.exists(first)


def test_a_silent_holder_on_another_host_loses_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.2)
    (tmp_path / "LEASE").write_text("another-host 1")
    waits = []
    with lease.lease(tmp_path / "LEASE", lambda: waits.append(1)):
        assert (tmp_path / "LEASE").read_text().endswith(f" {os.getpid()}")
    assert waits == [1]


def test_venvs_share_their_files_and_a_purged_one_is_rebuilt(user):
    user.write({"main.py": "import attr\ndef run(): return attr.__file__"})
    first, second = user.result("main:run"), user.result("main:run", "--require", "pyyaml")
    assert first != second
    assert os.path.samefile(first, second)
    os.unlink(first.replace("__init__", "_make"))
    done = user.bundle("run", "main:run")
    assert "files have vanished" in done.stderr
    assert done.stdout.strip() != first


def test_an_existing_environment_is_found_by_name_and_held_against_the_pins(user, tmp_path):
    named = make_venv(tmp_path / ".conda/envs/science", "attrs")
    home = {"HOME": str(tmp_path)}
    user.write(
        {
            "main.py": "import attr, sys\ndef run(): return sys.prefix",
            "more.py": "import yaml\ndef run(): pass",
        }
    )
    assert user.result("main:run", "--venv", "science", env=home) == str(named)
    assert "it has no PyYAML" in user.refused("run", "more:run", "--venv", named, expect=3)
    assert "science" in user.refused("run", "main:run", "--venv", "sience", expect=3, env=home)


def test_a_missing_python_is_installed_with_conda(tmp_path, monkeypatch):
    """A stand-in makes the prefix, since the real tool would need the network."""
    tool = tmp_path / "bin/micromamba"
    tool.parent.mkdir()
    tool.write_text(
        f'#!/bin/sh\n[ "$1 $7" = "create python=3.99" ] && mkdir -p ${{4#*=}}/bin && ln -s {sys.executable} ${{4#*=}}/bin/python3'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:/usr/bin:/bin")
    assert not install_python(tmp_path, "3.98", None, print)
    assert install_python(tmp_path, "3.99", None, print)
    assert os.path.samefile(*installed_pythons(tmp_path, "3.99"), sys.executable)
