"""A bundle's pins as a `pylock.toml` (PEP 751), which must name each file, so an index is asked."""

from __future__ import annotations

import tempfile
from pathlib import Path

from bundle_runner.formats.manifest import Manifest
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.machine import Machine
from bundler.pin.resolvers import run_tool, uv_compile


def pylock_of(manifest: Manifest) -> str:
    indexes = Indexes.of_this_machine().adding(manifest.indexes)
    command = uv_compile(Machine(manifest.python, manifest.platform), indexes)
    # Building a source distribution would run code that the bundle chose.
    command += ["pins.txt", "--output-file=pylock.toml", "--no-header", "--quiet", "--no-build"]
    if manifest.runtime.complete:
        command.append("--no-deps")
    with tempfile.TemporaryDirectory() as folder:
        pins = "".join(f"{pin.spec}\n" for pin in manifest.requirements)
        Path(folder, "pins.txt").write_text(pins, "utf-8")
        run_tool(
            command, indexes, Path(folder), "the pins' files could not be found", "check the index"
        )
        return without_credentials(Path(folder, "pylock.toml").read_text("utf-8"))
