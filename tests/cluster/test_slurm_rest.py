"""Against the test cluster's real slurmrestd, with each way for files to move."""

import os
import subprocess
import time

import pytest

from tests.backends.conformance import Conformance
from tests.support.tidying import assert_tidies_after_the_command_has_ended
from tests.support.user import eventually

URL = "http://login:6820"


def token_for(lab, user="alice", seconds=1800):
    said = lab.as_root("login", "scontrol", "token", f"username={user}", f"lifespan={seconds}")
    return said.strip().removeprefix("SLURM_JWT=")


@pytest.fixture
def rest(lab, laptop, monkeypatch):
    """Gives the user a profile with this `backend` table. Without a `host`, SSH cannot be used."""
    for name in ("SLURM_URL", "SLURM_USER", "SLURM_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURM_JWT", token_for(lab))
    monkeypatch.setenv("no_proxy", "*")

    def configure(backend="", host="curnagl", **settings):
        if host == "curnagl" and "shared_folder" not in backend:  # The preset has a host.
            backend = ", ".join(filter(None, (backend, "files = 'callback'")))
        table = f"{{ {', '.join(filter(None, (backend, 'max_array_size = 10')))} }}"
        return lab.configure(
            laptop, scheduler="'slurm-rest'", host=f"'{host}'", backend=table, **settings
        )

    monkeypatch.setenv("SLURM_URL", URL)
    return configure


class TestOverSsh(Conformance):
    backend = "slurm-rest"
    time_limit = "1m"

    @pytest.fixture
    def site(self, rest):
        return rest(f"url = '{URL}', user = 'alice'", host="login")


def test_slurm_gets_what_was_asked_and_the_token_is_kept_nowhere(lab, rest, tmp_path, monkeypatch):
    site, token = rest(host="login"), token_for(lab)
    monkeypatch.setenv("SLURM_TOKEN", token)
    flags = "--gpus 1 --cpus 2 --mem 1G --time 90m --name 007 --option exclusive --option nodelist=node2"
    job = site.json(
        "ship", "work:variables", "--arg", 'names=["HOME", "SLURM_JOB_ID"]', *flags.split()
    )
    assert job["result"]["HOME"] == f"{lab.folder}/home/alice"
    shown = lab.as_root("login", "scontrol", "show", "job", job["result"]["SLURM_JOB_ID"]).split()
    wanted = "JobName=007 Partition=gpu TresPerNode=gres/gpu:1 CPUs/Task=2 TimeLimit=01:30:00 OverSubscribe=NO NodeList=node2 Requeue=0 GresEnforceBind=Yes"
    assert set(wanted.split()) <= set(shown)
    assert job["usage"]["mem_mib"] == 1024, shown
    monkeypatch.setenv("SLURM_URL", "http://login:1")  # The job's record keeps the first.
    assert site.json("result", job["job"])["state"] == "succeeded"
    places = [tmp_path, lab.folder / "home/alice/.bundle/runs" / job["job"]]
    assert subprocess.run(["grep", "-rqF", token, *places]).returncode == 1


def test_a_job_scripts_header_reaches_slurm(rest):
    script = "#SBATCH -n 2 -c 1 -G 1 -p gpu --mem-per-cpu=200\necho $SLURM_NTASKS $SLURM_MEM_PER_CPU $SLURM_GPUS_ON_NODE"
    assert (
        rest(host="login").write({"job.sh": script}).bundle("ship", "job.sh").stdout == "2 200 1\n"
    )


