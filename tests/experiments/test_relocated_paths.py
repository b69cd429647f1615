"""A job that follows a path which an earlier run saved gets its own files, or it fails."""

import base64
import bz2
import gzip
import io
import lzma
import pickle
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundle_runner.supervision.saved_paths import search
from bundle_runner.supervision.saved_paths.pickles import edits_of, write_edited
from bundle_runner.supervision.saved_paths.search import Mention, PathSearch
from tests.experiments.test_resuming import files_in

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
        assert user.bundle("logs").stdout == expected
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
        ("state", "$PWD/out/1.h5", "echo 2 | tee out/2.h5 other", None),
        ("state", "$PWD", "echo 2 | tee out/plot.png model train.log", None),
        ("state", "$PWD/t.py", "echo 2 > other", None),
        ("events.out.tfevents.1", "$PWD", "echo 2 > other", None),
    ],
)
def test_a_job_fails_if_it_changes_what_a_path_that_stays_names(user, holder, saved, line, named):
    first = "mkdir out step-1; echo 1 | tee out/1.h5 step-1/w other train.log; ln -s other latest"
    user.bundle("run", "--name", "a", "--", rf"{first}; printf '\1%sq\0' {saved} > {holder}")
    done = user.bundle("run", "--inputs-from", "a", "--", line, expect=3 if named else 0)
    assert (f"this job has its own {named}, but {holder} holds" in done.stderr) == bool(named)


def test_a_resumed_job_does_not_start_if_a_path_that_stays_names_an_edited_config(user):
    line = r"test -e state || printf '%s\0' $PWD > state; cat c.ini; false"
    user.write({"c.ini": "old", "t.sh": line}).bundle("run", "t.sh", "--name", "a", expect=1)
    assert user.bundle("ship", "--resume", "a", expect=1).stdout == "old"
    said = user.write({"c.ini": "new"}).bundle("ship", "--resume", "a", expect=3).stderr
    assert "has its own c.ini" in said


def test_a_job_does_not_start_on_a_file_that_an_unguarded_one_has_outdated(user):
    user.bundle("run", "--name", "a", "--", r"echo 1 > m; printf '%s\0' $PWD/m | gzip > state")
    user.bundle("run", "--inputs-from", "a", "--name", "b", "--no-guard", "--", "echo > m")
    done = user.bundle("run", "--inputs-from", "b", "--", "echo began", expect=3)
    assert (done.stdout, "has its own m, but state holds" in done.stderr) == ("", True)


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
        (lambda: PATH.replace(b"/", rb"\/"), {b""}),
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
    return list(map(with_paths_moved, value)) if isinstance(value, list) else value


TEXTS = st.sampled_from([TOP, f"{TOP}/work/x", "/scratch/runs/other/x", "/", "calls", "0", "runs"])
LEAVES = TEXTS | TEXTS.map(PurePosixPath) | TEXTS.map(pickle.dumps) | st.integers() | st.binary()


@given(
    st.recursive(LEAVES, lambda items: st.lists(items) | st.dictionaries(TEXTS, items)),
    st.integers(2, 5),
)
def test_a_pickle_loads_as_before_but_for_its_paths(value, protocol):
    old, new = io.BytesIO(pickle.dumps(value, protocol)), io.BytesIO()
    write_edited(old, edits_of(old, moved), new)
    assert pickle.loads(new.getvalue()) == with_paths_moved(value)


@pytest.mark.parametrize("end", [lambda data: data * 2, lambda data: data[:-1] + b"\xff."])
def test_a_file_that_is_more_than_one_pickle_is_left_alone(end):
    assert not edits_of(io.BytesIO(end(pickle.dumps(TOP))), moved)
