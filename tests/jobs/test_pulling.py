"""A pulled file is one whole version, or absent, whatever the job does to it meanwhile."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from bundle_runner.errors import HostError
from bundle_runner.formats import records, rundir
from bundle_runner.scripts.agent import look_up_entries
from bundler.config.files import state_folder
from bundler.jobs.outputs import outputs_in, wait_for_outputs
from bundler.launch.resumed_files import written_in
from bundler.transfer.fetch import Output
from bundler.transfer.pull import errors_of, never_pulled, pull
from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo
from bundler.transport.processes import LocalLink
from tests.support.user import eventually

PIECE = 100
SMALL, LARGE = 10, 350
KILLED_PULL = """
import os, signal, sys
from pathlib import Path
from bundler.transfer.fetch import Output
from bundler.transfer.pull import pull
from bundler.transport.agent import Agent
from bundler.transport.processes import LocalLink

host, write = Agent("here", LocalLink(), None, is_local=True), os.write
os.write = lambda file, data: signal.raise_signal(9) if data == b"last" else write(file, data)
outputs = [Output(f"{sys.argv[1]}/{file.path}", file) for file in host.files_in(sys.argv[1])]
pull(host, "ab", outputs, Path(sys.argv[2]), False)
"""


class Job:
    """A working folder behind a real agent. `meanwhile` is called before each read."""

    def __init__(self, folder):
        self.there, self.here = folder / "there", folder / "here"
        self.there.mkdir()
        self.meanwhile, self._times = lambda number: None, itertools.count(1)
        self.store = self.agent = Agent("here", LocalLink(), None, is_local=True)
        exchange, reads = self.agent.exchange, itertools.count()

        def exchange_later(requests):
            if requests and requests[0][0]["do"] in ("read", "read_pieces"):
                self.meanwhile(next(reads))
            return exchange(requests)

        self.agent.exchange = exchange_later

    def write(self, name, content, mode="wb"):
        (self.there / name).parent.mkdir(exist_ok=True)
        with open(self.there / name, mode) as file:
            file.write(content)
        os.utime(self.there / name, (moment := next(self._times), moment))

    def replace(self, name, content):
        self.write("next", content)
        os.replace(self.there / "next", self.there / name)

    def pull(self):
        listed = [Output(f"{self.there}/{f.path}", f) for f in self.agent.files_in(str(self.there))]
        verdicts = pull(self.store, "ab", listed, self.here, force=False)
        return {os.path.relpath(path, self.here): verdict for path, verdict in verdicts.items()}

    def pulled(self):
        files = (file for file in self.here.rglob("*") if file.is_file())
        return {str(file.relative_to(self.here)): file.read_bytes() for file in files}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("BUNDLE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("bundler.transfer.fetch.PIECE_BYTES", PIECE)
    monkeypatch.setattr("bundler.transfer.pull.PIECE_BYTES", PIECE)
    monkeypatch.setattr("bundler.transfer.pull._PAUSE_SECONDS", 0)
    return Job(tmp_path)


@pytest.fixture(params=["agent", "another store"])
def any_job(request, job):
    if request.param != "agent":
        host = job.agent
        job.store = SimpleNamespace(read=host.read, files_in=host.files_in, matching=host.matching)
    return job


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("how", ["write", "replace"])
@pytest.mark.parametrize("when", [0, 1, 3])
def test_a_file_that_changes_once_arrives_as_one_version(any_job, size, how, when):
    job = any_job
    job.write("last.pt", b"\1" * size)
    job.meanwhile = lambda n: n == when and getattr(job, how)("last.pt", b"\2" * size)
    assert job.pull() == {"last.pt": "fetched"}
    assert job.pulled() in ({"last.pt": b"\1" * size}, {"last.pt": b"\2" * size})
    job.meanwhile = lambda n: None
    job.pull()
    assert job.pulled() == {"last.pt": (job.there / "last.pt").read_bytes()}


def test_a_large_file_that_is_replaced_quicker_than_it_travels_still_arrives(job):
    job.write("last.pt", bytes(LARGE))
    job.meanwhile = lambda n: job.replace("last.pt", bytes([n + 1]) * LARGE)
    assert (job.pull(), job.pulled()) == ({"last.pt": "fetched"}, {"last.pt": b"\1" * LARGE})


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(
    "change",
    [
        lambda job, size, n: job.write("a", bytes([n + 1]) * size),
        lambda job, size, n: job.write("a", b"\0", "ab"),
        lambda job, size, n: job.write("a", b"[" + b"1," * (size + n) + b"1]"),
    ],
    ids=["rewritten", "half written", "text rewritten"],
)
def test_a_file_that_never_rests_leaves_the_earlier_copy_and_is_named(any_job, size, change):
    job = any_job
    job.write("a", b"good")
    job.pull()
    job.write("a", bytes(size))
    job.write("b", b"other")
    job.meanwhile = lambda n: change(job, size, n)
    verdicts = job.pull()
    assert job.pulled() == {"a": b"good", "b": b"other"}
    assert [error.message for error in errors_of(verdicts, "")] == [
        "the job may still be writing these: a"
    ]


@pytest.mark.parametrize("lines", [1, 100])
def test_a_log_that_keeps_growing_arrives_as_it_was(job, lines):
    job.write("log", b"line\n" * lines)
    job.meanwhile = lambda n: job.write("log", b"line\n", "ab")
    assert job.pull() == {"log": "fetched"}
    pulled = job.pulled()["log"]
    assert pulled == b"line\n" * max(pulled.count(b"\n"), lines)


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_file_that_is_removed_after_the_listing_is_absent(any_job, size):
    job = any_job
    job.write("epoch1.pt", bytes(size))
    job.meanwhile = lambda n: (job.there / "epoch1.pt").unlink(missing_ok=True)
    assert (job.pull(), job.pulled()) == ({}, {})


def test_an_unreadable_file_is_named_and_the_rest_is_fetched(job):
    job.write("a", b"a")
    job.write("b", b"b")

    def make_unreadable(number):  # Permissions do not stop root.
        (job.there / "a").unlink()
        (job.there / "a").symlink_to("a")

    job.meanwhile = make_unreadable
    assert (job.pull(), job.pulled()) == ({"a": "unreadable", "b": "fetched"}, {"b": b"b"})
    assert job.agent.read_pieces([(f"{job.there}/a", 1)], None)[0].errno == errno.ELOOP


def test_a_file_that_the_user_writes_during_the_download_is_kept(job):
    job.here.mkdir()
    job.write("a", bytes(LARGE))
    job.meanwhile = lambda n: (job.here / "a").write_bytes(b"mine")
    assert (job.pull(), job.pulled()) == ({"a": "kept"}, {"a": b"mine"})


@pytest.mark.parametrize("has_folder", [False, True])
def test_of_two_outputs_with_one_name_the_second_replaces_nothing(job, has_folder):
    if has_folder:
        job.here.mkdir()
    job.write("first", b"1")
    job.write("second", b"2")
    files = job.agent.files_in(str(job.there))
    outputs = [Output(f"{job.there}/{file.path}", file._replace(path="a")) for file in files]
    assert pull(job.store, "ab", outputs, job.here, False) == {f"{job.here}/a": "kept"}
    assert job.pulled() == {"a": b"1"}


@pytest.mark.parametrize("name", ["z", "new/z"])
def test_a_killed_pull_leaves_no_cut_file_and_the_next_cleans_up(job, name):
    job.here.mkdir()
    job.write("a", b"first")
    job.write(name, b"last")
    killed = subprocess.run([sys.executable, "-c", KILLED_PULL, job.there, job.here])
    assert killed.returncode == -signal.SIGKILL
    assert [path.name[:15] for path in sorted(job.here.iterdir())] == [".bundle-partial", "a"]
    assert job.pull() == {"a": "current", name: "fetched"}
    assert job.pulled() == {"a": b"first", name: b"last"}


def test_a_file_that_an_earlier_release_fetched_is_still_ours_to_replace(job):
    job.here.mkdir()
    (local := job.here / "out").write_text("old")
    stored = {"format": 1, "files": {str(local): [3, 1, 3, local.stat().st_mtime_ns]}}
    (state_folder("pulls") / "ab.json").write_text(json.dumps(stored))
    job.write("out", b"new")
    assert (job.pull(), job.pulled()) == ({"out": "fetched"}, {"out": b"new"})


def test_a_change_within_one_second_is_seen_where_times_are_whole_seconds(job):
    second = int(time.time()) + 3600  # It stays recent, however slow this test is.
    for content in (b"1", b"2"):
        job.write("last", content)
        os.utime(job.there / "last", (second, second))
        job.pull()
        assert job.pulled() == {"last": content}


WRITER = """
    import os, time
    def wait_for(gate):
        print("at", os.path.basename(gate), flush=True)
        while not os.path.exists(gate):
            time.sleep(0.02)
    def run(gates):
        with open("done.pt", "wb") as file:
            file.write(bytes(9))
        with open("train.log", "w", 1) as log, open("events.out.tfevents.1", "wb", 0) as events:
            print("epoch 1", file=log)
            events.write(bytes(3))
            with open("last.pt", "wb", 0) as file, open("scores.csv", "w", 1) as scores:
                file.write(bytes(4))
                print("1", file=scores)
                wait_for(f"{gates}/first")
                file.write(bytes(4))
                print("2", file=scores)
            wait_for(f"{gates}/second")
