"""What users have stored with an earlier release still opens."""

import json
import os
import pickle
import shutil

import pytest

import bundler
from bundler.launch.cache_keys import stored_keys
from tests.support import CHECKOUT
from tests.support.pythons import find_python

pytestmark = pytest.mark.own_root


@pytest.fixture(params=[home.parent.name for home in CHECKOUT.glob("fixtures/stored/*/home")])
def stored(request, user, tmp_path):
    folder = CHECKOUT / "fixtures/stored" / request.param
    restore(folder / "home", tmp_path)
    return folder


def restore(home, tmp_path):
    shutil.copytree(home, tmp_path / "home")
    for file in filter(lambda file: file.is_file(), (tmp_path / "home").rglob("*")):
        file.write_bytes(file.read_bytes().replace(b"@HERE@", bytes(tmp_path)))


def test_a_bundle(user, stored):
    assert user.json("inspect", stored / "bundle.tar.gz")["entry"] == "main:run"
    assert user.result(stored / "bundle.tar.gz") == {"inverse": 0.5}


def test_a_pickled_bundle():
    path = CHECKOUT / "fixtures/stored/1/bundle.tar.gz"
    released = f"cbundler.archive.reader\nBundle\n)\x81(dVpath\nV{path}\nsb.".encode("latin-1")
    opened = pickle.loads(released)
    assert (type(opened), opened.id) == (bundler.Bundle, bundler.Bundle(path).id)
    assert pickle.loads(pickle.dumps(opened)).id == opened.id


def test_a_commands_bundle(user):
    file = CHECKOUT / "fixtures/stored/2/bundle.tar.gz"
    document = user.json("inspect", file)
    assert (document["format"], document["entry"]) == (2, "train.py --config configs/line.json")
    assert "loss 0.0214 after 200 epochs" in user.bundle("run", file, "--", "--epochs", 200).stderr


def test_bundles_with_conda_packages_or_code_to_compile(user):
    stored = CHECKOUT / "fixtures/stored/4"
    document = user.json("inspect", stored / "conda.tar.gz")
    assert [pin["name"] for pin in document["conda"] if pin["direct"]] == ["jq"]
    find_python("3.12")
    assert user.result(stored / "compiled.tar.gz") == 12


def test_job_records_and_run_directories(user, stored, tmp_path):
    jobs = user.json("jobs")["jobs"]
    assert [job["state"] for job in jobs] == ["succeeded", "failed", "failed", "succeeded"]
    good, many, bad, _ = (job["job"] for job in jobs)
    assert user.json("result", bad, expect=1)["error"]["type"] == "ZeroDivisionError"
    assert user.bundle("logs", good).stdout == "inverting 2\n"
    assert "out.txt" in user.json("pull", good)["fetched"]
    script = f"import bundler\nprint(bundler.Job.attach({good!r}).result(), bundler.Job.attach({many!r})[2])"
    assert user.script(script).stdout == "{'inverse': 0.5} {'inverse': 0.25}\n"
    shutil.rmtree(tmp_path / "home/state/jobs")
    found = user.json("jobs", "--cluster", "local")["jobs"]
    for key in ("job", "state", "scheduler_id"):
        assert [job[key] for job in found] == [job[key] for job in jobs]


def test_a_hold_a_job_with_its_origin_and_a_key_of_the_cache(user, tmp_path):
    restore(CHECKOUT / "fixtures/stored/4/records", tmp_path)
    job, hold = user.json("jobs")["jobs"]
    assert (hold["entry"], job["resources"]["on"]) == ("a hold", hold["job"])
    assert (job["arguments"], job["dirty"]) == ({"x": "4"}, False)
    assert user.json("result", job["job"])["result"] == user.result(job["job"]) == 0.25
    assert [file.stem for file, _ in stored_keys("*/*")] == [job["job"]]


def test_a_sweep(user, stored):
    [record] = stored.glob("home/state/sweeps/*.json")
    rows = user.json("result", json.loads(record.read_text())["id"])["points"]
    assert [(row["x"], row["inverse"]) for row in rows] == [(4, 0.25), (2, 0.5)]


