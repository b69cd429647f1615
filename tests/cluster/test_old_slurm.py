"""A short run on Slurm 22.05, with no accounting."""

import pytest

from tests.cluster import test_preemption
from tests.cluster.conftest import FORGETFUL, Lab, running
from tests.cluster.test_slurm_rest import rest  # noqa: F401


@pytest.fixture(scope="module")
def lab():
    yield from running(Lab("-plain"), LAB_SITE="plain")


def test_a_map_and_a_job_that_slurm_has_forgotten(lab, laptop, wrapping):
    assert lab.shell("login", "sinfo -V")[0].split()[1].startswith("22.05")
    code = "import bundler; print(sum(bundler.remote(lambda x: x, time='5m').map(range(12))))"
    assert laptop.script(code).stdout == "66\n"
    job = laptop.json("ship", "work:echo", "--option", "hold", "--detach")["job"]
    with wrapping("squeue", FORGETFUL):
        assert laptop.json("status", job)["state"] == "lost"


def test_a_job_that_leaves_within_its_grace_time_is_requeued(lab, laptop):
    words = "saving.py --nodes 2 --per node -- SIGTERM"
    test_preemption.test_a_preempted_job_saves_and_comes_back(lab, laptop, words, "SIGTERM")


def test_slurmrestd(rest):  # noqa: F811
    assert (
        rest(host="login").json("ship", "work:echo", "--arg", "value=1", "--gpus", 1)["result"] == 1
    )
