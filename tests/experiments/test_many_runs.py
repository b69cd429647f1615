"""Naming, watching, comparing and removing many runs."""

import json
import math
import os
import time
from pathlib import Path

import pytest

from bundler.sweeps.page import band
from bundler.sweeps.tables import Table
from tests.support import CHECKOUT
from tests.support.browser import browser_page
from tests.support.user import eventually, read_until

TRAIN = """
    import json, os, sys, time
    given = dict(word[2:].split("=") for word in sys.argv[1:])
    lr, seed = float(given.get("lr", 1)), int(given.get("seed", os.environ.get("SLURM_ARRAY_TASK_ID", 0)))
    with open("log.jsonl", "w") as log:
        for step in range(3):
            print(json.dumps({"step": step, "<loss>": lr * (3 - step) + seed}), file=log, flush=True)
            print("step", step, flush=True)
        while "gate" in given and not os.path.exists("open"):
            time.sleep(0.05)
    open("model.pt", "w").write("weights")
"""


@pytest.fixture
def project(user):
    return user.write(
        {"train.py": TRAIN, "pyproject.toml": "[tool.bundle]\nmetrics = ['log.jsonl']"}
    )


def test_a_name_stands_for_the_latest_job_of_this_project(project, tmp_path):
    older = project.json("run", "train.py", "--name", "lr0.1")["job"]
    newer = project.json("run", "train.py", "--name", "lr0.1")["job"]
    project.bundle("run", "train.py", "--name", "../x")
    assert project.json("status", "lr0.1")["job"] == newer
    assert project.json("diff", "lr0.1", older)["same"]
    project.bundle("pull", "lr0.1", "../x", "--exclude", "*.jsonl")
    project.bundle("pull", older, newer, "--to", "both", "--only", "*.pt")
    pulled = {
        str(file.parent.relative_to(project.folder)) for file in project.folder.rglob("model.pt")
    }
    assert pulled == {"lr0.1", "_._x", f"both/lr0.1-{older}", f"both/lr0.1-{newer}"}
    files = project.json("pull", "lr0.1", "../x", "--dry-run")["files"]
    assert [file["path"] for file in files] == ["lr0.1/log.jsonl", "_._x/log.jsonl"]
    assert "did you mean 'lr0.1'" in project.refused("status", "lr01")
    elsewhere = type(project)(tmp_path / "elsewhere")
    assert f"job {newer} has that name" in elsewhere.refused("status", "lr0.1")


def test_running_jobs_are_watched_and_entered(project):
    for name in "ab":
        project.bundle("run", "train.py", "--name", name, "--detach", "--", "--gate=1")
    following, watching = (
        project.start("logs", "a", "b", "-f"),
        project.start("pull", "a", "b", "--watch"),
    )
    eventually(
        lambda: project.bundle("logs", "a", "b", "--tail", 1).stdout == "a | step 2\nb | step 2\n"
    )
    rows = project.bundle("status", "a", "b").stdout.splitlines()
    assert (rows[1].split()[1:], rows[-1]) == (["running", "a", "2", "1"], "2 running")
    assert project.json("result", "a", "--timeout", 0, expect=124)["metrics"]["<loss>"] == 1
    assert (
        "2 of 2 jobs have not ended"
        in project.bundle("result", "a", "b", "--timeout", "1s", expect=124).stderr
    )
    assert "is still running" in project.refused("gc", "a", "--only", "*.jsonl")
    done = project.bundle(
        "exec", "--on", "a", "--", "wc -l < log.jsonl; echo oh >&2; exit 7", expect=7
    )
    assert (done.stdout, done.stderr) == ("3\n", "oh\n")
    assert "give --on alone" in project.refused("exec", "--on", "a", "--gpus", 1, "--", "true")
    gates = [Path(project.json("status", name)["folder"], "calls/0/work/open") for name in "ab"]
    gates[0].touch()
    read_until(watching.stdout, "a/model.pt")
    script = "import bundler; job = bundler.Job.attach('b'); print(job.exec(['test', '-e', 'log.jsonl']).returncode, job.logs(tail=1), job.metrics())"
    assert project.script(script).stdout == "0 step 2\n {'step': 2, '<loss>': 1.0}\n"
    gates[1].touch()
    assert (watching.wait(), len(following.communicate()[0].splitlines())) == (0, 6)
    assert (project.folder / "b/model.pt").read_text() == "weights"


