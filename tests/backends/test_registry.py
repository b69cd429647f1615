import sys

import pytest

from bundler.backends.registry import detect
from bundler.transport.agent import Agent
from bundler.transport.processes import LocalLink
from tests.backends import table

PLUGIN = """
    from dataclasses import replace
    from bundler.backends.base import Backend
    from bundler.backends.batch.host import HostScheduler
    from bundler.backends.scheduler import Plan, Report, Scheduler
    from bundler.backends.script import job_script
    from bundler.transport.base import Command, Reply

    class Mine(Scheduler):
        capabilities = replace(HostScheduler.capabilities, title="my own", refuses=frozenset({"gpus"}))

        def plan(self, task):
            start = f"set -m; nohup bash {task.script} >>job.log 2>&1 </dev/null & echo $!"
            return Plan(job_script(task), Command(("bash", "-c", start), task.folder))

        def submitted(self, reply: Reply):
            return reply.output.strip()

        def ask_queue(self, tickets):
            return HostScheduler().ask_queue(tickets)

        def cancel(self, ticket):
            return Command(("kill", ticket.id))

        def state_from_log(self, log):
            return Report("out_of_memory", "my log says so") if "too big" in log else None

    class MyBackend(Backend):
        scheduler_type = Mine
"""
MAIN = """
    import os, signal

    def run():
        return 7

    def die():
        print("too big", flush=True)
        os.kill(os.getppid(), signal.SIGKILL)
        os._exit(1)
"""


def test_the_docs_table_is_that_of_the_capabilities():
    assert table.PAGE.read_text() == table.page()


def test_another_package_adds_a_back_end(user, tmp_path):
    user.write(
        {
            "../plugin/mine.py": PLUGIN,
            "../plugin/mine-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: mine\nVersion: 1\n",
            "../plugin/mine-1.dist-info/entry_points.txt": "[bundler.backends]\nmine = mine:MyBackend\n",
            "pyproject.toml": "[tool.bundle.clusters.local]\nscheduler = 'mine'",
            "main.py": MAIN,
        }
    )
    found = {"PYTHONPATH": str(tmp_path / "plugin")}
    assert user.result("main:run", env=found) == 7
    assert "local is my own, which has no --gpus" in user.refused("run", "--gpus", 1, env=found)
    assert "my log says so" in user.refused("run", "main:die", expect=3, env=found)
    assert "install the package that adds it" in user.refused("run")


@pytest.mark.parametrize(
    ("programs", "name"), [((), "host"), (("bsub",), "lsf"), (("bsub", "sbatch"), "slurm")]
)
def test_a_scheduler_is_detected_by_its_program(tmp_path, monkeypatch, programs, name):
    for program in ("bash", *programs):
        (tmp_path / program).symlink_to("/bin/bash")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert detect(Agent("here", LocalLink(), sys.executable, is_local=True)) == name
