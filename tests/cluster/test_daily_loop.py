"""Holds, shells, ports, pdb and escalation, on Slurm."""

import pexpect

from tests.support.user import eventually

MAIN = """
    import os, platform
    def where():
        return [platform.node(), os.environ["SLURM_JOB_ID"], os.environ["CUDA_VISIBLE_DEVICES"]]
    def stop():
        secret = 6 * 7
        breakpoint()
        return secret
    def hungry():
        import time
        kept = os.urandom(250 << 20)
        time.sleep(3)
"""


def test_jobs_start_in_a_hold_while_the_cluster_is_full(lab, laptop):
    flags = ("--nodes", 2, "--cpus", 4, "--gpus", 1, "--time", "20m")
    hold = laptop.write({"main.py": MAIN}).json("hold", *flags)
    on = ("--on", hold["job"])
    assert 0 < hold["seconds_left"] <= 1200
    alone = laptop.json("ship", "main:where", *on, "--nodes", 1)["result"]
    assert alone == ["node1", hold["scheduler_id"], "0"]
    spread = laptop.bundle("ship", *on, "--per", "node", "--", "hostname").stdout
    assert {"node1", "node2"} <= set(spread.split())
    terminal = laptop.at_terminal("ship", "main:stop", *on, "--nodes", 1)
    terminal.expect_exact("(Pdb) ")
    terminal.sendline("secret += 1")
    terminal.sendline("c")
    terminal.expect_exact("43")
    gate = ("work:wait_for", "--arg", "gate=never", "--nodes", 1, "--detach")
    held_job = laptop.json("ship", *gate, *on)["job"]
    eventually(lambda: laptop.json("status", held_job)["state"] == "running")
    lab.shell("login", f"scancel {hold['scheduler_id']}")
    assert laptop.json("result", held_job, expect=3)["state"] == "cancelled"
    lab.becomes_clean()


def test_a_shell_and_a_port_on_a_jobs_node(lab, laptop):
    server = ("python", "-m", "http.server", "--bind", "127.0.0.1", "6006")
    job = laptop.bundle("ship", "--gpus", 1, "--detach", "--", *server).stdout.strip()
    shell = laptop.at_terminal("shell", "--on", job)
    shell.expect_exact(f"({job})")
    shell.sendline("echo $(hostname) gpu=$CUDA_VISIBLE_DEVICES > seen.txt; exit")
    shell.expect(pexpect.EOF)
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:6006/seen.txt').read())"
    with laptop.start("forward", job, 6006) as tunnel:
        try:
            assert tunnel.stdout.readline() == "http://127.0.0.1:6006\n"
            page = eventually(
                lambda: laptop.execute([*laptop.prefix, "python3", "-c", fetch], None).stdout
            )
        finally:
            laptop.bundle("cancel", job)
    assert page.startswith("b'node")
    assert "gpu=0" in page
    lab.becomes_clean()


def test_memory_is_doubled_after_slurm_has_killed_the_job(laptop):
    flags = ("--mem", "200M", "--option", "acctg-freq=task=1", "--retries", 2, "--escalate")
    job = laptop.write({"main.py": MAIN}).json("ship", "main:hungry", *flags)
    assert (job["state"], job["resources"]["mem"]) == ("succeeded", "400M")
