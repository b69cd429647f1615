"""A job that follows a path which an earlier run saved gets its own files, or it fails."""

import base64
import bz2
import contextlib
import gzip
import hashlib
import io
import json
import lzma
import pickle
import re
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from bundle_runner.supervision.saved_paths import search
from bundle_runner.supervision.saved_paths.pickles import NothingToChange, copy_changed
from bundle_runner.supervision.saved_paths.rewriting import rewrite
from bundle_runner.supervision.saved_paths.search import Mention, PathSearch
from tests.experiments.test_resuming import files_in
from tests.support.user import eventually

TRAIN = """
    import os, pathlib, pickle
    if not os.path.exists("state"):
        state = {"out": pathlib.Path.cwd(), "last": os.path.abspath("last"), "weights": bytes(SIZE)}
        pickle.dump(state, open("state", "wb"))
    state = pickle.load(open("state", "rb"))
    os.system(f"echo -n x >> last; cd {state['out']}; echo -n y >> last; cat {state['last']}")
"""


@pytest.mark.parametrize("way", ["--resume", "--inputs-from"])
@pytest.mark.parametrize("size", [0, 20_000_000])
def test_a_pickled_path_leads_into_each_job_of_a_chain(user, way, size):
    jobs = [user.write({"t.py": TRAIN.replace("SIZE", str(size))}).json("run", "t.py")]
    before = files_in(jobs[0]["folder"])
    for expected in ("xyxy", "xyxyxy"):
        jobs.append(user.json("ship", "t.py", way, jobs[-1]["job"], "--cluster", "local"))
        note = "note: an earlier run's paths in state now lead into this job's folder"
        assert user.bundle("logs").stdout == f"{note}\n{expected}"
    assert files_in(jobs[0]["folder"]) == before
    assert ("state" in [each["path"] for each in jobs[-1]["outputs"]]) == (way == "--resume")
    assert Path(jobs[0]["folder"], "calls/0/work/state").stat().st_nlink == (3 if size else 1)


def test_a_pickled_path_leads_to_a_points_files_in_the_job_that_follows_its_sweep(user):
    main = """
        import pathlib, pickle
        def run(config):
            paths = [pathlib.Path(config.out, "model"), pathlib.Path("shared").absolute()]
            paths[0].write_text(str(config.n))
            pickle.dump(paths, open("paths", "wb"))
    """
    last = """
        import glob, os, pickle
        os.system("sed -i s/$/+/ */model shared")
        for file in sorted(glob.glob("*/paths")):
            os.system("cat {} {}".format(*pickle.load(open(file, "rb"))))
    """
    sweep = """
        target: main:run
        inputs_from: a
        inject: {folder: out}
        config: {n: 1, out: x}
        sweep: {n: [1, 10]}
    """
    user.bundle("run", "--name", "a", "--", "echo -n s > shared")
    user.write({"main.py": main, "grid.yaml": sweep, "last.py": last})
    user.bundle("sweep", "grid.yaml", "--cluster", "local")
    assert user.bundle("run", "last.py", "--inputs-from", "grid.yaml").stdout == "1+s+10+s+"


def test_a_link_to_a_checkpoint_leads_to_the_resumed_jobs_own(user):
    line = "test -e last || ln -s ${PWD%/work*}/checkpoint/n last; echo -n x >> last; cat last"
    user.bundle("run", "--name", "a", "--", line)
    assert [user.bundle("ship", "--resume", "a").stdout for _ in "ab"] == ["xx", "xxx"]


def test_a_path_to_data_leads_to_the_newer_data_that_the_job_has(user):
    user.write({"raw/a": "old"})
    user.bundle("run", "--name", "a", "--data", "raw", "--", "echo $PWD/raw/a > path")
    user.write({"raw/a": "newer"})
    done = user.bundle("run", "--inputs-from", "a", "--data", "raw", "--", "cat $(cat path)")
    assert done.stdout == "newer"