def test_a_config(user, stored):
    flags = ("ship", stored / "bundle.tar.gz", "--dry-run")
    config = {"BUNDLE_CONFIG": str(stored / "config.toml")}
    script = user.bundle(*flags, env=config).stdout
    assert all(
        line in script for line in ("--account=lab", "--time=02:00:00", "--requeue", "umask 027")
    )
    assert user.bundle(*flags, "--cluster", "rest", env=config).stdout


def test_a_bundle_with_data_from_outside_the_project(user):
    file = CHECKOUT / "fixtures/stored/5/bundle.tar.gz"
    assert user.json("inspect", file)["format"] == 5
    assert user.write({"../sets/a.txt": "one"}).bundle("run", file).stdout == "one\n"


def test_a_bundle_with_a_job_scripts_header(user):
    file = CHECKOUT / "fixtures/stored/6/bundle.tar.gz"
    assert user.json("inspect", file)["header_flags"] == ["--time", "5m", "--array", "2-3"]
    user.bundle("run", file, "--pull")
    assert [(user.folder / f"{n}.out").read_text() for n in (2, 3)] == ["4\n", "9\n"]


def test_a_bundle_with_a_pin_from_a_page_of_links(user):
    file = CHECKOUT / "fixtures/stored/7/bundle.tar.gz"
    assert "links+http://127.0.0.1:1/wheels.html" in user.bundle("inspect", file).stdout
    done = user.bundle("run", file)
    assert (done.stdout, "left out: spare" in done.stderr) == ("42\n", True)


def test_a_bundle_with_a_model(user, tmp_path, monkeypatch):
    file = CHECKOUT / "fixtures/stored/8/bundle.tar.gz"
    (tmp_path / "nltk/corpora").mkdir(parents=True)
    (tmp_path / "nltk/corpora/answer").write_text("42")
    monkeypatch.setenv("NLTK_DATA", str(tmp_path / "nltk"))
    assert "nltk:corpora/answer  1 file, 2 B" in user.bundle("inspect", file).stdout
    assert user.result(file) == 42


def test_a_job_that_a_killed_one_has_left_with_a_backup(user, tmp_path):
    restore(CHECKOUT / "fixtures/stored/10/records", tmp_path)
    user.write({"pyproject.toml": "[project]\nname = 'paper'"})
    model = tmp_path / "home/host/runs/7b5ad8e0/calls/0/work/model"
    user.bundle("pull", "first", "--to", "pulled")
    assert (model.read_text(), (user.folder / "pulled/model").read_text()) == ("22\n", "1\n")
    user.bundle("run", "--inputs-from", "first", "--", "true", expect=3)
    assert model.read_text() == "1\n"


def test_a_job_that_passes_on_an_earlier_ones_paths(user, tmp_path):
    restore(CHECKOUT / "fixtures/stored/11/records", tmp_path)
    # These were hard links to one file, and git does not keep their time.
    for model in tmp_path.rglob("work/model"):
        os.utime(model, (0, 0))
    user.write({"pyproject.toml": "[project]\nname = 'paper'"})
    follow = ("run", "--inputs-from", "second", "--")
    assert user.bundle(*follow, "echo 2 > other; cat $(cat text)").stdout == "2\n"
    assert (
        "its own model, but was given binary" in user.bundle(*follow, "rm model", expect=3).stderr
    )


def test_resumed_jobs_and_chained_sweeps(user, tmp_path):
    restore(CHECKOUT / "fixtures/stored/9/records", tmp_path)
    user.write({"pyproject.toml": "[project]\nname = 'paper'"})
    resumed = user.json("status", "base")
    assert resumed["metrics"] == {"epoch": 1, "loss": 4}
    assert user.json("status", resumed["resumes"])["metrics"] == {"epoch": 0, "loss": 5}
    assert user.json("status", "count_grid_sweep_lr_20")["inputs_from"] == ["grid_sweep_lr_20"]
    done = user.bundle("run", "--inputs-from", "prep", "--", "true")
    assert "`bundle gc` has removed some" in done.stderr
    shutil.rmtree(tmp_path / "home/state")
    rows = user.json("result", "grid", "--cluster", "local")["points"]
    assert [(row["loss"], row.get("resumed")) for row in rows] == [(10, None), (18, "epochs=3")]
