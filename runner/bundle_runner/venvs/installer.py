"""Makes one venv and fills it: with uv where it can be had, else with venv and pip."""

from __future__ import annotations

import os
import pkgutil
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner import guard
from bundle_runner.context import JOIN_RAY_VARIABLE, SITE_PATH_VARIABLE
from bundle_runner.errors import HostError
from bundle_runner.formats import records
from bundle_runner.formats.manifest import Pin, Runtime
from bundle_runner.frozen import frozen
from bundle_runner.startup import TASK_VARIABLE
from bundle_runner.venvs import conda
from bundle_runner.venvs.indexes import Lacking
from bundle_runner.venvs.interpreters import Interpreter
from bundle_runner.venvs.tools import BadPin, FailedBuild, Tools, UvUnusable, run_installer

# A .pth file, since a script may well replace PYTHONPATH.
_AT_START = f"""\
import os, sys; sys.path += filter(None, os.environ.get({SITE_PATH_VARIABLE!r}, "").split(":"))
import os; {JOIN_RAY_VARIABLE!r} in os.environ and __import__("bundle_runner.calls.ray_on_import")
import os; {guard.VARIABLE!r} in os.environ and __import__("bundle_runner.guard.hooks")
import os; {TASK_VARIABLE!r} in os.environ and __import__("bundle_runner.startup.hooks")
import _bundle_bytecode
"""
_ONLY_WHEELS = "--only-binary=:all:"
# Packages compile against these, and often do not list them among their dependencies.
_COMPILED_AGAINST = ("numpy", "torch")


@frozen
class VenvContents:
    """What goes into a venv. Every name is canonical."""

    base: Interpreter | conda.CondaContents  # A conda environment brings its own Python.
    pins: tuple[Pin, ...]
    unresolved: tuple[Pin, ...]  # Those of them whose dependencies the host has to find.
    wheels: Mapping[str, Path]  # The bundle's own, and those that the laptop has sent.
    runtime: Runtime
    dependencies: Mapping[str, Collection[str]]  # Of the pins that the laptop has installed.


def install(
    recipe: VenvContents, venv: Path, tools: Tools, say: Callable[[str], None]
) -> list[Pin]:
    """Returns the optional pins that neither this host nor the laptop could supply."""
    _create(recipe.base, venv, tools, say)
    for site_packages in venv.glob("lib/*/site-packages"):
        (site_packages / "_bundle_bytecode.py").write_bytes(
            pkgutil.get_data("bundle_runner.system", "bytecode.py") or b""
        )
        if rules := _wheel_rules():
            shutil.copyfile(rules, site_packages / rules.name)
        (site_packages / "_bundle.pth").write_text(_AT_START)

    installer, runtime = _Installer(recipe, venv, tools, say), recipe.runtime
    last = [pin for name in runtime.installed_last for pin in recipe.pins if pin.key == name]
    first = [pin for pin in recipe.pins if pin not in last]
    late = [pin for pin in first if pin.key in runtime.built_in_venv]
    late += installer.install_together([pin for pin in first if pin not in late])
    failures = installer.install_in_turn(late)
    if all(pin.optional for pin in failures):
        installer.add_dependencies()
    for pin in last:
        failures |= installer.install_in_turn([pin])

    for pin in sorted(failures, key=lambda pin: pin.optional):
        error = failures[pin]
        if tools.may_ask_laptop:
            raise Lacking(error.message, error.hint, "private", [each.key for each in failures])
        if not pin.optional:
            raise error
    return list(failures)


def _create(
    base: Interpreter | conda.CondaContents, venv: Path, tools: Tools, say: Callable[[str], None]
) -> None:
    if isinstance(base, conda.CondaContents):
        conda.create(base, venv, tools.root, tools.uses_cache, say)
        if not (tools.uv or tools.pip or (venv / "bin/pip").exists()):
            run_installer([str(venv / "bin/python"), "-I", "-m", "ensurepip"], tools, venv.parent)
    elif tools.uv:
        words = [tools.uv, "venv", "--no-project", "--python", base.path, str(venv)]
        run_installer(words, tools, venv.parent)
    else:
        flags = ["--without-pip"] if tools.pip else []
        run_installer([base.path, "-m", "venv", *flags, str(venv)], tools, venv.parent)


def _wheel_rules() -> Path | None:
    """A site bans wheels that its system cannot run by this module (PEP 600), on PYTHONPATH.

    uv looks for it only inside the venv, and pip is run with no PYTHONPATH.
    """
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return next(filter(Path.is_file, (Path(f, "_manylinux.py") for f in folders)), None)


