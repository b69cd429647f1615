"""Where nothing is installed, the project's `environment.yml` or `pixi.lock` is taken whole."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace

from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.venvs.conda import SUBDIRS
from bundler.config.machine import parse_python
from bundler.pin.absent import cover_absent_imports
from bundler.pin.conda import (
    CondaChoice,
    OtherPython,
    conda_target,
    pins_of,
    warn_of_variables,
)
from bundler.pin.conda.project_files import PIXI_LOCK, CondaFile, find_conda_file, read_conda_file
from bundler.pin.declarations import named_requirements
from bundler.scan.declared import read_declared, requiring
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode
from bundler.scan.modules.conda import CondaPackage, with_dependencies
from bundler.scan.scanner import Scan
from bundler.scan.source.facts import Necessity
from bundler.scan.workspace import Workspace

# These packages are there only to choose a build.
_OF_ONE_BUILD = {
    "cpuonly",
    "pytorch-cpu",
    "tensorflow-cpu",
    "cuda-version",
    "pytorch-cuda",
    "cudatoolkit",
}


def from_project_file(
    workspace: Workspace, scan: Scan, findings: Findings
) -> tuple[CondaChoice, Scan]:
    """Also gives the scan without the imports that conda supplies, and with pip's part."""
    file = _file_to_use(workspace, scan)
    if file is None:
        return CondaChoice(), _preferring_its_versions(workspace, scan)
    from bundler.pin.conda.channels import with_files

    packages = file.locked or _solved(file, workspace)
    if workspace.wants_gpu_builds:
        packages = _for_gpus(file, packages, workspace)
    _check_python(file, packages, workspace)
    of_python = with_files(each for each in packages.values() if "python" in each.depends)
    provided = {key: version for each in of_python for key, version in each.distributions.items()}
    suppliers = {e.partition(".")[0]: each for each in of_python for e in each.site_entries}
    direct = {os.path.basename(name) for name in scan.host.other_programs} & packages.keys()
    absent, imported = [], set()
    for missing in scan.absent:
        if supplier := suppliers.get(missing.name.partition(".")[0]):
            key = min(supplier.distributions, default=canonicalize_name(supplier.pin.name))
            provided.setdefault(key, supplier.pin.version)
            findings.link(missing.site, GraphNode.dist(key), f"imports {missing.name}")
            direct.add(supplier.pin.name)
            imported.add(key)
        else:
            absent.append(missing)
    message = f"the code needs what is not installed here, so the job gets all of {file.name}"
    findings.report("note", "conda", findings.root, message)
    warn_of_variables(file.variables, file.name, findings)
    ordered = with_dependencies(["python", *sorted(packages)], packages)
    if file.pip.unread:
        message = f"pip cannot read {file.pip.unread[0]}"
        raise BundleError(message, "correct that, or make that environment and activate it")
    required = [*scan.declared.required, *named_requirements(workspace, scan.declared, file.pip)]
    declared = read_declared(workspace, scan.declared.scripts, replace(file.pip, unnamed=[]))
    declared = requiring(
        replace(declared, required=()), [*required, *file.pip.requirements], workspace
    )
    scan = replace(scan, absent=absent, declared=declared)
    return CondaChoice(pins_of(ordered, direct), provided, frozenset(imported)), scan


def _preferring_its_versions(workspace: Workspace, scan: Scan) -> Scan:
    """Where pip's declarations stand for the venv, the file still says which versions were used."""
    path = find_conda_file(workspace.project) if scan.absent else None
    with suppress(BundleError):
        specs = read_conda_file(path, workspace).specs if path else ()
        exact = filter(
            None, (re.fullmatch(r"(?:.*::)?([\w.-]+)==?(\d[\d.]*)(=.*)?", s) for s in specs)
        )
        versions = {str(canonicalize_name(each[1])): each[2].rstrip(".") for each in exact}
        return replace(
            scan, declared=replace(scan.declared, versions=versions | scan.declared.versions)
        )
    return scan


