"""Gathers a bundle's contents: it pickles the call, scans the code, and pins the packages."""

from __future__ import annotations

import functools
import io
import os
import pickle
import re
import subprocess
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import bundle_runner
from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import (
    CALL,
    FUNCTION,
    MOST_MANIFEST_BYTES,
    MOST_MEMBERS,
    MOST_UNPACKED_BYTES,
    PYTHON_VERSION,
    REQUIREMENTS,
    RUNNER,
    SOURCES,
    WHEELS,
    Entry,
    Global,
    Manifest,
    Model,
    requirements_text,
)
from bundler.config.resources import Resources
from bundler.config.units import counted
from bundler.contents.arguments import bind, misfit, spelled_out
from bundler.contents.code import Code, ForJob
from bundler.contents.listing import Contents, GitState, Payload, Provenance, reporting_disk_errors
from bundler.contents.manifests import manifest_of
from bundler.pin.conda import OtherPython
from bundler.pin.pinner import Pins, pin
from bundler.project.inventory import Inventory, is_settled, python_files_in, stamp_of
from bundler.scan.entries.command_line import command_entry, job_script_of
from bundler.scan.entries.function import find_entry, parse_target
from bundler.scan.findings import MINOR_CODES, Findings, Severity
from bundler.scan.modules.environment import running_environment
from bundler.scan.roots import Extras
from bundler.scan.scanner import Scan, scan
from bundler.scan.workspace import OWN_PYTHON, Workspace, open_workspace, too_large
from bundler.serialize import Arguments, Origin

if TYPE_CHECKING:
    from bundler.serialize.packing import Packer


_NO_ENTRY = Entry("bundler:anything", "(...)", None, kind="pickled")
_LARGEST_IN_MEMORY, _MOST_IN_MEMORY = 4 << 20, 32 << 20
_PLACES = {
    "bootstrap.py": "__main__.py",
    "in_job.py": "bundler/__init__.py",
    "at_start.py": "sitecustomize.py",
}


def gather_contents(code: Code, job: ForJob | None, inventory: Inventory | None = None) -> Contents:
    workspace = workspace_for(code, inventory)
    if job:
        workspace = replace(workspace, host_glibc=job.host_glibc, gpus=job.gpus)
    elif workspace.content.gpu_build == "auto":  # There is no site, so no card is known.
        workspace = replace(workspace, gpus=tuple)
    try:
        with reporting_disk_errors():
            return _gather(workspace, code, job)
    except OtherPython as error:
        if workspace.python_origin != OWN_PYTHON or callable(code.target) or code.packer:
            raise
        content = replace(code.content, python=error.version)
        return gather_contents(replace(code, content=content), job, inventory)
    finally:
        workspace.parser.save()


def workspace_for(code: Code, inventory: Inventory | None = None) -> Workspace:
    project = code.project
    target = parse_target(code.target, project.cwd) if isinstance(code.target, str) else None
    roots = [target.root] if target and target.root else []
    content, environment = code.content.over(project.content), code.activated or code.environment
    return open_workspace(project, environment or running_environment(), content, roots, inventory)


def packer_for(code: Code) -> Packer:
    return _new_packer(workspace_for(code))


def _gather(workspace: Workspace, code: Code, job: ForJob | None) -> Contents:
    entry = _entry(workspace, code)
    minor_codes = frozenset() if workspace.scope == "minimal" else MINOR_CODES
    if job and job.has_inputs:
        minor_codes |= {"missing-file"}
    findings = Findings(entry.name, workspace.project, minor_codes=minor_codes)
    if code.script and not code.activated:
        findings.host_environment = code.script.environment
    arguments = bind(entry, code.call)
    if problem := code.is_whole_call and misfit(entry, arguments):
        severity: Severity = "warning" if entry.decorated else "error"
        findings.report(severity, "signature", findings.root, problem.message, problem.hint)

    packed = _pack(workspace, code, entry, arguments)
    commands = tuple(command_entry(workspace, words).command for words in code.commands)
    _refuse_other_headers(code)
    resources = job.resources if job else Resources()
    extras = replace(packed.extras, commands=commands, script=code.script)
    extras = replace(extras, job=resources, is_for_job=bool(job), arguments=arguments)
    is_live = callable(code.target) or bool(code.packer)
    extras = replace(extras, is_live=is_live, is_whole_call=code.is_whole_call)
    extras = replace(extras, has_inputs=bool(job and job.has_inputs), is_called=code.is_called)
    extras = replace(extras, planned_calls=code.planned_calls)
    found = scan(workspace, entry, extras, findings)
    pins = pin(workspace, found, findings, is_command=bool(entry.command))
    _note_widening(found, pins, findings)
    models, absent_models = _models(workspace, found, pins, findings)

    payloads = (*packed.payloads, *_payloads(workspace, found, pins))
    payloads = tuple(sorted(payloads, key=lambda payload: payload.member.path))
    manifest = manifest_of(workspace, entry, extras, found, pins, models, payloads, findings)
    is_sent = {f"{entry.module}.{name}": False for name in entry.reads} | packed.is_sent
    listed = (
        Global(name, "sent" if sent else "imported") for name, sent in sorted(is_sent.items())
    )
    manifest, raw_manifest = replace(
        manifest, globals=tuple(listed), absent_models=absent_models
    ).sealed()
    _refuse_if_unreadable(manifest, raw_manifest)
    provenance = replace(
        packed.provenance,
        import_path=tuple(workspace.environment.path),
        data_files=_data_files(found, payloads),
        used_data=found.used_data,
        listings=found.listings,
    )
    if job:
        git = _git_state(workspace.files, manifest)
        provenance = replace(provenance, git=git, arguments=spelled_out(arguments))
    return Contents(manifest, raw_manifest, provenance, payloads)


