"""Sweeps that follow jobs, feed them, and go on from their own files."""

import json
import shutil
import sys
from pathlib import Path

import pytest

PROJECT = {
    "pyproject.toml": "[project]\nname = 'paper'\nversion = '0'",
    "prep.py": "import sys; open('p.txt', 'w').write(sys.argv[1])",
    "train.py": """
        import json, os, sys
        lr, seed, epochs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
        if os.environ.get("FAIL") == str(seed) and not os.path.exists("tried"):
            open("tried", "w")
            sys.exit("it fails once")
        done = len(open("log.jsonl").readlines()) if os.path.exists("log.jsonl") else 0
        print(f"{lr}/{seed} from {done} on", open("p.txt").read(), *sys.argv[4:])
        for epoch in range(done, epochs):
            open("log.jsonl", "a").write(json.dumps({"epoch": epoch, "loss": float(lr) * 10 + seed - epoch}) + "\\n")
        open("model.pt", "w").write(f"{lr}/{seed}")
    """,
    "grid.yaml": """
        command: python train.py {lr} {seed} {epochs}
        overrides: {epochs: 2}
        sweep: {lr: [1e-1, 1], seed: [0, 1]}
        inputs_from: prep
        metrics: log.jsonl
    """,
}
POINT = "grid_sweep_lr_0.1_seed_1"


@pytest.fixture
def paper(user):
    user.write(
        PROJECT
        | {"pyproject.toml": PROJECT["pyproject.toml"] + "\n[tool.bundle]\ncluster = 'local'"}
    )
    user.bundle("ship", "prep.py", "--name", "prep", "--detach", "--", "x")
    return user


def test_prepare_grid_and_evaluate_chain_without_waiting(paper):
    evaluate = """
        import json, sys
        assert open("model.pt").read().startswith(sys.argv[1] + "/") and open("p.txt").read() == "x"
        json.dump({"score": int(open("model.pt").read()[-1]) + int(sys.argv[2])}, open("score.json", "w"))
    """
    each = "command: python evaluate.py {lr} {split}\ninputs_from: {each: grid.yaml}\nsweep: {split: [10, 20]}\nmetrics: '*.json*'"
    summary = "import glob; print(sorted(glob.glob('*/model.pt')), glob.glob('*/p.txt'), open('p.txt').read())"
    paper.write({"evaluate.py": evaluate, "eval.yaml": each, "summary.py": summary})
    assert "8 points" in paper.bundle("sweep", "eval.yaml", "--dry-run").stdout
    paper.write({"runs/older/model.pt": "", ".gitignore": "runs/"})
    paper.bundle("sweep", "grid.yaml", "--detach")
    paper.bundle("sweep", "eval.yaml", "--detach")
    paper.bundle("ship", "summary.py", "--inputs-from", "grid.yaml", "--name", "all", "--detach")
    groups = paper.json("result", "eval", "--group-by", "lr,split", "--sort", "-score")["groups"]
    assert [(g["split"], g["count"], g["score.mean"]) for g in groups[::2]] == [
        (20, 2, 20.5),
        (10, 2, 10.5),
    ]
    assert "loss.mean" not in groups[0]  # That is in a file which it has only inherited.
    assert len(paper.json("result", "all")["inputs_from"]) == 4
    said = paper.bundle("logs", "all").stdout
    assert (f"'{POINT}/model.pt'" in said, said[-6:]) == (True, " [] x\n")
    assert paper.json("status", f"eval_{POINT}_sweep_split_10")["inputs_from"] == [POINT]
    assert "0 of 8" in paper.bundle("sweep", "eval.yaml").stderr
    paper.bundle("ship", "prep.py", "--name", "prep", "--", "y")
    assert "a change to the files of earlier jobs" in paper.refused("sweep", "grid.yaml")


