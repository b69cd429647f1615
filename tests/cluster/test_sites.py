"""Sites that are hostile in dull ways."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.cluster.conftest import SOFTWARE
from tests.support import WHEELS
from tests.support.gpus import A100, nvidia_smi
from tests.support.pythons import unavailable
from tests.support.user import eventually, follow_guide

VERSION = {"main.py": "import sys\ndef run(): return sys.version[:4]"}


def test_a_cluster_with_no_network_is_sent_each_wheel_once(lab, laptop):
    lab.configure(laptop, find_links="[]", root="'~/offline'")
    first = laptop.write({"main.py": "import attr\ndef run(): return 1"}).bundle("ship", "main:run")
    assert first.stdout == "1\n"
    assert "reaches no package index" in first.stderr
    assert "wheels" not in laptop.bundle("ship").stderr
    lab.configure(laptop, find_links="[]", root="'~/offline'", install="'upload'")
    assert "wheels  1 file" in laptop.bundle("ship", "--require", "idna").stderr


def test_the_python_module_follows_the_bundle(laptop):
    names = ["work:variables", "--arg", "names=['LAB_python']"]
    assert laptop.json("ship", *names, "--python", "3.11")["result"] == {"LAB_python": "3.11.7"}
    assert laptop.json("ship", *names)["result"] == {"LAB_python": "3.12.1"}


def test_a_python_with_no_ensurepip_and_no_uv(lab, laptop):
    home = lab.folder / "home/alice"
    library = home / "bare/lib/python3.11"
    script = f"mkdir -p bare/bin bare/lib links && cp /usr/bin/python3.11 bare/bin && cp -r /usr/lib/python3.11 bare/lib && rm -r {library}/ensurepip"
    lab.shell("login", script)
    (home / "links/dill-0.4.1-py3-none-any.whl").write_bytes(
        next(WHEELS.glob("dill-*")).read_bytes()
    )
    lab.configure(
        laptop,
        python=f"'{home}/bare/bin/python3.11'",
        find_links=f"['{home}/links']",
        root="'~/bare-root'",
    )
    done = laptop.write(VERSION).bundle("ship", "main:run", "--python", "3.11")
    assert done.stdout == "3.11\n"
    assert "has no pip" in done.stderr
    assert "made with pip" in done.stderr


def test_compute_nodes_of_another_kind_make_the_venv_themselves(lab, laptop):
    lab.configure(laptop, partition_platforms="{gpu = 'linux-aarch64'}", root="'~/mixed'")
    said = laptop.write(VERSION).bundle("ship", "main:run", "--gpus", 1).stderr
    assert said.index("Slurm job") < said.index("making the venv")


@pytest.mark.parametrize("megabytes", [1, 30])
def test_a_full_disk_is_named(lab, laptop, megabytes):
    mount = f"mkdir -p /tmp/small{megabytes} && mount -t tmpfs -o size={megabytes}m tmpfs /tmp/small{megabytes}"
    subprocess.run(lab.command("on", "login", "sh", "-c", mount), check=True)
    lab.configure(laptop, root=f"'/tmp/small{megabytes}/root'")
    laptop.write({"main.py": "import numpy\ndef run(): open('x.bin')", "x.bin": bytes(2 << 20)})
    assert "disk or your quota is full" in laptop.refused("ship", "main:run", expect=3)


def test_an_apptainer_image_with_a_bind_under_ray_on_two_nodes(lab, laptop):
    if not (SOFTWARE / "image/IN_THE_IMAGE").exists():
        unavailable("the image is made only where there is micromamba")
    main = """
        import os, socket, ray
        @ray.remote(num_gpus=1)
        class Probe:
            def look(self):
                return socket.gethostname(), os.path.exists("/IN_THE_IMAGE"), os.path.exists("cfg/slurm.conf")
        def run():
            probes = [Probe.remote() for _ in range(2)]
            return sorted(ray.get([probe.look.remote() for probe in probes]))
    """
    flags = [
        "--image",
        SOFTWARE / "image",
        "--module",
        "apptainer",
        "--mount",
        f"cfg={lab.folder}/etc/slurm",
    ]
    job = laptop.write({"main.py": main}).json(
        "ship", "main:run", *flags, "--nodes", 2, "--gpus", 1
    )
    assert job["result"] == [["node1", True, True], ["node2", True, True]]
    lab.becomes_clean()


def test_an_image_is_pulled_once_on_the_login_node(lab, laptop):
    """The registry listens on the login node's loopback, which no compute node can reach."""
    if not (SOFTWARE / "image/IN_THE_IMAGE").exists():
        unavailable("the image is made only where there is micromamba")
    source = Path(__file__).with_name("registry.py").read_text()
    command = lab.command("on", "login", "/usr/bin/python3", "-c", source, SOFTWARE / "image", 5000)
    laptop.write({"main.py": "import os\ndef run(): return os.path.exists('/IN_THE_IMAGE')"})
    flags = ("--image", "docker://localhost:5000/lab:1", "--module", "apptainer")
    flags += ("--setenv", "APPTAINER_NOHTTPS=1")
    with subprocess.Popen(
        command, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as registry:
        assert registry.stdout.readline() == b"ready\n"
        assert laptop.json("ship", "main:run", *flags)["result"] is True
    assert laptop.json("ship", "main:run", *flags)["result"] is True


def test_after_on_slurm_and_a_waiting_jobs_secret_goes_with_it(lab, laptop):
    gate = lab.folder / "home/alice/first"
    first = laptop.json("ship", "work:wait_for", "--arg", f"gate={gate}", "--detach")["job"]
    follow = [
        "ship",
        "work:read",
        "--arg",
        f"path={gate}",
        "--after",
        first,
        "--detach",
        "--secret",
        "KEY",
    ]
    second, third = (laptop.json(*follow, env={"KEY": "x"}) for _ in range(2))
    eventually(lambda: "depends on" in laptop.json("status", second["job"])["detail"])
    laptop.bundle("cancel", third["job"])
    gate.write_text("opened")
    assert laptop.json("result", second["job"])["result"] == "opened"
    assert not list(lab.folder.glob("home/alice/.bundle/runs/*/secrets.json"))


def test_two_users_share_a_server_with_no_scheduler(lab, laptop):
    profile = f"host = 'login'\nssh_config = '{lab.folder}/etc/ssh_config'\nfind_links = ['{lab.wheels}']\npython = '{lab.python}'\ntotal_cpus = 2"
    laptop.write({"pyproject.toml": f"[tool.bundle.clusters.desi]\n{profile}"})
    gate = lab.folder / "desi-gate"
    flags = ["--cluster", "desi", "--cpus", 2, "--detach"]
    first = laptop.json("ship", "work:wait_for", "--arg", f"gate={gate}", *flags)["job"]
    eventually(lambda: laptop.json("status", first)["state"] == "running")
    second = laptop.json("ship", "work:echo", *flags, env={"DESI_USERNAME": "zoe"})["job"]
    eventually(lambda: "number 1" in laptop.json("status", second)["detail"])
    ledger = json.loads("".join(lab.shell("login", "cat /tmp/slurmray_desi_resources.json")))
    assert sorted((job["user"], job["status"]) for job in ledger["jobs"]) == [
        ("alice", "running"),
        ("zoe", "waiting"),
    ]
    gate.touch()
    assert [laptop.json("result", job)["state"] for job in (first, second)] == ["succeeded"] * 2


def test_a_site_is_added_and_examined(lab, laptop, tmp_path):
    config = tmp_path / "config/bundle/config.toml"
    before = config.read_text()
    added = laptop.bundle(
        "cluster", "add", "Alps", "alice@login", "--ssh-config", lab.folder / "etc/ssh_config"
    ).stdout
    assert "gpu: 2 nodes of 4 CPUs, 16G, 2 GPUs (a100:2), for up to 3d" in added
    assert config.read_text().startswith(before)
    profile = laptop.json("cluster", "show", "alps")
    assert (
        profile.items()
        >= {"scheduler": "slurm", "gpu_partition": "gpu", "modules": ["python/3.12.1"]}.items()
    )
    assert "ran on node" in laptop.bundle("cluster", "doctor", "alps").stdout
    assert "already" in laptop.refused("cluster", "add", "alps", "login")


def test_the_guide_to_a_first_job_runs(lab, laptop):
    address = f"alice@login --ssh-config {lab.folder}/etc/ssh_config"
    said = follow_guide(
        laptop.copy("examples/script"), "first-job", **{"me@login.alps.example": address}
    )
    assert all(text in said for text in ("Slurm job", "loss 0.0215", "after 500 epochs"))


def test_a_sites_gpus_are_learnt_from_its_description_and_then_from_a_job(lab, laptop, wrapping):
    config = f"{lab.folder}/etc/ssh_config"
    assert (
        "GPUs: gpu has a100"
        in laptop.bundle("cluster", "add", "alps", "login", "--ssh-config", config).stdout
    )
    with wrapping("nvidia-smi", nvidia_smi(A100, 535)):
        *_, gpus = laptop.json("cluster", "doctor", "curnagl")["checks"]
    assert "gpu has NVIDIA A100-SXM4-40GB (driver 535)" in gpus["message"]


def test_the_doctor_gives_a_fix_beside_each_failure(lab, laptop):
    lab.configure(laptop, gpu_partition="'gpus'", gpu_modules="['cuda/11']")
    checks = laptop.json("cluster", "doctor", "curnagl", expect=1)["checks"]
    assert {check["step"]: check["hint"] for check in checks if not check["ok"]} == {
        "scheduler": "did you mean 'gpu'?",
        "modules": "put one that exists in the profile: cuda/12.6.2",
    }
    assert [check["step"] for check in checks[-2:]] == ["job", "gpus"]
