"""Reads two of sbatch's options as our own flags, since the rest of a job depends on them."""

from __future__ import annotations

import re
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundler.config.resources import Resources

_GPUS = re.compile(r"gpu(?::([\w.+-]*[^\d:][\w.+-]*|\d+(?=:)))?(?::(\d+))?")


def with_gpus_read(asked: Resources) -> Resources:
    """GPUs bring their partition and modules."""
    parts = asked.options.get("gres", "").split(",")
    found = list(filter(None, map(_GPUS.fullmatch, parts)))
    if len(found) != 1:
        return asked
    kind, count = found[0][1], int(found[0][2] or 1)
    is_other_type = asked.gpus and kind and asked.gpu_type not in (None, kind)
    if asked.gpus not in (None, count) or is_other_type:
        flag = ":".join(filter(None, (asked.gpu_type, str(asked.gpus or 0))))
        message = f"the option gres={found[0][0]} contradicts --gpus {flag}"
        raise BundleError(message, "keep one of the two; the option may come from the profile")
    options = {key: value for key, value in asked.options.items() if key != "gres"}
    if others := ",".join(part for part in parts if part != found[0][0]):
        options["gres"] = others
    return replace(asked, gpus=count, gpu_type=kind or asked.gpu_type, options=options)


def with_signal_read(asked: Resources) -> Resources:
    """Slurm's own signal would never reach the function."""
    found = re.fullmatch(r"(?:B:)?(\w+)(?:@(\d+))?", asked.options.get("signal", ""))
    if not found:
        return asked
    options = {key: value for key, value in asked.options.items() if key != "signal"}
    try:
        signal = asked.signal or f"{found[1]}@{found[2] or 60}"
        return replace(asked, signal=signal, options=options)
    except BundleError:  # It is no warning that we know, so it is left to Slurm.
        return asked