def _models(
    workspace: Workspace, found: Scan, pins: Pins, findings: Findings
) -> tuple[tuple[Model, ...], tuple[str, ...]]:
    has_hub = any(pin.key == "huggingface-hub" and not pin.optional for pin in pins.requirements)
    if not (found.downloads or workspace.content.models or has_hub):
        return (), ()
    from bundler.pin.models.pinning import pin_models

    return pin_models(workspace, found, findings, has_hub)


def _refuse_other_headers(code: Code) -> None:
    """A sweep's points share one bundle, and that keeps one header."""
    own = code.script.path if code.script else None
    for words in {words[:3] for words in code.commands[1:]}:
        if (other := job_script_of(words, code.project)) and other.path != own and other.header:
            message = f"the points run several scripts, so the header of {other.path} cannot count"
            raise BundleError(message, "give each job script a sweep of its own")


def _refuse_if_unreadable(manifest: Manifest, raw_manifest: bytes) -> None:
    """The reader has these limits."""
    if len(manifest.files) > MOST_MEMBERS:
        raise too_large(f"there are over {MOST_MEMBERS:,} files")
    if sum(member.size for member in manifest.files) > MOST_UNPACKED_BYTES:
        raise too_large(f"the files hold over {MOST_UNPACKED_BYTES >> 30} GiB")
    if len(raw_manifest) > MOST_MANIFEST_BYTES:
        raise too_large(f"listing the files takes over {MOST_MANIFEST_BYTES >> 20} MiB")


def _entry(workspace: Workspace, code: Code) -> Entry:
    unapplied = code.unapplied
    if isinstance(code.target, str):
        entry = find_entry(workspace, parse_target(code.target, code.project.cwd))
        unapplied = entry.unapplied
    elif code.target is not None:
        from bundler.contents.entries import entry_of

        entry = entry_of(workspace, code.target)
    elif not code.commands:
        entry = _NO_ENTRY
    elif code.call:
        raise BundleError("a command takes no --arg or --args", "put its arguments after --")
    elif code.content.slim:
        raise BundleError("--slim is for a function", "for a small bundle, use --scope minimal")
    else:
        entry = command_entry(workspace, code.commands[0])
    unset = (name for name in unapplied if getattr(workspace.content, name, None) in (None, ()))
    return replace(entry, unapplied=tuple(unset))


class _Packed(NamedTuple):
    """The pickles of a call, and what they need of the bundle."""

    payloads: list[Payload]
    extras: Extras
    is_sent: dict[str, bool]  # By the name of each global.
    provenance: Provenance


def _pack(workspace: Workspace, code: Code, entry: Entry, arguments: Arguments) -> _Packed:
    function = code.target if callable(code.target) else None
    if not (function or arguments or code.packer):
        call = Payload.of(CALL, pickle.dumps(arguments, protocol=5))
        return _Packed([call], Extras(), {}, Provenance(Origin(None, (entry.module,))))
    packer, is_by_name = code.packer or _new_packer(workspace), entry.kind != "pickled"
    if function and code.is_whole_call:
        pickled, pieces = packer.whole_call(function, is_by_name, arguments, code.call.generators)
    else:
        pieces = packer.arguments(arguments)
        pickled = packer.function(function, is_by_name) if function else None
    payloads = [Payload.of(CALL, pieces), *([Payload.of(FUNCTION, pickled)] if pickled else [])]
    # A script's function cannot be imported again, so a later job gets it by value.
    modules = (entry.module, *packer.gathered.modules)
    origin = Origin(None if is_by_name else function, modules, tuple(packer.class_ids))
    provenance = Provenance(origin, tuple(packer.jobs.values()))
    extras = packer.extras()
    if not is_by_name:
        from bundler.contents.entries import has_own_state

        extras = replace(extras, has_own_state=has_own_state(code.target))
    return _Packed(payloads, extras, packer.gathered.is_sent, provenance)


