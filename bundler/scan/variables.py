"""Which environment variables a bundle's code, shell scripts and configs read."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from bundle_runner.formats.manifest import Variable
from bundler.scan.processes import Processes
from bundler.scan.workspace import Workspace


def variables_read(
    workspace: Workspace, processes: Processes, data_files: Iterable[Path]
) -> tuple[Variable, ...]:
    """Sorted by name, each with the first place that reads it."""
    found: dict[str, Variable] = {}
    for unit in processes.units:
        for name, line in unit.facts.variables:
            found.setdefault(name, Variable(name, f"{workspace.project.show(unit.file)}:{line}"))
    return tuple(found[name] for name in sorted(found))


def values_here(workspace: Workspace, variables: Iterable[Variable]) -> dict[str, str]:
    """The values that a job would be given. Any of them may name a file."""
    here = workspace.project.variables
    return {each.name: here[each.name] for each in variables if each.name in here}
