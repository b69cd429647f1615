"""The start of a GPU job. No GPU is at hand, so a small `torch` asks the stand-in for one."""

import os
from pathlib import Path

import pytest

from tests.support.gpus import A100, V100, give_gpu
from tests.support.packages import make_wheel, site_packages

pytestmark = pytest.mark.own_root

TORCH = """
import subprocess
from importlib.metadata import version

BUILD = version("torch").partition("+")[2] or "cu130"

def ones(size, device):
    driver = subprocess.getoutput("nvidia-smi --query-gpu=name,driver_version").split(", ")[1]
    if BUILD == "cpu" or (BUILD == "cu130" and driver < "580"):
        raise RuntimeError("The NVIDIA driver on your system is too old")
    return Tensor()

class Tensor:
    add = sum = item = lambda self, *others: self
"""
MAIN = "import torch\ndef run(): return torch.BUILD"


@pytest.fixture
def torch(user, install, index, tmp_path):
    """Installs PyPI's build, and then offers one more to the job."""

    def prepare(installed="2.13.0"):
        wheel = make_wheel(index, "torch", installed, {"torch.py": TORCH})
        install("torch")
        user.write({"main.py": MAIN})
        return wheel

    return prepare


def offer_cu126(index):
    make_wheel(index, "torch", "2.13.0+cu126", {"torch.py": TORCH})


def test_a_build_that_cannot_use_the_card_fails_at_once_and_names_one_that_can(
    user, torch, index, monkeypatch
):
    torch()
    give_gpu(user, monkeypatch, A100, 535)
    said = user.bundle("run", "main:run", "--gpus", 1, "--gpu-build", "same", expect=3).stderr
    assert "cannot use the NVIDIA A100-SXM4-40GB (driver 535)" in said
    assert all(text in said for text in ("cu130 needs driver 580", "too old", "--gpu-build cu126"))
    assert user.result("main:run", "--gpus", 1, "--gpu-build", "same", "--no-preflight") == "cu130"
    offer_cu126(index)
    assert user.result("main:run", "--gpus", 1, "--gpu-build", "cu126") == "cu126"


def test_every_gpu_job_renews_what_is_known_of_the_site(user, torch, index, monkeypatch):
    torch()
    give_gpu(user, monkeypatch, A100, 580)
    done = user.bundle("run", "main:run", "--gpus", 1)
    assert (done.stdout, "torch 2.13.0 for cu130, to fit NVIDIA A100" in done.stderr) == (
        "cu130\n",
        True,
    )
    give_gpu(user, monkeypatch, A100, 550)
    user.bundle("run", "main:run", "--gpus", 1, expect=3)
    offer_cu126(index)
    assert (
        "for cu126"
        in user.bundle("ship", "main:run", "--cluster", "local", "--gpus", 1, "--dry-run").stderr
    )
    assert user.result("main:run", "--gpus", 1) == "cu126"


def test_a_built_bundle_that_cannot_use_the_card_is_refused_before_the_queue(
    user, torch, index, monkeypatch
):
    torch("2.13.0+cpu")
    give_gpu(user, monkeypatch, V100, 580)
    user.bundle("cluster", "doctor", "local")
    user.build(output="b.tar.gz")
    said = user.refused("run", "b.tar.gz", "--gpus", 1)
    assert all(
        text in said for text in ("a build for CPUs", "--gpu-build cu126", "--gpu-build same")
    )
    user.write({"pyproject.toml": "[tool.bundle]\ngpu_build = 'cu126'"})
    assert "a build for CPUs" in user.refused("run", "b.tar.gz", "--gpus", 1)
    assert user.result("b.tar.gz", "--gpus", 1, "--gpu-build", "same") == "cpu"
    offer_cu126(index)
    user.bundle("build", "main:run", "--gpu-build", "cu126", "-o", "b.tar.gz")
    assert user.result("b.tar.gz", "--gpus", 1) == "cu126"


def test_a_profile_may_name_the_build_for_its_gpu_jobs(user, torch, index, monkeypatch):
    torch()
    give_gpu(user, monkeypatch, A100, 580)
    user.write({"pyproject.toml": "[tool.bundle.clusters.local]\ngpu_build = 'cu126'"})
    assert user.result("main:run") == "cu130"
    offer_cu126(index)
    assert user.result("main:run", "--gpus", 1) == "cu126"


def test_the_sites_cuda_never_comes_before_the_venvs(user, install, index):
    make_wheel(
        index, "cudnn", files={"nvidia/cudnn/__init__.py": "", "nvidia/cudnn/lib/libcudnn.so.9": ""}
    )
    install("cudnn")
    show = "import os, nvidia.cudnn; print(os.environ['LD_LIBRARY_PATH'])"
    setup = "[tool.bundle.clusters.local]\nsetup = ['export LD_LIBRARY_PATH=/site/cudnn']"
    script = "#!/bin/bash\nexport LD_LIBRARY_PATH=/module/cudnn:$LD_LIBRARY_PATH\npython show.py\n"
    user.write({"show.py": show, "job.sh": script, "pyproject.toml": setup})
    for entry, sites in (("show.py", "/site/cudnn"), ("job.sh", "/module/cudnn")):
        first, second, *_ = user.bundle("run", entry).stdout.strip().split(":")
        assert (first.endswith("site-packages/nvidia/cudnn/lib"), second) == (True, sites)


def test_an_executors_call_with_a_gpu_of_its_own_gets_a_build_for_it(
    user, torch, index, monkeypatch
):
    torch("2.13.0+cpu")
    offer_cu126(index)
    give_gpu(user, monkeypatch, V100, 580)
    script = """
        import bundler
        def run():
            import torch
            return torch.BUILD
        with bundler.Executor("local") as pool:
            print([each.submit(run).result() for each in (pool, pool.options(gpus=1), pool)])
    """
    env = {"PYTHONPATH": str(site_packages(Path(os.environ["VIRTUAL_ENV"])))}
    assert user.script(script, env=env).stdout == "['cpu', 'cu126', 'cpu']\n"


def test_a_check_that_fails_with_no_output_fails_the_job(user, install, index, monkeypatch):
    make_wheel(index, "torch", "2.13.0", {"torch.py": "def ones(*a, **k): raise SystemExit(1)"})
    install("torch")
    give_gpu(user, monkeypatch, A100, 580)
    user.write({"main.py": "import torch\ndef run(): pass"})
    assert "cannot use the NVIDIA" in user.bundle("run", "main:run", "--gpus", 1, expect=3).stderr
