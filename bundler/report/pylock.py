"""A bundle's pins as a `pylock.toml` (PEP 751), which must name each file, so an index is asked."""

from __future__ import annotations

import tempfile
from pathlib import Path

from bundle_runner.formats.manifest import Manifest
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.machine import Machine
from bundler.config.project import Project
from bundler.pin.resolvers import run_tool, uv_compile, write_input
from bundler.scan.package_sources import with_credentials


def pylock_of(manifest: Manifest) -> str:
    indexes = Indexes.of_this_machine().adding(manifest.indexes)
    command = uv_compile(Machine(manifest.python, manifest.platform), indexes)
    # Building a source distribution would run code that the bundle chose.
    command += ["--output-file=pylock.toml", "--no-header", "--quiet", "--no-build"]
    if manifest.runtime.complete:
        command.append("--no-deps")
    with tempfile.TemporaryDirectory() as folder:
        pins, project = [p for p in manifest.requirements if not p.from_conda], Project.around()
        own = {
            p.name: with_credentials(p.index, project)
            for p in pins
            if p.index and not indexes.offline
        }
        name, variables = write_input(Path(folder), [pin.spec for pin in pins], own)
        failure = "the pins' files could not be found"
        run_tool([*command, name], indexes, Path(folder), failure, "check the index", variables)
        return without_credentials(Path(folder, "pylock.toml").read_text("utf-8"))
