import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from bundle_runner.system import lease
from bundle_runner.venvs.environments import install_python, installed_pythons
from tests.support.packages import make_venv
from tests.support.user import eventually

pytestmark = pytest.mark.own_root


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
    slow_uv.write_text(
        f'#!/bin/sh\n[ "$1$HANG" = pip1 ] && sleep 999\neval "$BEFORE_UV"\nexec {find_uv_bin()} "$@"'
    )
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


def test_pip_takes_over_where_uv_cannot_lock_files(prepare):
    fail = '[ "$1" = --version ] || { echo "error: Could not acquire lock (os error 38)"; exit 2; }'
    said, _ = prepare(BEFORE_UV=fail).communicate()
    assert "uv failed here, so pip is used" in said
    assert "made with pip" in said


def test_an_old_uv_is_passed_over(prepare, tmp_path):
    old = f'[ "$1" != --version ] && touch {tmp_path}/used; echo uv 0.4.20; exit'
    assert prepare(BEFORE_UV=old).wait() == 0
    assert not (tmp_path / "used").exists()


def test_pips_settings_reach_uv(prepare, tmp_path):
    (tmp_path / "pip.conf").write_text(
        "[global]\ntrusted-host = mirror\nproxy = http://127.0.0.1:1\nclient-cert = /me.pem\nonly-binary = :all:"
    )
    note = f'echo "$* $HTTPS_PROXY $SSL_CLIENT_CERT" >>{tmp_path}/seen; unset SSL_CLIENT_CERT'
    said, _ = prepare(BEFORE_UV=note, PIP_CONFIG_FILE=str(tmp_path / "pip.conf")).communicate()
    wanted = {
        "--allow-insecure-host=mirror",
        "--only-binary=:all:",
        "http://127.0.0.1:1",
        "/me.pem",
    }
    assert wanted <= set((tmp_path / "seen").read_text().split())
    assert "made with uv" in said


def test_a_builder_that_the_host_kills_is_not_blamed_on_modules(user, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f"""#!/bin/sh
        [ "$2" = prepare ] || exec {sys.executable} "$@"
        {sys.executable} "$@" | head -n 2; kill -KILL $$"""
    )
    python.chmod(0o755)
    profile = f"[tool.bundle.clusters.local]\npython = '{python}'"
    said = user.write({"main.py": "def run(): pass", "pyproject.toml": profile}).refused(
        "run", "main:run", expect=3
    )
    assert ('install = "job"' in said, "@bundle" in said) == (True, False)


def test_bytecode_that_is_cut_short_is_not_kept(user):
    code = """
        import resource, signal, subprocess, sys
        def run():
            open("big.py", "w").write("".join(f"x{n} = {n}\\n" for n in range(2000)))
            def limit():
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            command = [sys.executable, "-c", "import sys; sys.dont_write_bytecode = False; __import__('b' + 'ig')"]
            return [subprocess.run(command, preexec_fn=first).returncode for first in (limit, None)]
    """
    assert user.write({"main.py": code}).result("main:run") == [0, 0]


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
