"""Accounts, limits and a site's own rules, on the real Slurm with slurmdbd."""

import re
from pathlib import Path

import pytest

from tests.cluster.conftest import FORGETFUL
from tests.support.user import eventually

TYPED_ONLY = """
    if job.gres and job.gres:find("gpu") and not job.gres:find("a100") then return "name a GPU type" end
    if job.min_mem_per_node and job.min_mem_per_node < 1e15 then return "use --mem-per-cpu" end
"""


@pytest.mark.parametrize(
    ("qos", "expected"),
    [("few", "asks for --time 15m"), ("short", "share its time limit of 10m")],
)
def test_a_map_packs_itself_into_the_room_that_slurm_gives(laptop, qos, expected):
    done = laptop.script(f"""
        import bundler
        square = bundler.remote(lambda x: x * x, qos="{qos}", time="5m")
        print(square.map(range(8)).result())
    """)
    assert done.stdout == f"{[n * n for n in range(8)]}\n"
    assert "to keep to 3 jobs, each makes 3 calls in turn" in done.stderr
    assert expected in done.stderr


def test_a_map_tries_again_when_slurm_disagrees(laptop, wrapping):
    with wrapping("sbatch", '[ "$1" = --test-only ] || exec /usr/bin/sbatch "$@"'):
        done = laptop.script("""
            import bundler
            print(sum(bundler.remote(lambda x: x, qos="few").map(range(8))))
        """)
    assert (done.stdout, "to keep to 2 jobs" in done.stderr) == ("28\n", True)


def test_a_map_and_an_executor_wait_for_room(lab, laptop):
    held = [lab.shell("login", "sbatch --parsable -H -q few --wrap true")[0] for _ in range(3)]
    done = laptop.script(f"""
        import bundler, threading, warnings
        waits = threading.Semaphore(0)
        warnings.showwarning = lambda text, *_: "waits for some" in str(text) and waits.release()
        warnings.simplefilter("always")
        def make_room():
            waits.acquire(), waits.acquire()
            import subprocess
            subprocess.run(["ssh", "-F", "{lab.folder}/etc/ssh_config", "login", "scancel", "{held[0]}"], capture_output=True)
        threading.Thread(target=make_room).start()
        with bundler.Executor(qos="few", max_workers=2, idle_timeout=1) as pool:
            future = pool.submit(abs, -4)
            print(list(bundler.remote(lambda x: -x, qos="few").map([1, 2])), future.result())
    """)
    assert done.stdout == "[-1, -2] 4\n"


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--account closed", "the limit is 0"),
        ("--account nobodys", "one of your accounts"),
        ("--qos gold", "one of yours with --qos"),
        ("--qos strict --time 20m", "shorter --time"),
        ("--gpus v100:1", "a100:2"),
    ],
)
def test_each_rejection_has_the_hint_for_its_cause(laptop, flags, hint):
    assert hint in laptop.refused("ship", "work:echo", *flags.split(), expect=3)
    assert laptop.json("jobs")["jobs"] == []


def test_a_job_that_can_never_start_raises_in_every_front_end(laptop):
    flags = ("--qos", "short", "--time", "20m")
    assert "will never start" in laptop.refused("ship", "work:echo", *flags, expect=3)
    assert laptop.json("cancel", laptop.json("status")["job"])["state"] == "cancelled"
    done = laptop.script("""
        import asyncio, bundler
        long = {"qos": "short", "time": "20m"}
        same = bundler.remote(lambda x: x)
        job = same.options(**long).submit(1)

        async def awaited():
            return await job

        def on_an_executor():
            job.cancel()
            with bundler.Executor(**long) as pool:
                pool.submit(abs, 1).result()

        waits = [job.result, same.submit(job).result, lambda: asyncio.run(awaited())]
        for wait in (*waits, lambda: list(same.options(**long).map([1, 2])), on_an_executor):
            try:
                wait()
            except bundler.JobError as error:
                print("will never start" in str(error))
    """)
    assert done.stdout == "True\n" * 5


