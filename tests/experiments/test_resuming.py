"""`ship --resume`, and the other ways in which a job builds on an earlier one."""

import json
from pathlib import Path

import pytest

TRAIN = """
    import argparse, glob, json, os, sys
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", default="0.1")
    args = parser.parse_args()
    os.makedirs("runs/plots", exist_ok=True)
    done = max([int(f[11:-3]) for f in glob.glob("runs/epoch_*.pt")], default=0)
    print("from", done, "lr", args.lr, "seed", os.environ.get("SEED"), os.environ.get("MODE"))
    for epoch in range(done + 1, args.epochs + 1):
        if epoch == BUG:
            raise RuntimeError("a bug")
        open(f"runs/epoch_{epoch}.pt", "w").write(str(epoch))
        open("runs/log.jsonl", "a").write(json.dumps({"epoch": epoch, "loss": 1 / epoch}) + "\\n")
"""


def write_train(user, bug=None):
    return user.write({"train.py": TRAIN.replace("BUG", str(bug)), ".gitignore": "runs/"})


def files_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_a_crashed_run_goes_on_with_the_bug_fixed(user):
    write_train(user, bug=3).commit()
    flags = ("--name", "base", "--time", "9m", "--metrics", "*.jsonl")
    words = ("--", "--epochs", 4, "--lr", "0.5")
    done = user.bundle("run", "train.py", "--json", *flags, *words, expect=1, env={"SEED": "3"})
    first = json.loads(done.stdout)
    assert "RuntimeError: a bug" in first["log_tail"]
    write_train(user)
    said = user.bundle("retry", "base", expect=1).stderr
    assert "train.py has changed" in said
    assert f"bundle ship --resume {first['job']}" in said
    before = files_in(first["folder"])
    done = user.bundle("ship", "--resume", "base", "--json", env={"SEED": "7", "MODE": "x"})
    second = json.loads(done.stdout)
    assert '--setenv MODE="$MODE" --setenv SEED="$SEED"' in done.stderr
    assert user.bundle("logs", "base").stdout == "from 2 lr 0.5 seed 3 None\n"
    assert (second["resumes"], second["resources"]["time"]) == (first["job"], "9m")
    assert second["metrics"] == {"epoch": 4, "loss": 0.25}
    assert files_in(first["folder"]) == before
    assert f"resumes    {first['job']} (base)" in user.bundle("status", "base").stdout
    assert user.json("pull", "base")["fetched"] == [
        *(f"runs/epoch_{n}.pt" for n in range(1, 5)),
        "runs/log.jsonl",
    ]
    # What another run has left here does not pass for this one's checkpoint, however large it is.
    user.write({"runs/epoch_50.pt": ""})
    with open(user.folder / "runs/epoch_50.pt", "wb") as file:
        file.truncate(200_000_000)
    user.bundle("gc", first["job"])
    user.bundle("ship", "--resume", "base", "--setenv", "SEED=8", "--", "--epochs", 5)
    assert user.bundle("logs", "base").stdout == "from 4 lr 0.5 seed 8 None\n"
    assert user.json("pull", "base")["fetched"][-2:] == ["runs/epoch_5.pt", "runs/log.jsonl"]
    assert len((user.folder / "runs/log.jsonl").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["train.py"], "from 1 lr 0.5"),
        (["train.py", "--", "--epochs", "1"], "from 1 lr 0.1"),
        (["--", "python", "train.py"], "from 1 lr 0.1"),
        (["--", "--lr", "2"], "from 1 lr 2"),
    ],
)
def test_the_command_is_kept_unless_another_is_given(user, given, expected):
    write_train(user).bundle("run", "train.py", "--name", "a", "--", "--epochs", 1, "--lr", "0.5")
    assert expected in user.bundle("ship", "--resume", "a", *given).stdout


