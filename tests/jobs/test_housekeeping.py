import os
import time

import pytest

from tests.support.user import eventually


@pytest.fixture
def root(user, tmp_path):
    user.copy("jobs").write({"other.py": "import yaml\ndef run(): return 1"})
    return tmp_path / "home/host"


def age(root, days):
    then = time.time() - days * 86400
    for pattern in ("TIDIED", "blobs/*", "code/*", "envs/*/*", "runs/*/calls/0/outcome.json"):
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