@pytest.mark.parametrize(
    ("holder", "saved", "line", "named"),
    [
        ("state", "$PWD/out/1.h5", "echo 2 > out/1.h5", "out/1.h5"),
        ("state", "$PWD/out/1.h5", "rm out/1.h5; sleep 600", "out/1.h5"),
        ("state", "$PWD/out", "echo 2 > out/2.h5", "out/2.h5"),
        ("state", "$PWD", "mkdir step-20", "step-20"),
        ("state", "$PWD/out/{}.h5", "echo 2 > out/2.h5", "out/2.h5"),
        ("state", "$PWD/latest", "echo 2 > b; ln -sf b latest", "latest"),
        ("state", "$PWD/latest", "ln -sf latest latest", "latest"),
        ("state", "$PWD/other$PWD/out/1.h5$PWD/x", "echo 2 > out/1.h5", "out/1.h5"),
        ("state", "$PWD/new/best.h5", "mkdir new; echo 2 > new/best.h5", "new/best.h5"),
        ("state", "$PWD/other.h5", "echo 2 > other.h5", "other.h5"),
        ("state", "$PWD/new-{}.h5", "echo 2 > new-1.h5", "new-1.h5"),
        ("state", "$PWD/empty", "mkdir empty; echo 2 > empty/1.h5", "empty/1.h5"),
        ("state", "$PWD/e.out", "echo 2 > e.out", "e.out"),
        ("state", "$PWD/out/1.h5", "echo 2 | tee out/2.h5 other", None),
        ("state", "$PWD/out/1.py", "echo 2 | tee out/1.h5 out/1.png", None),
        ("state", "$PWD", "echo 2 | tee out/plot.png model train.log e.out", None),
        ("state", "$PWD/t.py", "echo 2 > other", None),
        ("events.out.tfevents.1", "$PWD", "echo 2 > other", None),
    ],
)
def test_a_job_fails_if_it_changes_what_a_path_that_stays_names(user, holder, saved, line, named):
    first = "mkdir out step-1 empty; ln -s other latest"
    first += "; echo 1 | tee out/1.h5 step-1/w other train.log e.out"
    user.bundle("run", "--name", "a", "--", rf"{first}; printf '\1%sq\0' {saved} > {holder}")
    done = user.bundle("run", "--inputs-from", "a", "--", line, expect=3 if named else 0)
    assert (f"this job has its own {named}, but was given {holder} with" in done.stderr) == bool(
        named
    )


def test_a_resumed_job_does_not_start_if_a_path_that_stays_names_an_edited_config(user):
    line = r"test -e state || printf '%s\0' $PWD > state; cat c.ini; false"
    user.write({"c.ini": "old", "t.sh": line}).bundle("run", "t.sh", "--name", "a", expect=1)
    user.write({"t.sh": f"{line} # An edited script is allowed."})
    assert user.bundle("ship", "--resume", "a", expect=1).stdout == "old"
    said = user.write({"c.ini": "new"}).bundle("ship", "--resume", "a", expect=3).stderr
    assert "has its own c.ini" in said


def test_a_job_does_not_start_on_a_file_that_an_unguarded_one_has_outdated(user):
    user.bundle("run", "--name", "a", "--", r"echo 1 > m; printf '%s\0' $PWD/m | gzip > state")
    user.bundle("run", "--inputs-from", "a", "--name", "b", "--no-guard", "--", "echo > m")
    done = user.bundle("run", "--inputs-from", "b", "--", "echo began", expect=3)
    assert (done.stdout, "has its own m, but was given state" in done.stderr) == ("", True)


def test_a_file_of_the_same_name_from_another_job_is_no_copy(user):
    for name in "12":
        line = f"mkdir step-{name}; echo {name} | tee best > step-{name}/w"
        line += rf"; echo $PWD/best > {name}.txt; printf '%s\0' $PWD > state{name}"
        user.bundle("run", "--name", f"seed{name}", "--", line)
    both = ("--inputs-from", "seed1", "--inputs-from", "seed2")
    assert user.bundle("run", *both, "--", "cat $(cat 1.txt 2.txt)").stdout == "1\n2\n"


def test_a_job_may_add_to_a_folder_of_which_an_index_names_many_files(user):
    line = "mkdir d; touch d/{1..1500}.npy; realpath d/* | gzip > index"
    user.bundle("run", "--name", "a", "--", line)
    user.bundle("run", "--inputs-from", "a", "--", "touch d/mean.npy")
    user.bundle("run", "--inputs-from", "a", "--", "echo > d/1400.npy", expect=3)


def test_a_path_that_a_compressed_file_shows_stands_for_those_around_it(user):
    line = r"mkdir -p d/{a,b}; touch d/{a,b}/x y; printf 'ARROW1%s\0' $PWD/d/a/x > index"
    user.bundle("run", "--name", "a", "--", line)
    user.bundle("run", "--inputs-from", "a", "--", "echo > y")
    user.bundle("run", "--inputs-from", "a", "--", "echo > d/b/x", expect=3)