def test_checkpoints_beside_the_code_are_the_jobs_own(user):
    code = "import glob\nprint(sorted(glob.glob('*.pt')))\nopen('step_7.pt', 'a').write('x')"
    user.write({"t.py": code, "init.pt": "tracked"}).commit().bundle("run", "t.py", "--name", "a")
    user.write({"step_7.pt": "here", "step_90.pt": "here"})
    done = user.json("ship", "--resume", "a")
    assert user.bundle("logs").stdout == "['init.pt', 'step_7.pt']\n"
    assert Path(done["folder"], "calls/0/work/step_7.pt").read_text() == "xx"


def test_a_function_keeps_its_arguments_and_its_checkpoint_folder(user):
    main = """
        import bundler
        def run(total, step=1):
            saved = bundler.context().checkpoint_dir / "n"
            saved.write_text(str(int(saved.read_text() if saved.exists() else 0) + step))
            return [total, int(saved.read_text()), VERSION]
    """
    user.write({"main.py": main.replace("VERSION", "1")})
    first = user.json("run", "main:run", "--arg", "total=9", "--arg", "step=2")
    user.write({"main.py": main.replace("VERSION", "2")})
    assert user.json("ship", "--resume", first["job"])["result"] == [9, 4, 2]
    assert user.json("ship", "--resume", first["job"], "--arg", "step=5")["result"] == [9, 7, 2]
    script = f"""
        import bundler, main
        again = bundler.remote(main.run).options(resume={first["job"]!r}).submit(1, step=10)
        print(again.result(), bundler.ship(resume={first["job"]!r}).result(), again.origin["resumes"])
    """
    assert user.script(script).stdout == f"[1, 12, 2] [9, 4, 2] {first['job']}\n"
    live = user.json("jobs")["jobs"][1]["job"]
    assert "resume it from Python" in user.refused("ship", "--resume", live)


def test_a_resumed_job_keeps_its_inputs_and_data_and_can_be_retried(user):
    train = """
        import os, sys
        open("log", "a").write(open("p" + ".txt").read() + open("raw/a").read())
        print(open("log").read())
        sys.exit(len(open("log").read()) < 5)
    """
    user.write({"train.py": train, "raw/a": "r", "prep.py": "open('p.txt', 'w').write('p')"})
    user.bundle("run", "prep.py", "--name", "prep")
    first = user.json("run", "train.py", "--inputs-from", "prep", "--data", "raw", expect=1)
    assert user.json("ship", first["job"], expect=1)["log_tail"] == "pr\n"
    second = user.json("ship", "--resume", first["job"], expect=1)
    assert [each["path"] for each in second["outputs"]] == ["log"]
    assert Path(second["folder"], "calls/0/work/raw").is_symlink()
    user.bundle("gc", "prep", first["job"])
    assert "which has been removed" in user.refused("ship", second["job"])
    assert user.json("retry", second["job"])["attempts"] == 2
    assert user.bundle("logs", second["job"], "--tail", 1).stdout == "prprpr\n"


def test_make_repeats_no_step_that_was_done(user):
    rules = "b: a\n\ttest -e ok && cp a b\na: source\n\tcat source >> a\n"
    user.write({"Makefile": rules.encode(), "source": "x"}).commit()
    user.bundle("run", "--name", "m", "--", "make", expect=1)
    user.write({"ok": ""}).commit().bundle("ship", "--resume", "m", "--pull")
    assert (user.folder / "b").read_text() == "x"


def test_todays_header_counts_for_a_job_script(user):
    script = "#!/bin/bash\n#SBATCH --time=TIME\necho $SLURM_ARRAY_TASK_ID $1 >> seen\ncat seen"
    user.write({"job.sh": script.replace("TIME", "5")})
    user.bundle("run", "--cpus", 1, "--", "sbatch", "--array=3,4", "-J", "a", "job.sh", "x y")
    assert "resume one" in user.refused("ship", "--resume", "a")
    user.write({"job.sh": script.replace("TIME", "7")})
    asked = user.json("ship", "--resume", "a.4")["resources"]
    assert (asked["time"], asked["cpus"], asked["array"]) == ("7m", 1, "4")
    assert user.bundle("logs", "a").stdout == "4 x y\n4 x y\n"


