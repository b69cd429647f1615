"""`--data` and `--inputs-from`, on this machine."""

import mmap
import os
import random
import shutil
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from bundle_runner.errors import BundleError
from bundle_runner.scripts import data_store
from bundler.contents import data_sets
from bundler.launch.request import Progress
from bundler.transfer.data import send_data
from bundler.transfer.send import Places
from bundler.transport.agent import Agent
from bundler.transport.base import ConnectionLost
from bundler.transport.processes import LocalLink
from tests.support import CHECKOUT
from tests.support.user import eventually

READER = """
    from pathlib import Path

    def run():
        return {str(f): f.read_text() for f in sorted(Path("data").rglob("*")) if f.is_file()}
"""
CHUNK = data_store.CHUNK_BYTES


def tree_of(folder):
    return {
        str(path.relative_to(folder)): (
            path.is_symlink(),
            path.is_file() and (path.read_bytes(), path.stat().st_mode & 0o100),
        )
        for path in folder.rglob("*")
    }


class Store:
    """Sends the project's `data` to a host of its own."""

    def __init__(self, user, root):
        self.user, self.places = user, Places(str(root), "")
        self.host = Agent("here", LocalLink(), None, is_local=True)
        user.write({"main.py": "def run(): pass"})

    def describe(self):
        return self.user.manifest(data=("data",)).data[0]

    def send(self, data=None, progress=None):
        data = data or self.describe()
        said = send_data(
            data, self.user.folder, self.host, self.places, (progress or Progress()).sending
        )
        self.tree = Path(self.places.data(data), "files")
        assert tree_of(self.tree) == tree_of(self.user.folder / "data")
        return said


@pytest.fixture
def store(user, tmp_path):
    return Store(user, tmp_path / "root")


def test_a_job_reads_its_data_where_it_lies_at_home_and_keeps_its_version(user):
    user.write({"main.py": READER, "data/a.txt": "one", "data/é b/c.txt": "", "data/.env": "K=v"})
    (user.folder / "data/link.txt").symlink_to(user.folder / "data/a.txt")
    build = ("build", "main:run", "--data", "data", "-o", "first.tar.gz")
    assert "--exclude data/.env" in user.refused(*build)
    user.bundle(*build, "--exclude", "data/.env")
    (user.folder / "data/.env").unlink()
    expected = {"data/a.txt": "one", "data/link.txt": "one", "data/é b/c.txt": ""}
    assert user.result("first.tar.gz") == expected
    user.write({"data/a.txt": "two", "pyproject.toml": "[tool.bundle]\ndata = ['data']"})
    assert user.result("main:run")["data/link.txt"] == "two"
    assert "data: nothing new" in user.bundle("run", "main:run").stderr
    assert user.result("first.tar.gz") == expected
    document = user.json("inspect", "first.tar.gz")
    assert ([s["path"] for s in document["sources"]], document["format"]) == (["main.py"], 3)
    assert "data  3 files, 3 B" in user.bundle("inspect", "first.tar.gz").stdout
    user.bundle("build", "main:run", "-o", "second.tar.gz")
    assert "data" in user.bundle("diff", "first.tar.gz", "second.tar.gz", expect=1).stdout


def test_one_file_from_python_and_a_mount_in_its_place(user, tmp_path):
    user.write({"main.py": READER, "data/x.csv": "ours", "../theirs/x.csv": "theirs"})
    code = "import bundler, main\nprint(bundler.remote(main.run, data=['data/x.csv'])())"
    assert user.script(code).stdout == "{'data/x.csv': 'ours'}\n"
    flags = ("--data", "data", "--mount", f"data={tmp_path / 'theirs'}")
    assert user.result("main:run", *flags) == {"data/x.csv": "theirs"}


def test_a_change_sends_only_its_chunk_and_shares_the_other_files(user, store):
    large = bytearray(random.Random(0).randbytes(3 * CHUNK))
    user.write({"data/large": bytes(large), "data/same": b"s" * 1000, "data/run": "#!/bin/sh"})
    (user.folder / "data/run").chmod(0o755)
    (user.folder / "data/empty").mkdir()
    assert "of which 13 MB had to be sent" in store.send()
    before = store.tree
    large[CHUNK + 5] ^= 1
    user.write({"data/large": bytes(large)})
    (user.folder / "data/same").rename(user.folder / "data/moved")
    assert "of which 4.2 MB had to be sent" in store.send()
    assert (before / "same").samefile(store.tree / "moved")
    assert (before / "large").read_bytes() != large
    assert {path.stat().st_mode & 0o222 for path in (store.tree, *store.tree.iterdir())} == {0}