def test_a_pull_adds_to_the_file_that_tensorboard_has_open(user):
    [events] = (CHECKOUT / "fixtures/tensorboard/torch").iterdir()
    job = user.write({"t.py": f"open({events.name!r}, 'w')"}).json("run", "t.py")
    there, data = Path(job["folder"], "calls/0/work", events.name), events.read_bytes()
    there.write_bytes(data[:100])
    user.bundle("pull")
    with open(user.folder / events.name, "rb") as opened:
        there.write_bytes(data)
        assert user.json("pull")["fetched"] == [events.name]
        assert opened.read() == data
    there.write_bytes(bytes(len(data) + 1))
    user.bundle("pull")
    assert (user.folder / events.name).read_bytes() == there.read_bytes()


def test_jobs_are_grouped_and_drawn(project):
    runs = [("--", f"--lr={lr}", f"--seed={seed}") for lr in (1, 2) for seed in (0, 2)]
    jobs = [project.bundle("run", "train.py", "--detach", *words).stdout.strip() for words in runs]
    done = project.bundle(
        "result", *jobs, "--group-by", "lr", "--sort", "-<loss>", "--csv", "--html", "r.html"
    )
    std = math.sqrt(2)
    assert done.stdout.splitlines()[1:] == [f"2,2,2,0.0,3.0,{std}", f"1,2,2,0.0,2.0,{std}"]
    assert "each mean is over --seed" in done.stderr
    assert project.bundle("result", jobs[0]).stdout == "step=2, <loss>=1\n"
    assert "no row has 'lrr' to group by" in project.refused("result", *jobs, "--group-by", "lrr")
    with browser_page() as page:
        page.goto((project.folder / "r.html").as_uri())
        curves = page.locator("figure", has_text="<loss>").first
        counts = [
            curves.locator(kind).count() for kind in ("polyline.run", "polyline.mean", "polygon")
        ]
        assert counts == [4, 2, 2]
        box, shape = (
            curves.locator("svg").bounding_box(),
            curves.locator("polygon").first.bounding_box(),
        )
        assert box["y"] < shape["y"] < shape["y"] + shape["height"] < box["y"] + box["height"]
        assert page.locator("li").all_inner_texts() == ["--lr=1", "--lr=2"]


def test_an_array_has_a_row_for_each_task_and_metrics_can_be_named_later(user):
    user.write({"train.py": TRAIN}).bundle("run", "train.py", "--array", "3,5", "--name", "a")
    rows = user.bundle("result", "a", "--metrics", "*.jsonl", "--csv").stdout.splitlines()
    assert [row.split(",")[2:] for row in rows] == [
        ["name", "index", "step", "<loss>"],
        ["a", "3", "2", "4.0"],
        ["a", "5", "2", "6.0"],
    ]
    assert (
        "none of its outputs matches other.json"
        in user.bundle("result", "a.3", "--metrics", "other.json").stderr
    )


def test_a_run_that_has_diverged_or_lacks_a_metric_shows_in_its_group():
    values = [{"a": 1, "b": 1}, {"a": math.nan}, {"a": 3, "b": 3}]
    rows = [{"state": "succeeded", "lr": 1, **own} for own in values] + [
        {"state": "running", "lr": 1, "b": 9}
    ]
    [group] = Table("", rows, ["lr"]).grouped(["lr"]).rows
    assert math.isnan(group.pop("a.mean") + group.pop("a.std"))
    assert group == {
        "lr": 1,
        "count": 3,
        "b.mean": 2,
        "b.std": math.sqrt(2),
        "b.count": 2,
        "left out": "1 running",
    }


def test_a_band_covers_the_steps_that_all_runs_have_reached():
    assert band([[(0, 0), (2, 2), (9, 9)], [(1, 3), (3, 5)]]) == [
        (x, x + 1, math.sqrt(2)) for x in (1, 2, 3)
    ]