def _file_to_use(workspace: Workspace, scan: Scan) -> CondaFile | None:
    """Returns None if the venv or pip's declarations suffice, since the file may be stale."""
    path = None if workspace.content.wheels else find_conda_file(workspace.project)
    absent = [each for each in scan.absent if each.need >= Necessity.MAYBE]
    programs = {name for name in scan.host.other_programs if not shutil.which(name)}
    if path is None or not (absent or programs):
        return None
    if path.name != PIXI_LOCK and absent:
        trial = Findings(workspace.project.root.name, workspace.project)
        covered = {
            site for _, site in cover_absent_imports(workspace, absent, scan.declared, trial)
        }
        absent = [each for each in absent if each.site not in covered]
    is_sure = any(each.need is Necessity.CERTAIN for each in absent)
    try:
        file = read_conda_file(path, workspace)
    except BundleError:
        if is_sure:
            raise
        return None
    wanted = programs | {canonicalize_name(each.name.partition(".")[0]) for each in absent}
    if is_sure and path.name == PIXI_LOCK and not file.locked:
        subdir = SUBDIRS[workspace.target.platform]
        message = f"{PIXI_LOCK} has no default environment for {subdir}"
        raise BundleError(message, f"pixi workspace platform add {subdir}")
    names = file.package_names | {each.key for each in file.pip.requirements}
    return file if is_sure or wanted & names else None


def _solved(file: CondaFile, workspace: Workspace) -> dict[str, CondaPackage]:
    """For this machine's Python, if the file allows that one."""
    from bundler.pin.conda.channels import CondaQuery, Unsolvable, solve

    query = CondaQuery((*file.specs, "python"), file.channels, conda_target(workspace))
    try:
        return solve(replace(query, constraints=(f"python {workspace.target.python}.*",)))
    except Unsolvable:
        pass
    try:
        return solve(query)
    except Unsolvable as error:
        hint = "name packages that exist there; `conda env export --from-history` omits builds"
        raise BundleError(f"{file.name}: {error.message}", hint) from None


def _for_gpus(
    file: CondaFile, packages: dict[str, CondaPackage], workspace: Workspace
) -> dict[str, CondaPackage]:
    """Solves again, for the same versions of the packages that the file names."""
    from bundler.pin.conda.channels import CondaQuery, solve
    from bundler.pin.conda.gpu import fits_gpus, frameworks_among, solved_for_gpus

    if fits_gpus([each.pin for each in packages.values()], workspace):
        return packages
    if file.locked:
        message = (
            f"{PIXI_LOCK} has no build of {frameworks_among(packages, workspace)[0]} for these GPUs"
        )
        hint = (
            "give it a platform with a CUDA that they run, or keep its build with --gpu-build same"
        )
        raise BundleError(message, hint)
    frameworks = frameworks_among(packages, workspace)
    names = (file.package_names & packages.keys()) - _OF_ONE_BUILD | {"python", *frameworks}
    specs = tuple(
        f"{p.channel}::{p.name} =={p.version}" for n in sorted(names) for p in [packages[n].pin]
    )
    query = CondaQuery(specs, file.channels, conda_target(workspace))
    with suppress(BundleError):
        return solved_for_gpus(solve, query, packages, workspace)
    # Where the file leaves a version open, an earlier one may have such a build.
    query = replace(query, specs=(*file.specs, f"python =={packages['python'].pin.version}"))
    return solved_for_gpus(solve, query, packages, workspace)


def _check_python(file: CondaFile, packages: dict[str, CondaPackage], workspace: Workspace) -> None:
    if "python" not in packages:
        raise BundleError(f"{file.name} has no Python", "add python to its dependencies")
    version = parse_python(packages["python"].pin.version, file.name)
    if version != workspace.target.python:
        raise OtherPython(
            f"{file.name} needs Python {version}, and {workspace.python_origin} "
            f"has {workspace.target.python}",
            f"build with --python {version}",
            version,
        )
