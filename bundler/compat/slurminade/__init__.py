"""slurminade's `slurmify`, with its batches, dispatchers and guards."""

from __future__ import annotations

from bundler.compat.slurminade._bundling import Batch, JobBundling
from bundler.compat.slurminade._dispatchers import (
    DirectCallDispatcher,
    Dispatcher,
    FunctionCall,
    JobReference,
    TestDispatcher,
    TooManyDispatchesError,
    set_dispatcher,
)
from bundler.compat.slurminade._functions import (
    SlurmFunction,
    allow_recursive_distribution,
    disable_warning_on_repeated_flushes,
    join,
    node_setup,
    sbatch,
    set_default_configuration,
    set_dispatch_limit,
    set_entry_point,
    shell,
    slurmify,
    srun,
    update_default_configuration,
)
from bundler.compat.slurminade._jobs import SlurmDispatcher, SubprocessDispatcher, get_dispatcher

__all__ = [
    "Batch",
    "DirectCallDispatcher",
    "Dispatcher",
    "FunctionCall",
    "JobBundling",
    "JobReference",
    "SlurmDispatcher",
    "SlurmFunction",
    "SubprocessDispatcher",
    "TestDispatcher",
    "TooManyDispatchesError",
    "allow_recursive_distribution",
    "disable_warning_on_repeated_flushes",
    "get_dispatcher",
    "join",
    "node_setup",
    "sbatch",
    "set_default_configuration",
    "set_dispatch_limit",
    "set_dispatcher",
    "set_entry_point",
    "shell",
    "slurmify",
    "srun",
    "update_default_configuration",
]