@pytest.mark.parametrize("program", ["md5sum", "sha256sum"])
def test_a_file_is_left_alone_if_its_checksum_was_saved(user, program):
    user.bundle("run", "--name", "a", "--", f"echo $PWD > state; {program} state > sums")
    assert user.bundle("ship", "--resume", "a", "--", program, "-c", "sums").stdout == "state: OK\n"


def test_a_checksum_in_a_binary_file_counts_too(user):
    code = """
        import hashlib, os, pickle
        if not os.path.exists("state"):
            open("state", "w").write(os.getcwd())
            pickle.dump(hashlib.sha256(os.getcwdb()).hexdigest(), open("sum", "wb"))
        print(hashlib.sha256(open("state", "rb").read()).hexdigest() == pickle.load(open("sum", "rb")))
    """
    user.write({"t.py": code}).bundle("run", "t.py", "--name", "a")
    assert user.bundle("ship", "--resume", "a").stdout == "True\n"


def test_a_new_bundled_file_counts_in_the_projects_top_folder_too(user):
    user.bundle("run", "--name", "a", "--", r"echo 1 > 1.csv; printf '%s\0' $PWD > state")
    follow = ("run", "--inputs-from", "a", "--include", "2.csv", "--", "true")
    assert "its own 2.csv" in user.write({"2.csv": "2"}).bundle(*follow, expect=3).stderr


def test_an_edited_or_a_new_script_is_no_change_to_a_folder_that_a_path_names(user):
    code = "import os; open('state', 'a').write(os.getcwd() + chr(0))"
    user.write({"t.py": code}).bundle("run", "t.py", "--name", "a")
    for script in ("t.py", "new.py"):
        assert (
            user.write({script: "print(1)"}).bundle("run", script, "--inputs-from", "a").stdout
            == "1\n"
        )


def test_a_large_file_keeps_the_bytes_whose_checksum_a_later_job_has_saved(user):
    user.write({"t.py": TRAIN.replace("SIZE", "20_000_000")}).bundle("run", "t.py", "--name", "a")
    user.bundle("run", "--inputs-from", "a", "--name", "b", "--", "md5sum state > sums")
    assert user.bundle("run", "--inputs-from", "b", "--", "md5sum -c sums").stdout == "state: OK\n"


READS_BUNDLED = """
    import marshal, os
    os.listdir("data")
    if not os.path.exists("state"):
        marshal.dump(os.path.abspath("data"), open("state", "wb"))
    os.system("cat {}/*".format(marshal.load(open("state", "rb"))))
"""


@pytest.mark.parametrize("way", ["--resume", "--inputs-from"])
def test_a_path_that_stays_leads_to_the_bundled_files_of_a_job_that_has_succeeded(user, way):
    first = user.write({"t.py": READS_BUNDLED, "data/1.csv": "1", "data/2.csv": "2"}).json(
        "run", "t.py"
    )
    before = files_in(first["folder"])
    follow = ("ship", "t.py", way, first["job"], "--cluster", "local", "--include", "data")
    assert user.bundle(*follow).stdout == "12"
    assert files_in(first["folder"]) == before
    assert "its own data/3.csv" in user.write({"data/3.csv": "3"}).bundle(*follow, expect=3).stderr
    (user.folder / "data/3.csv").unlink()
    assert "its own data/2.csv" in user.write({"data/2.csv": "4"}).bundle(*follow, expect=3).stderr


def test_a_job_does_not_start_if_a_path_names_bundled_files_that_are_gone(user, tmp_path):
    user.write({"t.py": READS_BUNDLED, "data/1.csv": "1"}).bundle("run", "t.py", "--name", "a")
    (tmp_path / "home/host/blobs" / hashlib.sha256(b"1").hexdigest()).unlink()
    said = user.bundle(
        "run", "--inputs-from", "a", "--exclude", "data", "--", "true", expect=3
    ).stderr
    assert re.search(r"state names a folder of an earlier run, which has lost \S+/1.csv", said)


