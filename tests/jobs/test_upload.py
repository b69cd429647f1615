import hashlib
import os
import random

import pytest

from bundle_runner.formats import rundir
from bundler import BundleError
from bundler.backends.base import Credentials
from bundler.backends.registry import connect
from bundler.config.clusters import Address
from bundler.config.project import Project
from bundler.contents.code import Code, ForJob
from bundler.contents.gathering import gather_contents
from bundler.launch.request import Progress
from bundler.transfer.send import Places, send_listing
from bundler.transport.base import Upload
from tests.support.user import eventually

DATA = random.Random(0).randbytes(12_000_000)


class CutHalfway(Progress):
    def sending(self, sent, total):
        if sent > total / 2:
            raise ConnectionResetError


@pytest.fixture
def send(user, tmp_path):
    bundle = user.write({"main.py": "def run(x): pass"}).build(kwargs={"x": DATA})
    host, places = (
        connect(Address("test", "local"), Credentials({})),
        Places(str(tmp_path / "root"), ""),
    )

    def send(progress=None):
        report = (progress or Progress()).sending
        return send_listing(bundle.manifest.files, bundle.files(), host, places, report)

    with pytest.raises(BundleError, match="was lost"):
        send(CutHalfway())
    eventually(
        lambda: any(part.stat().st_size > 6e6 for part in tmp_path.glob("root/blobs/*.partial"))
    )
    return send


def test_a_cut_upload_resumes_and_is_then_never_sent_again(send, tmp_path):
    assert "after 6." in send()
    assert not list(tmp_path.glob("root/blobs/*.partial"))
    assert any(DATA in blob.read_bytes() for blob in tmp_path.glob("root/blobs/*"))
    assert send() == "nothing new"


def test_a_damaged_part_is_noticed_and_not_kept(send, tmp_path):
    [part] = tmp_path.glob("root/blobs/*.partial")
    part.chmod(0o600)
    part.write_bytes(bytes(part.stat().st_size))
    with pytest.raises(BundleError, match="another hash"):
        send()
    assert send() == "1 file, 12 MB"


@pytest.mark.parametrize("first_to_finish", ["the first", "the second"])
def test_two_clients_upload_one_file_at_once(tmp_path, first_to_finish):
    clients = [connect(Address(name, "local"), Credentials({})) for name in ("one", "two")]
    digest, blob = hashlib.sha256(DATA).hexdigest(), tmp_path / "blob"
    parts = []

    def resume():
        rest = DATA[1000:]
        clients[1].put([Upload(str(blob), len(rest), [rest], digest, 0o400, str(parts[0]), 1000)])

    def slowly():
        yield DATA[:6_000_000]
        parts.extend(
            eventually(lambda: [p for p in tmp_path.glob("*.partial") if p.stat().st_size])
        )
        if first_to_finish == "the second":
            resume()
        yield DATA[6_000_000:]

    clients[0].put([Upload(str(blob), len(DATA), slowly(), digest)])
    if first_to_finish == "the first":
        resume()
    assert (blob.read_bytes(), list(tmp_path.iterdir())) == (DATA, [blob])


def test_what_shares_a_round_trip_is_dropped_after_a_failure(tmp_path):
    host = connect(Address("test", "local"), Credentials({}))
    (tmp_path / "file").touch()

    def send(first):
        with host.together():
            host.put([Upload.of(f"{tmp_path}/{first}", b"1")])
            host.put([Upload.of(f"{tmp_path}/second", b"2")])
            assert not (tmp_path / first).exists()

    with pytest.raises(BundleError, match="file"):
        send("file/below")
    assert not (tmp_path / "second").exists()
    send("first")
    assert (tmp_path / "second").read_bytes() == b"2"


@pytest.mark.parametrize("change", ["edit", "touch", "remove"])
@pytest.mark.parametrize("size", [100, 5 << 20])
def test_a_file_that_changes_after_the_build_is_sent_as_it_was_or_refused(user, change, size):
    file = user.write({"main.py": "open('input')", "input": b"a" * size}).folder / "input"
    code = Code(Project.around(user.folder), commands=(("main.py",),))
    [payload] = (p for p in gather_contents(code, ForJob()).payloads if p.original == file)
    file.write_bytes((b"b" if change == "edit" else b"a") * size)
    os.utime(file, (1e9, 1e9))
    if change == "remove":
        file.unlink()
    if size == 100 or change == "touch":
        assert b"".join(payload.chunks()) == b"a" * size
    else:
        with pytest.raises(BundleError, match="input has changed since the bundle was built"):
            next(payload.chunks())


LOSING_THE_ANSWER = """
    import os, sys, time
    from pathlib import Path
    from bundler.cli import main
    from bundler.transport.agent import _Stream

    runs, receive = Path(os.environ["BUNDLE_HOME"], "host/runs"), _Stream.receive

    def lose_the_submissions_answer(stream):
        reply = receive(stream)
        if "status" in reply and any(runs.glob("*/job.sh")):
            while not any(runs.glob("*/calls/0/outcome.json")):
                time.sleep(0.05)
            _Stream.receive = receive
            raise EOFError
        return reply

    _Stream.receive = lose_the_submissions_answer
    sys.argv[1:] = ["ship", "main:run", "--cluster", "local", "--secret", "MY_TOKEN"]
    main()
"""


def test_a_submission_that_is_repeated_brings_no_secret_back(user, tmp_path):
    user.write({"main.py": "def run(): return 1"})
    done = user.script(LOSING_THE_ANSWER, env={"MY_TOKEN": "0123456789abcdef"})
    assert (done.stdout, "reconnecting" in done.stderr) == ("1\n", True)
    assert not list(tmp_path.glob(f"home/host/runs/*/{rundir.SECRETS}"))


def test_a_job_is_recorded_only_once_its_files_are_on_the_host(user, tmp_path):
    script = """
        import os, pathlib, bundler
        from bundler.jobs import job_records
        bundler.ship(bundler.build("main:run"), cluster="local").result()  # The next needs no venv check.
        pathlib.Path("main.py").write_text("def run(): return 'edited'")
        save = job_records.save
        job_records.save = lambda record: (save(record), os._exit(0))
        bundler.ship(bundler.build("main:run"), cluster="local")
    """
    user.write({"main.py": "def run(): return 1"}).script(script)
    assert user.json("retry", user.json("jobs")["jobs"][0]["job"])["result"] == "edited"
