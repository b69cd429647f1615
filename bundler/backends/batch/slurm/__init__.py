"""Slurm, on a host that a shell reaches."""

from __future__ import annotations

from bundler.backends.base import Backend
from bundler.backends.batch.slurm.scheduler import Slurm


class SlurmBackend(Backend):
    scheduler_type = Slurm
    detected_by = "sbatch"
    accounts_script = 'sacctmgr -nP show associations user="$(id -un)" format=account | sort -u'
    gpus_script = "sinfo --noheader --all --exact --format='%P|%G|%f' | grep '|.*gpu.*|'"