def test_a_cut_transfer_resumes(user, store, monkeypatch):
    class Cutting(Progress):
        def sending(self, sent, total):
            if sent > CHUNK:
                raise ConnectionLost("cut")

    monkeypatch.setattr("bundler.transfer.data._BATCH_BYTES", CHUNK)
    user.write({"data/large": random.Random(0).randbytes(3 * CHUNK)})
    with pytest.raises(ConnectionLost):
        store.send(progress=Cutting())
    assert "of which 4.2 MB had to be sent" in store.send()


def test_what_a_purge_has_taken_is_sent_again_also_to_the_next_version(user, store):
    user.write({"data/a": "a", "data/sub/b": "b"})
    for change in ({}, {"data/a": "changed"}):
        store.send()
        (store.tree / "sub").chmod(0o700)
        (store.tree / "sub/b").unlink()
        user.write(change)
        assert "had to be sent" in store.send()


@pytest.mark.parametrize("name", ["a", "added"])
def test_what_a_job_has_written_into_the_data_reaches_no_later_job(user, store, name):
    user.write({"data/a": "a", "data/b": "b"})
    for change in ({}, {"data/b": "changed"}):
        store.send()
        store.tree.chmod(0o700)
        (store.tree / "a").chmod(0o600 if name == "a" else 0o400)
        (store.tree / name).write_text("x")
        user.write(change)
        store.send()  # It compares the host's files with these.


def test_any_changes_arrive_exactly(user, store, tmp_path):
    chance, folder = random.Random(1), user.folder / "data"
    contents = [b"", b"x", b"y" * 100, bytes(CHUNK), bytes(CHUNK + 1), bytes(CHUNK) + b"z" * CHUNK]
    user.write({"data/kept": "kept"})
    for _ in range(15):
        for name in chance.sample(["a", "b", "c/a", "c/d/e", "f g\n", "-h"], 3):
            (folder / name).unlink(missing_ok=True)
            if chance.random() < 0.8:
                user.write({f"data/{name}": chance.choice(contents)})
                (folder / name).chmod(chance.choice([0o644, 0o755]))
        if chance.random() < 0.2:
            shutil.rmtree(tmp_path / "home/cache/data", ignore_errors=True)
        store.send()


@pytest.mark.parametrize("content", ["other", "o", None])
def test_data_that_changes_before_it_has_arrived_is_refused(user, store, content):
    user.write({"data/a": "first"})
    data = store.describe()
    user.write({"data/a": content}) if content else (user.folder / "data/a").unlink()
    with pytest.raises(BundleError, match="data/a has changed since the bundle was built"):
        store.send(data)
    assert not list(Path(store.places.root).rglob("READY"))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("nowhere", "is not in"),
        ("..", "own folder read-only"),
        (".", "own folder read-only"),
        ("linked", "which is outside"),
        ("piped", "neither a file"),
    ],
)
def test_what_cannot_be_data_is_refused(user, path, expected):
    user.write({"main.py": "def run(): pass", "linked/a": "", "piped/a": ""})
    (user.folder / "linked/out").symlink_to("../main.py")
    os.mkfifo(user.folder / "piped/pipe")
    assert expected in user.refused("build", "main:run", "--data", path)


def test_gc_spares_the_data_of_a_running_job(user, tmp_path):
    user.copy("jobs").write({"data/a": "old"})
    user.bundle("run", "work:echo", "--data", "data")
    user.write({"data/a": "new"})
    flags = ("--arg", f"gate={tmp_path / 'gate'}", "--data", "data", "--detach")
    job = user.json("run", "work:wait_for", *flags)["job"]
    user.bundle("gc", "--older-than", 0)
    assert [f.read_text() for f in tmp_path.glob("home/host/data/*/files/a")] == ["new"]
    user.bundle("cancel", job)


