"""A host with no scheduler. Its GPUs are a stand-in for nvidia-smi, after NVIDIA's documented output."""

import json
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundle_runner.queueing.claims import Claim, grant
from bundle_runner.system import hardware
from tests.support.user import eventually

NVIDIA_SMI = """#!/bin/sh
case $1 in
  -L) printf 'GPU %s: NVIDIA L4 (UUID: GPU-%s)\\n' 0 a 1 b 2 c ;;
  --query-gpu=index,*) printf '0, GPU-a, 9000, Disabled\\n1, GPU-b, 1800, Enabled\\n2, GPU-c, 4, Disabled\\n' ;;
  --query-compute-apps=*) cat "$0.busy" 2>/dev/null || true ;;
esac
"""


@pytest.fixture
def server(user, tmp_path, monkeypatch):
    """Four CPUs, and three GPUs of which another tool has filled the first."""
    user.copy("jobs").write({"../bin/nvidia-smi": NVIDIA_SMI})
    (tmp_path / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    settings = f"total_cpus = 4\nslurmray_ledger = '{tmp_path}/ledger.json'"
    yield user.write({"pyproject.toml": f"[tool.bundle.clusters.local]\n{settings}"})
    for job in user.json("jobs")["jobs"]:
        if job["state"] in ("pending", "running"):
            user.bundle("cancel", job["job"])


def start(server, gate, *flags):
    return server.json(
        "run", "work:wait_for", "--arg", f"gate={server.folder.parent / gate}", "--detach", *flags
    )["job"]


def settles(server, job, state, detail=""):
    eventually(
        lambda: (s := server.json("status", job))["state"] == state and detail in s["detail"], 30
    )


def test_small_jobs_share_and_a_large_one_is_not_starved(server):
    first, second = start(server, "a"), start(server, "b")
    settles(server, first, "running")
    settles(server, second, "running")
    large = start(server, "c", "--cpus", 4, "--time", "30s")
    settles(server, large, "pending", "number 1 in the queue")
    late = start(server, "d")
    settles(server, late, "pending", "number 2 in the queue")
    server.write({"../a": "", "../b": ""})
    settles(server, large, "running")
    settles(server, late, "pending", "number 1 in the queue")
    server.write({"../c": "", "../d": ""})
    assert server.json("result", late)["result"] == "through"


def test_only_idle_gpus_are_handed_out(server, tmp_path):
    visible = ["work:variables", "--arg", "names=['CUDA_VISIBLE_DEVICES']"]
    assert server.result(*visible, "--gpus", 2) == {"CUDA_VISIBLE_DEVICES": "1,2"}
    assert server.result(*visible) == {"CUDA_VISIBLE_DEVICES": ""}
    (tmp_path / "bin/nvidia-smi.busy").write_text("GPU-b\n")
    assert server.result(*visible, "--gpus", 1) == {"CUDA_VISIBLE_DEVICES": "2"}


def test_what_can_never_be_granted_or_enforced_is_said(server, tmp_path):
    assert "can never grant --cpus 5" in server.refused("run", "work:echo", "--cpus", 5, expect=3)
    assert not (tmp_path / "home/host/blobs").exists()
    assert "cannot enforce --mem" in server.bundle("run", "work:echo", "--mem", "1G").stderr


def test_a_crash_frees_what_it_held(server):
    holder = start(server, "never", "--cpus", 4)
    eventually(lambda: "waiting as" in server.bundle("logs", holder).stdout)
    waiter = server.json("run", "work:echo", "--detach")["job"]
    settles(server, waiter, "pending", "number 1")
    os.kill(int(server.json("status", holder)["scheduler_id"]), signal.SIGKILL)
    assert server.json("result", waiter)["state"] == "succeeded"
    os.kill(int(server.bundle("logs", holder).stdout.split()[-1]), signal.SIGKILL)  # Its daemon.


def test_after_waits_for_success_and_only_for_that(server):
    good, bad = start(server, "a"), start(server, "never")
    followers = [
        server.json("run", "work:echo", "--after", job, "--detach")["job"] for job in (good, bad)
    ]
    settles(server, followers[0], "pending", f"waits for job {good}")
    server.write({"../a": ""}).bundle("cancel", bad)
    assert server.json("result", followers[0])["state"] == "succeeded"
    assert (
        f"job {bad}, which did not succeed"
        in server.json("result", followers[1], expect=3)["error"]["message"]
    )
    assert "could never start" in server.refused("run", "work:echo", "--after", bad)


def test_slurmrays_ledger_is_honoured_and_written(server, tmp_path):
    ledger = tmp_path / "ledger.json"
    theirs = {
        "pid": os.getpid(),
        "user": "x",
        "cpu": 1,
        "ram": 1,
        "gpu_ids": [1],
        "status": "running",
    }
    gone = {**theirs, "pid": 2**22 + 1, "gpu_ids": [2]}
    ledger.write_text(
        json.dumps({"jobs": [theirs, gone, "nonsense", {"pid": -1, "status": "running"}]})
    )
    job = start(server, "a", "--gpus", 1, "--cpus", 2)
    settles(server, job, "running")
    kept, ours = json.loads(ledger.read_text())["jobs"]
    assert kept == theirs
    assert (
        ours.items()
        >= {
            "gpu_ids": [2],
            "req_gpu": 1,
            "cpu": 2,
            "status": "running",
            "func_name": "work:wait_for",
        }.items()
    )
    server.write({"../a": ""}).bundle("result", job)
    eventually(lambda: ledger.read_text() == json.dumps({"jobs": [theirs]}), 10)


def test_what_others_leave_in_the_shared_places_does_no_harm(server, tmp_path):
    queue = tmp_path / "home/host/queue"
    queue.mkdir(parents=True)
    os.mkfifo(queue / "pipe.json")
    (queue / "before-a-reboot.json").write_text(
        json.dumps(vars(Claim("old", 1, 0, 4, 0, 0, "running")))
    )
    assert server.result("work:echo", "--cpus", 4) is None
    (tmp_path / "ledger.json").unlink()
    (tmp_path / "ledger.json").symlink_to(server.folder / "work.py")
    before = (server.folder / "work.py").read_text()
    assert "ledger.json" in server.json("run", "work:echo", expect=3)["error"]["message"]
    assert (server.folder / "work.py").read_text() == before


@given(
    st.lists(st.tuples(st.integers(1, 8), st.integers(0, 2)), min_size=1, max_size=12), st.randoms()
)
def test_in_any_order_nothing_is_given_twice_and_every_job_runs(requests, random):
    claims = {
        str(i): Claim(str(i), 1, i, cpus, gpus, 0, "waiting")
        for i, (cpus, gpus) in enumerate(requests)
    }
    while claims:
        for job in random.sample(sorted(claims), len(claims)):
            mine, others = claims[job], [claim for claim in claims.values() if claim.job != job]
            if mine.state == "waiting" and (gpus := grant(mine, others, 8, 1, [0, 1])) is not None:
                claims[job] = Claim(job, 1, mine.since, mine.cpus, mine.gpus, 0, "running", gpus)
        running = [claim for claim in claims.values() if claim.state == "running"]
        held = [gpu for claim in running for gpu in claim.gpu_ids]
        assert sum(claim.cpus for claim in running) <= 8
        assert len(held) == len(set(held)) == sum(claim.gpus for claim in running)
        del claims[random.choice(running).job]


def test_a_request_for_gpus_that_are_hidden_fails_and_blocks_nobody(server):
    job = server.json(
        "run", "work:echo", "--gpus", 2, "--setenv", "CUDA_VISIBLE_DEVICES=1", expect=3
    )
    assert "more than it can ever get" in job["error"]["message"]


def test_a_pods_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert hardware.cpu_count() == os.cpu_count()
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{256 << 20}\n")
    assert (hardware.cpu_count(), hardware.memory_mib()) == (1, 256)


def test_a_job_that_waits_for_a_gpu_in_use_says_so(server, tmp_path):
    (tmp_path / "bin/nvidia-smi.busy").write_text("GPU-b\nGPU-c\n")
    job = server.json("run", "work:echo", "--gpus", 1, "--detach")["job"]
    eventually(
        lambda: (
            "outside it are using GPU 0, 1, 2" in server.bundle("status", job, expect=None).stdout
        )
    )


def test_slices_of_a_gpu_are_handed_out_by_their_ids(server, tmp_path):
    slices = "".join(f"  MIG 3g.20gb     Device  {n}: (UUID: MIG-{n}a)\\n" for n in range(2))
    script = NVIDIA_SMI.replace("  -L) ", f"  -L) printf '{slices}'; ")
    (tmp_path / "bin/nvidia-smi").write_text(script)
    visible = ["work:variables", "--arg", "names=['CUDA_VISIBLE_DEVICES']", "--gpus", 1]
    assert server.result(*visible, env={"CUDA_VISIBLE_DEVICES": "MIG-1a"}) == {
        "CUDA_VISIBLE_DEVICES": "MIG-1a"
    }
