import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from tests.support.user import User

NASTY = "=cmd|' <b>$(id) ../é"
PLAIN = {
    "train.py": """
        import os, pathlib
        def main(config):
            print("running", config.x)
            assert config.x != 2 or os.path.exists(config["gate"]), "not yet"
            pathlib.Path("out.txt").write_text(pathlib.Path(config.data).read_text())
            return {"score": -abs(config.x - 2), "label": config.label, "seen": config.log, "flag": os.environ["FLAG"]}
        def by_key(x, gate=None, **others):
            return 1 / x
    """,
    "data/in.txt": "input",
    "sweep.yaml": f"""
        target: train:main
        root: runs
        config: {{x: 0, label: "{NASTY}", gate: "", data: data/in.txt, log: {{dir: "", name: "", tags: []}}}}
        env: {{FLAG: true}}
        tags: [mine]
        inject: {{folder: log.dir, name: log.name, tags: log.tags}}
        metric: score
        mode: max
        resources: {{time: 30m}}
        sweep: {{x: [1, 2], label: ["{NASTY}"]}}
    """,
}


def test_a_sweep_then_only_what_failed_or_is_new_then_its_views(user, tmp_path):
    gate = f"gate={tmp_path}/gate"
    first = user.write(PLAIN).json("sweep", "sweep.yaml", gate, expect=1)["points"]
    assert [(row["x"], row["state"]) for row in first] == [(1, "succeeded"), (2, "failed")]
    assert "not yet" in first[1]["error"]
    folder = user.folder / "runs" / first[0]["point"]
    assert (first[0]["seen.dir"], first[0]["seen.name"], first[0]["flag"]) == (
        str(folder),
        folder.name,
        "1",
    )
    assert (folder / "work/out.txt").read_text() == "input"
    assert (folder / "job.log").read_text() == "running 1\n"
    assert json.loads((folder / "config.json").read_text())["log"]["tags"] == [
        "mine",
        "x=1",
        f"label={NASTY}",
    ]

    (tmp_path / "gate").touch()
    again = user.bundle("sweep", "sweep.yaml", gate, "sweep.x=[1,2,4]", "--detach")
    assert "2 of 3 to submit" in again.stderr
    assert [row["x"] for row in user.json("result")["points"]] == [2, 1, 4]
    assert (folder / "job.log").read_text() == "running 1\n"
    assert "3 succeeded" in user.bundle("status", again.stdout.strip()).stdout

    rows = list(
        csv.DictReader(
            io.StringIO(
                user.bundle(
                    "result", "sweep.yaml", "--csv", "--sort", "-x", "--html", "page.html"
                ).stdout
            )
        )
    )
    assert [(row["x"], row["score"], row["label"]) for row in rows] == [
        (x, s, f"'{NASTY}") for x, s in (("4", "-2"), ("2", "0"), ("1", "-1"))
    ]
    page = (user.folder / "page.html").read_text()
    assert ("<b>" in page, page.count("<circle"), "score by x" in page) == (False, 3, True)
    assert "did you mean 'score'" in user.refused("result", "sweep.yaml", "--sort", "scor")

    # Under the same name, another config must not write over the first one's result.
    changed = user.json("sweep", "sweep.yaml", gate, "sweep.x=[1]", "+more=1")["points"]
    assert changed[0]["point"].startswith(f"{folder.name}-")


def test_projects_share_points_by_their_name_and_not_by_their_folders(user, tmp_path):
    def result(place, files, *flags):
        source = {"m.py": f"def f(x): return {place!r}", "s.yaml": "target: m:f\nsweep: {x: [1]}"}
        other = User(tmp_path / place / "exp").write(source | files)
        return other.json("sweep", "s.yaml", *flags)["points"][0]["result"]

    named = {"pyproject.toml": '[project]\nname = "mine"'}
    assert [result("a", {}), result("b", {})] == ["a", "b"]
    assert [result("c", named), result("d", named, "--stale", "keep")] == ["c", "c"]
    assert result("e", named, "--stale", "rerun") == "e"


