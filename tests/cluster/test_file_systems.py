"""Run directories behind a model of NFS's caches, and with a quota."""

import json
import os
import shutil

import pytest

from tests.support.user import eventually

GATED = """
    import os, time

    def run(gate, size):
        print("at the gate", flush=True)
        while not os.path.exists(gate):
            time.sleep(0.1)
        return "x" * size
"""


def test_no_state_rests_on_a_cached_absence(lab, laptop):
    with lab.stale_caches(600):
        done = laptop.script("""
            import bundler, time
            slow = bundler.remote(lambda x: time.sleep(x) or x + 1, options={"nodelist": "node1"})
            other = slow.options(options={"nodelist": "node2"})
            calls = slow.map([0, 3])
            with bundler.Executor() as pool:
                print(other.submit(other.submit(calls.jobs[0])).result(), list(calls), pool.submit(abs, -1).result())
        """)
    assert done.stdout == "3 [1, 4] 1\n"
    assert {job["state"] for job in laptop.json("jobs")["jobs"]} == {"succeeded"}


def test_an_outcome_that_another_program_has_looked_for_is_waited_for(lab, laptop):
    gate = lab.folder / "home/alice/gate-hidden"
    job = laptop.json("ship", "work:wait_for", "--arg", f"gate={gate}", "--detach")
    eventually(lambda: "waiting as" in laptop.bundle("logs").stdout)
    with lab.stale_caches(12):
        lab.shell("login", f"! test -e {job['folder']}/calls/0/outcome.json")
    gate.touch()
    eventually(lambda: not lab.shell("login", "squeue -h"))
    assert laptop.json("status")["state"] in ("unknown", "succeeded")
    assert laptop.json("result")["state"] == "succeeded"


def ship_waiting_job(lab, laptop):
    """Returns a job that writes two files, its task's folder, and the file that lets it start."""
    gate = lab.folder / f"home/alice/gate-{os.urandom(4).hex()}"
    first = laptop.json("ship", "work:wait_for", "--arg", f"gate={gate}", "--detach")["job"]
    source = "def run(): return sum(open(n, 'w').write('late') for n in ('out.txt', 'other.csv'))"
    job = laptop.write({"late.py": source}).json("ship", "late:run", "--after", first, "--detach")
    return job["job"], f"{job['folder']}/calls/0", gate


@pytest.mark.parametrize("looked_for", [None, "work", "work/out.txt"])
def test_a_pull_misses_no_file_that_was_looked_for_too_early(lab, laptop, looked_for):
    job, task, gate = ship_waiting_job(lab, laptop)
    if looked_for == "work/out.txt":
        lab.shell("login", f"mkdir {task}/work")
    with lab.stale_caches(12 if looked_for else 600):
        laptop.bundle("pull")
        if looked_for:  # Another program looks for it.
            lab.shell("login", f"! test -e {task}/{looked_for}")
    gate.touch()
    laptop.bundle("result", job, "--json")
    laptop.bundle("pull")
    assert (laptop.folder / "out.txt").read_text() == "late"


def test_a_hidden_file_delays_neither_the_result_nor_the_status(lab, laptop):
    job, task, gate = ship_waiting_job(lab, laptop)
    lab.shell("login", f"mkdir {task}/work")
    with lab.stale_caches(600):
        lab.shell("login", f"! test -e {task}/work/out.txt")
    gate.touch()
    done = laptop.bundle("result", job)
    assert (done.stdout, "work/out.txt, which the host lists" in done.stderr) == ("8\n", True)
    assert "at least 1 file" in done.stderr
    status = laptop.json("status")
    assert [each["path"] for each in status["outputs"]] == ["other.csv"]
    assert status["output_count"] is None


def test_the_wait_for_a_missing_outcome_does_not_begin_again_with_each_command(
    lab, laptop, tmp_path
):
    job = laptop.json("ship", "work:echo", "--detach")
    eventually(lambda: not lab.shell("login", "squeue -h"))
    lab.shell("login", f"rm {job['folder']}/calls/0/outcome.json")
    assert laptop.json("status")["state"] == "unknown"
    file = tmp_path / f"home/state/jobs/{job['job']}.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"doubted": {"0": record["doubted"]["0"] - 100}}))
    assert laptop.json("retry")["state"] == "succeeded"