def test_a_job_whose_inputs_are_purged_while_it_waits_fails(user, tmp_path):
    user.copy("jobs").write({"data/a": "", "data/b": "", "prepare.py": "open('made', 'w')"})
    prepared = user.json("run", "prepare.py")
    first = user.json("run", "work:wait_for", "--arg", f"gate={tmp_path / 'gate'}", "--detach")
    waiting = [
        user.json("run", "work:echo", *flags, "--after", first["job"], "--detach")["job"]
        for flags in (("--data", "data"), ("--inputs-from", prepared["job"]))
    ]
    [purged] = tmp_path.glob("home/host/data/*/files/b")
    purged.parent.chmod(0o700)
    purged.unlink()
    os.unlink(f"{prepared['folder']}/calls/0/work/made")
    (tmp_path / "gate").touch()
    for job in waiting:
        assert "a purge" in user.bundle("result", job, expect=3).stderr


def test_a_job_that_has_succeeded_keeps_only_what_it_wrote(user):
    code = """
        import os
        def run():
            open("changed.txt", "a").write("more")
            os.symlink("linked.txt", "link")
            return open("same.txt").read() + open("linked.txt").read()
    """
    user.write({"main.py": code, **dict.fromkeys(["changed.txt", "same.txt", "linked.txt"], "x")})
    work = Path(user.json("run", "main:run", "--include", "*.txt")["folder"], "calls/0/work")
    assert not (work / "same.txt").exists()
    assert ((work / "changed.txt").read_text(), (work / "link").read_text()) == ("xmore", "x")


def test_three_commands_chain_through_their_files(user):
    user.write(
        {
            "prepare.py": "import time; time.sleep(1); open('words.txt', 'w').write('fresh')",
            "train.py": "import os; os.mkdir('out'); open('out/model', 'w').write(open('words.txt').read().upper())",
            "sample.py": "import sys; print(open('words.txt').read(), open(sys.argv[1]).read())",
        }
    )
    first = user.json("run", "prepare.py", "--detach")["job"]
    queued = user.bundle("run", "train.py", "--inputs-from", first, "--detach")
    assert "warning" not in queued.stderr
    second = queued.stdout.strip()
    user.write({"words.txt": "stale"})
    said = user.bundle("run", "sample.py", "--inputs-from", second, "--", "out/model")
    assert (said.stdout, "warning" in said.stderr) == ("fresh FRESH\n", False)
    assert user.json("pull", second)["fetched"] == ["out/model"]


def test_links_are_passed_on_between_jobs_whose_folders_begin_at_other_heights(user):
    first = """
        import os
        os.mkdir("run3"), os.symlink("run3", "latest"), os.symlink("raw/a", "split")
        open("run3/model", "w").write(open("../shared.txt").read())
    """
    second = "print(*(open(name).read() for name in __import__('sys').argv[1].split(',')))"
    user.write({"first.py": first, "second.py": second, "../shared.txt": "shared", "raw/a": "raw"})
    job = user.json("run", "first.py", "--data", "raw")["job"]
    flags = ("--inputs-from", job, "--scope", "minimal")
    assert (
        "shared raw" in user.bundle("run", "second.py", *flags, "--", "latest/model,split").stdout
    )
    user.write({"run3/model": "stale"})
    assert "would hide" in user.refused("run", "second.py", *flags, "--data", "run3", expect=3)


def test_no_change_escapes_the_quick_look_at_unchanged_data(user, store, monkeypatch):
    monkeypatch.setattr("bundler.project.inventory._SETTLING_NANOSECONDS", 0)
    data = user.write({"data/a": "one", "data/b": "two"}).folder / "data"

    def rewrite_with_the_old_time():
        status = (data / "a").stat()
        (data / "a").write_text("new")
        os.utime(data / "a", ns=(status.st_atime_ns, status.st_mtime_ns))

    digests = []
    for change in (
        lambda: None,
        rewrite_with_the_old_time,
        lambda: (data / "a").chmod(0o755),
        lambda: (data / "a").rename(data / "c"),
        lambda: (data / "empty").mkdir(),
        lambda: (data / "link").symlink_to("b"),
        lambda: (data / "c").unlink(),
    ):
        change()
        first = store.describe()
        with monkeypatch.context() as patch:
            patch.delattr(data_sets, "json")  # No listing is read or written.
            assert store.describe() == first
        digests.append(first.digest)
    assert len(set(digests)) == len(digests)
    assert user.manifest(data=("data",), exclude=("data/link",)).data[0].digest not in digests


