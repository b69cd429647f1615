"""Pins what conda has installed here: as conda's own files, unless PyPI has all of it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from packaging.utils import canonicalize_name

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Pin
from bundle_runner.venvs.indexes import Indexes
from bundler.config.files import cache_folder
from bundler.pin.conda import CondaChoice, conda_target, pins_of, warn_of_variables
from bundler.pin.conda.project_files import PIXI_LOCK, find_conda_file, read_conda_file
from bundler.pin.resolvers import NoIndex, Query, resolve
from bundler.scan.findings import Findings
from bundler.scan.modules.conda import CondaPackage, CondaPrefix, with_dependencies
from bundler.scan.modules.installed import BareCondaPackage
from bundler.scan.package_sources import PackageSources
from bundler.scan.workspace import Workspace

# Their packages are PyPI's projects under the same names. No other channel's name is sent to PyPI.
_PUBLIC_CHANNELS = ("/conda-forge", "/pkgs/main", "/anaconda")
_USUAL_GLIBC = 17  # What conda-forge builds for, and so no reason to ask the host.


def from_environment(
    workspace: Workspace, pins: Mapping[str, Pin], sources: PackageSources, findings: Findings
) -> CondaChoice:
    """`pins` are all that the code needs or may need, whoever installed them."""
    installed = workspace.finder.installed
    prefix, found = installed.conda, filter(None, map(installed.get, pins))
    assert prefix is not None
    warn_of_variables(prefix.variables, "the conda environment", findings)
    owners = {each.key: owner for each in found if (owner := installed.conda_package_of(each))}
    reason = _reason_for_conda(workspace, pins, owners, sources) if owners else None
    if reason is None:
        return CondaChoice()
    findings.report("note", "conda", findings.root, f"the job gets a conda environment: {reason}")
    roots = sorted(prefix if workspace.scope == "all" else {p.pin.name for p in owners.values()})
    chosen = with_dependencies(["python", *roots], prefix)
    if not _fits(chosen, workspace):
        chosen = _for_target(workspace, prefix, pins, owners, findings)
    names = {package.pin.name: package.pin.version for package in chosen}
    here = {
        key: prefix[name]
        for name in names.keys() & prefix.keys()
        for key in prefix[name].distributions
        if (own := installed.get(key)) and installed.conda_package_of(own)  # Not replaced by pip.
    }
    provided = {}
    for key, package in (here | owners).items():
        own, version = installed.get(key), names.get(package.pin.name)
        if own and version:
            provided[key] = own.version if version == package.pin.version else version
    direct = {
        p.pin.name for key, p in owners.items() if pins[key].direct and not pins[key].optional
    }
    return CondaChoice(pins_of(chosen, direct), provided)


def _reason_for_conda(
    workspace: Workspace,
    pins: Mapping[str, Pin],
    owners: Mapping[str, CondaPackage],
    sources: PackageSources,
) -> str | None:
    for key, package in sorted(owners.items()):
        if isinstance(workspace.finder.installed.get(key), BareCondaPackage):
            return f"{package.pin.name} is not a Python distribution"
        if not package.pin.channel.endswith(_PUBLIC_CHANNELS):
            return (
                f"{package.pin.name} is from the channel {package.pin.channel.rpartition('/')[2]}"
            )
    specs = tuple(sorted(pins[key].spec for key in owners))
    indexes, own = Indexes.of_this_machine(), sources.for_asking(owners)
    query = Query(specs, (), workspace.target, indexes, sources=own, wheels_only=True)
    # A failure is remembered as an answer is, so that a rebuild is quick and gives the same.
    lacking = cache_folder("locks") / f"{records.identify(query)}.lacking"
    if not lacking.exists():
        try:
            more = {canonicalize_name(pin.name) for pin in resolve(query)} - pins.keys()
        except NoIndex:
            return "no package index answers whether it has the same packages"
        except BundleError:
            lacking.touch()
        else:
            # As with torch, whose wheel needs NVIDIA's, where conda's metadata names none.
            more = {key for key in more if not workspace.selection.excludes_name(key)}
            is_same = not more or workspace.is_foreign
            return None if is_same else f"PyPI's builds would also need {min(more)}"
    return "PyPI has no wheels of all its packages at these versions"


def _fits(packages: list[CondaPackage], workspace: Workspace) -> bool:
    glibc = max(package.pin.glibc for package in packages)
    if workspace.is_foreign or not _fits_gpus(packages, workspace):
        return False
    return glibc <= _USUAL_GLIBC or glibc <= conda_target(workspace).glibc


def _fits_gpus(packages: Iterable[CondaPackage], workspace: Workspace) -> bool:
    if not workspace.wants_gpu_builds:
        return True
    from bundler.pin.conda.gpu import fits_gpus

    return fits_gpus([package.pin for package in packages], workspace)


def _for_target(
    workspace: Workspace,
    prefix: CondaPrefix,
    pins: Mapping[str, Pin],
    owners: Mapping[str, CondaPackage],
    findings: Findings,
) -> list[CondaPackage]:
    needed = {package.pin.name for key, package in owners.items() if not pins[key].optional}
    optional = {package.pin.name for package in owners.values()} - needed
    direct = {package.pin.name for key, package in owners.items() if pins[key].direct} & needed
    packages = _locked(workspace, needed) or _solved(workspace, prefix, direct, needed, optional)
    for name in sorted(needed | optional):
        before, after = prefix[name].pin.version, packages.get(name)
        if after and after.pin.version != before:
            message = f"{name} is {before} here, and {after.pin.version} in the job"
            findings.report("note", "version-changed", findings.root, message)
    return with_dependencies(["python", *sorted(needed | optional)], packages)


def _locked(workspace: Workspace, needed: set[str]) -> dict[str, CondaPackage]:
    """What pixi has solved for the target, if that serves."""
    file = find_conda_file(workspace.project)
    if file is None or file.name != PIXI_LOCK:
        return {}
    locked = read_conda_file(file, workspace).locked
    serves = (
        locked.keys() >= {"python", *needed}
        and locked["python"].pin.version.startswith(f"{workspace.target.python}.")
        and _fits_gpus(locked.values(), workspace)
        and max(package.pin.glibc for package in locked.values()) <= conda_target(workspace).glibc
    )
    return locked if serves else {}


def _solved(
    workspace: Workspace,
    prefix: CondaPrefix,
    direct: set[str],
    needed: set[str],
    optional: set[str],
) -> dict[str, CondaPackage]:
    """What the code imports keeps its version. The rest does too, where the target allows."""
    from bundler.pin.conda.channels import CondaQuery, Unsolvable, solve
    from bundler.pin.conda.gpu import solved_for_gpus

    def spec(name: str, is_exact: bool) -> str:
        pin = prefix[name].pin
        return f"{pin.channel}::{name}" + (f" =={pin.version}" if is_exact else "")

    def with_spec(query: CondaQuery, *choices: str) -> CondaQuery:
        for choice in choices:
            try:
                solve(wider := replace(query, specs=(*query.specs, choice)))
            except Unsolvable:
                continue
            return wider
        return query

    def nearest(query: CondaQuery) -> dict[str, CondaPackage]:
        try:
            return solve(query)
        except Unsolvable:
            query = replace(query, specs=(python, *(spec(n, n in direct) for n in sorted(needed))))
        solve(query)
        for name in sorted(needed - direct):
            query = with_spec(query, spec(name, True))
        for name in sorted(optional):
            query = with_spec(query, spec(name, True), spec(name, False))
        return solve(query)

    channels = tuple(
        url for url, _ in Counter(p.pin.channel for p in prefix.values()).most_common()
    )
    python = f"python {workspace.target.python}.*"
    exact = (spec(name, True) for name in sorted(needed | optional))
    query = CondaQuery((python, *exact), channels, conda_target(workspace), _mpi_variants(prefix))
    return solved_for_gpus(nearest, query, needed, workspace)


def _mpi_variants(prefix: CondaPrefix) -> tuple[str, ...]:
    """One version may be built for each MPI, or for none, and those do not behave alike."""
    builds = ((name, re.match(r"(nompi|mpi_[a-z]+)_", prefix[name].pin.build)) for name in prefix)
    return tuple(f"{name} * {found[0]}*" for name, found in builds if found)