@pytest.mark.parametrize("size", [100, 3_000_000])
def test_a_result_outlasts_a_quota_that_fills_as_the_job_ends(lab, laptop, size):
    gate = lab.folder / f"home/alice/gate-{size}"
    laptop.write({"gated.py": GATED}).script(f"""
        import bundler, gated
        run = bundler.remote(gated.run)
        print(run.submit("{gate}", {size}).id, run.map(["{gate}"] * 2, [{size}] * 2).id, file=open("ids", "w"))
    """)
    ids = (laptop.folder / "ids").read_text().split()
    eventually(
        lambda: "".join(laptop.bundle("logs", each).stdout for each in ids).count("gate") == 3
    )
    with lab.quota_left(0):
        gate.touch()
        done = laptop.script(f"""
            import bundler
            one, many = (bundler.Job.attach(each).result() for each in {ids})
            print(*map(len, (one, *many)))
        """)
        laptop.bundle("gc", "--runs", "--older-than", 0, "--dry-run")
    assert done.stdout.split() == [str(size)] * 3


def test_a_quota_that_is_full_before_the_job_starts_is_named(lab, laptop):
    laptop.bundle("ship", "work:echo", "--option", "begin=2099-01-01", "--detach")
    with lab.quota_left(0):
        assert "quota is full" in laptop.refused("ship", "work:echo", expect=3)
        lab.shell("login", "scontrol update job $(squeue -h -o %i) starttime=now")
        assert "quota is full" in laptop.json("result", expect=3)["error"]["hint"]
    assert laptop.json("retry", "--option", "begin=now")["state"] == "succeeded"


def test_a_run_directory_that_is_deleted_under_its_job_is_named(lab, laptop):
    gate = lab.folder / "home/alice/gate-deleted"
    job = laptop.json("ship", "work:wait_for", "--arg", f"gate={gate}", "--detach")
    eventually(lambda: "waiting as" in laptop.bundle("logs").stdout)
    shutil.rmtree(job["folder"])
    eventually(lambda: "has been deleted" in laptop.json("status")["detail"])
    gate.touch()
    assert "has been deleted" in laptop.json("result", expect=3)["error"]["message"]
    lab.becomes_clean()


def test_a_full_disk_on_the_laptop_keeps_no_result_from_it(lab, laptop, tmp_path):
    laptop.write({"gated.py": GATED})
    small = tmp_path / "small"
    small.mkdir()
    lab.as_root("laptop", "mount", "-t", "tmpfs", "-o", "size=4m", "small", small)
    home = {"BUNDLE_HOME": str(small)}
    try:
        flags = ("--arg", "gate=/", "--arg", "size=5000000", "--detach")
        job = laptop.json("ship", "gated:run", *flags, env=home)["job"]
        lab.as_root("laptop", "sh", "-c", f"cat /dev/zero >{small}/rest; true")
        code = f"import bundler; print(len(bundler.Job.attach('{job}').result()))"
        assert laptop.script(code, env=home).stdout == "5000000\n"
        assert "disk is full" in laptop.bundle("status", env=home).stderr
        assert laptop.json("jobs", env=home)["jobs"][0]["state"] == "succeeded"
        assert "this machine's disk is full" in laptop.refused("ship", "work:echo", env=home)
    finally:
        lab.as_root("laptop", "umount", small)


def test_data_outlasts_a_full_quota(lab, laptop):
    """Here `root` lies behind the caches and the quota too."""
    lab.configure(laptop, root="'~/.bundle/runs/root'", runs_root="'~/.bundle/runs'")
    laptop.write({"data/big": bytes(range(256)) * 160_000}).bundle("ship", "work:echo")
    with lab.quota_left(36_000):
        assert "quota is full" in laptop.refused("ship", "work:echo", "--data", "data", expect=3)
    assert (
        "of which 7.4 MB had to be sent"
        in laptop.bundle("ship", "work:echo", "--data", "data").stderr
    )


def test_data_is_read_only_and_can_still_be_cleaned(lab, laptop):
    lab.configure(laptop, root="'~/with-data'")
    code = "import os\ndef run(): return open('data/a').read(), [os.access(p, os.W_OK) for p in ('data', 'data/a')]"
    laptop.write({"main.py": code, "data/a": "text"})
    assert laptop.json("ship", "main:run", "--data", "data")["result"] == ["text", [False, False]]
    laptop.bundle("gc", "--older-than", 0)
    assert lab.shell("login", "ls with-data/data") == []
