"""The kernel kills any one process of a job. A stand-in for its counter says that it has."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from bundle_runner.supervision.allocation import Allocation
from bundle_runner.supervision.usage import UsageMeter
from bundle_runner.system import hardware, oom_kills
from tests.support.pythons import unavailable

HUNGRY = """
    import os, subprocess, sys
    from concurrent.futures import ProcessPoolExecutor

    def be_killed():
        subprocess.run(["sh", "-c", os.environ["COUNT_A_KILL"]])
        os.kill(os.getpid(), 9)

    def pool(fails=True):
        import bundler
        if fails and not bundler.context().attempt:
            ProcessPoolExecutor(1).submit(be_killed).result()

    if __name__ == "__main__":
        be_killed() if sys.argv[1:] else sys.exit(1)
"""


@pytest.fixture
def hungry(user, tmp_path, monkeypatch):
    if os.geteuid() or not shutil.which("unshare"):
        unavailable("a stand-in for the control groups needs root, on Linux")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path / "groups")
    counter = Path(os.path.normpath(next(oom_kills._counters())))
    counter.parent.mkdir(parents=True)
    counter.write_text("oom_kill 4\n")
    monkeypatch.setenv("COUNT_A_KILL", f"echo oom_kill 5 > {counter}")
    mount = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
    user.prefix, user.may_fork = ["unshare", "-m", "sh", "-c", mount, str(hardware.CGROUPS)], False
    return user.write({"hungry.py": HUNGRY, "job.sh": "python hungry.py now || exit 1"})


@pytest.mark.parametrize(
    "target", [("hungry.py", "--", "now"), ("--", "bash", "job.sh"), ("hungry:pool",)]
)
def test_it_is_named_whichever_process_was_killed(hungry, target):
    assert "ran out of memory" in hungry.refused("run", *target, expect=3)


def test_a_failure_with_no_kill_is_not_blamed_on_memory(hungry):
    assert hungry.json("run", "hungry.py", expect=1)["state"] == "failed"


def test_escalation_acts_on_it(hungry):
    job = hungry.json("run", "hungry:pool", "--mem", "300M", "--retries", 1, "--escalate")
    assert (job["state"], job["resources"]["mem"]) == ("succeeded", "600M")


def test_of_a_jobs_calls_only_that_one_is_named(hungry):
    done = hungry.script("""
        import bundler, hungry
        calls = bundler.remote(hungry.pool, cluster="local").map([True, False], calls_per_job=2)
        print([job.status() for job in calls.as_completed()])
    """)
    assert done.stdout == "['out_of_memory', 'succeeded']\n"


@pytest.mark.parametrize(
    ("group", "counted_in", "ticket", "is_ours"),
    [
        ("/slurmstepd.scope/job_7/step_batch/user/task_0", "slurmstepd.scope/job_7", "7", True),
        ("/slurmstepd.scope/job_7/step_batch/user/task_0", "slurmstepd.scope/job_7", None, False),
        ("/user.slice/session-2.scope", "user.slice/session-2.scope", "7", False),
    ],
)
def test_only_a_kill_in_the_jobs_own_group_ends_it_at_once(
    tmp_path, monkeypatch, group, counted_in, ticket, is_ours
):
    (tmp_path / "own").write_text(f"0::{group}\n")
    (tmp_path / counted_in).mkdir(parents=True)
    (counter := tmp_path / counted_in / "memory.events").write_text("oom 0\noom_kill 0\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(oom_kills, "OWN_GROUPS", tmp_path / "own")
    run = SimpleNamespace(task=tmp_path, spec=SimpleNamespace(seconds=None))
    meter = UsageMeter(Allocation(0, 0, None, None, None, ticket, None), run)
    assert not meter.has_lost_a_process
    counter.write_text("oom 1\noom_kill 1\n")
    assert meter.has_lost_a_process == is_ours
