"""What is said of each way to end, and what survives a cut. The scheduler is this machine's."""

import os
import pickle
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bundle_runner.formats import journal
from bundler.backends.batch.slurm.scheduler import Slurm
from bundler.cli import attach
from bundler.jobs.poller import reading_pause
from bundler.jobs.status import Status
from bundler.transfer.fetch import read_file
from bundler.transport.base import ConnectionLost, Reply, Span
from tests.support.user import eventually, read_until


@pytest.fixture
def user(user):
    return user.copy("jobs")


def test_a_segfault_comes_with_its_stack(user):
    said = user.refused("run", "surviving:segfault", expect=3)
    assert "Python crashed with SIGSEGV" in said
    assert 'File "surviving.py", line' in said
    assert "runner.pyz" not in said


def test_time_and_use_are_set_against_what_was_asked(user):
    user.write({"main.py": "import os\ndef run(): return len(os.urandom(200 << 20))"})
    job = user.json("run", "main:run", "--mem", "1G", "--cpus", 1)
    assert 200 < job["usage"]["peak_mib"] < 400
    assert "M of 1G of memory at most, and " in user.bundle("status").stdout


def test_a_kill_near_the_memory_limit_is_taken_for_running_out(user):
    user.write(
        {
            "main.py": "import os\ndef run():\n    kept = os.urandom(100 << 20)\n    os.kill(os.getpid(), 9)"
        }
    )
    assert user.json("run", "main:run", "--mem", "100M", expect=3)["state"] == "out_of_memory"
    assert user.json("run", "main:run", "--mem", "2G", expect=3)["state"] == "lost"


def test_a_result_that_cannot_be_loaded_names_the_module_and_stays(user):
    user.write({"shapes.py": "class Box: pass\ndef make(): return Box()"})
    job = user.json("run", "shapes:make")["job"]
    (user.folder / "shapes.py").unlink()
    said = user.script(f"import bundler; bundler.Job.attach({job!r}).result()", expect=1).stderr
    assert "install or define shapes here" in said
    assert "shapes.Box" in user.bundle("result").stdout


def test_a_progress_bar_arrives_byte_for_byte(user):
    user.write(
        {"main.py": "import sys\ndef run(): sys.stderr.buffer.write(b'1%\\r\\x1b[K99%\\r\\xff\\n')"}
    )
    user.bundle("result", user.json("run", "main:run", "--detach")["job"])
    logs = user.start("logs")
    assert logs.stdout.buffer.read() == b"1%\r\x1b[K99%\r\xff\n"
    assert logs.wait() == 0


def test_a_signal_cancels_only_the_attached_job(user):
    script = """
        import bundler, work
        wait = bundler.remote(work.wait_for)
        wait.submit("/never")
        wait("/never")
    """
    user.write({"script.py": script}).command = [sys.executable]
    running = user.start("script.py")
    read_until(running.stderr, "waiting as")
    running.send_signal(signal.SIGINT)
    running.communicate()
    user.command = [str(Path(sys.executable).with_name("bundle"))]
    attached, detached = user.json("jobs")["jobs"]
    assert (attached["state"], detached["state"]) == ("cancelled", "running")
    user.bundle("cancel", detached["job"])


def test_pull_while_it_runs_then_only_what_is_new_and_its_checkpoints(user, tmp_path):
    user.write(
        {
            "main.py": """
        import pathlib, bundler, work
        def run(gate):
            pathlib.Path("tool.sh").touch(0o755)
            (bundler.context().checkpoint_dir / "state").write_text("kept")
            work.wait_for(gate)
            pathlib.Path("late.txt").touch()
    """
        }
    )
    job = user.json("run", "main:run", "--arg", f"gate={tmp_path}/gate", "--detach")["job"]
    eventually(lambda: "waiting as" in user.bundle("logs").stdout)
    assert user.json("pull")["fetched"] == ["tool.sh"]
    assert os.access(user.folder / "tool.sh", os.X_OK)
    (tmp_path / "gate").touch()
    user.bundle("result")
    assert user.json("pull")["fetched"] == ["late.txt"]
    assert user.json("pull", "--checkpoints")["fetched"] == [f"checkpoints/{job}/state"]


