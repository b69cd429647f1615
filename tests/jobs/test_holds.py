"""Jobs that start inside a hold."""

import os
import re
import signal
from pathlib import Path

import pytest

from bundle_runner.system.processes import is_alive
from tests.support.user import eventually

NVIDIA_SMI = """
    #!/bin/sh
    case $1 in
      -L) printf 'GPU %s: NVIDIA L4 (UUID: GPU-%s)\\n' 0 a 1 b ;;
      --query-gpu=index,*) printf '%s, GPU-%s, 0, Disabled\\n' 0 a 1 b ;;
    esac
"""
GPU = """
    import os, time

    def use(gate):
        while not os.path.exists(gate):
            time.sleep(0.05)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def meet(folder):
        mine = use(folder)
        open(f"{folder}/on-{mine}", "w").close()
        return use(f"{folder}/on-{1 - int(mine)}")
"""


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


def test_a_hold_hands_out_its_gpus_and_a_job_waits_for_one(user, tmp_path, monkeypatch):
    user.copy("jobs").write({"gpu.py": GPU, "../bin/nvidia-smi": NVIDIA_SMI})
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    hold = user.bundle("hold", "--time", "10m", "--gpus", 2).stdout.strip()

    def ship(gate, *flags):
        flags += ("--arg", f"gate={tmp_path / gate}", "--on", hold, "--detach")
        return user.json("ship", "gpu:use", *flags)["job"]

    def state(job):
        return user.json("status", job)

    try:
        first, second, third, fourth = (ship(gate, "--gpus", 1) for gate in "abcd")
        eventually(lambda: "have what it asks for" in state(third)["detail"])
        assert user.json("cancel", fourth)["state"] == "cancelled"
        (tmp_path / "b").touch()
        (tmp_path / "c").touch()
        assert [user.json("result", job)["result"] for job in (second, third)] == ["1", "1"]
        assert user.json("result", ship("b"))["result"] == "0,1"
        (tmp_path / "a").touch()
        assert user.json("result", first)["result"] == "0"
        together = f"""
            import bundler, gpu
            meet = bundler.remote(gpu.meet, on={hold!r}, gpus=1)
            print(sorted(meet.map([{str(tmp_path)!r}] * 2)))
        """
        assert user.script(together).stdout == "['0', '1']\n"
    finally:
        user.bundle("cancel", hold)


def test_a_hold_is_not_idle_while_a_job_is_sent_or_waits_for_another(user, tmp_path):
    script = f"""
        import time, bundler, work
        from bundler.launch import staging

        first = bundler.remote(work.wait_for, cluster="local").submit({str(tmp_path / "gate")!r})
        hold = bundler.hold("local", idle="3s")
        provide = staging.provide_venv

        def slowly(*arguments):
            arguments[0].site.host.sizes([])
            time.sleep(5)
            return provide(*arguments)

        staging.provide_venv = slowly
        job = bundler.remote(work.echo, on=hold, after=first).submit(7)
        time.sleep(4)
        open({str(tmp_path / "gate")!r}, "w").close()
        print(job.result(), hold.result())
    """
    assert user.copy("jobs").script(script).stdout.endswith("7 None\n")