def test_a_sweep_and_a_point_train_longer(paper):
    first = paper.json("sweep", "grid.yaml")["points"]
    done = paper.bundle(
        "ship", "--resume", "grid.yaml", "--time", "7m", "--json", "--", "epochs=3", "more"
    )
    rows = json.loads(done.stdout)["points"]
    assert [(row["point"], row["loss"]) for row in rows] == [
        (r["point"], r["loss"] - 1) for r in first
    ]
    assert paper.bundle("logs", POINT).stdout == "1e-1/1 from 2 on x more\n"
    paper.bundle("ship", "--resume", POINT, "--", "epochs=5")
    assert paper.bundle("logs", f"grid.yaml/{POINT}").stdout == "1e-1/1 from 3 on x more\n"
    status = paper.json("status", POINT)
    assert (status["resumes"], status["resources"]["time"]) == (rows[1]["job"], "7m")
    assert [row["epoch"] for row in paper.json("result", "grid")["points"]] == [2, 4, 2, 2]
    assert (
        "each mean is over seed, resumed"
        in paper.bundle("result", "grid", "--group-by", "lr").stderr
    )
    paper.bundle("pull", "grid.yaml", "--to", "out")
    assert sorted(file.name for file in (paper.folder / "out" / POINT).iterdir()) == [
        "log.jsonl",
        "model.pt",
    ]
    assert len((paper.folder / "out" / POINT / "log.jsonl").read_text().splitlines()) == 5
    assert paper.json("status", first[1]["job"])["metrics"]["epoch"] == 1
    assert "no longer has the point" in paper.refused("ship", "--resume", "grid", "--", "seed=0")
    [sweep] = [item for item in paper.json("du")["items"] if item["kind"] == "sweep"]
    assert sweep["name"] == "grid (9 folders)"
    paper.bundle(*sweep["command"].split()[1:])
    assert [job["name"] for job in paper.json("jobs")["jobs"]] == ["prep"]
    assert not list(Path(status["folder"]).parents[1].glob("sweeps/*/*/*"))


def test_an_edited_file_is_swept_again_from_the_resumed_points(paper):
    paper.bundle("sweep", "grid.yaml", "lr=1")
    paper.write({"grid.yaml": PROJECT["grid.yaml"].replace("epochs: 2", "epochs: 4")})
    script = "import bundler; print([r['epoch'] for r in bundler.Sweep.attach('grid').resume().result()])"
    assert paper.script(script).stdout == "[3, 3]\n"
    assert "0 of 2 to submit" in paper.bundle("sweep", "grid.yaml", "lr=1").stderr
    row = paper.json("status", "grid")["points"][0]
    assert (row["point"], row["resumed"]) == ("grid_sweep_seed_0", "yes")


def test_a_new_point_does_not_undo_a_resumption(paper):
    paper.bundle("sweep", "grid.yaml", "sweep.lr=[1]")
    paper.bundle("ship", "--resume", "grid", "--", "epochs=4")
    rows = paper.json("sweep", "grid.yaml", "sweep.lr=[1,2]")["points"]
    assert [(r["epoch"], r.get("resumed")) for r in rows] == [(3, "epochs=4")] * 2 + [(1, None)] * 2
    assert paper.json("result", "grid", "--group-by", "lr")["groups"][0]["resumed"] == 2
    rows = paper.json("sweep", "grid.yaml", "sweep.lr=[1]", "sweep.epochs=[2,4]")["points"]
    assert sorted((r["epochs"], r["epoch"]) for r in rows) == [(2, 1), (2, 1), (4, 3), (4, 3)]
    assert len({row["point"] for row in rows}) == 4


def test_what_ran_on_other_inputs_is_stale_even_if_it_has_failed(paper):
    each = "command: ls .\ninputs_from: {each: grid.yaml}\nafter_any: grid.yaml"
    paper.write({"eval.yaml": each})
    sweep = ("sweep", "grid.yaml", "lr=1", "env.FAIL=1")
    paper.bundle(*sweep, expect=1)
    paper.bundle("sweep", "eval.yaml")
    paper.bundle(*sweep)
    assert "1 point ran before a change to the files" in paper.refused("sweep", "eval.yaml")
    sweep = ("sweep", "grid.yaml", "lr=2", "seed=1", "env.FAIL=1")
    paper.bundle(*sweep, expect=1)
    paper.bundle("ship", "prep.py", "--name", "prep", "--", "y")
    assert "1 point ran before a change to the files" in paper.refused(*sweep)


def test_a_failed_point_is_retried_followed_and_shipped_alone(paper):
    paper.write({"s.py": "import glob; print(len(glob.glob('*/model.pt')))"})
    paper.bundle("sweep", "grid.yaml", "env.FAIL=1", expect=1)
    groups = paper.json("result", "grid", "--group-by", "lr", expect=1)["groups"]
    assert [(g["count"], g["left out"]) for g in groups] == [(1, "1 failed")] * 2
    assert f"the point {POINT} has not succeeded" in paper.refused(
        "ship", "s.py", "--inputs-from", "grid"
    )
    assert (
        paper.bundle("ship", "s.py", "--inputs-from", "grid", "--after-any", "grid").stdout == "2\n"
    )
    assert paper.json("retry", POINT)["metrics"]["loss"] == 1
    assert {row["state"] for row in paper.json("retry", "grid.yaml")["points"]} == {"succeeded"}
    assert "no failed point" in paper.refused("retry", "grid.yaml")
    assert paper.bundle("ship", POINT, "--setenv", "FAIL=").stdout == "1e-1/1 from 0 on x\n"
    assert paper.json("build", POINT)["entry"] == "python train.py 1e-1 1 2"
    lines = paper.bundle("logs", "grid", "prep", "--tail", 1).stdout.splitlines()
    assert (len(lines), lines[1]) == (4, f"{POINT} | 1e-1/1 from 0 on x")
    paper.bundle("gc", "--runs", "--older-than", 0)
    assert paper.bundle("logs", POINT, "--tail", 1).stdout == f"{POINT} | 1e-1/1 from 0 on x\n"
    assert paper.bundle("ship", "s.py", "--inputs-from", "grid").stdout == "4\n"
    assert "from 2" in paper.bundle("ship", "--resume", POINT).stderr


