import os
import shutil
import time
from pathlib import Path

import pytest

from tests.support.user import eventually

pytestmark = pytest.mark.own_root


@pytest.fixture
def root(user, tmp_path):
    user.copy("jobs").write({"other.py": "import yaml\ndef run(): return 1"})
    return tmp_path / "home/host"


def age(root, days):
    then = time.time() - days * 86400
    for pattern in (
        ".bundle-tidied",
        "blobs/*",
        "code/*",
        "envs/*/*",
        "runs/*/*",
        "runs/*/*/*",
        "runs/*/calls/0/*",
    ):
        for path in root.glob(pattern):
            os.utime(path, (then, then))


def count(root):
    return [len(list(root.glob(pattern))) for pattern in ("code/*", "envs/*", "runs/*")]


def test_an_old_venv_in_daily_use_is_kept_and_an_unused_one_goes_in_passing(user, root):
    user.result("work:write_files")
    user.result("other:run")
    age(root, 30)
    assert "reused" in user.bundle("run", "work:echo").stderr
    assert count(root) == [1, 1, 3]
    assert user.json("gc")["removed"] == []


def test_what_a_running_job_uses_stays(user, root):
    job = user.json("run", "work:wait_for", "--arg", f"gate={root}/gate", "--detach")["job"]
    eventually(lambda: "waiting as" in user.bundle("logs").stdout)
    user.result("other:run")
    age(root, 30)
    user.bundle("gc", "--older-than", "0", "--runs")
    assert count(root) == [1, 1, 1]
    (root / "gate").touch()
    assert user.json("result", job)["result"] == "through"


def test_results_go_only_when_asked_and_a_dry_run_removes_nothing(user, root):
    folder = user.json("run", "work:write_files")["folder"]
    age(root, 30)
    assert folder in user.json("gc", "--runs", "--dry-run")["removed"]
    assert count(root) == [1, 1, 1]
    user.bundle("gc")
    assert count(root) == [0, 0, 1]
    assert user.json("result")["result"] is True
    user.bundle("gc", "--runs")
    assert count(root) == [0, 0, 0]
    assert user.json("jobs") == {"jobs": []}


def test_the_users_own_files_under_root_are_never_touched(user, root):
    theirs = ["code/thesis/train.py", "blobs/mine", "envs/conda/bin/python", "runs/exp1/run.json"]
    user.write({f"../home/host/{name}": "mine" for name in theirs})
    age(root, 30)
    user.result("work:echo")
    user.bundle("gc", "--older-than", "0", "--runs")
    assert all((root / name).exists() for name in theirs)
    assert count(root) == [1, 1, 1]


def test_a_job_under_another_runs_root_keeps_what_it_uses(user, root):
    profile = f"[tool.bundle.clusters.apart]\nhost = 'local'\nscheduler = 'host'\nroot = '{root}'\nruns_root = '{root}-runs'\nqueue = '{root}/queue'"
    user.write({"pyproject.toml": profile}).bundle(
        "ship", "work:wait_for", "--arg", f"gate={root}/gate", "--cluster", "apart", "--detach"
    )
    assert user.json("gc", "--older-than", "0")["cluster"] == "local"
    assert count(root) == [1, 1, 0]
    (root / "gate").touch()
    assert user.json("result")["result"] == "through"


def test_a_submission_that_was_cut_off_and_uvs_cache_go_too(user, root, monkeypatch):
    monkeypatch.delenv("UV_CACHE_DIR")
    folder = Path(user.json("run", "work:echo")["folder"])
    shutil.rmtree(folder / "calls")
    (folder / "job.sh").unlink()
    assert (root / "bundle-uv-cache").is_dir()
    age(root, 30)
    user.bundle("gc")
    assert count(root) == [0, 0, 0]
    assert not (root / "bundle-uv-cache").exists()