def test_points_from_other_code_or_data_are_never_mixed_in_unasked(user):
    code = "def f(part): return open(part['data']).read()"
    text = "target: m:f\nsweep: {part: [%s]}"
    first, second = "{_target_: m.f, data: a.txt}", "{_target_: more.g, data: b.txt}"
    user.write({"m.py": code, "more.py": "def g(): pass", "a.txt": "old"})
    user.write({"s.yaml": text % first}).bundle("sweep", "s.yaml")
    user.write({"s.yaml": text % f"{first}, {second}", "b.txt": "b"}).bundle("sweep", "s.yaml")

    user.write({"a.txt": "new"})
    assert "2 points ran before a change to a.txt" in user.refused("sweep", "s.yaml")
    kept = user.json("sweep", "s.yaml", "--stale", "keep")["points"]
    assert [(row["result"], row["stale"]) for row in kept] == [("old", "a.txt"), ("b", "a.txt")]
    assert ",stale," in user.bundle("result", "s.yaml", "--csv").stdout
    again = user.json("sweep", "s.yaml", "--stale", "rerun")["points"]
    assert [(row["result"], "stale" in row) for row in again] == [("new", False), ("b", False)]
    assert user.json("sweep", "s.yaml")["points"] == again

    user.write({"a.txt": "old"})  # The first results are still there.
    assert [row["job"] for row in user.json("sweep", "s.yaml")["points"]] == [
        r["job"] for r in kept
    ]
    assert "a change to m.py" in user.write({"m.py": f"{code} * 2"}).refused("sweep", "s.yaml")


@pytest.mark.parametrize("listing", ["glob.glob('shards/*.txt')", "os.listdir('shards')"])
def test_a_file_that_joins_a_listing_makes_points_stale(user, listing):
    code = f"import glob, os\ndef f(k): return k * len({listing})"
    user.write({"m.py": code, "s.yaml": "target: m:f\nsweep: {k: [1]}", "shards/a.txt": ""})
    user.bundle("sweep", "s.yaml")
    said = user.write({"shards/b.txt": ""}).refused("sweep", "s.yaml")
    assert "1 point ran before a change to the files in shards" in said


def test_a_sweep_says_where_the_decorators_options_belong(user):
    module = "import bundler\n@bundler.remote(cpus=1, time='5m')\ndef f(x): return x"
    user.write({"m.py": module, "s.yaml": "target: m:f\nresources: {cpus: 1}\nsweep: {x: [1, 2]}"})
    said = user.bundle("sweep", "s.yaml").stderr
    assert said.count("gives m:f: time; set resources in the sweep's file") == 1


def test_pull_takes_the_file(user):
    source = """
        import pathlib, bundler
        def f(x):
            pathlib.Path("out.txt").write_text(str(x))
            (bundler.context().checkpoint_dir / "last").touch()
            return 1 / x
    """
    user.write({"m.py": source, "s.yaml": "target: m:f\nsweep: {x: [0, 1]}"})
    user.bundle("sweep", "s.yaml", expect=1)
    outputs = ["s_sweep_x_0/out.txt", "s_sweep_x_1/out.txt"]
    assert user.json("pull", "s.yaml")["fetched"] == outputs

    user.bundle("gc", "--runs", "--older-than", "0")
    assert user.json("jobs") == {"jobs": []}
    assert user.json("pull", "s.yaml", "--to", "o")["fetched"] == [f"o/{p}" for p in outputs]
    assert (user.folder / "o" / outputs[1]).read_text() == "1"
    saved = user.json("pull", "s.yaml", "--checkpoints", "--to", "c")["fetched"]
    assert saved == ["c/s_sweep_x_0/last", "c/s_sweep_x_1/last"]


