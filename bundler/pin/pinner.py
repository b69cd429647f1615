"""Pinning from end to end."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import LINKS, CondaPin, Pin, Runtime
from bundle_runner.frozen import frozen
from bundler.pin.absent import hidden_requirements
from bundler.pin.closure import (
    Closure,
    is_local_url,
    note_dropped,
    public_url,
    remove_reasons,
    torch_index_of,
)
from bundler.pin.conda import CondaChoice
from bundler.pin.resolve import PinRequest, choose_pins, optional_pins, with_indexes
from bundler.scan.findings import Findings
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.scanner import Scan, UsedDistributions
from bundler.scan.workspace import Workspace

# Used where the project has none of its own. Later Rays need Python 3.10.
TESTED_DILL = "0.4.1"
TESTED_RAY = "2.61.0"
LAST_RAY_FOR_3_9 = "2.51.2"


@frozen
class Pins:
    """A bundle's exact requirements, and the indexes and wheels that supply them."""

    requirements: tuple[Pin, ...]
    runtime: Runtime
    indexes: tuple[str, ...]
    wheels: tuple[Path, ...]
    conda: tuple[CondaPin, ...]


def pin(workspace: Workspace, scan: Scan, findings: Findings, is_command: bool) -> Pins:
    conda = CondaChoice()
    try:
        if scan.absent or scan.host.other_programs:
            from bundler.pin.conda.declared import from_project_file

            conda, scan = from_project_file(workspace, scan, findings)
        return _pin(workspace, scan, findings, conda, is_command)
    except BundleError as error:  # pip and uv name the addresses that they were given.
        for value, name in scan.declared.listed.secrets.items():
            # A short value, such as a user's name, may also be a part of some other word.
            pattern = re.escape(value) if len(value) >= 8 else rf"(?<!\w){re.escape(value)}(?!\w)"
            error.message = re.sub(pattern, f"${{{name}}}", error.message)
        error.message = re.sub(r"(://[^\s?]+)\?[^\s`'\")]+", r"\1", error.message)
        raise


def _pin(
    workspace: Workspace, scan: Scan, findings: Findings, conda: CondaChoice, is_command: bool
) -> Pins:
    closure, asked = _needed(workspace, scan, findings, is_command)
    wider = Closure(workspace, findings.quiet(), closure.declared)
    _add_found(wider, scan.optional, also=closure.pins)
    last = _follow_edits(closure, wider)
    findings.raise_errors()

    if workspace.finder.installed.conda is not None and not conda.pins:
        from bundler.pin.conda.installed import from_environment

        found = {key: replace(pin, optional=True) for key, pin in wider.pins.items()} | closure.pins
        conda = from_environment(workspace, found, closure.declared.sources, findings)
    _drop_replaced(closure, wider, asked)
    of_conda = _leave_to_conda(conda, closure, wider, asked)
    dill = {"dill": Pin("dill", _own_version(workspace, "dill") or TESTED_DILL, False)}
    added = {key: pin for key, pin in dill.items() if key not in {*closure.pins, *asked, *of_conda}}
    request = PinRequest(closure, asked, added)
    required, complete = choose_pins(request)
    if workspace.wants_gpu_builds:
        from bundler.pin.gpu_choice import with_gpu_builds

        request, required = with_gpu_builds(request, required, wider, conda.pins, of_conda.values())
    ray, ray_complete = _ray_pins(closure, {*of_conda, *(pin.key for pin in required)})
    pins = with_indexes(request, _sorted([*required, *optional_pins(request, wider, required)]))
    pins, wheels = _with_wheels(request, pins, wider.wheels | request.closure.wheels)

    always = tuple(pin for pin in pins if pin.key in added)
    requirements = tuple(_sorted(p for p in (*pins, *of_conda.values()) if p not in always))
    keys = {pin.key for pin in pins}
    built = tuple(sorted(keys & closure.declared.built_in_venv))
    last = [key for key in last if key in keys]
    runtime = Runtime(always, ray, complete, ray_complete, tuple(last), built)
    return Pins(requirements, runtime, _torch_indexes(pins), wheels, conda.pins)