def test_files_move_through_a_shared_folder_that_is_mounted_elsewhere(lab, rest, tmp_path):
    # The laptop cannot see the homes, so the folder lies beside them. Like a network file system,
    # it makes what is written here the user's there.
    shared, mount = lab.folder / "shared", tmp_path / "mount"
    shared.mkdir()
    mount.symlink_to(shared)
    subprocess.run(["chown", "4201:4201", shared], check=True)
    site = rest(f"shared_folder = '{shared}', mounted_at = '{mount}'", root=f"'{shared}/bundle'")
    job = site.json("ship", "work:write_files", "--detach", "--option", "hold")["job"]
    subprocess.run(["chown", "-R", "4201:4201", shared], check=True)
    [held] = lab.shell("login", "squeue --noheader --me --states=PENDING --format=%i")
    assert "it is held" in site.bundle("status", job).stdout
    lab.as_root("login", "scontrol", "release", held)
    assert site.json("result", job)["result"] is True
    assert str(mount) not in (shared / f"bundle/runs/{job}/run.json").read_text()
    # With no shell on the cluster, only the job can pull an image.
    image = ("--image", "docker://localhost:1/none", "--detach", "--option", "hold")
    site.bundle("cancel", site.json("ship", "work:echo", *image)["job"])
    site.bundle("pull", job)
    assert [file.read_text() for file in site.folder.rglob("it's a $file.txt")] == [job]
    assert_tidies_after_the_command_has_ended(site)


def test_a_helper_stays_until_what_it_has_started_in_the_background_has_ended(lab, rest):
    done = lab.folder / "home/alice/tidied"
    slow = f"def run(server):\n import time; time.sleep(5); open({str(done)!r}, 'w').close()"
    script = f"""
        from bundler.jobs.site import Site
        request = {{"do": "call_detached", "script": {slow!r}, "function": "run", "arguments": {{}}}}
        Site.named(None).host.exchange([(request, ())])
    """
    rest().script(script)
    eventually(lambda: done.name in os.listdir(done.parent))


def test_with_neither_a_job_connects_back(lab, rest):
    def helpers(states):
        return lab.shell(
            "login", f"squeue --noheader --name=bundle-helper --states={states} --format=%i"
        )

    site, before = rest(), helpers("all")
    site.write({"big.txt": "x" * (3 << 20)})
    job = site.json("ship", "work:read", "--arg", "path=big.txt", "--include", "big.txt")
    assert job["result"] == "x" * (3 << 20)
    assert len(helpers("all")) == len(before) + 1
    eventually(lambda: not helpers("RUNNING,PENDING"), pause=0.5)
    assert "is being imported" in site.bundle("logs", job["job"]).stdout  # Through another.


def test_a_helper_that_is_killed_is_replaced(lab, rest):
    site, gate = rest(), lab.folder / "home/alice/rest-gate"
    with site.start("ship", "work:wait_for", "--arg", f"gate={gate}") as shipping:
        assert any("waiting as" in line for line in shipping.stderr)
        lab.shell("login", f"scancel --name=bundle-helper && touch {gate}")
        assert "through" in shipping.communicate()[0]


def test_a_helper_that_cannot_connect_or_start_is_named(lab, rest):
    said = rest("callback_host = 'node2'").refused("ship", "work:echo", expect=3)
    assert "did not connect back to node2:" in said
    said = rest(python="'/opt/none/python3'").refused("ship", "work:echo", expect=3)
    assert "the nodes need /opt/none/python3" in said
    said = rest("helper = { hold = '' }, helper_wait = '1s'").refused("ship", "work:echo", expect=3)
    assert "did not come: it is held" in said
    assert lab.shell("login", "squeue --noheader --name=bundle-helper --states=PENDING") == []


def test_an_expired_token_and_a_wrong_one_are_named(lab, rest):
    site, token = rest(host="login"), token_for(lab, seconds=1)
    time.sleep(2)
    said = site.refused("ship", "work:echo", expect=3, env={"SLURM_JWT": token})
    assert "the token in SLURM_JWT expired at" in said
    assert token not in said
    said = site.refused(
        "ship", "work:echo", expect=3, env={"SLURM_JWT": token_for(lab)[:-4] + "AAAA"}
    )
    assert "scontrol token" in said


def test_a_rejection_is_quoted(rest):
    said = rest(host="login").refused("ship", "work:echo", "--partition", "nope", expect=3)
    assert "Invalid partition name" in said