def test_a_download_resumes_where_it_was_cut():
    content, asked = pickle.dumps(bytes(100)), []

    class Flaky:
        def read(self, spans):
            asked.append(spans[0].offset)
            if len(asked) == 2:
                raise ConnectionLost("cut")
            return [content[spans[0].offset :][: spans[0].limit]]

    assert b"".join(read_file(Flaky(), Span("result.pkl", limit=50))) == content
    assert asked == [0, 50, 50, 100]


def test_a_line_that_a_crash_tore_is_dropped_and_its_call_is_known(tmp_path):
    book = journal.Journal(tmp_path, 0)
    book.add(journal.JournalEntry(3, "running"))
    with open(tmp_path / "journal.jsonl", "ab") as file:
        file.write(b'{"call":3,"sta')
    assert book.take_over() == {3}
    book.add(journal.JournalEntry(3, "failed"))
    book.catch_up()
    assert book.settled == {3: "failed"}


@pytest.mark.own_root
def test_a_purged_copy_of_the_runner_does_no_harm(user, tmp_path):
    user.bundle("run", "work:echo")
    [copy] = (tmp_path / "home/host/code").glob("*/runner.pyz.d/bundle_runner")
    for name in ("supervision/supervise.py", "calls/__init__.py", "errors.py"):
        (copy / name).unlink()
    shutil.rmtree(copy / "venvs")
    assert user.result("work:echo", "--arg", "value=2") == 2
    user.write({"other.py": "def run(): pass"}).bundle("run", "other:run")
    assert (copy / "errors.py").exists()  # New code repairs the copy.


@pytest.mark.parametrize(
    ("line", "state"),
    [
        (
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch. Some of the step tasks have been OOM Killed.",
            "out_of_memory",
        ),
        (
            "[2026-01-01T00:00:00.000] error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
            "timeout",
        ),
        ("slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "cancelled"),
        (
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***",
            "lost",
        ),
    ],
)
def test_slurms_last_words_in_a_log(line, state):
    assert Slurm().state_from_log(f"epoch 1\n{line}\n").state == state
    assert Slurm().state_from_log(f"the function printed: {line}\n") is None


def test_the_controllers_own_limits():
    said = "MaxArraySize = 1001\nMaxJobCount = 10000\nSchedulerParameters = max_array_tasks=500\nqueued|30\n"
    limits = Slurm().ask_limits().parse(Reply(0, said))
    assert (limits.array_size, limits.jobs, limits.queued) == (500, 4970, 30)


@pytest.mark.parametrize(
    ("tasks", "waited", "pause"),
    [(1, 3, 0.05), (6, 60, 6), (6, 3600, 6), (500, 20, 2), (500, 3600, 30)],
)
def test_looks_grow_rarer_with_the_time_waited_and_the_tasks_to_read(tasks, waited, pause):
    assert reading_pause(tasks, waited) == pytest.approx(pause)


@pytest.mark.own_root
def test_every_python_of_every_job_shares_one_compiled_runner(user, tmp_path):
    for edit in range(2):
        user.write({"main.py": f"import bundle_runner.guard as g; print(g.__file__)  # {edit}"})
        module = Path(user.output_of("python", "main.py").strip()).resolve()
        [copy] = (tmp_path / "home/host/runners").iterdir()
        assert module == copy / "bundle_runner/guard/__init__.py"
    assert list(copy.glob("bundle_runner/guard/__pycache__/hooks.*.pyc"))


@pytest.mark.parametrize(("status", "expected"), [(255, "setup lines"), (137, "limit memory")])
def test_only_a_signal_is_taken_for_a_limit_of_the_login_node(user, status, expected):
    user.write({"pyproject.toml": f"[tool.bundle.clusters.local]\nsetup = ['exit {status}']"})
    assert expected in user.refused("run", "work:echo", expect=3)


def test_a_lost_connection_is_told_of_on_a_line_of_its_own(capfd):
    def watch(with_log, on_loss):
        yield b"line 11"
        on_loss("reconnecting")
        yield Status("succeeded")

    attach._follow(SimpleNamespace(watch=watch), with_log=True, as_json=False)
    lines = capfd.readouterr().err.splitlines()
    assert [line.strip() for line in lines] == ["line 11", "…  reconnecting"]
