"""Tells a variable that describes this machine from one that is a setting of the program."""

from __future__ import annotations

import fnmatch
import re

_MACHINE_NAMES = """
    PATH HOME USER LOGNAME SHELL PWD OLDPWD HOSTNAME TMPDIR TERM* DISPLAY XDG_* SSH_* *_PROXY
    *_proxy *_NUM_THREADS CUDA_VISIBLE_DEVICES VIRTUAL_ENV CONDA_* SLURM_* BUNDLE_*
"""
_MACHINE = re.compile("|".join(map(fnmatch.translate, _MACHINE_NAMES.split())))


def describes_machine(name: str) -> bool:
    """Such a variable never travels, and a job that lacks it is not stopped."""
    return bool(_MACHINE.match(name))
