"""Fails a GPU job at once if its framework cannot use the card, and so might use the CPU."""

from __future__ import annotations

import os
import signal
import tempfile

from bundle_runner import guard
from bundle_runner.errors import HostError, quoted
from bundle_runner.formats.rundir import GpuCheck
from bundle_runner.startup import TASK_VARIABLE
from bundle_runner.supervision.node import Node
from bundle_runner.system import hardware
from bundle_runner.system.processes import process_group

# Each runs a kernel, since a framework also lists cards that it has no code for.
_PROGRAMS = {
    "torch": "import torch; torch.ones(2, device='cuda').add(1).sum().item()",
    "jax": """
import jax, numpy
(jax.device_put(numpy.ones(2), jax.devices('gpu')[0]) + 1).block_until_ready()""",
    "tensorflow": """
import tensorflow as tf
tf.config.set_soft_device_placement(False)
if not tf.config.list_physical_devices('GPU'): raise RuntimeError('TensorFlow finds no GPU')
with tf.device('GPU:0'): tf.nn.relu(tf.constant([1.0])).numpy()""",
    "onnxruntime": """
import onnxruntime
from onnxruntime.datasets import get_example
gpus = [p for p in onnxruntime.get_available_providers() if p[:4] in ('CUDA', 'ROCM', 'MIGr')]
session = onnxruntime.InferenceSession(get_example('mul_1.onnx'), providers=gpus or None)
if not set(gpus) & set(session.get_providers()): raise RuntimeError('it has no GPU provider')
session.disable_fallback()
session.run(None, {'X': [[1.0, 2.0]] * 3})""",
    "cupy": "import cupy; (cupy.ones(2) + 1).get()",
}
_SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
# The project's modules stay out of the check, and so does a job's own choice of the CPU for JAX.
_LEFT_OUT = (guard.VARIABLE, TASK_VARIABLE, "PYTHONPATH", "JAX_PLATFORMS", "JAX_PLATFORM_NAME")


def check_gpus(node: Node) -> None:
    variables = {k: v for k, v in node.environment.items() if k not in _LEFT_OUT} | _SETTINGS
    for check in node.run.spec.gpu_checks:
        if (said := _failure_of(check, node, variables)) is not None:
            raise _explained(check, said)


def _failure_of(check: GpuCheck, node: Node, variables: dict[str, str]) -> str | None:
    command = [str(node.venv / "bin/python"), "-c", _PROGRAMS[check.framework]]
    with tempfile.TemporaryFile() as output:
        with process_group(command, node.venv, variables, output) as process:
            node.monitor.wait_until(lambda: process.poll() is not None)
        output.seek(0)
        said = output.read().decode(errors="replace").partition("Traceback (most recent")
    if process.returncode < 0:
        return f"{said[0]}Python ended with {signal.Signals(-process.returncode).name}"
    # Of a traceback, only the lines that are not indented say what happened.
    reason = [line for line in said[2].splitlines()[1:] if line[:1].strip()]
    logged = [line for line in said[0].splitlines() if line.strip("* ")]
    return "\n".join([*logged[-5:], *reason[:3], ""]) if process.returncode else None


def _explained(check: GpuCheck, said: str) -> HostError:
    cards, host = hardware.cards(), os.uname().nodename
    where = f"the {cards[0]} of {host}" if cards else f"a GPU on {host}"
    fault = check.build and check.build.fault_on(cards)
    message = f"{check.title} cannot use {where}" + (f": {fault}" if fault else "") + quoted(said)
    fitting = [build for build in check.others if not build.fault_on(cards)]
    if not cards:
        hint = "that node shows no GPU: check --partition, and that `nvidia-smi` works there"
    elif not check.build:
        hint = "install a build for that card in the host's environment, or leave out --venv"
    elif not fault:
        hint = "that build fits the card, so try another node; but one that was kept with "
        hint += "--gpu-build same may lack CUDA's libraries, which `auto` adds"
    elif fitting:
        hint = f"ship the code again with --gpu-build {fitting[0].label}, which fits that card"
    else:
        hint = f"no build of this {check.framework} fits: choose another version, or other GPUs"
    return HostError(message, f"{hint}; --no-preflight skips this check")