def test_a_jobs_document_has_what_a_program_needs(project):
    before = time.time() - 1
    document = project.json("run", "train.py")
    assert document["outputs"][1] == {"path": "model.pt", "bytes": 7}
    assert (document["attempts"], document["output_count"], document["inputs_from"]) == (1, 2, [])
    times = document["times"]
    assert before < times["submitted"] < times["started"] + 1 < times["ended"] + 1 < time.time() + 1
    failed = json.loads(
        project.bundle("ship", document["job"], "--json", "--", "--lr=x", expect=1).stdout
    )
    assert (failed["repeats"], failed["log_tail"].splitlines()[-1][:10]) == (
        document["job"],
        "ValueError",
    )


def test_gc_asks_about_outputs_that_were_never_pulled(project):
    job = project.json("run", "train.py", "--name", "a")
    project.bundle("pull", "--only", "*.jsonl")
    for words in (["a"], ["a", "--only", "*.pt"], ["--runs", "--older-than", "0"]):
        terminal = project.at_terminal("gc", *words)
        terminal.expect("has 1 file .7 B. that no pull has fetched, such as model.pt")
        terminal.sendline("n")
        terminal.expect("nothing was removed")
    assert "removed 1 file of 1 job" in project.bundle("gc", "a", "--only", "*.pt").stdout
    assert "`bundle gc` has removed some" in project.bundle("ship", "--resume", "a").stderr
    terminal = project.at_terminal("gc", job["job"])
    terminal.expect("removed 1 job")
    assert not os.path.exists(job["folder"])


def test_gc_removes_only_checkpoints(user):
    code = "import bundler\ndef run():\n    (bundler.context().checkpoint_dir / 'c').touch(); open('out', 'w')"
    job = user.write({"main.py": code}).json("run", "main:run")
    [removed] = user.json("gc", job["job"], "--checkpoints")["removed"]
    assert (removed.endswith("checkpoint/c"), user.json("pull")["fetched"]) == (True, ["out"])


@pytest.mark.own_root
def test_du_names_what_uses_the_disk_and_how_to_free_it(user):
    user.write(
        {
            "t.py": "import yaml; open('out', 'wb').write(bytes(3_000_000))",
            "raw/a": os.urandom(2_000_000),
        }
    )
    user.bundle("run", "t.py", "--data", "raw", "--name", "big")
    items = {item["kind"]: item for item in user.json("du")["items"]}
    assert (items["job"]["name"], items["job"]["bytes"] // 10**6) == ("big: t.py", 3)
    assert (items["data set"]["name"], items["data set"]["bytes"] // 10**6) == ("raw", 2)
    assert "pyyaml" in items["venv"]["name"].lower()
    assert items["job"]["command"] in user.bundle("du").stdout
    for kind in ("venv", "data set", "job"):
        before = user.json("du")["bytes"]
        user.bundle(*items[kind]["command"].split()[1:])
        assert user.json("du")["bytes"] <= before - items[kind]["bytes"]
    assert "is not on local" in user.refused(*items["venv"]["command"].split()[1:])
    assert (
        user.script("import bundler; print({i['kind'] for i in bundler.du('local')})").stdout
        == "{'other'}\n"
    )


def test_a_snapshot_of_a_command_ignores_unrelated_files(user):
    user.write(
        {"t.py": "import model; open('a.txt')", "model.py": "", "a.txt": "", "README.md": ""}
    ).commit()
    user.write({"snapshot.json": user.bundle("build", "t.py", "--json", "-o", "../b").stdout})
    user.write({"README.md": "more", "plot.py": "import pandas"}).commit().bundle(
        "build", "t.py", "-o", "../b"
    )
    user.bundle("check", "../b", "--snapshot", "snapshot.json")
    user.write({"model.py": "import yaml, plot", "a.txt": "new"}).bundle(
        "build", "t.py", "-o", "../b"
    )
    said = user.bundle("check", "../b", "--snapshot", "snapshot.json", expect=1).stdout
    assert [name in said for name in ("model.py", "a.txt", "plot.py", "pandas", "README")] == [
        True
    ] * 4 + [False]
