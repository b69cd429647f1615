"""Builds a bundle: scan, pin, pack. Every front end comes through `build_bundle`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from bundle_runner.errors import BundleError, is_disk_full
from bundle_runner.formats.manifest import (
    CALL,
    COMMAND_FORMAT,
    CONDA_FORMAT,
    DATA_FORMAT,
    FUNCTION,
    FUNCTION_FORMAT,
    OUTSIDE_DATA_FORMAT,
    PYTHON_VERSION,
    REQUIREMENTS,
    RUNNER,
    RUNNER_VERSION,
    SOURCES,
    WHEELS,
    Entry,
    Global,
    Manifest,
)
from bundler.archive import data_sets
from bundler.archive.arguments import Call, bind, misfit, spelled_out, summarize
from bundler.archive.entries import entry_of
from bundler.archive.git_state import git_state
from bundler.archive.gzip_stream import GZIP_HEADER
from bundler.archive.reader import BundleFile
from bundler.archive.reasons import Reasons
from bundler.archive.runner_zip import runner_zip
from bundler.archive.validation import is_inside, requirements_text
from bundler.archive.writer import Payload, write_bundle
from bundler.config.folders import cache_folder
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.config.units import counted
from bundler.pin.conda.declared import OtherPython
from bundler.pin.pinner import Pins, pin
from bundler.scan.codes import MINOR_CODES
from bundler.scan.entries.command_line import command_entry
from bundler.scan.entries.function import Target, find_entry, parse_target
from bundler.scan.findings import Findings, Severity
from bundler.scan.layout import BundledFile
from bundler.scan.modules.environment import Environment
from bundler.scan.relocations import relocations
from bundler.scan.roots import Extras
from bundler.scan.scanner import Scan, scan
from bundler.scan.workspace import OWN_PYTHON, Workspace, open_workspace
from bundler.serialize import Arguments
from bundler.serialize.job_results import Origin
from bundler.serialize.packing import Packer

_NO_ENTRY = Entry("bundler:anything", "(...)", None, kind="pickled")


@dataclass(frozen=True)
class BuildRequest:
    """What to bundle, and from which project and environment."""

    project: Project
    environment: Environment
    target: str | Callable[..., object] | None  # None where there is no one function.
    call: Call
    content: Content
    packer: Packer | None = None  # It has packed other calls, which the bundle is to serve too.
    is_whole_call: bool = True  # Otherwise more arguments are to come, or it is never called.
    unapplied: tuple[str, ...] = ()  # Options of the function's decorator that are ignored.
    # To be run among the bundle's files. With no `target`, the first is the bundle's entry.
    commands: tuple[tuple[str, ...], ...] = ()
    job: Resources = field(default_factory=Resources)  # Where it is built for one job.
    has_inputs: bool = False  # That job gets an earlier one's files.
    host_glibc: Callable[[], int | None] = lambda: None  # Asked only if an index has to be.


def build_bundle(request: BuildRequest, output: Path | None) -> BundleFile:
    """With no `output`, the file lasts as long as the BundleFile does."""
    if output and output.is_file() and not _may_replace(output):
        raise BundleError(f"{output} exists, and is no bundle", "write to another file")
    given = request.target
    target = parse_target(given, request.project.cwd) if isinstance(given, str) else given
    roots = [target.root] if isinstance(target, Target) and target.root else []
    content = request.content.over(request.project.content)
    workspace = open_workspace(request.project, request.environment, content, roots)
    workspace = replace(workspace, host_glibc=request.host_glibc)
    packer, function = request.packer or Packer(workspace), None
    try:
        if isinstance(target, Target):
            entry = find_entry(workspace, target)
        elif request.commands and not target:
            entry = _command_entry(workspace, request)
        else:
            entry, function = entry_of(workspace, target) if target else _NO_ENTRY, target
        named = entry.unapplied if isinstance(target, Target) else request.unapplied
        unset = (name for name in named if getattr(content, name, None) in (None, ()))
        entry = replace(entry, unapplied=tuple(unset))
        manifest, payloads, mode = _gather(
            workspace, entry, function, request, packer, output is None
        )
        manifest, raw_manifest = manifest.sealed()
        # By its module alone, a script's function could not be loaded again.
        by_value = function if entry.kind == "pickled" else None
        origin = Origin(by_value, (entry.module, *packer.gathered.modules), tuple(packer.class_ids))
        path = _write(raw_manifest, payloads, output, mode)
        jobs, import_path = tuple(packer.jobs.values()), tuple(request.environment.path)
        bundle = BundleFile(path, manifest, raw_manifest, origin, jobs, import_path)
        if output is None:
            git, arguments = git_state(request.project.root, manifest), bind(entry, request.call)
            bundle = temporary(replace(bundle, git=git, arguments=spelled_out(arguments)))
        return bundle
    except OtherPython as error:
        if workspace.python_origin != OWN_PYTHON or function or request.packer:
            raise
        content = replace(request.content, python=error.version)
        return build_bundle(replace(request, content=content), output)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        is_full = is_disk_full(error)
        hint = (
            "this machine's disk is full: free some space" if is_full else "check its permissions"
        )
        raise BundleError(f"the bundle could not be built: {where}{error.strerror}", hint) from None
    finally:
        workspace.parser.save()


def temporary(bundle: BundleFile) -> BundleFile:
    """Its file is removed along with it."""
    weakref.finalize(bundle, _remove, bundle.path, os.getpid())
    return bundle


def temporary_path() -> Path:
    return cache_folder("building") / f"{os.urandom(8).hex()}.bundle.tar.gz"


def _command_entry(workspace: Workspace, request: BuildRequest) -> Entry:
    if request.call:
        raise BundleError("a command takes no --arg or --args", "put its arguments after --")
    if request.content.slim:
        raise BundleError("--slim is for a function", "for a small bundle, use --scope minimal")
    return command_entry(workspace, request.commands[0])


def _gather(
    workspace: Workspace,
    entry: Entry,
    function: Callable[..., object] | None,
    request: BuildRequest,
    packer: Packer,
    is_for_job: bool,
) -> tuple[Manifest, list[Payload], int]:
    """Returns the manifest, the files' contents, and the widest mode for the bundle's file."""
    minor_codes = frozenset() if workspace.scope == "minimal" else MINOR_CODES
    if request.has_inputs:
        minor_codes |= {"missing-file"}
    findings = Findings(entry.name, workspace.project, minor_codes=minor_codes)
    arguments = bind(entry, request.call)
    if problem := request.is_whole_call and misfit(entry, arguments):
        severity: Severity = "warning" if entry.decorated else "error"
        findings.report(severity, "signature", findings.root, problem.message, problem.hint)
    if function and request.is_whole_call:
        pickled, call = packer.whole_call(function, entry.kind != "pickled", arguments)
    else:
        call = packer.arguments(arguments)
        pickled = packer.function(function, entry.kind != "pickled") if function else None
    payloads = [Payload.of(CALL, call), *([Payload.of(FUNCTION, pickled)] if pickled else [])]
    commands = tuple(command_entry(workspace, words).command for words in request.commands)
    extras = replace(packer.extras(), commands=commands, job=request.job, is_for_job=is_for_job)
    found = scan(workspace, entry, extras, findings)
    pins = pin(workspace, found, findings, is_command=bool(entry.command))
    _note_widening(found, pins, findings)
    payloads += [
        Payload.of(PYTHON_VERSION, f"{workspace.target.python}\n".encode()),
        Payload.of(REQUIREMENTS, requirements_text(pins.requirements)),
        Payload.of(RUNNER, runner_zip()),
        *(Payload.of(WHEELS + wheel.name, wheel) for wheel in pins.wheels),
    ]
    for source, item in found.layout.sources.items():
        is_program = item.is_program or _is_program(item)
        content = item.file if item.content is None else item.content
        payloads.append(Payload.of(SOURCES + source.path, content, is_program))
    manifest = _describe(workspace, entry, arguments, extras, found, pins, payloads, findings)
    is_sent = {f"{entry.module}.{name}": False for name in entry.reads} | packer.gathered.is_sent
    listed = (
        Global(name, "sent" if sent else "imported") for name, sent in sorted(is_sent.items())
    )
    return replace(manifest, globals=tuple(listed)), payloads, _mode_for(found)


def _note_widening(found: Scan, pins: Pins, findings: Findings) -> None:
    pin_count = sum(pin.optional for pin in pins.requirements)
    if found.widening and (found.widening.file_count or pin_count):
        files, optional = counted(found.widening.file_count, "file"), counted(pin_count, "pin")
        message = f"widened by {files} and {optional}, since {found.widening.reason}"
        findings.report("note", "widened", findings.root, message)


def _describe(
    workspace: Workspace,
    entry: Entry,
    arguments: Arguments,
    extras: Extras,
    found: Scan,
    pins: Pins,
    payloads: Sequence[Payload],
    findings: Findings,
) -> Manifest:
    layout = found.layout
    data = data_sets.describe(workspace, layout.base, findings, found.reads_times)
    findings.raise_errors()
    relocated_paths, relocated_files = relocations(workspace, layout)
    for place in relocated_files:
        message = f"{place} holds an absolute path of this machine, which means the job's copy"
        findings.report("note", "absolute-path", findings.root, message)
    reasons = Reasons(findings, layout)
    manifest = Manifest(
        entry=entry,
        python=workspace.target.python,
        platform=workspace.target.platform,
        portable=found.is_portable and not (pins.requirements or pins.conda),
        files=tuple(
            sorted((payload.member for payload in payloads), key=lambda member: member.path)
        ),
        sources=tuple(layout.sources),
        import_roots=layout.import_roots,
        site_roots=layout.site_roots,
        venv_links=found.venv_links,
        sure_imports=found.sure_imports,
        host_programs=found.host_programs,
        folders=layout.folders,
        cwd=layout.cwd,
        requirements=pins.requirements,
        runtime=pins.runtime,
        indexes=pins.indexes,
        uses_ray=any(pin.name.lower() == "ray" and pin.direct for pin in pins.requirements),
        arguments=summarize(arguments),
        pickled_names=tuple(sorted(n for n in extras.names if not n.startswith("bundle_runner."))),
        graph=reasons.graph(),
        left_out=reasons.left_out(),
        warnings=reasons.notices("warning"),
        notes=reasons.notices("note") + reasons.notices("minor"),
        data=data,
        project=workspace.project.root.relative_to(layout.base).as_posix(),
        conda=pins.conda,
        extensions=found.extensions,
        variables=found.variables,
        reads_stdin=found.reads_stdin,
        runner=RUNNER_VERSION,
        globs=found.globs,
        host_inputs=found.host_inputs,
        relocations=relocated_paths,
        relocated=relocated_files,
        # Two clones differ in this order, so a bundle's file has it only if the code needs it.
        time_order=_time_order(found) if found.reads_times or extras.is_for_job else (),
        excluded=workspace.selection.exclude_patterns,
    )
    return replace(manifest, format=_first_format_for(manifest))


def _time_order(found: Scan) -> tuple[str, ...]:
    """The places of the data, from the oldest file to the newest."""
    used = {
        source.place: item.file
        for source, item in found.layout.sources.items()
        # Code that asks for times may do so in a folder that only widening sends.
        if item.file in found.used_data or (found.reads_times and item.content is None)
    }
    order = sorted(used, key=lambda place: (used[place].stat().st_mtime_ns, place))
    return tuple(order) if order[1:] else ()


def _first_format_for(manifest: Manifest) -> int:
    if not all(is_inside(each.path) for each in manifest.data):
        return OUTSIDE_DATA_FORMAT
    if manifest.conda or manifest.extensions:
        return CONDA_FORMAT
    if manifest.data:
        return DATA_FORMAT
    return COMMAND_FORMAT if manifest.entry.command else FUNCTION_FORMAT


def _mode_for(found: Scan) -> int:
    """A mode that lets only those read the bundle who can read all its files and their folders."""
    base, mode = found.layout.base, 0o666
    files = {item.file for item in found.layout.sources.values()}
    folders = {f for each in {file.parent for file in files} for f in (each, *each.parents)}
    for path in (*files, *(folder for folder in folders if base in folder.parents)):
        with suppress(FileNotFoundError):  # A generated file is not on disk.
            readers = path.stat().st_mode & 0o044
            mode &= 0o600 | readers | readers >> 1
    return mode


def _write(manifest: bytes, payloads: Sequence[Payload], output: Path | None, mode: int) -> Path:
    path = output or temporary_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bundle(path, manifest, payloads, mode if output else 0o600)
    return path.absolute()


def _may_replace(file: Path) -> bool:
    """An empty file, a bundle or a damaged one; not a source file named by mistake."""
    with open(file, "rb") as content:
        return file.name.endswith(".bundle.tar.gz") or content.read(10) in (b"", GZIP_HEADER)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child that is exiting.
        path.unlink(missing_ok=True)


def _is_program(item: BundledFile) -> bool:
    """Some file systems mark every file executable, which would change the bundle's bytes."""
    starts = (b"#!", b"\x7fELF")
    if item.content is not None:
        return item.content.startswith(starts) and os.access(item.file, os.X_OK)
    with open(item.file, "rb") as content:
        return os.access(item.file, os.X_OK) and content.read(4).startswith(starts)