def test_a_dry_run_and_the_question_before_a_large_sweep(user):
    shown = user.write(PLAIN).bundle(
        "sweep",
        "sweep.yaml",
        "--dry-run",
        "--cluster",
        "curnagl",
        "resources.cpus=4",
        "sweep.resources.gpus=[0,1]",
    )
    assert "4 points: at most 8 CPU hours and 1 GPU hours" in shown.stdout
    assert "Submit 2 points to local" in user.refused("sweep", "sweep.yaml", "ask_above=1")
    assert "no parameter" in user.write({"train.py": "def main(x, y=1): pass"}).refused(
        "sweep", "sweep.yaml"
    )
    assert user.json("jobs") == {"jobs": []}


def test_from_python_with_the_configs_keys_as_arguments(user):
    script = "import bundler\nprint([row['result'] for row in bundler.sweep('sweep.yaml', {'target': 'train:by_key'}).result()])"
    assert user.write(PLAIN).script(script).stdout == "[1.0, 0.5]\n"


def test_a_terminal_gets_a_live_table_in_which_values_stay_text(user, tmp_path):
    gate = tmp_path / "gate"
    user.write(
        {
            "t.py": f"import os, time\ndef f(x):\n    while not os.path.exists({str(gate)!r}): time.sleep(0.1)",
            "s.yaml": "target: t:f\nsweep: {x: ['[/bold]:smile:']}",
        }
    )
    command, *arguments = user.argv("sweep", "s.yaml")
    terminal = pexpect.spawn(
        command,
        arguments,
        cwd=user.folder,
        env={**os.environ, "TERM": "xterm"},
        encoding="utf-8",
        timeout=120,
    )
    try:
        terminal.expect(r"running +s +\[/bold\]:smile:")
        terminal.expect_exact("1 running")
    finally:
        gate.touch()
    terminal.expect(r"succeeded +s +\[/bold\]:smile:")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_a_file_that_a_debugged_point_leaves_open_is_written(user):
    code = "LOG = open('m.csv', 'w')\ndef run(config): LOG.write('a,b')"
    user.write({"t.py": code, "s.yaml": "target: t:run"})
    subprocess.run(user.argv("sweep", "s.yaml", "--debug", "0"), cwd=user.folder, check=True)
    assert (user.folder / "m.csv").read_text() == "a,b"


def test_one_point_runs_here_under_the_debugger(user):
    assert "'score': -1" in user.write(PLAIN).bundle("sweep", "sweep.yaml", "--debug", "0").stdout
    command, *arguments = user.argv("sweep", "sweep.yaml", "--debug", "1")
    session = pexpect.spawn(command, arguments, cwd=user.folder, encoding="utf-8", timeout=60)
    session.expect_exact("(Pdb)")
    session.sendline("p config.x * 21")
    session.expect("42")
    session.sendline("q")
    session.expect(pexpect.EOF)
    assert user.json("jobs") == {"jobs": []}


APP = {
    "app.py": """
        import pathlib, hydra
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("shout", lambda text: text.upper())

        @hydra.main(config_path="conf", config_name="config", version_base="1.3")
        def main(config):
            made = hydra.utils.instantiate(config.part)
            pathlib.Path(config.out, "made.txt").write_text(f"{made} {config.word} {10 // config.n}")
            return {"made": str(made), "word": config.word}

        if __name__ == "__main__":
            main()
    """,
    "parts/wheel.py": "class Wheel:\n    def __init__(self, size): self.size = size\n    def __str__(self): return f'wheel {self.size}'",
    "conf/config.yaml": "defaults: [{part: wheel}, _self_]\nn: 1\nword: ${shout:hi}\nout: ${hydra:runtime.output_dir}",
    "conf/part/wheel.yaml": "_target_: parts.wheel.Wheel\nsize: ${n}",
    "sweep.yaml": "target: app:main\nconfig: conf/config.yaml\nsweep: {n: [2]}",
}