def test_a_purged_run_is_not_resumed_from_nothing(user):
    first = write_train(user, bug=2).json("run", "train.py", expect=1)
    Path(first["folder"], "calls/0/work/runs/epoch_1.pt").unlink()
    error = user.json("ship", "--resume", first["job"], expect=3)["error"]
    assert "a purge has taken 1 of the files" in error["message"]


def test_a_failed_jobs_files_need_after_any(user):
    write_train(user, bug=2).write({"look.py": "import os; print(os.listdir('ru' + 'ns'))"})
    user.bundle("run", "train.py", "--name", "a", expect=1)
    assert "could never start" in user.refused("run", "look.py", "--inputs-from", "a")
    done = user.bundle("run", "look.py", "--inputs-from", "a", "--after-any", "a")
    assert "epoch_1.pt" in done.stdout


@pytest.mark.parametrize(
    ("name", "status"), [("'p.txt'", 2), ("'p.' + __import__('codecs').decode('gkg', 'rot13')", 1)]
)
def test_the_hint_names_the_job_that_wrote_a_missing_file(user, name, status):
    user.write({"prep.py": "open('p.txt', 'w').write('x')", "t.py": f"open({name})"})
    prep = user.json("run", "prep.py", "--name", "prep")["job"]
    said = user.bundle("run", "t.py", expect=status).stderr
    assert f"job {prep} (prep) has written p.txt: add --inputs-from {prep}" in said


def test_a_past_run_becomes_a_file(user):
    user.write({"main.py": "import os\ndef run(a, b): return [a, b, os.environ['SEED']]"})
    first = user.json("run", "main:run", "--args", "[1, 2]", "--setenv", "SEED=3")["job"]
    user.bundle("ship", first, "--arg", "b=5", "--name", "other")
    write_train(user).bundle("run", "train.py", "--name", "t")
    user.bundle("ship", "t", "--name", "longer", "--", "--lr", "9")
    for name in ("main.py", "train.py"):
        (user.folder / name).unlink()
    said = user.bundle("build", "other", "-o", "f.tar.gz").stderr
    assert "bundle ship f.tar.gz --setenv SEED=3" in said
    assert user.result("f.tar.gz", "--setenv", "SEED=3") == [1, 5, "3"]
    assert user.bundle("build", "longer").stdout == "longer.bundle.tar.gz\n"
    user.bundle("check", "longer.bundle.tar.gz")
    assert "lr 9" in user.bundle("run", "longer.bundle.tar.gz").stdout
    assert user.json("build", first)["id"] == user.json("status", first)["bundle"]
    assert "never changes" in user.refused("build", "t", "--include", "x")


def test_a_file_that_has_appeared_here_must_be_told_from_a_checkpoint(user):
    write_train(user, bug=1).commit().bundle("run", "train.py", "--name", "a", expect=1)
    write_train(user).write({"runs/epoch_7.pt": "from a run at home"})
    said = user.refused("ship", "--resume", "a")
    assert "add --exclude runs/epoch_7.pt; if it is an input, add --include" in said
    assert "from 0" in user.bundle("ship", "--resume", "a", "--exclude", "runs").stdout


def test_an_input_among_the_outputs_is_not_left_behind(user):
    write_train(user).commit().bundle("run", "train.py", "--name", "a")
    compare = "import os; print(open(os.path.join('runs', 'peer.csv')).read(), os.path.exists('runs/log.jsonl'))"
    user.write({"compare.py": compare, "runs/peer.csv": "x"})
    assert "--include runs/peer.csv" in user.refused("ship", "compare.py", "--resume", "a")
    done = user.bundle("ship", "compare.py", "--resume", "a", "--include", "runs/peer.csv")
    assert done.stdout == "x True\n"
    assert user.json("status", "a")["entry"] == "train.py"


