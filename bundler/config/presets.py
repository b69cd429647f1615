"""Built-in clusters. They come from public scripts, and are untested on the real sites."""

from __future__ import annotations

import os
import shutil

from bundler.config import folders

PRESETS: dict[str, dict[str, object]] = {
    # The University of Lausanne's cluster, behind its VPN.
    "curnagl": {
        "host": "curnagl.dcsr.unil.ch",
        "scheduler": "slurm",
        "platform": "linux-x86_64",
        "partition_platforms": {"gpu-gh": "linux-aarch64"},
        "modules": ["gcc/13.2.0", "python/3.12.1"],
        "gpu_modules": ["cuda/12.6.2", "cudnn/9.2.0.82-12"],
        "cpu_partition": "cpu",
        "gpu_partition": "gpu",
        "gpu_options": {"gres-flags": "enforce-binding"},
    },
    # ISIPOL09, a server with two GPUs at the same university. Some of its users run slurmray.
    "desi": {
        "host": "130.223.73.209",
        "scheduler": "host",
        "platform": "linux-x86_64",
        "total_cpus": 24,
        "total_mem": "120G",
        "slurmray_ledger": "/tmp/slurmray_desi_resources.json",
    },
}


def local_preset() -> dict[str, object]:
    """This machine, or the Slurm allocation that this process is inside."""
    preset: dict[str, object] = {"scheduler": "host", "root": str(folders.local_root())}
    if os.environ.get("BUNDLE_HOME"):
        preset["queue"] = str(folders.local_root() / "queue")
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if os.environ.get("SLURM_JOB_ID") and nodes.isdigit() and shutil.which("srun"):
        preset |= {"scheduler": "allocation", "resources": {"nodes": int(nodes)}}
    return preset
