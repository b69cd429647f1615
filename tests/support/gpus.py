"""Stand-ins for a site's GPUs, after the documented output of NVIDIA's and AMD's tools."""

import os

from bundler.config.clusters import Cluster
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.contents.code import Code
from bundler.jobs.site import Site
from bundler.launch.request import Request
from bundler.launch.steps import build_ahead
from bundler.scan.modules.environment import project_environment

A100, V100, B200 = (
    ("NVIDIA A100-SXM4-40GB", "8.0"),
    ("Tesla V100-PCIE-32GB", "7.0"),
    ("NVIDIA B200", "10.0"),
)
_NVIDIA_SMI = """#!/bin/sh
case $1 in
  -L) echo 'GPU 0: {name} (UUID: GPU-a)' ;;
  --query-gpu=index,uuid,name,*) echo '0, GPU-a, {name}, 87, 2048, 40960' ;;
  --query-gpu=index,*) echo '0, GPU-a, 4, Disabled' ;;
  --query-gpu=name,driver_version) echo '{name}, {driver}.104.05' ;;
  --query-gpu=name,driver_version,compute_cap)
    [ {driver} -ge 510 ] || {{ echo 'Field "compute_cap" is not a valid field to query.'; exit 2; }}
    echo '{name}, {driver}.104.05, {capability}' ;;
esac
"""


def nvidia_smi(card, driver):
    return _NVIDIA_SMI.format(name=card[0], capability=card[1], driver=driver)


def give_gpu(user, monkeypatch, card=A100, driver=535):
    """To the cluster named `local`. With None for `card`, it is one of AMD's."""
    folder = user.folder.parent / "gpu-tools"
    folder.mkdir(exist_ok=True)
    program = folder / ("nvidia-smi" if card else "rocm_agent_enumerator")
    program.write_text(nvidia_smi(card, driver) if card else "#!/bin/sh\necho gfx000; echo gfx90a")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def built_for_gpus(user, name="site", gpus=1, **content):
    """For a host that has the stand-in's GPU, if the test has given one."""
    project = Project.around(user.folder)
    site = Site(project, Cluster(name, "local", scheduler="host", platform="linux-x86_64"))
    code = Code(project, Content(**content), "main:run", environment=project_environment(project))
    return build_ahead(Request(site, code, Resources(gpus=gpus))).manifest
