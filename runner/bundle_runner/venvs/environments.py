"""The venv cache: ROOT/envs/KEY/BUILD/, published by naming BUILD in ROOT/envs/KEY/READY.

A venv cannot be moved, so each is made at a path of its own and never changed. One that was
cut short is named by no marker, and so is never used.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import NO_SPACE, HostError, quoted
from bundle_runner.formats import records, rundir
from bundle_runner.formats.manifest import WHEELS, Manifest, canonical_name
from bundle_runner.frozen import frozen
from bundle_runner.run import Run
from bundle_runner.system.lease import lease
from bundle_runner.system.shared_files import read_if_listed
from bundle_runner.venvs import node_copies
from bundle_runner.venvs.conda import CondaContents
from bundle_runner.venvs.indexes import Indexes
from bundle_runner.venvs.installer import VenvContents, install
from bundle_runner.venvs.interpreters import Interpreter, checked_environment, find_interpreter
from bundle_runner.venvs.tools import Tools, UvUnusable, find_uv

_INVENTORY = "FILES"
_DROPPED = "DROPPED"  # The names of the optional pins that could not be had.
_LAYOUT = 5  # Of what we ourselves put into a venv.

Say = Callable[[str], None]
_SECONDS = 600


@frozen
class ReadyVenv:
    """A venv that is ready, and a summary of it for the user."""

    venv: Path
    summary: str

    @property
    def dropped(self) -> str:
        with suppress(FileNotFoundError):
            return (self.venv / _DROPPED).read_text("utf-8")
        return ""


def ensure_environment(
    run: Run, say: Say, rebuild: bool = False, may_ask_laptop: bool = False
) -> ReadyVenv:
    if run.spec.venv:
        return ReadyVenv(*checked_environment(run, run.spec.venv))
    try:
        environment = _cached_environment(run, say, rebuild, may_ask_laptop)
        # Clean-up reads these: when it was last used, and which jobs use it.
        os.utime(environment.venv)
        (run.folder / rundir.VENVS).mkdir(exist_ok=True)
        (run.folder / rundir.VENVS / environment.venv.name).touch()
    except OSError as error:
        raise HostError(f"the venv could not be made: {error}", NO_SPACE) from None
    return environment


def _cached_environment(run: Run, say: Say, rebuild: bool, may_ask_laptop: bool) -> ReadyVenv:
    manifest, packages = run.manifest, run.spec.packages
    tools = Tools(Path(run.spec.root), packages.uv, packages.pip, _indexes(run))
    tools = replace(tools, may_ask_laptop=may_ask_laptop and not packages.private)
    recipe = _contents(run, _base(run, tools, say))
    contents, stage_env = _summary(recipe), run.spec.stage_env
    folder = tools.root / "envs" / _key(run, recipe)
    before = _published(folder)
    rebuild |= bool(before and _lacks_a_needed_pin(before, recipe))
    if before and not rebuild and _is_touched(before) and _is_intact(before):
        return ReadyVenv(before, f"reused ({contents})")
    folder.mkdir(parents=True, exist_ok=True)
    with lease(folder / "LEASE", lambda: say("waiting for another job to make the venv")):
        venv = _published(folder)
        if venv and venv != before and not _lacks_a_needed_pin(venv, recipe):
            return ReadyVenv(venv, f"reused ({contents})")
        why = ", as files have vanished from it" if before and not rebuild else ""
        again = " again" if before else ""
        say(f"making the venv{again}{why} ({contents})")
        base = recipe.base
        uv = find_uv(tools, base.path if isinstance(base, Interpreter) else sys.executable)
        # A purge that took a venv's files may have taken the cache's copies too. And a cache has
        # as many files as the venv that `stage_env` keeps off the shared disk.
        tools = replace(tools, uses_cache=before is None and not stage_env)
        try:
            venv = _build(recipe, folder, replace(tools, uv=uv), stage_env, say)
        except UvUnusable as error:
            say(f"note: uv failed here, so pip is used{quoted(error.message, 3)}")
            venv, uv = _build(recipe, folder, replace(tools, uv=None), stage_env, say), None
    makers = ("micromamba and " if manifest.conda else "") + ("uv" if uv else "pip")
    return ReadyVenv(venv, f"made with {makers} ({contents})")


def _contents(run: Run, base: Interpreter | CondaContents) -> VenvContents:
    manifest, packages, ray = run.manifest, run.spec.packages, run.spec.ray
    pins = manifest.pip_pins(ray)
    wheels = {name: run.code / path for name, path in manifest.wheels.items()}
    by_url = {pin.key for pin in pins if pin.url}  # The others are found among `find_links`.
    wheels |= {name: file for name, file in _wheels_in(packages.uploaded) if name in by_url}
    wheels |= dict(_wheels_in(packages.private))
    unresolved, dependencies = tuple(manifest.unresolved_pins(ray)), _dependencies(manifest)
    return VenvContents(base, tuple(pins), unresolved, wheels, manifest.runtime, dependencies)


def _wheels_in(folder: str | None) -> Iterator[tuple[str, Path]]:
    if folder:
        yield from ((canonical_name(w.name.split("-")[0]), w) for w in Path(folder).glob("*.whl"))


def _dependencies(manifest: Manifest) -> dict[str, set[str]]:
    found = defaultdict(set)
    for edge in manifest.graph:
        if edge.source.startswith("dist:"):
            found[edge.source.removeprefix("dist:")].add(edge.target.removeprefix("dist:"))
    return found


def _lacks_a_needed_pin(venv: Path, recipe: VenvContents) -> bool:
    """A pin that was optional for the job that made the venv may not be so for this one."""
    dropped = ReadyVenv(venv, "").dropped.split(", ")
    return any(pin.key in dropped and not pin.optional for pin in recipe.pins)


def _summary(recipe: VenvContents) -> str:
    pins = f"{len(recipe.pins)} {'pin' if len(recipe.pins) == 1 else 'pins'}"
    if isinstance(recipe.base, Interpreter):
        return f"Python {recipe.base.version}, {pins}"
    python = next(pin.version for pin in recipe.base.pins if pin.name == "python")
    return f"Python {python}, {len(recipe.base.pins)} conda packages, {pins}"


def _base(run: Run, tools: Tools, say: Say) -> Interpreter | CondaContents:
    if run.manifest.conda:
        return CondaContents(run.manifest.conda, run.manifest.platform, run.spec.packages.conda)
    version, preferred = run.manifest.python_name, run.spec.packages.pythons
    try:
        return find_interpreter(version, [*preferred, *installed_pythons(tools.root, version)])
    except HostError:
        # A host that is set up to use no index must not download a Python either.
        if tools.indexes.offline or not install_python(tools.root, version, find_uv(tools), say):
            raise
    return find_interpreter(version, installed_pythons(tools.root, version))


def _build(
    recipe: VenvContents, folder: Path, tools: Tools, stage_env: str | None, say: Say
) -> Path:
    venv = folder / os.urandom(4).hex()
    try:
        with (
            node_copies.reserved(stage_env, venv.name) if stage_env else nullcontext(venv) as place
        ):
            dropped = install(recipe, place, tools, say)
            if stage_env:
                node_copies.pack(place, venv)
        if dropped:
            (venv / _DROPPED).write_text(", ".join(pin.key for pin in dropped), "utf-8")
        (venv / _INVENTORY).write_bytes(b"\0".join(_files_in(venv)))
    except BaseException:
        shutil.rmtree(venv, ignore_errors=True)
        raise
    records.publish(folder / "READY", venv.name.encode())
    return venv


def _published(folder: Path) -> Path | None:
    name = read_if_listed(folder / "READY")
    return None if name is None else folder / name.decode()


def _is_touched(venv: Path) -> bool:
    """Keeps a clean-up from taking the venv from now on. Returns False if it has gone."""
    with suppress(FileNotFoundError):
        os.utime(venv)
        return True
    return False


def _is_intact(venv: Path) -> bool:
    """Listing folders costs a shared file system far less than a stat of each file."""
    expected, top = defaultdict(set), bytes(venv)
    with suppress(FileNotFoundError, NotADirectoryError):
        for path in (venv / _INVENTORY).read_bytes().split(b"\0"):
            folder, _, name = path.rpartition(b"/")
            expected[folder].add(name)
        has_python = (venv / "bin/python").exists() or (venv / node_copies.ARCHIVE).exists()
        return has_python and all(
            names.issubset(os.listdir(top + folder)) for folder, names in expected.items()
        )
    return False


def _files_in(venv: Path) -> Iterator[bytes]:
    top = bytes(venv)
    for folder, subfolders, files in os.walk(top):
        subfolders[:] = [name for name in subfolders if name != b"__pycache__"]
        yield from (folder[len(top) :] + b"/" + name for name in files)


def _indexes(run: Run) -> Indexes:
    manifest, packages = run.manifest, run.spec.packages
    embedded = (str(run.code / WHEELS),) if _wheel_hashes(run) else ()
    if packages.uploaded:
        return Indexes(find_links=(packages.uploaded, *embedded), offline=True)
    if embedded and all(
        canonical_name(p.name) in manifest.wheels for p in manifest.pip_pins(run.spec.ray)
    ):
        return Indexes(find_links=embedded, offline=True)
    indexes = Indexes.of_this_machine()
    if packages.find_links or packages.index_url:
        url, links = packages.index_url, packages.find_links
        indexes = replace(indexes, url=url, extra_urls=(), find_links=links, offline=not url)
    return replace(indexes.adding(manifest.indexes), find_links=embedded + indexes.find_links)


def _wheel_hashes(run: Run) -> list[str]:
    return [file.sha256 for file in run.manifest.files if file.path.startswith(WHEELS)]


def _key(run: Run, recipe: VenvContents) -> str:
    packages = run.spec.packages
    machine = [os.uname().machine, platform.libc_ver(), packages.modules, packages.image]
    origin = [packages.index_url, packages.find_links, run.manifest.indexes, _wheel_hashes(run)]
    # Why a pin is there, and which extras brought the others, changes nothing that is installed.
    lines = [[pin.key, pin.version, pin.url, pin.hashes, pin.index] for pin in recipe.pins]
    order = [[pin.spec for pin in recipe.unresolved], recipe.runtime.installed_last]
    base = recipe.base
    files = [[p.url, p.sha256] for p in base.pins] if isinstance(base, CondaContents) else base
    parts = [_LAYOUT, lines, order, files, machine, origin]
    if run.spec.stage_env:
        parts.append(str(node_copies.folder_for_copies(run.spec.stage_env)))
    return records.identify(parts)[:16]


def installed_pythons(root: Path, version: str) -> list[str]:
    with suppress(FileNotFoundError):
        return [_marker(root, version).read_text()]
    return []


def install_python(root: Path, version: str, uv: str | None, say: Callable[[str], None]) -> bool:
    """As with a venv, it is made at a path of its own and then named by a marker."""
    marker = _marker(root, version)
    marker.parent.mkdir(parents=True, exist_ok=True)
    folder = marker.parent / os.urandom(4).hex()
    installers = [(uv, ["python", "install", "--no-bin", f"--install-dir={folder}", version])]
    package = f"python-freethreading={version[:-1]}" if version[-1] == "t" else f"python={version}"
    conda = ["create", "-y", "-q", f"--prefix={folder}", "-c", "conda-forge", package]
    installers += [(shutil.which(tool), conda) for tool in ("micromamba", "mamba", "conda")]
    for tool, arguments in installers:
        if not tool:
            continue
        say(f"installing Python {version} with {os.path.basename(tool)}")
        with suppress(subprocess.SubprocessError):
            subprocess.run(
                [tool, *arguments],
                env={"UV_HTTP_RETRIES": "0", **os.environ},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
                timeout=_SECONDS,
            )
            for python in (*folder.glob("bin/python3"), *folder.glob("*/bin/python3")):
                records.publish(marker, bytes(python))
                return True
        shutil.rmtree(folder, ignore_errors=True)
    return False


def _marker(root: Path, version: str) -> Path:
    return root / "pythons" / f"{version}-{os.uname().machine}"
