"""`--resume`: today's code, with an earlier job's files, command, variables and resources."""

from __future__ import annotations

import os
import pickle
import shlex
import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import FUNCTION, Manifest
from bundle_runner.formats.rundir import AwaitedPoint
from bundler.config.headers.sbatch import COMMAND_LINE
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.contents.arguments import Call, bind
from bundler.contents.code import Code
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import Record
from bundler.jobs.stored_bundle import StoredContents
from bundler.launch.following import inputs_of
from bundler.launch.request import Dependencies, Prerequisite, Progress, Request, Resumption
from bundler.launch.resumed_files import hashes_in, resumed_files, written_in
from bundler.launch.variables import variables_to_send
from bundler.project.variables import plain_name
from bundler.scan.entries.command_line import is_script_name
from bundler.scan.entries.function import parse_target
from bundler.transfer.fetch import read_whole


def project_of(folder: str, name: str, subfolder: str) -> Project:
    """Today's copy of the project that something was shipped from: this one, or else that one."""
    here = Project.around()
    if name == here.name and (here.root / subfolder).is_dir():
        return Project.around(here.root / subfolder)
    if not os.path.isdir(folder):
        hint = "run this inside that project" + (f", {name}" if name else "")
        raise BundleError(f"it was shipped from {folder}, which is not here", hint)
    return Project.around(Path(folder))


def resuming(request: Request, resumption: Resumption, progress: Progress) -> Request:
    """Fills in all that the request does not say itself."""
    job, record = JobHandle(resumption.record, resumption.call), resumption.record
    _refuse_unless_one(job, request)
    job.look()
    stored = StoredContents.of(job.host, record)
    manifest = stored.manifest
    had = _resources_of(job, replace(request, bundle=stored))
    code = request.code if request.bundle else _code(request.code, resumption.words, stored, job)
    is_same_entry = _is_same_entry(replace(request, code=code), stored)
    given = request.given.over_earlier(had if is_same_entry else replace(had, name=None))
    if had.array and not request.given.array:
        whole = record.work.whole_array or record.resources.array
        request = replace(request, work=replace(request.work, whole_array=whole))
    after = _files_of(job, any(each.gives_files for each in request.after), progress)
    request = replace(request, to_resume=None, resumed=record, given=given)
    request = replace(request, after=(*request.after, *after))
    if request.bundle:
        progress.done("resume", f"job {job.id}")
        return request
    progress.done("resume", f"job {job.id}, with today's code: {_title(code)}")
    request = replace(request, code=code)
    written = set(written_in(job.host, [job.home] if job.home else []))
    files = resumed_files(written, hashes_in(manifest), code, progress)
    variables = _variables_left_here(request, record, manifest, progress)
    return replace(request, resumed_files=files._replace(left_here=(*files.left_here, *variables)))


def _refuse_unless_one(job: JobHandle, request: Request) -> None:
    work, record = job.record.work, job.record
    if work.is_map and job.call is None:
        hint = f"resume one, as {record.name_of(0)}; `bundle retry` repeats those that failed"
        raise BundleError(f"job {job.id} has many calls, each with its own files", hint)
    if work.is_worker or not (work.is_single or work.is_map) or work.is_notebook:
        raise BundleError(f"job {job.id} is not one call or command", "name another job")
    if request.work.calls or not request.work.is_single:
        raise BundleError("only one call or command can resume a job", "submit it by itself")
    if record.resources.workdir:
        hint = "its files are still there: ship it again with the same --workdir"
        raise BundleError(f"job {job.id} has run in --workdir {record.resources.workdir}", hint)


def _is_same_entry(request: Request, stored: StoredContents) -> bool:
    """Whether the request runs the same script or function as the earlier job."""
    code, entry = request.code, stored.manifest.entry
    if request.bundle:
        return request.bundle.manifest.entry.name == entry.name
    if code.commands:
        return _program_of(code.commands[0]) == _program_of(stored.record.work.command)
    if callable(code.target):
        return entry.name.endswith(f":{getattr(code.target, '__qualname__', '')}")
    return code.target is None or _name_of(code.target, code) == entry.name


def _program_of(command: Sequence[str]) -> str:
    """Its script or module, or else its first word."""
    pairs = zip(("", *command), command, strict=False)
    named = (word for before, word in pairs if before == "-m" or is_script_name(word))
    return os.path.normpath(next(named, "".join(command[:1])))


def _name_of(target: str, code: Code) -> str:
    """`train.py:fit` is `train:fit`."""
    parsed = parse_target(target, code.project.cwd)
    return f"{parsed.module}:{parsed.qualname}"


def _resources_of(job: JobHandle, with_its_bundle: Request) -> Resources:
    """Without what a header or a hold gave it, since today's header or hold counts."""
    had = job.record.resources
    of_header = replace(with_its_bundle, given=Resources(), work=job.record.work).wanted
    if had.array and job.call is not None:
        had = replace(had, array=str(job.record.indices[job.call]))
    own = replace(had.without(of_header), on=None, rebuild_env=None, cache=None, as_written={})
    if with_its_bundle.given.on:
        return Resources(**{name: getattr(own, name) for name in _NOT_OF_A_HOLD})
    return own


# What a job keeps when it is resumed in a hold, whose allocation is another.
_NOT_OF_A_HOLD = (
    *("name", "array", "modules", "env", "secrets", "mounts", "image", "venv", "ray", "per"),
    *("tasks", "guard", "pull", "metrics", "preflight", "signal"),
)


