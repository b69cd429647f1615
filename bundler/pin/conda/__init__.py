"""The conda packages that a bundle gets, and what that leaves for pip."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import field, replace

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import CondaPin
from bundle_runner.frozen import frozen
from bundler.config.machine import Machine
from bundler.scan.findings import Findings
from bundler.scan.modules.conda import CondaPackage
from bundler.scan.workspace import Workspace


@frozen
class CondaChoice:
    """A bundle's conda packages. A bundle that needs no conda has none."""

    pins: tuple[CondaPin, ...] = ()
    provided: dict[str, str] = field(default_factory=dict)  # Distributions' versions, by key.
    imported: frozenset[str] = frozenset()  # Those that the code imports, and are not installed.


def pins_of(packages: Iterable[CondaPackage], direct: Collection[str]) -> tuple[CondaPin, ...]:
    return tuple(replace(each.pin, direct=each.pin.name in direct) for each in packages)


def conda_target(workspace: Workspace) -> Machine:
    """With the glibc that conda's own variable names, or else the host's."""
    given = os.environ.get("CONDA_OVERRIDE_GLIBC")
    if not given:
        return workspace.target_on_host
    if not (found := re.fullmatch(r"2\.(\d+)(\.\d+)?", given)):
        raise BundleError(f"CONDA_OVERRIDE_GLIBC is {given!r}", "give a version such as 2.28")
    return replace(workspace.target, glibc=int(found[1]))


def warn_of_variables(names: Collection[str], origin: str, findings: Findings) -> None:
    """They may be secrets, or paths on this machine, so they do not travel by themselves."""
    if names:
        message = f"{origin} sets {', '.join(names)}, which the job does not get"
        hint = "give each to the job with --setenv or --secret"
        findings.report("warning", "conda-variables", findings.root, message, hint)


class OtherPython(BundleError):
    """The project's file asks for another Python than the one that the scan was made for."""

    def __init__(self, message: str, hint: str | None = None, version: str = "") -> None:
        super().__init__(message, hint)
        self.version = version
