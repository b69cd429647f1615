"""A released path, which other packages' back ends import."""

from bundler.backends.batch.allocation import AllocationBackend
from bundler.backends.batch.host import HostBackend
from bundler.backends.batch.slurm import SlurmBackend

__all__ = ["AllocationBackend", "HostBackend", "SlurmBackend"]