def _files_of(job: JobHandle, has_other_inputs: bool, progress: Progress) -> Dependencies:
    record, calls = job.record, job.record.work.calls
    if record.work.homes:
        name, cluster = record.point_name(job.call or 0), record.address.name
        home = record.work.homes[job.call or 0]
        return (AwaitedPoint(name, home, cluster, None, False, True, is_resumed=True),)
    inputs = record.task_file(rundir.INPUTS, job.task or 0)
    if job.known().has_ended and job.host.sizes([inputs]) == [None]:
        progress.note(f"job {job.id} never began, so this one starts where that would have")
        kept = (each for each in inputs_of(record) if each.is_resumed or not has_other_inputs)
        return tuple(kept)
    is_packed = calls and calls.per_task > 1
    checkpoint = f"{rundir.CHECKPOINT}/{job.call}" if is_packed else rundir.CHECKPOINT
    return (Prerequisite(record, job.call, False, True, checkpoint),)


def _code(code: Code, words: tuple[str, ...], stored: StoredContents, job: JobHandle) -> Code:
    record, manifest = stored.record, stored.manifest
    data = tuple(each.path for each in manifest.data)
    had = record.content or Content(data=data, exclude=manifest.excluded)
    content = code.content.over(had)
    lists = {k: tuple(dict.fromkeys(v)) for k, v in vars(content).items() if isinstance(v, tuple)}
    code = replace(code, content=replace(content, **lists))  # type: ignore[arg-type]
    command = _command_of(record, manifest)
    if code.commands:
        [named] = code.commands
        return replace(code, commands=(command,)) if not named[1:] and named[0] in command else code
    if callable(code.target) or (
        code.target and _name_of(code.target, code) != manifest.entry.name
    ):
        return code
    if record.work.homes:
        hint = "name the sweep or one of its points, which `bundle status` lists"
        raise BundleError(f"job {job.id} is no longer a point of its sweep", hint)
    if words and _is_whole_command(words, command):
        return replace(code, commands=(words,))
    if command:
        if words and _is_shell_line(command):
            hint = "give the whole command after --"
            raise BundleError(f"job {job.id} ran a shell line, which takes no more words", hint)
        return replace(code, commands=((*command, *words),))
    if words:
        raise BundleError(f"job {job.id} called a function", "give arguments with --arg NAME=VALUE")
    earlier = _arguments_of(stored, job)
    # Texts are read later, by today's annotations.
    merged = earlier | bind(manifest.entry, Call(code.call.args, code.call.kwargs), earlier)
    args = [value for key, value in merged.items() if isinstance(key, int)]
    keywords = {key: value for key, value in merged.items() if isinstance(key, str)}
    call = replace(code.call, args=args, kwargs=keywords)
    return replace(code, target=code.target or manifest.entry.name, call=call)


def _command_of(record: Record, manifest: Manifest) -> tuple[str, ...]:
    """As it was typed, so with the options that were given to `sbatch`."""
    script, command = manifest.script, record.work.command
    given = [d for d in script.header if d.where == COMMAND_LINE] if script else []
    if not (script and given):
        return command
    options = [f"--{each.name}" + f"={each.value}" * (each.value is not None) for each in given]
    arguments = command[command.index(script.path) :] if script.path in command else ()
    return ("sbatch", *options, *arguments)


def _is_whole_command(words: Sequence[str], earlier: Sequence[str]) -> bool:
    if _is_shell_line(earlier):
        line = " ".join(words)
        program = next((word for word in line.split() if "=" not in word), "")
        return bool(shutil.which(program) or is_script_name(program) or set(line) & set(";&|"))
    if words[0].startswith("-") or "=" in words[0]:
        return False
    return words[0] in earlier[:1] or any(is_script_name(w) and os.path.isfile(w) for w in words)


def _is_shell_line(command: Sequence[str]) -> bool:
    return len(command) == 1 and len(command[0].split()) > 1 and not os.path.isfile(command[0])


def _arguments_of(stored: StoredContents, job: JobHandle) -> dict[int | str, object]:
    hint = f"resume it from Python, as FUNCTION.options(resume={job.id!r})(...)"
    if job.record.work.calls or any(file.path == FUNCTION for file in stored.manifest.files):
        raise BundleError(
            f"job {job.id} was called from a program, with that program's state", hint
        )
    arguments: dict[int | str, object] = {}
    for path in stored.spec.arguments:
        try:
            arguments |= pickle.loads(read_whole(job.host, path))
        except BundleError:
            raise
        except Exception as error:
            message = f"the arguments of job {job.id} cannot be loaded here: {error}"
            raise BundleError(message, hint) from None
    return arguments


def _title(code: Code) -> str:
    if code.commands:
        return shlex.join(code.commands[0])
    return str(getattr(code.target, "__qualname__", code.target))


def _variables_left_here(
    request: Request, record: Record, earlier: Manifest, progress: Progress
) -> Collection[str]:
    """The run goes on with the variables that it had, whatever this shell has now."""
    added = {plain_name(name) for name in variables_to_send(earlier, request)}
    had, given = record.resources.env, request.given.env
    changed = {n for n, value in had.items() if given[n] == value != os.environ.get(n, value)}
    if names := sorted(added | changed):
        flags = " ".join(f'--setenv {name}="${name}"' for name in names)
        progress.note(
            f"the job goes on with the variables that it had; to change them, add {flags}"
        )
    return added