class _Installer:
    def __init__(
        self, recipe: VenvContents, venv: Path, tools: Tools, say: Callable[[str], None]
    ) -> None:
        self._recipe, self._venv, self._tools, self._say = recipe, venv, tools, say
        python = str(venv / "bin/python")
        if tools.uv:
            self._command = [tools.uv, "pip", "install", "--python", python]
            self._command += tools.indexes.uv_flags()
        else:
            pip = [tools.pip] if tools.pip else ["-m", "pip"]
            self._command = [python, *pip, "install", "--no-input"]

    def install_together(self, pins: Sequence[Pin]) -> list[Pin]:
        """The quick way, with one command for each source. Returns the pins that are left."""
        groups: dict[str | None, list[Pin]] = {None: []}
        for pin in pins:
            groups.setdefault(self._source_of(pin), []).append(pin)
        left = []
        for group in filter(None, groups.values()):
            try:
                self._install(group)
            except BadPin:
                left += group if self._source_of(group[0]) else self._without_wheels(group)
        return left

    def _without_wheels(self, pins: list[Pin]) -> list[Pin]:
        """Bisects to install every pin that has a wheel, and returns the rest."""
        try:
            self._install(pins, _ONLY_WHEELS)
        except BadPin:
            half = len(pins) // 2
            if not half:
                return pins
            return self._without_wheels(pins[:half]) + self._without_wheels(pins[half:])
        return []

    def install_in_turn(self, pins: Sequence[Pin]) -> dict[Pin, HostError]:
        """One pin's build may need another, so they are tried for as long as any succeeds."""
        failures: dict[Pin, HostError] = {}
        for pin in pins:
            try:
                self._install_one(pin)
            except BadPin as error:
                failures[pin] = error
        return self.install_in_turn(list(failures)) if 0 < len(failures) < len(pins) else failures

    def _install_one(self, pin: Pin) -> None:
        is_known = pin.key in self._recipe.runtime.built_in_venv and not pin.index
        if pin.key in self._recipe.wheels or not is_known:
            with suppress(FailedBuild):
                return self._install([pin])
        self._say(f"building {pin.name} with the venv's other packages, unless that was done")
        return self._build_in_venv(pin)

    def _build_in_venv(self, pin: Pin) -> None:
        """For a package whose build imports another one, as flash-attn's imports torch."""
        path = {"PATH": os.pathsep.join([str(self._venv / "bin"), *os.get_exec_path()])}
        if self._tools.uv:
            site_packages = str(next(self._venv.glob("lib/*/site-packages")))
            cache = f"{self._tools.cache}/builds/{self._build_key(pin)}"
            self._install([pin], variables=dict(path, PYTHONPATH=site_packages, UV_CACHE_DIR=cache))
            return
        # pip's isolation replaces PYTHONPATH, so the usual build tools are fetched by hand.
        with tempfile.TemporaryDirectory(dir=self._venv) as folder:
            with suppress(BadPin):
                self._run(["setuptools", "wheel"], f"--target={folder}")
            flags = ("--no-build-isolation", "--no-cache-dir")
            self._install([pin], *flags, variables=dict(path, PYTHONPATH=folder))

    def _build_key(self, pin: Pin) -> str:
        """uv's cache would reuse a wheel that was compiled against other versions."""
        needs, pins = self._recipe.dependencies.get(pin.key), self._recipe.pins
        used = (p for p in pins if not needs or p.key in (*needs, *_COMPILED_AGAINST))
        return records.identify([[p.key, p.version, p.url] for p in used])[:16]

    def add_dependencies(self) -> None:
        """Only these pins are resolved: the laptop's others work, whatever their metadata says."""
        # The default index must not be asked for a pin that has its own.
        unresolved = [self._as_sent(pin).spec for pin in self._recipe.unresolved if not pin.index]
        if unresolved:
            kept = (p for p in self._recipe.pins if not (p.optional or p.url))
            lines = "".join(f"{pin.name}=={pin.version}\n" for pin in kept)
            (self._venv / "constraints.txt").write_text(lines, "utf-8")
            self._run(unresolved, "--constraint=constraints.txt")

    def _source_of(self, pin: Pin) -> str | None:
        """Returns None for a pin of the host's own indexes, or one whose wheel is here."""
        return None if pin.key in self._recipe.wheels else pin.url or pin.index

    def _as_sent(self, pin: Pin) -> Pin:
        """By its wheel's path, or an index's wheel of the same version might be taken for it."""
        wheel = self._recipe.wheels.get(pin.key)
        return replace(pin, url=wheel.as_uri()) if wheel else pin

    def _install(
        self, pins: Sequence[Pin], *flags: str, variables: Mapping[str, str] | None = None
    ) -> None:
        """The pins have one source."""
        source, tools = self._source_of(pins[0]), self._tools
        if source and not pins[0].url:  # No other index is asked for these.
            # A build has shown that its index has the pin, and may need the others' packages.
            choose = tools.indexes.preferring if variables and tools.uv else tools.indexes.only
            tools = replace(tools, indexes=choose(source))
        # Hashes are all or nothing, and a Ray that the code does not import has none.
        hashed = [self._as_sent(pin).line for pin in pins if pin.hashes]
        plain = [self._as_sent(pin).spec for pin in pins if not pin.hashes]
        try:
            for lines, more in ((hashed, ["--require-hashes"]), (plain, [])):
                if lines:
                    self._run(lines, "--no-deps", *flags, *more, tools=tools, variables=variables)
        except (BadPin, Lacking, UvUnusable) as error:
            if not source:
                raise
            hint = f"the host cannot install from {source}: build with --wheels"
            raise error if isinstance(error, FailedBuild) else BadPin(error.message, hint) from None

    def _run(
        self,
        lines: Sequence[str],
        *flags: str,
        tools: Tools | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        tools = tools or self._tools
        (self._venv / "requirements.txt").write_text("".join(f"{x}\n" for x in lines), "utf-8")
        # By a relative name, because uv splits this argument at spaces.
        command = [*self._command, *flags, *tools.indexes.flags(), "-r", "requirements.txt"]
        run_installer(command, tools, self._venv, variables)
