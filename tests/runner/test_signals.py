"""The signals that let a job save its work, on this machine."""

import pytest

from bundler.config.clusters import Cluster
from bundler.config.resources import Resources
from bundler.contents.reader import BundleFile
from tests.support import CHECKOUT


@pytest.fixture
def work(user):
    return user.copy("jobs")


def test_a_function_gets_the_signal_and_its_value_counts(work):
    flags = ("--time", "10m", "--signal", "USR1@599", "--retries", 1)
    assert work.result("saving:until_signalled", *flags) == ["USR1"]


def test_a_script_behind_a_shell_gets_the_signal_and_is_requeued(work):
    line = "trap true EXIT; python saving.py SIGUSR1; true"
    done = work.bundle("run", "--time", "10m", "--signal", "USR1@599", "--retries", 1, "--", line)
    assert "resumed after SIGUSR1" in done.stdout


def test_retries_give_a_script_sigterm_and_time_to_save(work):
    done = work.bundle("run", "saving.py", "--time", "6s", "--retries", 3, "--", "SIGTERM")
    assert "resumed after SIGTERM" in done.stdout


def test_a_script_that_exits_quietly_at_its_limit_has_not_succeeded(work):
    work.write(
        {"quiet.py": "import signal, time\nsignal.signal(15, lambda *_: exit())\ntime.sleep(99)"}
    )
    assert work.json("run", "quiet.py", "--time", "4s", expect=3)["state"] == "timeout"


def test_a_signal_that_nothing_handles_does_not_end_the_job(work):
    done = work.bundle("run", "--time", "10m", "--signal", "USR1@599", "--", "sleep", 3)
    assert "has no handler for SIGUSR1" in done.stderr


def test_a_bundle_from_before_signals_is_refused(work):
    stored = min((CHECKOUT / "fixtures/stored").rglob("*.tar.gz"))
    assert "build it again" in work.refused("run", stored, "--signal", "USR1")


@pytest.mark.parametrize(
    ("flags", "threads"),
    [
        ("", None),
        ("--cpus 2", "2"),
        ("--cpus 2 --setenv MKL_NUM_THREADS=1", None),
        ("--cpus 2 --tasks 2 --per task", "1"),
    ],
)
def test_threads_are_limited_only_to_cpus_that_were_asked_for(work, monkeypatch, flags, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    found = work.result("work:variables", "--arg", 'names=["OMP_NUM_THREADS"]', *flags.split())
    assert (found[1] if "--per" in flags else found) == {"OMP_NUM_THREADS": threads}


@pytest.mark.parametrize("flags", ["--time 5s", "--time 10m --signal USR1@599"])
def test_a_function_does_not_take_its_childs_early_exit_for_success(work, flags):
    name = "SIGUSR1" if "USR1" in flags else "SIGTERM"
    code = f"""
        import subprocess, sys
        def run():
            command = [sys.executable, "saving.py", "{name}"]
            return subprocess.run(command, capture_output=True, text=True).stdout
    """
    done = work.write({"main.py": code}).result("main:run", "--retries", 3, *flags.split())
    assert done == f"resumed after {name}\n"


def test_an_old_bundle_keeps_sbatchs_own_signal(user):
    given = Resources(options={"signal": "USR1@60"})
    old = BundleFile.open(CHECKOUT / "fixtures/stored/1/bundle.tar.gz")
    new = user.write({"main.py": "def run(): pass"}).build()
    jobs = [user.described(bundle, Cluster("site", "site"), given=given) for bundle in (old, new)]
    assert [job.resources.options for job in jobs] == [given.options, {}]