def test_a_module_among_the_data_has_its_imports_pinned(user):
    user.write({"data/loader.py": "import yaml\nVALUE = yaml.safe_load('7')"})
    user.write({"main.py": "from data import loader\ndef run(): return loader.VALUE"})
    assert user.result("main:run", "--data", "data") == 7


def test_inputs_from_python_and_from_a_job_that_cannot_give_them(user):
    done = user.script("""
        import bundler
        write = bundler.remote(lambda n: open("n", "w").write(str(n)))
        read = bundler.remote(lambda name: open(name).read())
        many = write.map([1, 2])
        print(read.options(inputs_from=many.jobs[1])("n"))
        try:
            read.options(inputs_from=many)("n")
        except bundler.BundleError as error:
            print("name one call" in str(error))
    """)
    assert done.stdout == "2\nTrue\n"


def test_a_stored_bundle_with_data(user):
    stored = CHECKOUT / "fixtures/stored/3"
    assert "ship it from the project" in user.refused("run", stored / "bundle.tar.gz")
    shutil.copytree(stored / "data", user.folder / "data")
    assert user.result(stored / "bundle.tar.gz") == {"data/a.txt": "one\n"}


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_a_write_through_a_memory_map_makes_a_new_version(user, monkeypatch, is_in_memory):
    monkeypatch.setattr("bundler.project.inventory._SETTLING_NANOSECONDS", 0)
    with tempfile.NamedTemporaryFile(dir="/dev/shm" if is_in_memory else user.folder) as file:
        file.truncate(100)

        def digest():
            return data_sets.index(Path(file.name), lambda *_: (), False).digest

        digests = [digest()]
        with mmap.mmap(file.fileno(), 0) as mapped:
            for value in (1, 2, 3):
                mapped[0] += value
                digests.append(digest())
            mapped[0] += 4
        digests.append(digest())
    assert len(set(digests)) == 5


