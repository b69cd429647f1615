"""Flags that cannot work together are refused before anything is contacted."""

import pytest

PROJECT = {
    "main.py": "def run(): pass",
    "pyproject.toml": """
        [tool.bundle.clusters.site]
        host = '127.0.0.1:1'
        scheduler = 'slurm'
        [tool.bundle.clusters.engine]
        host = '127.0.0.1:1'
        scheduler = 'sge'
    """,
}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("main:run --per gpu", "--per gpu needs --gpus"),
        ("main:run --per node --ray", "--per makes a call on every node"),
        ("main:run --no-ray --object-store 1G", "--object-store is for Ray"),
        ("main:run --workers 2 --nodes 2", "--nodes does not apply"),
        ("main:run --workers 2 --retries 1", "--retries does not apply"),
        ("main:run --ray --cpus 2 --head-cpus 4", "--head-cpus is above --cpus"),
        ("main:run --per task", "--per task needs --tasks"),
        ("main:run --tasks 2", "nothing here would start them"),
        ("main:run --per task --tasks 2 --cpus 3", "give a multiple of 2"),
        ("--per task --tasks 2 -- srun hostname", "would start srun once for each rank"),
        ("main:run --escalate --mem 1G", "no retry to do it in"),
        ("main:run --escalate --retries 1", "nothing to double"),
    ],
)
def test_flags_that_contradict_each_other(user, words, reason):
    assert reason in user.write(PROJECT).refused("ship", "--cluster", "site", *words.split())


def test_a_flag_that_the_scheduler_lacks(user):
    said = user.write(PROJECT).refused("ship", "main:run", "--cluster", "engine", "--mem", "all")
    assert "which has no --mem all" in said


@pytest.mark.parametrize("flag", [("--retries", 1), ("--ray",), ("--cache",)])
def test_a_hold_takes_no_flag_that_is_for_its_jobs(user, flag):
    said = user.write(PROJECT).refused("hold", "--cluster", "site", "--time", "1h", *flag)
    assert f"a hold takes no {flag[0]}" in said


def test_a_job_on_another_cluster_cannot_be_waited_for(user):
    job = user.write(PROJECT).json("run", "main:run")["job"]
    assert "is not queued on site" in user.refused(
        "ship", "main:run", "--cluster", "site", "--after", job
    )