def test_what_a_point_writes_into_its_own_folder_is_output(user):
    code = """
        import json, pathlib, sys
        state = pathlib.Path(sys.argv[1], "state/n")
        state.parent.mkdir(exist_ok=True)
        state.write_text(str(int(state.read_text() if state.exists() else 0) + 1))
        json.dump({"n": int(state.read_text())}, open(sys.argv[1] + "/result.json", "w"))
    """
    user.write(
        {"t.py": code, "s.yaml": "command: t.py {out}\ninject: {folder: out}\nmetrics: result.json"}
    )
    assert user.json("sweep", "s.yaml", "--cluster", "local")["points"][0]["n"] == 1
    assert user.json("ship", "--resume", "s.yaml")["points"][0]["n"] == 2
    assert user.json("pull", "s.yaml")["fetched"] == ["s/config.json", "s/result.json", "s/state/n"]


def test_a_function_gets_the_values_of_the_point_that_it_follows(paper):
    main = "def score(seed, bias=0): return {'model': open('model' + '.pt').read(), 'got': seed}"
    paper.write(
        {"main.py": main, "e.yaml": "target: main:score\ninputs_from: {each: grid}\nthrottle: 1"}
    )
    paper.bundle("sweep", "grid.yaml", "lr=1", "--detach")
    rows = paper.json("sweep", "e.yaml")["points"]
    assert [(row["model"], row["got"], row["seed"]) for row in rows] == [
        ("1/0", 0, 0),
        ("1/1", 1, 1),
    ]


def test_a_sweep_has_data_and_a_config_may_have_that_key_too(user):
    sweep = "command: t.py {data}\ndata: raw\noverrides: {data: a}"
    user.write(
        {
            "t.py": "import os, sys; print(sys.argv[1], os.path.islink('raw'))",
            "raw/a": "",
            "s.yaml": sweep,
        }
    )
    user.bundle("sweep", "s.yaml", "--cluster", "local", "data=b")
    assert user.bundle("logs", "s").stdout == "s | b True\n"


def test_a_second_laptop_sees_this_projects_jobs_and_sweeps(paper, tmp_path):
    paper.bundle("sweep", "grid.yaml", "lr=1")
    other = type(paper)(tmp_path / "other").write({"o.py": "", "pyproject.toml": ""})
    other.bundle("run", "o.py", "--name", "prep")
    shutil.rmtree(tmp_path / "home/state")
    shutil.rmtree(other.folder)
    clone = type(paper)(paper.folder.rename(tmp_path / "clone"))
    assert "--cluster NAME finds" in clone.refused("status", "grid.yaml")
    rows = clone.json("status", "grid.yaml", "--cluster", "local")["points"]
    assert [row["loss"] for row in rows] == [9, 10]
    jobs = clone.json("jobs", "--here", "--cluster", "local")["jobs"]
    assert [job["entry"].split()[-1] for job in jobs] == ["2", "x"]
    assert clone.json("status", "prep")["entry"] == "prep.py x"
    assert clone.json("ship", "--resume", "grid_sweep_seed_1")["state"] == "succeeded"


def test_build_and_check_take_a_sweeps_file(user):
    user.write(PROJECT)
    assert user.bundle("build", "grid.yaml").stdout == "grid.bundle.tar.gz\n"
    assert user.json("check", "grid.yaml", "--strict", "--imports")["ok"]
    user.write({"pyproject.toml": "[tool.bundle.check]\nmax_size = '1kB'"})
    assert "too-large" in user.bundle("check", "grid.yaml", expect=1).stdout
    user.write({"train.py": "import absent_module"})
    assert "absent_module" in user.refused("check", "grid.yaml")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("inputs_from: absent", "there is no job 'absent'"),
        ("inputs_from: {all: x}", "s.yaml:2: all is not a known key"),
        ("inputs_from: {each: s.yaml}", "has not been swept"),
        ("throttle: 0", "s.yaml:2: throttle cannot be 0"),
        ("metrics: /abs/*.json", "names none of a job's outputs"),
        ("metrics: {a: b}", "metrics must be text"),
        ("data: absent", "--data absent is not in"),
        (
            "tune: {metric: a, space: {x: {uniform: [0, 1]}}}",
            "a search over a command needs metrics",
        ),
    ],
)
def test_a_bad_key_is_named(user, line, expected):
    user.write({"t.py": "", "s.yaml": f"command: python t.py\n{line}"})
    assert expected in user.refused("sweep", "s.yaml", "--cluster", "local")
    assert user.json("jobs")["jobs"] == []