def test_stalled_accounting_holds_up_no_timeout_and_loses_no_job(lab, laptop, wrapping):
    cancelled, waiting = (
        laptop.json("ship", "work:echo", "--option", "hold", "--detach")["job"] for _ in range(2)
    )
    (lab.folder / "home/alice/.bundle/runs" / cancelled / "CANCELLED").touch()
    with lab.stalled_accounting(), wrapping("squeue", FORGETFUL):
        done = laptop.script(f"""
            import bundler
            try:
                bundler.Job.attach("{waiting}").result(timeout=2)
            except TimeoutError as error:
                print(error, end=" ")
            try:
                bundler.Job.attach("{cancelled}").result()
            except bundler.JobError as error:
                print(error.state)
        """)
    assert done.stdout == f"job {waiting} is still unknown cancelled\n"


def test_cancel_spares_another_job_that_has_our_id(lab, laptop, tmp_path):
    job = laptop.json("ship", "work:echo", "--option", "hold", "--detach")["job"]
    [other] = lab.shell("login", "sbatch --parsable -H --wrap true")
    file = tmp_path / f"home/state/jobs/{job}.json"
    file.write_text(re.sub(r'"ticket":"\d+"', f'"ticket":"{other}"', file.read_text()))
    laptop.bundle("cancel", job, expect=None)
    assert lab.shell("login", f"squeue -h -j {other} -o %T") == ["PENDING"]


@pytest.mark.parametrize(
    ("flags", "granted"),
    [
        ("--gpus a100:2 --option gres=lscratch:10", {"cpus": 1, "mem_mib": 6144}),
        ("--cpus 1 --option exclusive --mem all", {"cpus": 4}),
    ],
)
def test_the_job_goes_by_what_was_really_granted(laptop, flags, granted):
    job = laptop.json(
        "ship", "work:variables", "--arg", 'names=["OMP_NUM_THREADS"]', *flags.split()
    )
    assert granted.items() <= job["usage"].items()
    assert job["result"] == {"OMP_NUM_THREADS": str(granted["cpus"])}


def test_ray_starts_where_slurm_hands_out_amd_gpus(laptop):
    names = 'names=["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]'
    job = laptop.json("ship", "work:variables", "--arg", names, "--gpus", 2, "--ray")
    assert list(job["result"].values()) == ["0,1", "0,1"]


def test_cluster_add_finds_how_the_site_wants_gpus_and_memory(lab, laptop):
    with lab.site_rule(TYPED_ONLY):
        assert "name a GPU type" in laptop.refused("ship", "work:echo", "--gpus", 1, expect=3)
        config = f"{lab.folder}/etc/ssh_config"
        added = laptop.json("cluster", "add", "strict", "login", "--ssh-config", config)
        flags = ("--cluster", "strict", "--gpus", 1, "--mem", "1G", "--dry-run")
        script = laptop.bundle("ship", "work:echo", *flags).stdout
    assert (added["gpu_type"], added["mem_request"]) == ("a100", "cpu"), Path(
        added["file"]
    ).read_text()
    assert {"--gres=gpu:a100:1", "--mem-per-cpu=1024M"} <= set(script.split())


def test_another_cluster_is_asked_about_its_own_partitions_and_jobs(lab, laptop):
    flags = ("--option", "clusters=annex", "--detach")
    assert "give --partition one of far" in laptop.refused(
        "ship", "work:echo", "--partition", "gpu", *flags, expect=3
    )
    job = laptop.json("ship", "work:echo", "--partition", "far", *flags)["job"]
    assert laptop.json("status", job)["state"] == "pending"
    assert laptop.json("cancel", job)["state"] == "cancelled"
    eventually(lambda: lab.shell("login", "squeue -h -M annex") in ([], ["CLUSTER: annex"]))
