"""Small projects whose job must print what they print at home. They run locally and on Slurm."""

import json
import os
from dataclasses import dataclass, field

import pytest

PROTEIN = "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQAPILSRVGDGTQDNLSGAEKAVQVKVKALPDAQFEVV"
TOKEN = "hf_" + "a1" * 17
ODD_DATA = {
    "data/seq.txt": PROTEIN,
    "data/a.md5": "d41d8cd98f00b204e9800998ecf8427e",
    "data/m.json": '{"cache_key": "0123456789abcdef0123456789abcdef"}',
    "data/answers.key": "1",
    "data/sim.env": "DT=1",
}
LISTS = "import os; print(sorted(os.listdir('data')))"
RESUMES = """
    import json, os
    LAST = "checkpoints/last.json"
    step = (json.load(open(LAST)) if os.path.exists(LAST) else 0) + 10
    os.makedirs("checkpoints", exist_ok=True)
    json.dump(step, open(LAST, "w"))
    print(step)
"""
RESUMES_BY_OPTION = """
    import argparse, glob, os
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir", default="runs/a")
    folder = parser.parse_args().output_dir
    os.makedirs(folder, exist_ok=True)
    step = len(glob.glob(os.path.join(folder, "checkpoint-*"))) + 1
    open(os.path.join(folder, f"checkpoint-{step}"), "w").close()
    print(step)
"""
BY_KEY = """
    import sys, types
    from pathlib import Path
    def main(cfg): print((Path(cfg.rundir) / "score.txt").read_text())
    def start(rundir): Path(rundir).mkdir(exist_ok=True)
    main(types.SimpleNamespace(**dict(word.split("=") for word in sys.argv[1:])))
"""
NEWEST = "import glob, os; print(sorted(glob.glob('data/*'), key=os.path.getmtime))"
THREE = dict.fromkeys(["data/b", "data/c", "data/a"], "")


@dataclass
class Case:
    files: dict  # From the oldest to the newest. None is a folder.
    words: tuple = ("python", "t.py")
    env: dict = field(default_factory=dict)
    flags: tuple = ()
    earlier_runs: int = 0


SAME = {
    "a variable": Case({"t.py": "import os; print(os.getenv('SEED', 0))"}, env={"SEED": "3"}),
    "a shell's variable": Case({"t.sh": "echo ${SEED:-0}"}, ("bash", "t.sh"), {"SEED": "3 $(x)"}),
    "a sourced .env": Case(
        {
            "t.sh": ". ./.env; echo $LR $B; env | grep -E '^(LR|B)='",
            ".env": "LR=0.5\nexport B=${LR}/v2",
            ".gitignore": ".env",
        },
        ("bash", "t.sh"),
    ),
    "data that looks secret": Case({"t.py": LISTS, **ODD_DATA}),
    "the same as --data": Case({"t.py": LISTS, **ODD_DATA}, flags=("--data", "data")),
    "a path in a variable": Case(
        {
            "t.py": "import os; print(os.path.exists(os.environ['WEIGHTS']))",
            "ckpt/w.bin": "1",
            ".gitignore": "ckpt",
        },
        env={"WEIGHTS": "ckpt/w.bin"},
    ),
    "an empty class": Case({"t.py": LISTS, "data/cat/1": "", "data/dog": None, "data/elk/1": ""}),
    "a checkpoint": Case({"t.py": RESUMES, ".gitignore": "checkpoints"}, earlier_runs=2),
    "an output folder": Case({"t.py": RESUMES_BY_OPTION, ".gitignore": "runs"}, earlier_runs=2),
    "appending": Case(
        {"t.py": "open('all.csv', 'a').write('b'); print(open('all.csv').read())"}, earlier_runs=1
    ),
    "a named run": Case(
        {"t.py": BY_KEY, "logs/one/score.txt": "7", ".gitignore": "logs"},
        ("python", "t.py", "rundir=logs/one"),
    ),
    "the newest file": Case({"t.py": NEWEST, **THREE}),
    "the newest in a computed folder": Case(
        {"t.py": NEWEST.replace("'data/*'", "'*/atad'[::-1]"), **THREE}
    ),
    "the newest of --data": Case({"t.py": NEWEST, **THREE}, flags=("--data", "data")),
    "an absolute argument": Case(
        {"t.py": "import glob, sys; print(len(glob.glob(sys.argv[1] + '/*')))", **THREE},
        ("python", "t.py", "@/data"),
    ),
    "an absolute path in code": Case({"t.py": LISTS.replace("data", "@/data"), **THREE}),
    "a shell's test and glob": Case(
        {
            "t.sh": "[ -f done ] && [[ -d out && ! -e no ]] && echo done; for f in data/*; do echo $f; done",
            "done": "",
            **THREE,
        }
        | {"out/a": "", ".gitignore": "done\ndata\nout"},
        ("bash", "t.sh"),
    ),
    "Latin-1 comments": Case(
        {
            "t.py": "print(1)",
            ".gitignore": b"# caf\xe9\n.env\n",
            ".env": b"# caf\xe9\nif x; then\nfi\n",
        }
    ),
}


