"""What every part of the runner needs to start a process for the job on this node."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner import guard
from bundle_runner.context import PROJECT_VARIABLE, RELOCATIONS_VARIABLE, SITE_PATH_VARIABLE
from bundle_runner.downloads.folders import download_variables
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import PROGRAMS
from bundle_runner.frozen import frozen
from bundle_runner.relocation import relocate
from bundle_runner.run import Run
from bundle_runner.startup import DOWNLOADS_VARIABLE, TASK_VARIABLE
from bundle_runner.supervision.allocation import Allocation
from bundle_runner.supervision.guarding import guard_variable
from bundle_runner.supervision.laptop_paths import home_variable
from bundle_runner.supervision.stopping import StopMonitor
from bundle_runner.supervision.usage import UsageMeter
from bundle_runner.system.hardware import cuda_libraries
from bundle_runner.system.shared_files import read_if_listed
from bundle_runner.venvs import conda


@frozen
class Node:
    """A job that is set up on this node, with its venv and its environment variables."""

    run: Run
    allocation: Allocation
    monitor: StopMonitor
    meter: UsageMeter
    venv: Path
    environment: Mapping[str, str]

    def adding(self, variables: Mapping[str, str]) -> Node:
        return replace(self, environment={**self.environment, **variables})


def activated_environment(run: Run, venv: Path) -> dict[str, str]:
    inherited = ("PYTHONHOME", "RAY_ADDRESS", "RAY_AUTH_TOKEN")
    environment = {k: v for k, v in os.environ.items() if k not in inherited}
    path = (p for p in os.get_exec_path() if os.path.normpath(p) not in run.spec.hidden_path)
    environment.update(PATH=os.pathsep.join([str(venv / "bin"), *path]), VIRTUAL_ENV=str(venv))
    if not conda.is_conda(venv):
        return environment
    if not run.spec.venv:  # Unlike a venv, it would let ~/.local come before the pins.
        environment["PYTHONNOUSERSITE"] = "1"
    asked = {name: environment[name] for name in {*run.spec.env} & environment.keys() - {"PATH"}}
    return conda.activated(venv, environment) | asked


def job_environment(run: Run, venv: Path) -> dict[str, str]:
    environment = activated_environment(run, venv)
    for name in run.spec.hidden_variables:
        environment.pop(name, None)
    environment |= run.spec.later_variables
    relocations = run.relocations
    for name in environment.keys() & run.spec.env:
        environment[name] = relocate(environment[name], relocations)
    environment[RELOCATIONS_VARIABLE] = json.dumps(relocations)
    for name in (guard.VARIABLE, TASK_VARIABLE, DOWNLOADS_VARIABLE):
        environment.pop(name, None)  # A job may have started this one.
    environment.pop("SSH_CLIENT", None)  # With it, `bash -c` runs ~/.bashrc, which may print.
    # A PYTHONPATH that is only inherited would put other versions before the pinned ones.
    asked = [environment["PYTHONPATH"]] if "PYTHONPATH" in run.spec.env else []
    front, back = [run.runner, *run.import_roots, *asked], [*run.site_roots, run.runner]
    if run.spec.workdir and run.manifest.entry.command:  # `python -m` would look only there.
        back.append(run.work / run.manifest.cwd)
    # The host's own environment does not read the second, and may hold an old copy of the project.
    environment["PYTHONPATH"] = os.pathsep.join(
        map(str, [*front, *back] if run.spec.venv else front)
    )
    environment[SITE_PATH_VARIABLE] = os.pathsep.join([*map(str, back), *hosts_import_path(run)])
    has_programs = any(s.place.startswith(f"{PROGRAMS}/") for s in run.manifest.sources)
    if has_programs:
        environment["PATH"] = os.pathsep.join([str(run.work / PROGRAMS), environment["PATH"]])
    if libraries := cuda_libraries(venv):
        folders = filter(None, (libraries, environment.get("LD_LIBRARY_PATH")))
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    environment["PYTHONFAULTHANDLER"] = "1"
    # Unbuffered, `print` writes a line in pieces, which would mix where tasks share a file.
    if not (run.script and (run.spec.array or run.spec.shape.get("tasks", "1") != "1")):
        environment["PYTHONUNBUFFERED"] = "1"
    environment[PROJECT_VARIABLE] = str(run.work / run.manifest.cwd)
    environment.setdefault("PYTHONUTF8", "1")  # As on the laptop, whatever the node's locale.
    environment.setdefault("PYTHONBREAKPOINT", "bundle_runner.calls.debugger.set_trace")
    if run.has_pin("hydra-core") and not run.manifest.entry.command:
        # An app that is imported must still find its configs beside its file, as a script does.
        environment.setdefault("HYDRA_MAIN_MODULE", "__main__")
    if run.spec.ray and (amd_gpus := environment.get("ROCR_VISIBLE_DEVICES")):
        # Ray refuses to start without this one, which counts within the first.
        numbers = range(len(amd_gpus.split(",")))
        environment.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, numbers)))
    environment.update(json.loads(read_if_listed(run.folder / rundir.SECRETS) or "{}"))
    return environment


def task_environment(run: Run, venv: Path) -> dict[str, str]:
    """Adds to `job_environment` what needs the task's folders to exist."""
    environment = job_environment(run, venv) | guard_variable(run, venv) | home_variable(run)
    environment |= download_variables(run, environment) | {TASK_VARIABLE: str(run.task)}
    if run.has_pin("wandb"):
        origin = {"WANDB_GIT_COMMIT": run.spec.commit, "WANDB_GIT_REMOTE_URL": run.spec.remote_url}
        environment = {name: value for name, value in origin.items() if value} | environment
    if run.manifest.installs and not run.spec.venv:
        from bundle_runner.venvs.own_copy import index_variables

        environment = index_variables(run) | environment
    if run.script:
        from bundle_runner.job_scripts.shell_setup import set_up_shell

        environment |= set_up_shell(run, venv, environment)
    return environment


def hosts_import_path(run: Run) -> list[str]:
    """What modules and setup lines have put on PYTHONPATH. It is searched after the pins."""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    is_hosts = "PYTHONPATH" not in run.spec.env
    return [
        f
        for f in folders
        if is_hosts and os.path.isabs(f) and os.path.normpath(f) not in run.spec.hidden_path
    ]


def first_and_more(names: Collection[str]) -> str:
    return f"{min(names)} and {len(names) - 1:,} more" if len(names) > 1 else min(names)


def say(text: str) -> None:
    with suppress(OSError):  # The log's disk may be full.
        os.write(2, f"{text}\n".encode(errors="replace"))
