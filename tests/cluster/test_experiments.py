"""Runs that build on each other, through Slurm."""

import csv
import re
import shutil

from tests.support import CHECKOUT
from tests.support.user import follow_guide

# It takes the options of the guide's script, and logs the same names.
SCRIPT = """
    import argparse, json, os
    parser = argparse.ArgumentParser()
    for name in ("-i", "--num-workers", "--type", "--learning-rate", "--seed", "--max-steps"):
        parser.add_argument(name)
    for name in ("--sample-only", "--resume"):
        parser.add_argument(name, action="store_true")
    args = parser.parse_args()
    assert open(args.i).read() == "a\\nb\\n"
    done = json.load(open("out/model.pt")) if args.resume or args.sample_only else [args.type, 0]
    print("it has", done)
    if not args.sample_only:
        os.makedirs("out", exist_ok=True)
        steps = done[1] + int(args.max_steps)
        json.dump([args.type, steps], open("out/model.pt", "w"))
        loss = len(args.type) + float(args.learning_rate) + int(args.seed)
        print(json.dumps({"step": steps, "Loss/test": loss}), file=open("out/log.jsonl", "a"))
"""


def test_the_guide_from_a_grid_to_a_table_runs(laptop, tmp_path):
    guide = (CHECKOUT / "docs/guides/grid-to-table.md").read_text()
    grid, sample = re.findall(r"(?s)```yaml\n(.*?)```", guide)
    grid = grid.replace("[bigram, mlp]", "[mlp]").replace("[1, 2, 3]", "[1, 2]")
    files = {"grid.yaml": grid, "sample.yaml": sample, "names.txt": "b\na\nb\n"}
    laptop.folder = tmp_path / "makemore"
    laptop.write(files | {"makemore.py": SCRIPT, "pyproject.toml": "[project]\nname = 'names'"})
    said = follow_guide(laptop, "grid-to-table")
    assert "it has ['mlp', 2001]" in said
    table = list(csv.DictReader((laptop.folder / "grid.csv").read_text().splitlines()))
    assert [(row["lr"], row["count"], round(float(row["Loss/test.mean"]), 9)) for row in table] == [
        ("0.001", "2", 4.501),
        ("0.01", "2", 4.51),
    ]
    assert len(list(laptop.folder.glob("runs/*/out/log.jsonl"))) == 4

    laptop.folder = shutil.copytree(laptop.folder, tmp_path / "clone")
    second_laptop = {"BUNDLE_HOME": str(tmp_path / "second")}
    rows = laptop.json("status", "grid.yaml", "--cluster", "curnagl", env=second_laptop)["points"]
    assert [row["step"] for row in rows] == [2502, 2001, 2001, 2001]


def test_a_cancelled_job_is_looked_into_and_resumed(laptop):
    train = """
        import os, sys, time
        import bundler
        saved = bundler.context().checkpoint_dir / "epoch"
        if saved.exists():
            sys.exit(print("from", saved.read_text(), *sys.argv[1:]))
        saved.write_text("80")
        open("loss.json", "w").write('{"loss": 0.5}')
        time.sleep(600)
    """
    laptop.write({"long.py": train})
    laptop.bundle("ship", "long.py", "--name", "base", "--metrics", "loss.json", "--detach")
    line = "until test -s loss.json; do sleep 0.1; done; hostname; exit 7"
    assert laptop.bundle("exec", "--on", "base", "--", line, expect=7).stdout.startswith("node")
    assert laptop.json("result", "base", "--timeout", "0", expect=124)["metrics"] == {"loss": 0.5}
    first = laptop.json("cancel", "base")
    assert laptop.bundle("ship", "--resume", "base", "--", "more").stdout == "from 80 more\n"
    resumed = laptop.json("status", "base")
    assert (resumed["resumes"], resumed["metrics"]) == (first["job"], {"loss": 0.5})


def test_a_write_into_a_data_set_is_explained(laptop):
    laptop.write({"cache.py": "open('images/cache.txt', 'w')", "images/a.txt": "a"})
    said = laptop.bundle("ship", "cache.py", "--data", "images", expect=1).stderr
    assert "--data images is read-only" in said
    laptop.write({"main.py": "def run(): open('images/cache.txt', 'w')"})
    assert "read-only" in laptop.bundle("ship", "main:run", "--data", "images", expect=1).stderr


def test_a_read_only_file_of_an_earlier_run_is_restored(laptop):
    line = r"printf '%s\0' $PWD > path; echo 1 > kept; chmod 444 kept"
    laptop.bundle("ship", "--name", "a", "--", line)
    line = "cd $(cat path); chmod u+w kept; echo 2 > kept; chmod 444 kept"
    said = laptop.bundle("ship", "--inputs-from", "a", "--", line, expect=3).stderr
    assert "That run has been restored" in said
    laptop.bundle("pull", "a")
    assert (laptop.folder / "kept").read_text() == "1\n"


def test_a_checkpoint_of_torch_gets_the_resumed_jobs_paths(trainer):
    code = """
        import os, pathlib, torch
        if not os.path.exists("last.pt"):
            torch.save({"file": pathlib.Path("last.pt").absolute(), "w": torch.ones(3)}, "last.pt")
        with torch.serialization.safe_globals([pathlib.PosixPath]):
            state = torch.load("last.pt", mmap=True)
        print(state["file"].parent == pathlib.Path.cwd(), state["w"].sum().item())
        torch.save(state | {"w": state["w"] + 1}, state["file"].with_name("new.pt"))
        os.rename("new.pt", "last.pt")
    """
    trainer.write({"again.py": code}).bundle("ship", "again.py", "--name", "again")
    assert trainer.bundle("ship", "--resume", "again").stdout == "True 6.0\n"