def test_a_task_of_an_array_keeps_its_share(user):
    line = "echo $SLURM_ARRAY_TASK_{ID,COUNT,MIN,MAX}"
    user.bundle("run", "--array", "1-3", "--name", "a", "--", line)
    for words in (["a.2"], ["--resume", "a.2"], ["--resume", "a.2"]):
        assert user.bundle("logs", user.json("ship", *words)["job"]).stdout == "2 3 1 3\n"


def test_a_resumed_job_never_writes_into_the_earlier_one(user):
    code = """
        import os, sys
        if not os.path.exists("saved"):
            os.mkdir("first")
            os.symlink(os.path.abspath("first"), "latest")
            os.symlink("in.txt", "alias")
            sys.exit(open("saved", "w").write(os.path.abspath("log") + "\\0"))
        open("latest/model", "w").write(open("alias").read())
        if sys.argv[1:]:
            open(open("saved").read()[:-1], "a")
    """
    first = user.write({"t.py": code, "in.txt": "old"}).commit().json("run", "t.py", expect=1)
    before = files_in(first["folder"])
    user.write({"in.txt": "new"}).bundle("ship", "--resume", first["job"], "--pull")
    assert (user.folder / "first/model").read_text() == "new"
    last = user.json("jobs")["jobs"][0]["job"]
    said = user.bundle("ship", "--resume", last, "--", "log", expect=None).stderr
    assert "in an earlier run" in said
    assert files_in(first["folder"]) == before


def test_earlier_arguments_stay_however_the_new_ones_are_given(user):
    user.write({"main.py": "def run(a=0, b=0, c=0): return [a, b, c]"})
    first = user.json("run", "main:run", "--args", "[1]", "--arg", "b=2", "--arg", "c=3")["job"]
    assert user.json("ship", "main.py:run", "--resume", first, "--arg", "c=9")["result"] == [
        1,
        2,
        9,
    ]
    assert user.json("ship", "--resume", first, "--args", "[8, 9]")["result"] == [8, 9, 3]
    assert user.json("ship", "--resume", first, "--args", '{"a": 9}')["result"] == [9, 2, 3]


def test_a_file_that_the_job_has_moved_away_does_not_come_back(user):
    code = """
        import os, sys
        name = min(os.listdir("todo"))
        os.renames(f"todo/{name}", f"done/{name}")
        print(name)
        sys.exit(name == "a")
    """
    user.write({"t.py": code, **{f"todo/{name}": "" for name in "abcd"}}).commit()
    user.bundle("run", "t.py", "--name", "t", expect=1)
    assert user.bundle("retry", "t", expect=1).stdout.endswith("a\n")  # It has its bundle again.
    resumed = [user.bundle("ship", "--resume", "t") for _ in "bc"]
    assert [done.stdout for done in resumed] == ["b\n", "c\n"]
    assert "has removed todo/a and 1 more" in resumed[1].stderr
    said = user.bundle("ship", "--resume", "t", "--", "python", "-c", "open('todo/a')", expect=1)
    assert "the run that it resumes has removed todo/a: ship without --resume" in said.stderr


def test_other_runs_folders_stay_home_and_another_module_gets_no_name(user):
    code = """
        import os, sys
        os.makedirs(f"runs/{sys.argv[1]}", exist_ok=True)
        if os.path.exists(f"runs/{sys.argv[1]}/last.json"):
            print(open(f"runs/{sys.argv[1]}/last.json").read())
        open(f"runs/{sys.argv[1]}/last.json", "w").write("job")
    """
    user.write({"t.py": code, "ev.py": "", ".gitignore": "runs/", "runs/smoke/last.json": "x"})
    user.commit().bundle("run", "--name", "a", "--", "python", "-m", "t", "a")
    user.write({"runs/b/last.json": "another run's"})
    user.bundle("ship", "--resume", "a", "--", "python", "-m", "ev")
    assert user.bundle("ship", "--resume", "a").stdout == "job\n"


