"""Jobs that start inside a hold."""

import os
import re
import signal
from pathlib import Path

import pytest

from bundle_runner.system.processes import is_alive
from tests.support.user import eventually


@pytest.fixture
def hold(user):
    held = user.copy("jobs").bundle("hold", "--time", "10m", "--setenv", "COLOUR=teal")
    assert "for 9m" in held.stderr
    yield held.stdout.strip()
    user.bundle("cancel", held.stdout.strip())


def test_work_starts_in_a_hold_and_ends_in_each_way_without_ending_it(user, hold, tmp_path):
    done = user.bundle("ship", "work:variables", "--arg", "names=['COLOUR']", "--on", hold[:5])
    assert done.stdout == "{'COLOUR': 'teal'}\n"
    assert f"{hold} has 9m" in done.stderr
    killed = user.json("ship", "work:crash", "--arg", "name=SIGKILL", "--on", hold, expect=3)
    assert "SIGKILL" in killed["error"]["message"]
    gate = ("work:wait_for", "--arg", f"gate={tmp_path}/gate", "--on", hold, "--detach")
    first, second = (user.json("ship", *gate)["job"] for _ in range(2))
    assert "is in a hold" in user.refused("run", "work:echo", "--after", first)
    assert user.json("cancel", first)["state"] == "cancelled"
    assert 0 < user.json("status", hold)["seconds_left"] < 600
    eventually(lambda: user.json("status", second)["state"] == "running")
    user.bundle("cancel", hold)
    assert user.json("result", second, expect=3)["state"] == "cancelled"
    assert "has ended" in user.refused("ship", "work:echo", "--on", hold)
    (tmp_path / "gate").touch()
    assert user.json("retry", second)["result"] == "through"


def test_maps_pipelines_and_executors_in_a_hold_that_ends_when_idle(user):
    script = """
        import bundler
        hold = bundler.hold("local", idle="8s")
        def double(x):
            return 2 * x
        held = bundler.remote(double, on=hold)
        print(held.submit(held.submit(1)).result(), list(held.map([1, 2, 3])))
        with bundler.Executor(on=hold, max_workers=1) as pool:
            print(pool.submit(double, 5).result())
        print(hold.result(), hold.status())
    """
    assert user.script(script).stdout == "4 [2, 4, 6]\n10\nNone succeeded\n"


def test_a_hold_that_is_killed_takes_its_jobs_along_and_no_more(user, hold):
    job = user.json("ship", "work:wait_for", "--arg", "gate=never", "--on", hold, "--detach")["job"]
    said = eventually(lambda: re.search(r"waiting as (\d+)", user.bundle("logs", job).stdout))
    os.kill(int(user.json("status", hold)["scheduler_id"]), signal.SIGKILL)
    eventually(lambda: not is_alive(int(said[1])))
    assert "has ended" in user.refused("ship", "work:echo", "--on", hold)


def test_what_a_hold_cannot_give_is_refused(user, hold):
    assert "cannot give --gpus 1" in user.refused("ship", "work:echo", "--on", hold, "--gpus", 1)
    assert "not on curnagl" in user.refused(
        "ship", "work:echo", "--on", hold, "--cluster", "curnagl"
    )
    assert "takes no --retries" in user.refused("hold", "--retries", 1)
    plain = user.json("ship", "work:echo", "--on", hold)["job"]
    assert "is no hold" in user.refused("ship", "work:echo", "--on", plain)


def test_a_job_is_retried_after_a_prerequisite_in_the_hold_that_nobody_asked_about(user, hold):
    first = user.json("ship", "work:echo", "--on", hold, "--detach")["job"]
    flags = ("--on", hold, "--after", first, "--detach")
    second = user.json("ship", "work:fail", *flags)
    eventually(Path(second["folder"], "calls/0/outcome.json").exists)
    assert user.json("retry", second["job"], expect=1)["error"]["type"] == "work.Diverged"
