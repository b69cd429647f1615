"""LSF's stand-in, whose jobs really run on the test cluster's nodes."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.backends.conformance import SLEEPER, Conformance
from tests.support import CHECKOUT
from tests.support.user import eventually


@pytest.fixture(scope="module")
def lsf(lab):
    """The folder in which the stand-in keeps its jobs."""
    programs, state = lab.folder / "lsf", lab.folder / "home/alice/lsf"
    shutil.copytree(CHECKOUT / "tests/backends/lsf_stand_in", programs)
    for name in ("bsub", "bjobs", "bhist", "bkill", "blaunch", "bparams", "res"):
        (programs / name).symlink_to("lsf.py")
    lab.shell("login", f"mkdir {state}")
    profile = lab.folder / "etc/profile.d/lsf.sh"
    profile.write_text(f"export PATH=$PATH:{programs} LSF_STAND_IN={state} BSUB_QUIET=1\n")
    with ExitStack() as daemons:  # Each ends with its input.
        for node in ("node1", "node2"):
            command = lab.command("on", node, "runuser", "-l", "alice", "-c", "exec res")
            daemons.enter_context(subprocess.Popen(command, cwd="/", stdin=subprocess.PIPE))
        eventually(lambda: (state / "node1").exists() and (state / "node2").exists())
        yield state
        # A job's state is written once more after its result has been fetched.
        jobs = [*state.glob("*.job")]
        eventually(lambda: all(json.loads(job.read_text())["stat"] != "RUN" for job in jobs))
    profile.unlink()
    for folder in (programs, state):
        shutil.rmtree(folder)


@pytest.fixture
def site(lab, lsf, laptop):
    return lab.configure(laptop, scheduler="'lsf'", cpu_partition="''", gpu_options="{}")


def latest(lsf):
    return json.loads(max(lsf.glob("*.job")).read_text())


class TestLsf(Conformance):
    backend = "lsf"
    time_limit = "1m"  # Which the stand-in counts faster.


def test_a_bsub_script_keeps_its_header(site):
    script = """
        #BSUB -J "fit[4,7]" -n 2 -W 5 -R "span[hosts=1]" -o out.%I
        cd $LS_SUBCWD
        echo $LSB_JOBNAME $LSB_JOBINDEX
    """
    site.write({"job.lsf": script}).bundle("ship", "job.lsf", "--pull")
    assert [(site.folder / f"out.{n}").read_text() for n in (4, 7)] == ["fit 4\n", "fit 7\n"]


def test_a_memory_kill_is_no_cancellation_even_once_bjobs_has_forgotten(lab, lsf, site):
    lab.configure(site, scheduler="'lsf'", cpu_partition="''", teardown="['echo torn down']")
    job = site.write({"main.py": SLEEPER}).json("ship", "main:run", "--detach")["job"]
    eventually(lambda: "asleep" in site.bundle("logs", job).stdout, pause=0.5)
    (lsf / f"{latest(lsf)['id']}.kill").write_text("MEMLIMIT")
    eventually(lambda: latest(lsf)["stat"] == "EXIT")
    (lsf / f"{latest(lsf)['id']}.forgotten").touch()
    assert "TERM_MEMLIMIT" in site.refused("result", job, expect=3)
    assert site.json("status", job, expect=None)["state"] == "out_of_memory"
    assert "torn down" in site.bundle("logs", job).stdout


def test_each_host_has_its_rank_and_gpus_again_after_a_requeue(site):
    source = """
        import os, socket, bundler
        def run():
            if not bundler.context().attempt:
                bundler.context().requeue()
            return socket.gethostname(), os.environ["RANK"], os.environ["CUDA_VISIBLE_DEVICES"]
    """
    flags = ["--nodes", "2", "--cpus", "2", "--gpus", "1", "--per", "node", "--retries", "1"]
    job = site.write({"main.py": source}).json("ship", "main:run", *flags)
    assert job["result"] == [["node1", "0", "0"], ["node2", "1", "0"]]


def test_a_map_is_split_to_fit_the_sites_arrays(lsf, site):
    before = set(lsf.glob("*.job"))
    script = """
        import bundler
        print([job.result() for job in bundler.remote(lambda x: -x).map(range(4), calls_per_job=1).jobs])
    """
    assert site.script(script).stdout == "[0, -1, -2, -3]\n"
    added = sorted(set(lsf.glob("*.job")) - before)
    assert [file.name.split(".")[1] for file in added] == ["1", "2", "3", "0"]


def test_a_rejection_is_quoted(site):
    said = site.refused("ship", "work:echo", "--partition", "nope", expect=3)
    assert "nope: No such queue" in said
    assert "bqueues" in said


def test_an_option_reaches_an_lsf_that_was_detected(lab, lsf, laptop):
    """Slurm's commands are hidden, or it would be detected first."""
    profile = lab.folder / "home/alice/.bash_profile"
    profile.write_text(f"PATH={lab.folder}/no-slurm:${{PATH##*:}}\n")
    (lab.folder / "no-slurm").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "sbatch":
            (lab.folder / "no-slurm" / program.name).symlink_to(program)
    config = f"ssh_config = '{lab.folder}/etc/ssh_config'\nfind_links = ['{lab.wheels}']"
    laptop.write(
        {"pyproject.toml": f"[tool.bundle.clusters.login]\n{config}\nmodules = ['python/3.12.1']"}
    )
    try:
        laptop.json(
            "ship", "work:echo", "--cluster", "login", "--option", "R=select[ssd]", "--detach"
        )
    finally:
        profile.unlink()
    assert "select[ssd]" in "".join(file.read_text() for file in lsf.glob("*.job"))