@pytest.fixture
def app(user, install):
    install("hydra-core")
    return user.write(APP)


def test_targets_travel_and_resolvers_run_in_the_job(app):
    [row] = app.json("sweep", "sweep.yaml")["points"]
    assert (row["made"], row["word"]) == ("wheel 2", "HI")
    assert "Wheel" in app.refused("sweep", "sweep.yaml", "part._target_=parts.wheel.Weel")


def test_a_hydra_app_builds_and_runs_as_it_is(app):
    assert app.json("build", "app:main")["warnings"] == []
    folder = Path(app.json("run", "app:main")["folder"])
    assert [file.read_text() for file in folder.rglob("made.txt")] == ["wheel 1 HI 10"]


def test_keys_go_by_name_and_the_order_of_the_axes_repeats_nothing(user):
    text = "target: m:f\nroot: runs\nsweep: {%s}"
    user.write({"m.py": "def f(a=7, b=0, c=0): return {'all': [a, b, c]}"})
    [first] = user.write({"s.yaml": text % "b: [1], c: [2]"}).json("sweep", "s.yaml")["points"]
    [again] = user.write({"s.yaml": text % "c: [2], b: [1]"}).json("sweep", "s.yaml")["points"]
    assert (first["all"], again["job"]) == ([7, 1, 2], first["job"])


def test_a_point_gets_hydras_logging_and_variables(user, install):
    install("hydra-core")
    source = "import logging, os\ndef f(cfg):\n logging.info('told'); return os.environ['MINE']"
    config = "x: 1\nhydra: {job: {env_set: {MINE: set}}}"
    user.write({"m.py": source, "c.yaml": config, "s.yaml": "target: m:f\nroot: r\nconfig: c.yaml"})
    assert user.json("sweep", "s.yaml")["points"][0]["result"] == "set"
    assert "told" in (user.folder / "r/s/job.log").read_text()


def test_the_launcher_plugin(user):
    command = [
        sys.executable,
        "app.py",
        "--multirun",
        "hydra/launcher=bundle",
        "hydra.launcher.time=5m",
        "n=2,5,0",
    ]
    done = user.write(APP).execute(command, expect=1)
    assert "by zero" in done.stderr
    made = {
        file.parent.name: file.read_text() for file in user.folder.glob("multirun/*/*/*/made.txt")
    }
    assert made == {"0": "wheel 2 HI 5", "1": "wheel 5 HI 2"}
    assert len(user.json("jobs")["jobs"]) == 1


def test_the_launcher_keeps_each_copy_of_a_file_that_several_jobs_wrote(user):
    source = """
        import hydra
        @hydra.main(version_base="1.3")
        def main(cfg):
            for name in ("all.csv", f"{cfg.seed}.csv"):
                print(cfg.seed, file=open(name, "w"), end="", flush=True)
        if __name__ == "__main__":
            main()
    """
    command = [sys.executable, "app.py", "--multirun", "hydra/launcher=bundle", "+seed=7,8"]
    user.write({"app.py": source}).execute(command)
    found = {str(f.relative_to(user.folder)): f.read_text() for f in user.folder.rglob("*.csv")}
    assert found == {"7.csv": "7", "8.csv": "8", "job-0/all.csv": "7", "job-1/all.csv": "8"}


def test_the_launcher_keeps_the_apps_version_base_and_refuses_what_cannot_travel(user):
    source = """
        import os, hydra
        @hydra.main(version_base="1.3")
        def main(cfg):
            assert "multirun" not in os.getcwd()
        if __name__ == "__main__":
            main()
    """
    command = [sys.executable, "app.py", "--multirun", "hydra/launcher=bundle"]
    user.write({"app.py": source}).execute(command)
    assert "its own" in user.execute([*command, "+a._target_=__main__.A"], expect=1).stderr
    assert "come back" in user.execute([*command, "hydra.sweep.dir=../up"], expect=1).stderr
