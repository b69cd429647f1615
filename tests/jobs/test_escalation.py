import pytest

MAIN = """
    import os, time, bundler
    def slow():
        time.sleep(60)
    def hungry():
        kept = os.urandom(100 << 20)
        if not bundler.context().attempt:
            os.kill(os.getpid(), 9)
"""


def test_time_is_doubled_for_each_retry_and_no_further(user):
    user.write({"main.py": MAIN})
    job = user.json("run", "main:slow", "--time", "2s", "--retries", 1, "--escalate", expect=3)
    assert (job["state"], job["resources"]["time"]) == ("timeout", "4s")


def test_memory_is_doubled_by_whoever_waits(user):
    flags = ("--mem", "100M", "--retries", 3, "--escalate", "--detach")
    job = user.write({"main.py": MAIN}).json("run", "main:hungry", *flags)["job"]
    assert "queued again with --mem 200M" in user.bundle("result", job).stderr


@pytest.mark.parametrize("flags", [("--mem", "1G"), ("--retries", 1)])
def test_it_needs_retries_and_an_amount(user, flags):
    user.write({"main.py": MAIN})
    assert "--retries N" in user.refused("run", "main:slow", "--escalate", *flags)