def write(user, files):
    for age, (name, content) in enumerate(files.items()):
        if content is None:
            (user.folder / name).mkdir(parents=True)
        else:
            is_text = isinstance(content, str)
            user.write({name: content.replace("@/", f"{user.folder}/") if is_text else content})
            os.utime(user.folder / name, (1e9 + age * 10,) * 2)
    return user.commit()


def sparse(file, size):
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "wb") as stream:
        stream.truncate(size)


class SameAsAtHome:
    """A subclass gives the fixture `shipper`, a user, and `verb`."""

    @pytest.mark.parametrize("name", SAME)
    def test_the_job_prints_what_home_does(self, shipper, name):
        case = SAME[name]
        words = [word.replace("@/", f"{shipper.folder}/") for word in case.words]
        write(shipper, case.files)
        for _ in range(case.earlier_runs):
            shipper.execute(words)
        job = shipper.bundle(self.verb, *case.flags, "--", *words, env=case.env)
        assert job.stdout == shipper.execute(words, env=case.env).stdout
        assert "warning" not in job.stderr
        assert "could not parse" not in job.stderr

    def test_a_computed_name_stops_the_job_and_the_named_flag_mends_it(self, shipper):
        script = "import os\ntry:\n    print(open('nib.w'[::-1]).read())\nexcept BaseException:\n    print('random')"
        write(shipper, {"t.py": script, "w.bin": "loaded", ".gitignore": "*.bin"})
        said = shipper.refused(self.verb, "t.py", expect=3)
        assert "t.py:3 looks for w.bin, which only the laptop has" in said
        assert "send it with --include w.bin" in said
        assert shipper.bundle(self.verb, "t.py", "--include", "w.bin").stdout == "loaded\n"

    def test_outputs_beside_the_project_are_pulled(self, shipper):
        script = "import os\nos.makedirs('../results', exist_ok=True)\nopen('../results/r', 'w').write('1')"
        write(shipper, {"t.py": script}).bundle(self.verb, "t.py")
        shipper.bundle("pull")
        assert (shipper.folder.parent / "results/r").read_text() == "1"

    def test_input_and_output_are_the_commands(self, shipper):
        shout = "import sys; print('working', file=sys.stderr); sys.stdout.buffer.write(sys.stdin.buffer.read().upper())"
        line = rf"printf 'abc\377' | {shipper.command[0]} {self.verb} t.py > out"
        done = write(shipper, {"t.py": shout}).execute([*shipper.prefix, "bash", "-c", line])
        assert (shipper.folder / "out").read_bytes() == b"ABC\xff"
        assert "working" in done.stderr

    def test_a_variable_that_the_script_has_set(self, shipper):
        script = f"""
            import os, bundler, lib
            os.environ["MODE"] = "fast"
            def f(): return lib.mode()
            print(bundler.remote(f, cluster={self.cluster!r})())
        """
        shipper.write({"lib.py": "import os\ndef mode(): return os.environ.get('MODE', 'default')"})
        done = shipper.script(script)
        assert (done.stdout, "warning" in done.stderr.lower()) == ("fast\n", False)

    def test_variables_are_shown_cached_and_repeated(self, shipper):
        write(shipper, {"main.py": "import os\ndef run(): return os.environ.get('SEED')"})

        def ship(*words, **env):
            return shipper.json(self.verb, *words, env=env)

        first = ship("main:run", "--cache", SEED="3")
        assert (first["result"], ship("main:run", "--cache", SEED="4")["result"]) == ("3", "4")
        assert ship("main:run", "--cache", SEED="3")["job"] == first["job"]
        assert "SEED=3" in shipper.bundle("status", first["job"]).stdout
        assert ship(first["job"])["result"] == "3"
        assert (
            "variables  SEED=5"
            in shipper.bundle(self.verb, "main:run", "--setenv", "SEED=5").stderr
        )
        assert ship()["result"] == "5"


def notebook(source, outputs=()):
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "execution_count": None}
    cell |= {"source": source, "outputs": list(outputs)}
    return json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