def test_a_job_may_put_back_bundled_files_while_another_watches_that_run(user, tmp_path):
    began, go = tmp_path / "began", tmp_path / "go"
    code = {"t.py": READS_BUNDLED, "data/1.csv": "1"}
    user.write(code).bundle("run", "t.py", "--name", "a")
    # Job c watches job a for a file that cannot be searched, and so puts no files back.
    user.bundle("run", "--inputs-from", "a", "--name", "b", "--", "echo PAR1 > state")
    line = f"touch {began}; until test -e {go}; do sleep 0.1; done"
    user.bundle("run", "--inputs-from", "b", "--name", "c", "--cpus", 1, "--detach", "--", line)
    eventually(began.exists)
    assert user.bundle("run", "t.py", "--inputs-from", "a", "--cpus", 1).stdout == "1"
    go.touch()
    user.bundle("result", "c")


def test_a_points_path_to_bundled_data_leads_to_that_of_the_job_that_follows(user):
    user.write(
        {
            "data/a": "1",
            "grid.yaml": "command: [bash, -c, 'cat data/a; echo $PWD/data > path{n}']\nsweep: {n: [1]}",
        }
    )
    user.bundle("sweep", "grid.yaml", "--cluster", "local")
    follow = ("run", "--inputs-from", "grid.yaml")
    line = ("--", "cat $(cat */path1)/a")
    assert user.bundle(*follow, "--exclude", "data", *line).stdout == "1"
    assert user.write({"data/a": "2"}).bundle(*follow, "--include", "data", *line).stdout == "2"


def test_mlflows_database_is_changed_whatever_its_name(user):
    code = """
        import os, sqlite3
        with sqlite3.connect("runs.db") as database:
            database.execute("CREATE TABLE IF NOT EXISTS experiments (artifact_location)")
            database.execute("INSERT INTO experiments VALUES (?)", [os.path.abspath("mlruns/1")])
            print(len(set(database.execute("SELECT * FROM experiments"))))
    """
    user.write({"t.py": code}).bundle("run", "t.py", "--name", "a")
    assert user.bundle("ship", "--resume", "a").stdout == "1\n"


def test_no_file_is_changed_through_a_link(user, tmp_path):
    main = f"""
        import pathlib
        def run(config):
            out = pathlib.Path(config.out)
            for link, folder in ((out / "a", out / "step-100000"), (out / "b", out / {f"{tmp_path}/x"!r})):
                if not link.exists():
                    folder.mkdir()
                    (folder / "path").write_text(str(out))
                    link.symlink_to(folder)
    """
    sweep = "target: main:run\ninject: {folder: out}\nconfig: {n: 1, out: x}\nsweep: {n: [1]}"
    user.write({"main.py": main, "grid.yaml": sweep})
    user.bundle("sweep", "grid.yaml", "--cluster", "local")
    user.bundle("ship", "--resume", "grid.yaml")
    first = Path((tmp_path / "x/path").read_text())
    assert "resumed" not in first.name
    for point in (first, Path(f"{first}-resumed-1")):
        assert (point / "a/path").read_text() == str(point)


def test_no_file_is_changed_through_another_jobs_link(user, tmp_path):
    user.bundle("run", "--name", "a", "--", f"mkdir d; echo $PWD | tee d/path > {tmp_path}/path")
    before = (tmp_path / "path").read_text()
    user.bundle("run", "--name", "b", "--", f"ln -s {tmp_path} d")
    user.bundle("run", "--inputs-from", "a", "--inputs-from", "b", "--", "true")
    assert (tmp_path / "path").read_text() == before


TOP = "/scratch/runs/0a1b2c3d/calls/0"
PATH = f"{TOP}/work".encode()


def zipped(data, compression):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr("data.pkl", data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "rests"),
    [
        (lambda: PATH, {b"/work"}),
        (lambda: pickle.dumps(Path(TOP, "work")), {b""}),
        (lambda: PATH.replace(b"/", rb"\/"), {b"/work"}),
        (lambda: PATH * 2 + b"/a", {b"/work", b"/work/a"}),
        (
            lambda: zipped(PATH + b"\0a", zipfile.ZIP_STORED).replace(b"k\0a", b"k\0b"),
            {b"/work", None},
        ),
        (lambda: b"\1" + PATH.decode().encode("utf-32-le"), {b"/work"}),
        (lambda: bytes((1 << 22) - 18) + PATH, {b"/work"}),
        (lambda: bytes((1 << 22) - len(TOP) - 2) + PATH, {b"/work"}),
        (lambda: gzip.compress(PATH, mtime=0), {b"/work"}),
        (lambda: bz2.compress(PATH), {b"/work"}),
        (lambda: lzma.compress(PATH), {b"/work"}),
        (lambda: zlib.compress(bytes(1 << 23) + PATH), {b"/work"}),
        (lambda: zipped(PATH, zipfile.ZIP_DEFLATED), {b"/work"}),
        (lambda: zipped(PATH, zipfile.ZIP_STORED), {b"/work"}),
        (lambda: b'"%s"' % PATH.hex().encode(), {b"/work"}),
        *((lambda n=n: base64.b64encode(bytes(n) + PATH), {b"/work"}) for n in range(3)),
        (lambda: b"PAR1", {None}),
        (lambda: gzip.compress(bytes(99))[:-9], {None}),
        (lambda: gzip.compress(b"anything"), set()),
        (lambda: b'{"job": "0a1b2c3d", "calls": 0}', set()),
        (lambda: PATH.replace(b"0a", b"ff"), set()),
    ],
)
def test_a_path_is_found_however_it_was_saved(tmp_path, content, rests):
    (tmp_path / "file").write_bytes(content())
    assert {each.rest for each in PathSearch().mentions(tmp_path / "file", [TOP])} == rests