def test_hydra_need_only_be_in_the_project(user, install):
    install("hydra-core")
    without_hydra = "import sys; sys.modules.update(hydra=None, omegaconf=None); from bundler.cli import main; main()"
    user.command = [sys.executable, "-c", without_hydra]
    user.write(
        {
            "conf/c.yaml": "defaults: [{model: a}, _self_]\nwidth: ${model.size}",
            "conf/model/a.yaml": "size: 1",
            "conf/model/b.yaml": "size: 2",
        }
    )
    user.write(
        {
            "main.py": "def run(config): return config.width",
            "s.yaml": "target: main:run\nconfig: conf/c.yaml\nsweep: {model: [a, b]}",
        }
    )
    assert [
        row["result"] for row in user.json("sweep", "s.yaml", "--cluster", "local")["points"]
    ] == [1, 2]


def test_removing_an_earlier_job_leaves_what_a_later_one_wrote(paper):
    sweep = ("sweep", "grid.yaml", "lr=1", "sweep.seed=[1]", "env.FAIL=1")
    [failed] = paper.json(*sweep, expect=1)["points"]
    paper.bundle(*sweep)
    whole = failed["job"].partition(".")[0]
    assert f"name all of {whole}" in paper.refused("gc", failed["job"])
    assert "have been run again" in paper.refused("gc", whole, "--only", "*.pt")
    assert "too short" in paper.refused("gc", whole[:3])
    paper.bundle("gc", whole)
    paper.script("import bundler; bundler.Sweep.attach('grid').remove(only=[])")
    assert paper.json("pull", "grid", "--only", "model.pt")["fetched"]
    [only] = paper.json("sweep", "grid.yaml", "lr=1", "sweep.seed=[0]")["points"]
    assert "still has earlier folders" in paper.refused("gc", only["point"])


def test_points_of_one_name_are_pulled_apart_and_none_is_counted_twice(user):
    for name in "fg":
        line = f"command: [bash, -c, 'mkdir out; echo {name} > out/x; echo 1 > n.json']"
        user.write({f"{name}.yaml": f"{line}\nmetrics: n.json\nruns: [{{name: r}}]"})
        user.bundle("sweep", f"{name}.yaml", "--cluster", "local")
    user.bundle("pull", "f/r", "g/r", "--to", "o", "--only", "out/x")
    assert sorted(file.read_text() for file in user.folder.glob("o/**/x")) == ["f\n", "g\n"]
    assert user.json("result", "f", "f/r", "--group-by", "name")["groups"][0]["count"] == 1


def test_a_value_that_a_point_was_resumed_past_is_refused(paper):
    sweep = ("sweep", "grid.yaml", "lr=1", "seed=0")
    paper.bundle(*sweep)
    for epochs in (3, 4):
        paper.bundle("ship", "--resume", "grid.yaml", "--", f"epochs={epochs}")
    assert "resumed past epochs=3" in paper.refused(*sweep, "epochs=3")
    assert paper.json(*sweep, "epochs=4")["points"][0]["epoch"] == 3


def test_a_points_links_lead_to_the_followers_own_files(user):
    line = "mkdir own; echo $1 > own/n; ln -s own latest; ln -s prepared data; ln -s raw.txt raw"
    grid = "command: bash t.sh {n}\nsweep: {n: [1, 2]}\ninputs_from: prep"
    user.write({"s.yaml": grid, "raw.txt": "r\n", "t.sh": line})
    user.bundle("run", "--name", "prep", "--", "mkdir prepared; echo p > prepared/p")
    user.bundle("sweep", "s.yaml", "--cluster", "local")
    (user.folder / "raw.txt").unlink()
    line = "cat */latest/n */data/p */raw; find . -name p -o -name raw.txt | wc -l"
    said = user.bundle("run", "--inputs-from", "s.yaml", "--", line).stdout
    assert said.split() == ["1", "2", "p", "p", "r", "r", "2"]
