"""Reads two of sbatch's options as our own flags, since the rest of a job depends on them."""

from __future__ import annotations

import re
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundler.config.resources import Resources

_GPUS = re.compile(r"gpu(?::([\w.+-]*[^\d:][\w.+-]*|\d+(?=:)))?(?::(\d+))?")


def with_options_read(asked: Resources) -> Resources:
    """GPUs bring their partition and modules. Slurm's own signal would never reach the function."""
    return _with_signal(_with_gpus(asked))


def _with_gpus(asked: Resources) -> Resources:
    parts = asked.options.get("gres", "").split(",")
    found = list(filter(None, map(_GPUS.fullmatch, parts)))
    if len(found) != 1:
        return asked
    kind, count = found[0][1], int(found[0][2] or 1)
    if asked.gpus not in (None, count) or (kind and asked.gpu_type not in (None, kind)):
        flag = ":".join(filter(None, (asked.gpu_type, str(asked.gpus or 0))))
        message = f"the option gres={found[0][0]} contradicts --gpus {flag}"
        raise BundleError(message, "keep one of the two; the option may come from the profile")
    options = {key: value for key, value in asked.options.items() if key != "gres"}
    if others := ",".join(part for part in parts if part != found[0][0]):
        options["gres"] = others
    return replace(asked, gpus=count, gpu_type=kind or asked.gpu_type, options=options)


def _with_signal(asked: Resources) -> Resources:
    found = re.fullmatch(r"(?:B:)?(\w+)(?:@(\d+))?", asked.options.get("signal", ""))
    if not found:
        return asked
    options = {key: value for key, value in asked.options.items() if key != "signal"}
    return replace(asked, signal=asked.signal or f"{found[1]}@{found[2] or 60}", options=options)