def test_an_inherited_link_to_an_empty_folder_leads_into_the_new_job(user):
    user.bundle("run", "--name", "a", "--", "mkdir first; ln -s $PWD/first latest")
    first = user.json("status", "a")
    before = files_in(first["folder"])
    user.bundle("run", "--inputs-from", "a", "--", "echo x > latest/model")
    assert "first/model" in [each["path"] for each in user.json("status")["outputs"]]
    assert files_in(first["folder"]) == before


def test_an_inherited_link_to_bundled_files_leads_into_the_new_job(user):
    user.write({"raw/a": "old", "one": "1"}).commit()
    line = "ln -s $PWD/raw folder; ln -s one file; ln -s $PWD/later dangling"
    user.bundle("run", "--name", "a", "--include", "raw", "--include", "one", "--", line)
    first = user.json("status", "a")
    before = files_in(first["folder"])
    (user.folder / "raw/a").unlink()
    line = "cat folder/a file; echo x | tee folder/a file dangling"
    assert user.bundle("run", "--inputs-from", "a", "--", line).stdout == "old1x\n"
    user.write({"raw/a": "new"})
    done = user.bundle("run", "--inputs-from", "a", "--include", "raw", "--", line)
    assert done.stdout == "new1x\n"
    assert files_in(first["folder"]) == before


def test_a_path_that_was_saved_as_text_leads_into_the_new_job(user):
    line = """
        test -e latest || { echo $PWD/model > latest; touch -d 2020-01-01 latest; }
        echo -n x >> $(cat latest); cat model; date -r latest +%Y
    """
    first = user.write({"t.sh": line}).json("run", "t.sh", "--name", "a")
    before = files_in(first["folder"])
    assert [user.bundle("ship", "--resume", "a").stdout for _ in "ab"] == ["xx2020\n", "xxx2020\n"]
    assert files_in(first["folder"]) == before


def test_a_binary_file_keeps_the_path_that_it_holds(user):
    code = """
        import os
        if not os.path.exists("state"):
            open("state", "wb").write(b"\\x81\\xd9 " + os.getcwd().encode())
        print(open("state", "rb").read())
    """
    first = user.write({"t.py": code}).bundle("run", "t.py", "--name", "a").stdout
    assert user.bundle("ship", "--resume", "a").stdout == first


def test_another_script_gets_what_a_resumed_link_leads_to(user):
    user.write({"in.txt": "x", "b.py": "print(open('alias').read())"})
    user.bundle("run", "--name", "a", "--", "ln -s in.txt alias")
    assert user.bundle("ship", "b.py", "--resume", "a").stdout == "x\n"


def test_an_edited_config_travels_and_a_new_one_is_asked_about(user):
    code = "import glob\nprint([open(f).read() for f in sorted(glob.glob('conf/*.yaml'))])"
    user.write({"t.py": code, "conf/a.yaml": "1"}).bundle("run", "t.py", "--name", "a")
    assert user.write({"conf/a.yaml": "2"}).bundle("ship", "--resume", "a").stdout == "['2']\n"
    user.write({"conf/state.yaml": "from a run at home"})
    assert "--exclude conf/state.yaml" in user.refused("ship", "--resume", "a")


def test_words_replace_a_shell_line_and_are_added_to_a_program(user):
    user.write({"t.py": ""}).bundle("run", "--name", "line", "--", "echo one > a; python t.py")
    resume = ("ship", "--resume", "line", "--")
    for words in ("epochs=2 lr=1", "--epochs 2", "200"):
        assert "takes no more words" in user.refused(*resume, words)
    assert user.bundle(*resume, "n=2; echo $n | cat a -").stdout == "one\n2\n"
    assert user.bundle(*resume, "cat", "a").stdout == "one\n"
    user.bundle("run", "--name", "program", "--", "echo")
    assert user.bundle("ship", "--resume", "program", "--", "two").stdout == "two\n"
