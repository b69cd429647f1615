import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest

from bundle_runner.formats import manifest, rundir
from bundle_runner.scripts import agent, garbage
from bundler.jobs import job_records
from bundler.jobs.housekeeping import DAY, find_garbage
from bundler.transfer.send import Places
from bundler.transport.agent import Agent
from bundler.transport.processes import LocalLink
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
        "data/*",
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
    eventually(lambda: count(root) == [1, 1, 3])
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


def test_what_a_ship_comes_to_use_during_a_clean_up_stays(user, root):
    user.write({"data/a": "a", "reads.py": "def run(): return open('data/a').read()"})
    ship = ("run", "reads:run", "--data", "data")
    user.bundle("gc", user.json(*ship)["job"])
    age(root, 30)
    host = Agent("here", LocalLink(), None, is_local=True)
    found = find_garbage(host, Places(str(root), f"{root}/runs"), 7 * DAY)
    kinds = {Path(path).parent.name for path in found.paths}
    assert kinds >= {"blobs", "code", "data", "envs"}
    assert user.json(*ship)["result"] == "a"
    assert [Path(path).name for path in host.remove_unused(*found)] in ([], ["bundle-uv-cache"])


@pytest.mark.parametrize("is_begun_again", [False, True])
def test_a_folder_that_is_touched_just_before_it_is_set_aside_is_put_back(
    tmp_path, monkeypatch, is_begun_again
):
    (folder := tmp_path / "code").mkdir()
    (folder / "old").touch()
    for path in (folder / "old", folder):
        os.utime(path, (1, 1))
    rename = os.rename

    def rename_after_a_touch(source, target):
        monkeypatch.setattr(os, "rename", rename)
        os.utime(source)
        rename(source, target)
        if is_begun_again:
            folder.mkdir()
            (folder / "new").touch()

    monkeypatch.setattr(os, "rename", rename_after_a_touch)
    assert not agent.remove_if_unused(str(folder), since=2 * 10**9)
    assert sorted(os.listdir(folder)) == ["new", "old"][not is_begun_again :]
    assert os.listdir(tmp_path) == ["code"]


def test_the_script_for_the_host_repeats_the_names_rightly():
    known = vars(manifest) | vars(rundir)
    repeated = {k: v for k, v in vars(garbage).items() if k.isupper() and k[0] != "_"}
    assert repeated == {name: known[name] for name in repeated}
    assert len(repeated) > 10


def test_a_long_list_of_jobs_reads_only_the_records_that_it_shows(user, root, monkeypatch):
    user.result("work:echo")
    [record] = job_records.all_records()
    for number in range(100):
        ended = None if number == 0 else "succeeded"
        job_records.save(replace(record, id=f"{number:08x}", submitted=number, ended=ended))
    assert len(user.bundle("jobs").stdout.splitlines()) == 1 + 20 + 1
    job_records.save(replace(record, id="00000005", submitted=time.time()))
    read = []
    load = job_records._load
    monkeypatch.setattr(job_records, "_load", lambda file: read.append(file.stem) or load(file))
    assert job_records.summaries()[0].id == "00000005"
    assert set(read) <= {"00000000", "00000005"}
