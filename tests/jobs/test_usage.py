"""What a job says of how it used what it was given, and where its processes are."""

import os
import resource
import subprocess
from types import SimpleNamespace

import pytest

from bundle_runner.formats.rundir import GpuUsage, Started, Usage
from bundler.cli.job_views import advice
from bundler.config.resources import Resources
from bundler.jobs.job_records import Work
from bundler.jobs.status import Status
from tests.support.gpus import give_gpu
from tests.support.user import eventually

HANG = """
    import ctypes, multiprocessing, pathlib, threading

    def wait_in_python():
        threading.Event().wait()

    def wait_in_compiled_code():
        pathlib.Path("ready").touch()
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(lock)

    if __name__ == "__main__":
        multiprocessing.get_context("fork").Process(target=wait_in_compiled_code).start()
        wait_in_python()
"""


def test_a_running_job_shows_its_gpu_and_where_each_process_is(user, monkeypatch):
    give_gpu(user, monkeypatch)
    job = user.write({"hang.py": HANG}).json("run", "hang.py", "--gpus", 1, "--detach")
    try:
        eventually(lambda: os.path.exists(f"{job['folder']}/calls/0/work/ready"))
        eventually(lambda: "% busy" in user.bundle("status").stdout)
        shown = user.bundle("status", "--stack").stdout
        assert "GPU 0 (NVIDIA A100-SXM4-40GB): 87% busy on average (87% now), 2G of 40G" in shown
        assert shown.count(": python hang.py") == 2
        assert '"hang.py", line 4 in wait_in_python' in shown
        assert '"hang.py", line 10 in wait_in_compiled_code' in shown
        [node] = user.json("status", "--stack")["stacks"]
        assert len(node["processes"]) == 2
    finally:
        user.bundle("cancel", job["job"])
    assert "87% busy on average, 2G of 40G at most" in user.bundle("status").stdout
    assert "--stack is for a running job" in user.refused("status", "--stack")


def _gpu(percent):
    return GpuUsage(0, "A100", percent, 0, 0, 0, 40960)


@pytest.mark.parametrize(
    ("nodes", "asked", "said"),
    [
        (
            [Usage(3000, 1, 1, 65536, limit_seconds=86400)],
            {},
            "--mem 4G --time 20m would have done",
        ),
        ([Usage(3000, 1, 1, 6000, limit_seconds=1800)], {}, ""),
        ([Usage(100, 1, 1, 65536), Usage(9000, 1, 1, 65536)], {"nodes": 2}, "--mem 12G would"),
        ([Usage(100, 1, 1, 65536)], {"nodes": 2}, ""),  # One node has not reported.
        ([Usage(100, 1, 1, 65536)], {"on": "hold"}, ""),
        ([Usage(100, 1, gpus=(_gpu(0),))], {}, "its GPU sat idle"),
        ([Usage(100, 1, gpus=(_gpu(90), _gpu(0)))], {}, "1 of its 2 GPUs sat idle"),
        ([Usage(100, 1, gpus=(_gpu(5), _gpu(None)))], {}, ""),
    ],
)
def test_one_line_says_what_to_ask_for_next_time(nodes, asked, said):
    record = SimpleNamespace(
        work=Work(), resources=Resources(**asked), address=SimpleNamespace(name="x")
    )
    tracker = SimpleNamespace(traces_of=lambda task: SimpleNamespace(started=Started("node")))
    job = SimpleNamespace(record=record, tracker=tracker)
    line = advice(job, Status("succeeded", seconds={"call": 600}), nodes)
    assert line.startswith(said) if said else not line
    assert not advice(job, Status("failed", seconds={"call": 600}), nodes)


def test_a_job_may_open_as_many_files_as_the_hard_limit_allows(user):
    user.write({"main.py": "import os\ndef run(): return len([os.dup(2) for _ in range(1500)])"})
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    done = subprocess.run(
        user.argv("run", "main:run"),
        cwd=user.folder,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
    )
    assert done.stdout == b"1500\n"
