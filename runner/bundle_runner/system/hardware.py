"""This machine's processors, memory and GPUs."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_runner.formats.rundir import LIST_CARDS, Card

CGROUPS = Path("/sys/fs/cgroup")

_IDLE_MIB = 1024  # The driver's own use stays below this.
_MIG = 1000  # The number of the first slice of a GPU, above those of whole GPUs.


class Gpu(NamedTuple):
    name: str  # As CUDA_VISIBLE_DEVICES takes it.
    is_idle: bool  # Programs outside our queue may be using it.


class GpuLoad(NamedTuple):
    number: int
    name: str
    percent: int | None
    used_mib: int
    total_mib: int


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


def gpus() -> dict[int, Gpu]:
    """Those that this process may use, each by a number that stays the same."""
    computing = {row[0] for row in _query("--query-compute-apps=gpu_uuid")}
    rows = _query("--query-gpu=index,uuid,memory.used,display_active")
    allowed, found = _allowed_gpus() or [], {}
    for index, uuid, used, display in rows:
        # A container hides the processes of others, so used memory counts too, but not a desktop's.
        is_held = used.isdigit() and int(used) > _IDLE_MIB and display != "Enabled"
        if _is_allowed(index, uuid):
            found[int(index)] = Gpu(index, uuid not in computing and not is_held)
    if any(name.startswith("MIG-") for name in allowed):
        slices = enumerate(re.findall(r"UUID: (MIG-[^)]+)", _output_of("nvidia-smi", "-L")), _MIG)
        found |= {number: Gpu(uuid, True) for number, uuid in slices if uuid in allowed}
    return found


def gpu_loads() -> list[GpuLoad]:
    """Of the whole GPUs that this process may use."""
    rows = _query("--query-gpu=index,uuid,name,utilization.gpu,memory.used,memory.total")
    return [
        GpuLoad(int(index), name, int(busy) if busy.isdigit() else None, int(used), int(total))
        for index, uuid, name, busy, used, total in rows
        if (index + used + total).isdigit() and _is_allowed(index, uuid)
    ]


def _allowed_gpus() -> list[str] | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if visible is None else list(filter(None, visible.split(",")))


def _is_allowed(index: str, uuid: str) -> bool:
    allowed = _allowed_gpus()
    return allowed is None or index in allowed or uuid.startswith(tuple(allowed))


def cuda_libraries(venv: Path) -> str:
    """The venv's own, which must come before those of the site's CUDA modules."""
    return os.pathsep.join(sorted(map(str, venv.glob("lib/*/site-packages/nvidia/*/lib"))))


def cards() -> tuple[Card, ...]:
    """The kinds of GPU that this node shows."""
    return parse_cards(_output_of("sh", "-c", LIST_CARDS))


def parse_cards(text: str) -> tuple[Card, ...]:
    """Reads what `LIST_CARDS` prints."""
    found = [
        Card(name, "NVIDIA", int(major + minor) if major else None, int(driver))
        for name, driver, major, minor in re.findall(
            r"(?m)^([^,\n]+), (\d+)\.[\d.]+(?:, (\d+)\.(\d))?\s*$", text
        )
    ]
    # It lists the processor as gfx000. A processor's own graphics do not count beside NVIDIA's.
    found = found or [Card(name, "AMD") for name in re.findall(r"(?m)^gfx(?!000)\w+", text)]
    return tuple(dict.fromkeys(found))


def _query(query: str) -> list[list[str]]:
    lines = _output_of("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
    rows = ([cell.strip() for cell in line.split(",")] for line in lines)
    return [row for row in rows if len(row) == query.count(",") + 1]


def _output_of(*command: str) -> str:
    """Returns an empty text if the command fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=30)
    return ""