"""


def test_a_file_whose_writer_pauses_is_fetched_only_once_it_is_closed(user, tmp_path):
    user.write({"main.py": WRITER}).bundle(
        "run", "main:run", "--arg", f"gates={tmp_path}", "--detach"
    )
    eventually(lambda: "at first" in user.bundle("logs").stdout)
    said = user.bundle("pull", "--json", expect=3)
    assert "as far as it has written: events.out.tfevents.1, train.log" in said.stderr
    pulled = json.loads(said.stdout)
    assert pulled["fetched"] == ["done.pt", "events.out.tfevents.1", "train.log"]
    assert pulled["changing"] == ["last.pt", "scores.csv"]
    (tmp_path / "first").touch()
    eventually(lambda: "at second" in user.bundle("logs").stdout)
    assert user.json("pull")["fetched"] == ["last.pt", "scores.csv"]
    assert (user.folder / "last.pt").read_bytes() == bytes(8)
    (tmp_path / "second").touch()
    assert not list(Path(user.json("result")["folder"]).rglob("writing-*"))


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize(("age", "verdict"), [(0, "changing"), (3600, "fetched")])
def test_a_newer_version_of_what_is_written_in_place_waits_unless_the_job_was_killed(
    job, size, age, verdict
):
    job.write("last.pt", bytes(size))
    [listed] = job.agent.files_in(str(job.there))
    job.write("last.pt", bytes(size - 1))
    (report := job.there / "writing-1").write_text('{"files": {"last.pt": false}, "format": 1}')
    os.utime(report, (time.time() - age,) * 2)
    output = Output(f"{job.there}/last.pt", listed, None, str(job.there))
    assert list(pull(job.agent, "ab", [output], job.here, False).values()) == [verdict]


def pulled_with(job, report):
    (job.there / "writing-0").write_text(json.dumps({"files": {}, "format": 1} | report))
    files = [file for file in job.agent.files_in(str(job.there)) if file.path != "writing-0"]
    outputs = [Output(f"{job.there}/{file.path}", file, None, str(job.there)) for file in files]
    verdicts = pull(job.agent, "ab", outputs, job.here, False)
    return {os.path.basename(path): verdict for path, verdict in verdicts.items()}


def test_a_log_that_is_being_written_anew_does_not_replace_its_whole_version(job):
    job.write("log.txt", b"1\n2\n")
    assert pulled_with(job, {}) == {"log.txt": "fetched"}
    job.write("log.txt", b"3\n")
    assert pulled_with(job, {"files": {"log.txt": True}}) == {"log.txt": "changing"}
    assert (job.here / "log.txt").read_text() == "1\n2\n"


def test_a_report_counts_though_this_machines_clock_is_ahead(job, monkeypatch):
    job.write("last.pt", b"1")
    later = time.time_ns() + 3600 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    assert pulled_with(job, {"files": {"last.pt": True}}) == {"last.pt": "changing"}


def test_only_logs_are_fetched_while_a_jobs_writers_are_out_of_sight(job):
    job.write("last.pt", b"1")
    job.write("scores.txt", b"1")
    job.write("train.log", b"1")
    with pytest.warns(UserWarning, match=r"as far as it has written: \S*train.log"):
        verdicts = pulled_with(job, {"sees_all": False})
    assert verdicts == {"last.pt": "changing", "scores.txt": "changing", "train.log": "fetched"}


@pytest.fixture
def with_hidden(job, monkeypatch):
    """Gives the job `a.txt` and a hidden path, and returns a function that lists its outputs."""
    (job.there / rundir.INPUTS).write_bytes(records.encode(rundir.Inputs({})))
    job.write(f"{rundir.WORK}/a.txt", b"a")
    monkeypatch.setattr(rundir, "STALE_SECONDS", -1)
    listing = job.agent.files_and_links_in

    def hide(path):
        hidden = FileInfo(path, 0, 0, is_hidden=True)
        monkeypatch.setattr(job.agent, "files_and_links_in", lambda top: [*listing(top), hidden])
        return lambda: outputs_in(job.agent, str(job.there), checkpoints=False)

    return hide


@pytest.mark.parametrize(
    ("hidden", "only", "is_missed"),
    [("b.bin", (), True), ("b.bin", "*.txt", False), ("b/", "*.txt", True), ("./", "*.txt", True)],
)
def test_a_path_that_stays_hidden_fails_a_pull_that_may_want_it(
    job, with_hidden, hidden, only, is_missed
):
    verdicts = pull(job.agent, "ab", wait_for_outputs(with_hidden(hidden), only), job.here, False)
    missed = {str(job.here / hidden): "unreadable"} if is_missed else {}
    assert verdicts == {str(job.here / "a.txt"): "fetched", **missed}
    assert [error.exit_code for error in errors_of(verdicts, "")] == [3] * is_missed


def test_a_hidden_file_counts_as_never_pulled_and_stops_a_resume(job, with_hidden):
    listing = with_hidden("b.bin")
    pull(job.agent, "ab", listing(), job.here, False)
    assert [each.file.path for each in never_pulled(listing())] == ["b.bin"]
    with pytest.raises(HostError, match=r"cannot open \S*/b\.bin, which"):
        list(written_in(job.agent, [str(job.there)]))


@pytest.mark.parametrize(
    ("misses", "expected"),
    [(3, (["a", "b"], [])), (1000, ([], ["a", "b/"]))],
    ids=["made again by the job", "cached as missing"],
)
def test_a_name_is_hidden_only_if_every_try_misses_it(tmp_path, monkeypatch, misses, expected):
    (tmp_path / "a").touch()
    (tmp_path / "b").mkdir()
    lstat, tries = os.lstat, Counter()

    def missing_at_first(path):
        tries[path] += 1
        return lstat(path if tries[path] > misses else tmp_path / "absent")

    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", missing_at_first)
        found, hidden = look_up_entries(str(tmp_path), is_cached=False)
    assert (sorted(name for name, _, _ in found), sorted(hidden)) == expected