def test_past_the_limit_a_compressed_file_may_hold_any_path(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MOST_DECOMPRESSED", 1000)
    (tmp_path / "file").write_bytes(gzip.compress(bytes(1 << 23)))
    assert list(PathSearch().mentions(tmp_path / "file", [TOP])) == [Mention(TOP, None)]


def moved(text):
    return text.replace(TOP, "/a/folder/é/whose/path/has/another/length" * 7)


def with_paths_moved(value):
    if isinstance(value, (str, PurePosixPath)):
        return type(value)(moved(str(value)))
    if isinstance(value, dict):
        return {moved(key): with_paths_moved(item) for key, item in value.items()}
    return type(value)(map(with_paths_moved, value)) if isinstance(value, (list, tuple)) else value


def changed(data, change=moved):
    with contextlib.suppress(NothingToChange):
        copy_changed(io.BytesIO(data), output := io.BytesIO(), change)
        return output.getvalue()
    return data


TEXTS = st.sampled_from([TOP, f"{TOP}/work/x", "/scratch/runs/other/x", "/", "calls", "0", "runs"])
PATHS = st.lists(TEXTS, max_size=2).map(lambda parts: PurePosixPath(*parts))
LEAVES = TEXTS | PATHS | PATHS.map(lambda path: path.parts) | TEXTS.map(pickle.dumps)
LEAVES |= st.integers() | st.binary()


@given(
    st.recursive(LEAVES, lambda items: st.lists(items) | st.dictionaries(TEXTS, items)),
    st.integers(2, 5),
)
def test_a_pickle_loads_as_before_but_for_its_paths(value, protocol):
    assert pickle.loads(changed(pickle.dumps(value, protocol))) == with_paths_moved(value)


class Joined:
    """Python 3.13 pickles a `Path` as the strings that it was joined from."""

    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return PurePosixPath, self.parts


def test_a_path_that_stays_does_so_although_it_starts_with_one_that_is_changed():
    data = pickle.dumps([Joined(TOP, "raw"), Joined(TOP, "out"), TOP, Joined(TOP, "raw")])
    paths = pickle.loads(changed(data, lambda text: text if "raw" in text else moved(text)))
    assert list(map(str, paths)) == [f"{TOP}/raw", moved(f"{TOP}/out"), moved(TOP), f"{TOP}/raw"]


@pytest.mark.parametrize(
    ("dump", "load"),
    [
        (yaml.dump, yaml.unsafe_load),
        (lambda value: json.dumps(value, default=str).replace("/", r"\/"), json.loads),
    ],
)
def test_a_path_in_a_text_is_changed_as_libraries_write_it(tmp_path, dump, load):
    value = {"out": [PurePosixPath(TOP, "a b", "1"), "next"], "z": PurePosixPath("/other")}
    value |= {"a": r"[\/] and/or", "long": PurePosixPath("/", "so long " * 20 + "a name")}
    (tmp_path / "file").write_text(dump(value))
    assert rewrite(tmp_path / "file", moved)
    assert load((tmp_path / "file").read_text()) == load(dump(with_paths_moved(value)))


@pytest.mark.parametrize("end", [lambda data: data * 2, lambda data: data[:-1] + b"\xff."])
def test_a_file_that_is_more_than_one_pickle_is_left_alone(end):
    assert changed(end(pickle.dumps(TOP))) == end(pickle.dumps(TOP))