def test_files_of_the_earlier_version_are_checked_one_by_one(user, store):
    user.write({"data/a": "aa", "data/b": "bb", "data/c": "c"})
    store.send()
    for name, damaged in {"a": "a", "b": "bbb"}.items():  # Their total size stays the same.
        (store.tree / name).chmod(0o600)
        (store.tree / name).write_text(damaged)
    user.write({"data/c": "changed"})
    store.send()
    assert tree_of(store.tree) == tree_of(user.folder / "data")


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_write_through_a_mapping_that_cannot_be_seen_is_noticed(user, monkeypatch, platform):
    monkeypatch.setattr("bundler.project.inventory._SETTLING_NANOSECONDS", 0)
    monkeypatch.setattr(data_sets, "_mapped_inodes", set)
    monkeypatch.setattr(data_sets, "sys", SimpleNamespace(platform=platform))
    folder = user.write({"data/a": "old"}).folder / "data"
    (folder / "a").chmod(0o666 if platform == "linux" else 0o644)  # Another user may map it.
    with open(folder / "a", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"one"
        time.sleep(0.02)  # The file system's clock must tick.
        first = data_sets.index(folder, lambda *_: (), with_times=False)
        mapping[:] = b"two"
        assert data_sets.index(folder, lambda *_: (), with_times=False) != first


def test_a_job_stops_at_data_that_was_edited_while_it_waited_and_a_retry_sends_it_again(
    user, tmp_path
):
    user.copy("jobs").write({"data/a": "a", "reader.py": READER})
    first = user.json("run", "work:wait_for", "--arg", f"gate={tmp_path / 'gate'}", "--detach")
    flags = ("--data", "data", "--after", first["job"], "--detach")
    job = user.json("run", "reader:run", *flags)["job"]
    [edited] = tmp_path.glob("home/host/data/*/files/a")
    edited.chmod(0o600)
    edited.write_text("b")
    edited.chmod(0o400)
    (tmp_path / "gate").touch()
    assert "another job has edited data/a, of --data" in user.refused("result", job, expect=3)
    user.bundle("gc", "--older-than", "0")
    assert not edited.exists()
    assert user.json("retry", job)["result"] == {"data/a": "a"}


def test_reuse_renews_the_times_that_a_purge_goes_by(user, store):
    user.write({"data/a": "a"})
    data = store.describe()
    store.send(data)
    os.utime(store.tree / "a", (1, 1))
    send_data(data, user.folder, store.host, store.places, Progress().sending)
    assert (store.tree / "a").stat().st_atime > time.time() - 3600


def test_unchanged_inherited_files_take_no_space_and_outlast_their_job(user):
    user.write({"prepare.py": "for name in 'ab': open(name, 'w').write(name)"})
    user.write({"use.py": "print(open('a').read(), open('b').read()); open('b', 'a').write('!')"})
    first = user.json("run", "prepare.py")
    second = user.json("run", "use.py", "--inputs-from", first["job"])
    theirs, ours = (Path(job["folder"], "calls/0/work") for job in (first, second))
    assert [(ours / name).samefile(theirs / name) for name in "ab"] == [True, False]
    assert user.json("pull", second["job"], "--to", "../out")["fetched"] == ["../out/b"]
    user.bundle("gc", first["job"])
    assert user.bundle("run", "use.py", "--inputs-from", second["job"]).stdout == "a b!\n"
    (ours / "a").unlink()
    assert "a purge" in user.refused("run", "use.py", "--inputs-from", second["job"], expect=3)


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_file_that_a_job_has_renamed_gets_its_name_back(user, store, is_purged):
    user.write({"data/a": "a", "data/b": "b"})
    store.send()
    time.sleep(0.02)  # A folder's time moves in ticks.
    store.tree.chmod(0o700)
    (store.tree / "a").rename(store.tree / "a.done")
    if is_purged:
        (store.tree / "b").unlink()
    store.send()  # It compares the host's files with these.


@pytest.mark.parametrize("front_end", ["main:read", "main.py", "map"])
def test_a_job_fails_if_another_edits_the_data_while_it_runs(user, tmp_path, front_end):
    code = f"""
        import os, sys, time
        def read(_=None):
            open("{tmp_path}/began", "w").close()
            while not os.path.exists("{tmp_path}/gate"):
                time.sleep(0.02)
            return open("data/a").read()
        def edit():
            os.chmod("data/a", 0o600)
            open("data/a", "w").write("edited")
        if __name__ == "__main__":
            sys.exit(read() and 0)
    """
    user.write({"main.py": code, "data/a": "a"})
    if front_end == "map":
        script = "import bundler, main; print(bundler.remote(main.read, data=['data']).map([0]).id)"
        reader = user.script(script).stdout.strip() + ".0"
    else:
        reader = user.json("run", front_end, "--data", "data", "--detach")["job"]
    eventually((tmp_path / "began").exists)
    user.bundle("run", "main:edit", "--data", "data", expect=3)
    (tmp_path / "gate").touch()
    assert "has changed --data data while this job ran" in user.refused("result", reader, expect=3)
    user.bundle("run", "main:edit", "--data", "data")  # No other job can have done it.
    assert user.result("main:read", "--data", "data") == "a"


def test_a_call_fails_if_a_file_is_added_to_data_that_others_use(user):
    script = """
        import os, bundler
        def add(name):
            os.chmod("data", 0o700)
            open(f"data/{name}", "w").close()
        calls = bundler.remote(add, data=["data"]).map("bc", calls_per_job=2)
        print(*(job.status() for job in calls.as_completed()))
    """
    assert user.write({"data/a": "a"}).script(script).stdout == "failed failed\n"


def test_an_edit_counts_if_another_version_or_another_call_has_the_file(user):
    code = """
        import os
        def edit(_=None):
            os.chmod("data/a", 0o600)
            open("data/a", "w").write("edited")
        def idle(): pass
    """
    user.write({"main.py": code, "data/a": "a", "data/b": "b"}).result(
        "main:idle", "--data", "data"
    )
    user.write({"data/b": "new"}).bundle("run", "main:edit", "--data", "data", expect=3)
    script = """
        import bundler, main
        calls = bundler.remote(main.edit, data=["data"]).map([0, 1], calls_per_job=2)
        print(next(calls.as_completed()).status())
    """
    assert user.script(script).stdout == "failed\n"