def _needed(
    workspace: Workspace, scan: Scan, findings: Findings, is_command: bool
) -> tuple[Closure, dict[str, Requirement]]:
    """The installed distributions that the code needs, and the requirements that are not met."""
    closure, declared = Closure(workspace, findings, scan.declared), scan.declared
    _add_found(closure, scan.needed)
    _note_slim_savings(closure, scan)
    if not (scan.absent or declared.required or declared.offered or declared.scripts):
        return closure, {}
    from bundler.pin.declarations import add_declared, with_urls_named

    scan = with_urls_named(workspace, scan)
    closure.declared = scan.declared
    return closure, add_declared(closure, scan, is_command)


def _follow_edits(closure: Closure, wider: Closure) -> list[str]:
    if not (closure.pins or wider.pins):
        return []
    from bundler.pin.edits import follow_edits

    done: set[str] = set()
    return follow_edits(closure, done) + follow_edits(wider, done)


def _drop_replaced(closure: Closure, wider: Closure, asked: dict[str, Requirement]) -> None:
    """`--require onnxruntime-gpu` means that one in place of `onnxruntime`, and not beside it."""
    if asked:
        from bundler.pin.gpu_builds import replaced_by

        for key in {other for each in asked for other in replaced_by(each)} - asked.keys():
            closure.remove([key])
            wider.remove([key])
            closure.provided.add(key)
            remove_reasons(key, closure.findings, replacements=replaced_by(key) & asked.keys())


def _leave_to_conda(
    conda: CondaChoice, closure: Closure, wider: Closure, asked: dict[str, Requirement]
) -> dict[str, Pin]:
    """Takes what conda supplies out of pip's part, and gives pins that only record it."""
    provided = dict(conda.provided)
    for key in provided.keys() & asked.keys():
        wanted = asked[key]
        if wanted.url or wanted.extras or not wanted.specifier.contains(provided[key], True):
            del provided[key]  # pip's goes on top of conda's.
        else:
            del asked[key]
    wider.leave_to_conda(provided)
    found = closure.leave_to_conda(provided)
    direct = {key for key, pin in found.items() if pin.direct} | conda.imported
    if conda.pins:  # Whatever conda installed and the target lacks must not be sought on PyPI.
        installed = closure.workspace.finder.installed
        for key, pin in list(wider.pins.items()):
            if (own := installed.get(key)) and installed.conda_package_of(own):
                del wider.pins[key]
                if key not in closure.pins:
                    note_dropped(pin, closure.findings, "conda does not have it for the target")
    return {
        key: Pin(key, version, key in direct, from_conda=True) for key, version in provided.items()
    }


def _add_found(closure: Closure, needs: UsedDistributions, also: Iterable[str] = ()) -> None:
    """`also` are libraries that are pinned elsewhere, and may have hidden dependencies."""
    workspace = closure.workspace
    # The project may ask for extras, which an import cannot.
    with_extras = {d.key: d.requirement for d in closure.declared.offered if d.requirement.extras}
    for key, distribution in sorted(needs.distributions.items()):
        # The project's own code was scanned, so its whole list of dependencies would be too much.
        if distribution.local_source != workspace.project.root:
            requirement = with_extras.get(key, Requirement(key))
            closure.add(requirement, UseSite(GraphNode.dist(key)), "", direct=True)
    for requirement, site, why in list(hidden_requirements([*closure.pins, *also], needs.signs)):
        name = requirement.name
        if workspace.finder.installed.get(name) and not workspace.selection.excludes_name(name):
            closure.add(requirement, site, why, direct=True)


def _note_slim_savings(closure: Closure, scan: Scan) -> None:
    if not scan.unneeded:
        return
    needed = scan.needed
    slim = Closure(closure.workspace, Findings("", closure.workspace.project), scan.declared)
    staying = {key: each for key, each in needed.distributions.items() if key not in scan.unneeded}
    _add_found(slim, replace(needed, distributions=staying))
    saved = scan.unneeded & closure.pins.keys() - slim.pins.keys()
    if names := sorted(closure.pins[key].name for key in saved):
        message = f"the function does not reach {', '.join(names)}; --slim would leave that out"
        closure.findings.report("note", "slim-would-drop", closure.findings.root, message)


