"""This machine's processors, memory and GPUs."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")

# A GPU that only drives a display uses a few hundred MiB.
_IDLE_MIB = 1024


def cpu_count() -> int:
    return min(os.cpu_count() or 1, _container_limit("cpu.max"))


def memory_mib() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(installed, _container_limit("memory.max")) >> 20


def _container_limit(name: str) -> int:
    """In a pod, the root of the control groups is the pod's own. A CPU limit has a period."""
    with suppress(OSError, ValueError):
        amount, period, *_ = (*(CGROUPS / name).read_text().split(), "1")
        return -(-int(amount) // int(period))
    return sys.maxsize


def gpus() -> dict[int, bool]:
    """Whether each is idle. Programs outside our queue may be using them."""
    computing = {row[0] for row in _nvidia_smi("--query-compute-apps=gpu_uuid")}
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {
        int(index): uuid not in computing and not (used.isdigit() and int(used) > _IDLE_MIB)
        for index, uuid, used in _nvidia_smi("--query-gpu=index,uuid,memory.used")
        if allowed is None or {index, uuid}.intersection(allowed.split(","))
    }


def _nvidia_smi(query: str) -> list[list[str]]:
    try:
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = ([cell.strip() for cell in line.split(",")] for line in output.stdout.splitlines())
    return [row for row in rows if len(row) == query.count(",") + 1]