def _new_packer(workspace: Workspace) -> Packer:
    from bundler.serialize.packing import Packer  # A command needs none of the pickler's modules.

    return Packer(workspace)


def _payloads(workspace: Workspace, found: Scan, pins: Pins) -> Iterator[Payload]:
    yield Payload.of(PYTHON_VERSION, f"{workspace.target.python_name}\n".encode())
    yield Payload.of(REQUIREMENTS, requirements_text(pins.requirements))
    yield Payload.of(RUNNER, runner_zip())
    yield from (_wheel_payload(workspace, wheel) for wheel in pins.wheels)
    room = _MOST_IN_MEMORY
    for source, item in found.layout.sources.items():
        content = item.content
        # What is in memory can be sent even if the user edits it while the ship waits.
        if content is None and (size := item.file.stat().st_size) <= min(room, _LARGEST_IN_MEMORY):
            content, room = item.file.read_bytes(), room - size
        is_program = item.is_program or _is_program(item.file, content)
        payload = Payload.of(
            SOURCES + source.path, item.file if content is None else content, is_program
        )
        yield replace(payload, original=item.file)


def _data_files(found: Scan, payloads: Iterable[Payload]) -> dict[Path, str]:
    """The files that travel as they are on disk, and that no import reaches."""
    files = {item.file for item in found.layout.sources.values() if item.content is None}
    return {p.original: p.member.sha256 for p in payloads if p.original and p.original in files}


def _wheel_payload(workspace: Workspace, wheel: Path) -> Payload:
    """A wheel may be large, and is never edited in place, so its hash is remembered by `stat`."""
    status, read = wheel.stat(), functools.partial(Payload.of, WHEELS + wheel.name, wheel)
    if not is_settled(status):
        return read()
    return workspace.parser.remembered(repr((wheel, stamp_of(status))).encode(), "wheel", read)


def _note_widening(found: Scan, pins: Pins, findings: Findings) -> None:
    pin_count = sum(pin.optional for pin in pins.requirements)
    if found.widening and (found.widening.file_count or pin_count):
        files, optional = counted(found.widening.file_count, "file"), counted(pin_count, "pin")
        message = f"widened by {files} and {optional}, since {found.widening.reason}"
        findings.report("note", "widened", findings.root, message)


def _is_program(file: Path, content: bytes | None) -> bool:
    """Some file systems mark every file executable, which would change the bundle's bytes."""
    if content is None:
        with open(file, "rb") as stream:
            content = stream.read(4)
    return content.startswith((b"#!", b"\x7fELF")) and os.access(file, os.X_OK)


def _git_state(inventory: Inventory, manifest: Manifest) -> GitState | None:
    """Returns None if the project has no commit, or this machine has no git."""
    root = inventory.root
    if not inventory.may_have_git:
        return None
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "status"]
    command += ["--porcelain=v2", "--branch", "-uno"]
    try:
        status = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    lines = os.fsdecode(status).splitlines()
    commit = lines[0].removeprefix("# branch.oid ")
    code = (s.place for s in manifest.sources if s.place.endswith((".py", ".sh", ".ipynb")))
    names = (os.path.relpath(place, manifest.project) for place in code)
    own = (root / name for name in names if not name.startswith(".."))
    is_new = any(file not in inventory.tracked and file.exists() for file in own)
    is_changed = any(not line.startswith("#") for line in lines)
    remote_url = ""
    if any(pin.key == "wandb" for pin in manifest.requirements):
        asked = subprocess.run(
            ["git", "config", "remote.origin.url"], cwd=root, capture_output=True
        )
        remote_url = re.sub(r"(?<=://)[^/]*@|\?.*", "", os.fsdecode(asked.stdout).strip())
    return GitState(commit, is_new or is_changed, remote_url) if commit.isalnum() else None


@functools.cache
def runner_zip() -> bytes:
    files: dict[str, str] = {}
    # A user's module may import `compat`, and so must find it in the job.
    for package, folder in {
        "bundle_runner": os.path.dirname(bundle_runner.__file__),
        "bundler/compat": str(Path(__file__).parents[1] / "compat"),
    }.items():
        for entry in python_files_in(folder):
            name = package + entry.path.removeprefix(folder)
            if "/scripts/" not in name or entry.name in ("__init__.py", "metric_files.py"):
                files[_PLACES.get(entry.name, name)] = entry.path
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            with open(files[name], "rb", 0) as file:
                archive.writestr(zipfile.ZipInfo(name), file.read())
    return buffer.getvalue()
