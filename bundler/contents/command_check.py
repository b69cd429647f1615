"""Holds a command against the parser or the configs in a bundle that was built before."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats.manifest import SOURCES
from bundler.config.project import Content, Project
from bundler.contents.listing import Contents
from bundler.scan.findings import Findings
from bundler.scan.modules.environment import project_environment
from bundler.scan.roots import Extras
from bundler.scan.scanner import check_command
from bundler.scan.workspace import open_workspace

_LARGEST_READ = 1 << 20


def command_findings(
    bundle: Contents, command: tuple[str, ...], project: Project, is_for_job: bool
) -> Findings:
    """Unless `is_for_job`, a ship may still add arguments."""
    manifest = bundle.manifest
    places = {SOURCES + source.path: source.place for source in manifest.sources}
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        for member, chunks in bundle.files():
            if member.path in places and (member.size <= _LARGEST_READ or ".py" in member.path):
                file = top / places[member.path]
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(b"".join(chunks))
                file.chmod(0o700 if member.executable else 0o600)
        (top / manifest.cwd).mkdir(parents=True, exist_ok=True)
        unpacked = Project(top / manifest.project, top / manifest.cwd, {})
        # What is installed here may differ from the bundle's pins, so none of it is looked at.
        first, rest = (
            [top / each for each in r] for r in (manifest.import_roots, manifest.site_roots)
        )
        environment = replace(project_environment(project), first=tuple(first), path=tuple(rest))
        workspace = open_workspace(unpacked, environment, Content(python=manifest.python))
        findings = Findings(manifest.entry.name, unpacked)
        extras = Extras(commands=(command,), is_for_job=is_for_job)
        check_command(workspace, manifest.entry, extras, findings)
    return findings
