"""Preemption in a partition with a grace time, in which Slurm signals only a job's steps."""

import pytest

from tests.support.user import read_until


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("saving.py --signal USR1 -- SIGUSR1", "SIGUSR1"),
        ("saving.py --nodes 2 --per node -- SIGTERM", "SIGTERM"),
        ("saving:run --arg name=SIGUSR1 --signal USR1 --nodes 2 --per node", "SIGUSR1"),
    ],
    ids=["a script", "a script on two nodes", "a function on two nodes"],
)
def test_a_preempted_job_saves_and_comes_back(lab, laptop, words, name):
    flags = ("--partition", "gpu", "--retries", 1, "--time", "20m", "--option", "nodelist=node1")
    shipping = laptop.start("ship", *flags, *words.split())
    for _ in range(2 if "--nodes" in words else 1):
        read_until(shipping.stdout if ".py" in words else shipping.stderr, "handler set")
    lab.shell("login", "srun -p urgent -w node1 -c 4 true")
    log = "".join(shipping.communicate())
    assert shipping.returncode == 0, log
    assert f"resumed after {name}" in log
    lab.becomes_clean()


def test_sbatchs_own_spelling_of_a_signal_reaches_the_function(laptop):
    flags = ("--time", "10m", "--option", "signal=B:USR1@599")
    assert laptop.json("ship", "saving:until_signalled", *flags)["result"] == ["USR1"]