def _ray_pins(needed: Closure, pinned: set[str]) -> tuple[tuple[Pin, ...], bool]:
    """For a job that starts Ray although the code does not import it."""
    workspace = needed.workspace
    if "ray" in pinned:
        return (), True
    if _own_version(workspace, "ray") and not workspace.is_foreign:
        closure = Closure(workspace, Findings("", workspace.project), needed.declared)
        closure.add(Requirement("ray"), closure.findings.root, "", direct=False)
        missing = _sorted(pin for key, pin in closure.pins.items() if key not in pinned)
        return tuple(missing), not closure.lacking
    tested = TESTED_RAY if workspace.target.version >= (3, 10) else LAST_RAY_FOR_3_9
    return (Pin("ray", tested, False),), False


def _own_version(workspace: Workspace, name: str) -> str | None:
    distribution = workspace.finder.installed.get(name)
    return distribution.version if distribution and not distribution.origin else None


def _with_wheels(
    request: PinRequest, pins: list[Pin], installed: dict[str, Path]
) -> tuple[list[Pin], tuple[Path, ...]]:
    """Embeds what only this machine can get, and with `--wheels` all the rest."""
    closure, workspace = request.closure, request.closure.workspace
    wheels = {
        pin: installed[pin.key]
        for pin in pins
        if pin.key in installed.keys() - request.asked.keys()
    }
    declared = {key: each.requirement.url for key, each in closure.declared.sources.urls.items()}
    declared |= {key: each.url for key, each in request.asked.items() if each.url}
    wanted = [
        p
        for p in pins
        if p not in wheels
        and (
            workspace.content.wheels or _is_only_here(p, declared, closure.declared.listed.secrets)
        )
    ]
    if wanted:
        from bundler.pin.supplies import Fetcher

        indexes = closure.declared.sources.indexes[-1].adding(_torch_indexes(pins))
        fetcher = Fetcher(
            workspace.target_on_host,
            indexes,
            workspace.project,
            workspace.finder.installed,
            declared,
        )
        wheels |= fetcher.wheels_for(wanted)
        for dropped in (pin for pin in wanted if pin not in wheels):
            note_dropped(dropped, closure.findings, "it has no wheel for the target")
            pins.remove(dropped)
    is_hashed = bool(workspace.content.hashes)
    pins = [
        replace(p, url=p.url and public_url(p.url))
        if p not in wheels
        else _as_embedded(p, wheels[p], is_hashed)
        for p in pins
    ]
    return pins, tuple(wheels.values())


def _is_only_here(pin: Pin, declared_urls: dict[str, str | None], secrets: Collection[str]) -> bool:
    """Whether it comes from a path on this machine, or from an address that may hold a secret."""
    url = (pin.index or "").removeprefix(LINKS) or (
        pin.url and (declared_urls.get(pin.key) or pin.url)
    )
    return bool(
        url and (is_local_url(url) or public_url(url) != url or any(s in url for s in secrets))
    )


def _as_embedded(pin: Pin, wheel: Path, hashed: bool) -> Pin:
    hashes = (f"sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}",) if hashed else ()
    return replace(
        pin, version=str(parse_wheel_filename(wheel.name)[1]), url=None, hashes=hashes, index=None
    )


def _torch_indexes(pins: Sequence[Pin]) -> tuple[str, ...]:
    """These are asked beside the host's own. A build for CUDA that has its index needs no more."""
    loose = (pin for pin in pins if not (pin.index and "+cu" in pin.version))
    return tuple(sorted(set(filter(None, map(torch_index_of, loose)))))


def _sorted(pins: Iterable[Pin]) -> list[Pin]:
    return sorted(pins, key=lambda pin: pin.key)
