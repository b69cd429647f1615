"""An earlier run stays as it was, although a later job follows an absolute path that it saved."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.experiments.test_resuming import files_in
from tests.support.user import eventually

SAVES_A_PATH = """
    import marshal, os, sys
    if not os.path.exists("state"):
        marshal.dump(os.getcwd(), open("state", "wb"))
        for name in ("last", "old"):
            open(name, "w").write("first")
        open("m.json", "w").write('{"loss": 1}')
        os.symlink("old", "latest")
        sys.exit(len(sys.argv) > 1)
    saved = marshal.load(open("state", "rb"))
    os.system(sys.argv[1].replace("SAVED", saved))
    print(open(f"{saved}/last").read())
"""
WAYS = [("--resume", "a"), ("--inputs-from", "a")]
wait_for = "until test -e {}; do sleep 0.1; done".format


def first_run(user, *words, **options):
    user.write({"t.py": SAVES_A_PATH})
    return user.json("run", "t.py", "--name", "a", "--cpus", 1, *words, **options)


def follow(user, way, line, *flags, **options):
    words = ("--name", "b", "--cpus", 1, *flags, "--", line)
    return user.bundle("ship" if way[0] == "--resume" else "run", "t.py", *way, *words, **options)


@pytest.mark.parametrize(("way", "then"), [(WAYS[0], ""), (WAYS[1], "; sleep 600")])
def test_a_write_is_undone_although_the_job_has_changed_its_own_copy(user, way, then):
    first = first_run(user)
    before = files_in(first["folder"])
    line = "echo own | tee last old; cd SAVED; rm old m.json; mkdir m.json"
    line += "; echo -n second | tee last m.json/x > new; ln -sf new latest" + then
    assert "That run has been restored" in follow(user, way, line, expect=3).stderr
    assert files_in(first["folder"]) == before
    user.bundle("pull", "b")
    kept = files_in(user.folder / "written-to-earlier-run")
    assert kept == dict.fromkeys(("last", "latest", "new", "m.json/x"), b"second")


def test_a_removal_is_undone_and_a_lock_file_is_no_change(user):
    first = first_run(user)
    before = files_in(first["folder"])
    said = follow(user, WAYS[0], "rm old SAVED/old", expect=3).stderr
    assert "old was removed, in an earlier run" in said
    assert files_in(first["folder"]) == before
    line = (
        """python -c 'import os; os.makedirs("SAVED", exist_ok=True); open("SAVED/a.lock", "w")'"""
    )
    assert follow(user, WAYS[1], line).stdout == "first\n"


@pytest.mark.parametrize("way", WAYS)
def test_python_is_stopped_before_it_writes_or_reads_what_is_outdated(user, way):
    first_run(user)
    said = follow(user, way, """python -c 'open("SAVED/last", "w")'""", expect=3).stderr
    assert "changes " in said
    assert "this job has a newer copy" in follow(user, way, "echo x > last", expect=3).stderr


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("look", ['os.path.exists("SAVED/new.x")', 'os.listdir("SAVED")'])
def test_python_is_stopped_if_it_misses_there_what_the_job_has(user, way, look):
    first_run(user)
    python = f"python -c 'import os; {look}'"
    done = follow(user, way, f"{python}; echo same; touch new.x; {python}", expect=3)
    assert (done.stdout, "and only this job has it" in done.stderr) == ("same\n", True)


@pytest.mark.parametrize("start", ['os.system(f"cat {path}")', 'subprocess.run(["cat", path])'])
def test_python_is_stopped_before_it_gives_a_program_what_is_outdated(user, start):
    first_run(user)
    code = f"""
        import marshal, os, subprocess
        saved = marshal.load(open("st" + "ate", "rb"))
        subprocess.run(["ls", saved + "/"], stdout=subprocess.DEVNULL)
        path = saved + "/last"
        for text in ("second", "third"):
            {start}
            open("last", "w").write(text)
    """
    done = user.write({"b.py": code}).bundle("ship", "b.py", *WAYS[0], expect=3)
    assert (done.stdout, "this job has a newer copy" in done.stderr) == ("first", True)


def test_a_path_is_followed_through_a_chain_of_jobs(user):
    first = first_run(user)
    before = files_in(first["folder"])
    user.bundle("run", "--inputs-from", "a", "--name", "between", "--", "true")
    follow(user, ("--inputs-from", "between"), "echo x >> SAVED/last", expect=3)
    assert files_in(first["folder"]) == before
    assert (
        Path(user.json("status", "between")["folder"], "calls/0/work/last").read_text() == "first"
    )


def tree_of(folder):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    paths = (path for path in Path(folder).rglob("*") if "__pycache__" not in path.parts)
    return {path: content(path) for path in paths}


@pytest.mark.parametrize(
    "line",
    [
        "mv one two; echo 3 > one",
        "ln -f one two",
        "echo 3 > one; rm one",
        "rm link; mkdir link; echo 3 > link/w",
        "rmdir empty; mkdir -p new/deep; echo 3 > new/deep/w",
        "rm -r step; ln -s empty step",
    ],
)
def test_a_run_is_restored_whole_and_so_is_one_that_shares_its_files(user, line):
    first = (
        r"printf '%s\0' $PWD > path; mkdir empty step; echo 1 | tee one > step/w; ln -s step link"
    )
    user.bundle("run", "--name", "a", "--", f"{first}; echo 2 > two; touch -r one two")
    user.bundle("run", "--name", "shares", "--inputs-from", "a", "--", "true")
    folders = [user.json("status", name)["folder"] for name in ("a", "shares")]
    assert Path(folders[0], "calls/0/work/one").stat().st_nlink == 2
    before = list(map(tree_of, folders))
    user.bundle("run", "--inputs-from", "a", "--", f"cd $(cat path); {line}", expect=3)
    assert list(map(tree_of, folders)) == before


@pytest.mark.parametrize(
    ("line", "status"), [("rm -rf ./*", 3), ("echo {} > result.json", 3), ("touch a.lock", 0)]
)
def test_a_points_whole_folder_is_restored(user, line, status):
    main = "def run(config): open('path', 'w').write(f'{config.out}' + chr(0))"
    sweep = "target: main:run\ninject: {folder: out}\nconfig: {n: 1, out: x}\nsweep: {n: [1]}"
    user.write({"main.py": main, "grid.yaml": sweep})
    user.bundle("sweep", "grid.yaml", "--cluster", "local")
    [folder] = (file.parent for file in user.folder.parent.glob("home/host/sweeps/**/point.json"))
    eventually(lambda: not (folder / ".running").exists())  # Its runner tidies after the call.
    before = tree_of(folder)
    line = f"cd $(cat */path) && {line}"
    user.bundle("run", "--inputs-from", "grid.yaml", "--", line, expect=status)
    (folder / "a.lock").unlink(missing_ok=True)
    assert tree_of(folder) == before


def test_a_job_that_follows_one_call_waits_in_the_queue_for_the_rest_of_its_task(user):
    main = """
        import os, time
        def write(n):
            open("path", "w").write(os.getcwd() + chr(0))
            time.sleep(2 * n)
    """
    script = """
        import bundler, main
        print(bundler.remote(main.write).options(calls_per_job=2, cpus=1).map([0, 1]).id)
    """
    first = user.write({"main.py": main}).script(script).stdout.strip()
    done = user.bundle("run", "--inputs-from", f"{first}.0", "--cpus", 1, "--", "cat path")
    assert first in done.stdout
    assert "so this job waits" not in done.stderr


def test_a_path_in_a_text_leads_to_the_jobs_own_copy_if_it_has_one(user):
    user.write({"raw/a": "data\n"})
    line = "echo 1 > model; printf '%s\\n' $PWD/model $PWD/raw/a $PWD/new > paths"
    user.bundle("run", "--name", "a", "--data", "raw", "--", line)
    first = user.json("status", "a")
    before = files_in(first["folder"])
    user.bundle("run", "--name", "between", "--inputs-from", "a", "--exclude", "raw", "--", "true")
    line = "echo 2 > model; echo 3 > $(tail -1 paths); cat $(cat paths)"
    done = user.bundle("run", "--inputs-from", "between", "--exclude", "raw", "--", line)
    assert done.stdout == "2\ndata\n3\n"
    assert [each["path"] for each in user.json("status")["outputs"]] == ["model", "new"]
    assert files_in(first["folder"]) == before


def test_a_path_in_a_text_is_changed_on_its_way_through_a_sweep(user):
    user.bundle("run", "--name", "a", "--", "echo $PWD > root")
    sweep = """
        command: [bash, -c, "cd $(cat root); echo {n} > out; realpath out > best"]
        inputs_from: a
        sweep: {n: [1, 22]}
    """
    user.write({"grid.yaml": sweep}).bundle("sweep", "grid.yaml", "--cluster", "local")
    line = "test -e root && sed -i s/$/0/ */out && cat $(cat */best)"
    assert user.bundle("run", "--inputs-from", "grid.yaml", "--", line).stdout == "10\n220\n"


def test_a_run_whose_path_no_file_holds_gets_no_backup(user):
    first = user.bundle("run", "--name", "a", "--json", "--", "echo x > out").stdout
    task = Path(json.loads(first)["folder"], "calls/0")
    listing = user.bundle("run", "--inputs-from", "a", "--", f"ls -A {task}").stdout.split()
    assert "work" in listing
    assert not [name for name in listing if name.startswith((".backup", ".used-by"))]


def kill_job(pids):
    runner, group = map(int, eventually(lambda: pids.exists() and pids.read_text()).split())
    os.kill(runner, signal.SIGKILL)
    os.killpg(group, signal.SIGKILL)


@pytest.mark.parametrize("repairs", ["the earlier job", "the later job"])
def test_a_killed_job_leaves_the_backup_to_be_read_and_restored(user, tmp_path, repairs):
    first = json.loads(
        user.write({"t.py": SAVES_A_PATH})
        .bundle(
            "run", "t.py", "--name", "a", "--metrics", "m.json", "--json", "--", "true", expect=1
        )
        .stdout
    )
    work, pids = Path(first["folder"], "calls/0/work"), tmp_path / "pids"
    before = files_in(work)
    runner = "$(cut -d' ' -f2 SAVED/../.used-by-*)"
    line = f"r={runner}; kill -STOP $r; cd SAVED; rm old; echo 2 | tee last m.json new"
    follow(user, WAYS[0], f"{line}; echo $r $(ps -o pgid= $$) > {pids}; sleep 600", "--detach")
    kill_job(pids)
    user.bundle("result", "b", expect=None)
    assert (work / "last").read_text() == "2\n"
    assert user.json("status", "a")["metrics"] == {"loss": 1}
    user.bundle("pull", "a", "--to", tmp_path / "pulled")
    assert files_in(tmp_path / "pulled") == {n: data for n, data in before.items() if n != "t.py"}
    user.bundle("gc", "a", "--only", "m.json")
    if repairs == "the later job":
        assert "That run has been restored" in user.bundle("retry", "b", expect=3).stderr
    else:
        user.bundle("retry", "a")
    assert [(work / name).read_text() for name in ("last", "old")] == ["first", "first"]
    assert not {"new", "m.json"} & set(os.listdir(work))
    assert not [name for name in os.listdir(work.parent) if name.startswith(".backup")]


def test_a_write_that_another_job_has_undone_fails_the_writer(user, tmp_path):
    first = first_run(user)
    began, go = tmp_path / "began", tmp_path / "go"
    follow(user, WAYS[0], f"touch {began}; {wait_for(go)}", "--detach")
    restored = "until grep -q first SAVED/last; do sleep 0.1; done"
    line = f"{wait_for(began)}; echo x > SAVED/last; touch {go}; {restored}"
    assert "That run has been restored" in follow(user, WAYS[1], line, expect=3).stderr
    assert Path(first["folder"], "calls/0/work/last").read_text() == "first"


def test_a_run_is_not_retried_while_a_later_job_could_write_into_it(user, tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    user.write({"t.py": SAVES_A_PATH}).bundle("run", "t.py", "--name", "a", "--", "true", expect=1)
    follow(user, WAYS[0], f"touch {began}; {wait_for(go)}", "--detach")
    eventually(began.exists)
    assert "is using the files of job" in user.refused("retry", "a")
    go.touch()
    user.bundle("result", "b")
    user.bundle("retry", "a")


def test_a_job_waits_for_the_retry_of_a_run_that_it_could_write_into(user, tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    line = f"touch {began}; {wait_for(go)}; echo -n retried > more"
    user.write({"t.py": SAVES_A_PATH})
    user.bundle("run", "t.py", "--name", "a", "--cpus", 1, "--", line, expect=1)
    follow(user, WAYS[0], "true")
    user.bundle("retry", "a", "--detach")
    eventually(began.exists)
    user.bundle("run", "--inputs-from", "b", "--cpus", 1, "--name", "c", "--detach", "--", "true")
    log = Path(user.json("status", "c")["folder"], "job.log")
    eventually(lambda: log.exists() and "so this job waits" in log.read_text())
    go.touch()
    assert user.json("result", "c")["state"] == "succeeded"
    assert Path(user.json("result", "a")["folder"], "calls/0/work/more").read_text() == "retried"


def test_a_point_that_writes_into_an_earlier_run_is_not_done(user):
    first = first_run(user)
    before, task = files_in(first["folder"]), Path(first["folder"], "calls/0")
    names = set(os.listdir(task))
    sweep = """
        command: [python, t.py, "echo {n} > SAVED/last"]
        inputs_from: a
        sweep: {n: [1]}
    """
    user.write({"grid.yaml": sweep})
    for _ in ("first", "again"):
        done = user.bundle("sweep", "grid.yaml", "--cluster", "local", expect=None)
        assert done.returncode
        assert "That run has been restored" in done.stdout + done.stderr
        eventually(lambda: set(os.listdir(task)) == names)  # Its runner ends after the call.
    assert files_in(first["folder"]) == before


def test_a_points_outputs_are_read_from_the_backup_that_a_killed_job_has_left(user, tmp_path):
    main = """
        def run(config):
            open("path", "w").write(f"{config.out}" + chr(0))
            open(f"{config.out}/m.json", "w").write('{"loss": 1}')
    """
    sweep = "target: main:run\ninject: {folder: out}\nconfig: {n: 1, out: x}\nsweep: {n: [1]}"
    user.write({"main.py": main, "grid.yaml": f"{sweep}\nmetrics: [m.json]"})
    user.bundle("sweep", "grid.yaml", "--cluster", "local")
    user.bundle("pull", "grid.yaml", "--to", tmp_path / "before")
    pids = tmp_path / "pids"
    line = "cd $(cat */path); r=$(cut -d' ' -f2 .used-by-*); kill -STOP $r"
    line += f"; rm -r inputs.json m.json work; echo $r $(ps -o pgid= $$) > {pids}; sleep 600"
    user.bundle("run", "--inputs-from", "grid.yaml", "--detach", "--", line)
    kill_job(pids)
    user.bundle("pull", "grid.yaml", "--to", tmp_path / "after")
    assert files_in(tmp_path / "after") == files_in(tmp_path / "before")
    assert {"m.json", "path"} <= {Path(name).name for name in files_in(tmp_path / "after")}
    assert user.json("result", "grid.yaml")["points"][0]["loss"] == 1


def test_a_path_is_followed_through_a_job_of_an_earlier_release(user):
    first = first_run(user)
    before = files_in(first["folder"])
    user.bundle("run", "--inputs-from", "a", "--name", "between", "--", "true")
    file = Path(user.json("status", "between")["folder"], "calls/0/inputs.json")
    record = json.loads(file.read_text())
    file.write_text(json.dumps({key: record[key] for key in ("files", "inherited", "format")}))
    follow(user, ("--inputs-from", "between"), "echo x > SAVED/last", expect=3)
    assert files_in(first["folder"]) == before


def test_python_is_stopped_although_no_search_could_find_the_path(user):
    code = """
        import os
        if not os.path.exists("state"):
            open("state", "w").write(os.getcwd()[::-1])
        else:
            open(open("state").read()[::-1] + "/state", "w")
    """
    first = user.write({"t.py": code}).json("run", "t.py", "--name", "a")
    user.bundle("run", "--inputs-from", "a", "--name", "between", "--", "true")
    said = user.bundle("run", "t.py", "--inputs-from", "between", expect=3).stderr
    assert f"changes {first['folder']}/calls/0/work/state, in an earlier run" in said
