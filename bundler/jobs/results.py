"""What came of a call: its value, or its exception with a hint for what was not sent."""

from __future__ import annotations

import functools
import io
import os
import pickle
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_runner.errors import BundleError, HostError, JobError
from bundle_runner.formats import rundir
from bundle_runner.formats.rundir import Failure
from bundle_runner.lazy import regex
from bundler.config.project import Project
from bundler.jobs.job_records import Record
from bundler.jobs.status import RemoteTraceback, Status, job_error
from bundler.jobs.tracker import Tracker
from bundler.transfer.fetch import read_file
from bundler.transport.base import Span, Store
from bundler.transport.connect import with_reconnect

# The scanner is imported only after a failure, so that `status`, `result` and `pull` start faster.
if TYPE_CHECKING:
    from bundler.scan.workspace import Workspace

_LOG_BYTES = 8192
_MOST_PATHS = 3  # Of one line, each of which is looked for among the earlier jobs.
_MODULE = regex(r"(?:No module named|Error locating target) '?([\w.]+)")
_STOPPED_FOR_MODULE = regex(r"looks for the module (\w+),")
_DISTRIBUTION = regex(r"No package metadata was found for ([\w.-]+)")
_OF_A_PATH = regex(
    r"(?i)no such file|not ?found|does ?n.t exist|(cannot|could not|unable to) (find|open)"
)
_NOT_WRITABLE = regex(r"(?i)permission denied|read-only file system")
_WORD = regex(r"""'([^']+)'|"([^"]+)"|([\w./-]*\w)""")


def value_of(store: Store, tracker: Tracker, call: int | None) -> object:
    """Raises what the call raised. For a whole run of many calls, the list of their values."""
    calls = tracker.record.work.calls
    if call is None and calls and calls.count is not None:
        return [value_of(store, tracker, each) for each in range(calls.count)]
    status = tracker.status if call is None else tracker.call_status(call)
    if status.state != "succeeded":
        raise exception_of(store, tracker, call, status)
    return _unpickle(store, tracker, call, rundir.RESULT)


def view_of(store: Store, tracker: Tracker, call: int | None) -> rundir.ResultView:
    calls = tracker.record.work.calls
    if calls is None:
        content = _read(store, tracker.record, tracker.record.task_file(rundir.RESULT_VIEW))
        return rundir.parse(rundir.ResultView, b"".join(content))
    wanted = sorted(tracker.entries) if call is None else [call]
    views = [tracker.entries[each].view or rundir.ResultView("None", "null") for each in wanted]
    if call is not None:
        return views[0]
    from bundle_runner.calls.result_view import listed

    return listed(views)


def exception_of(store: Store, tracker: Tracker, call: int | None, status: Status) -> BaseException:
    error: object = None
    status = with_fix(store, tracker.record, tracker.task_of(call or 0), status)
    failure, name = status.failure, _name(tracker, call)
    if failure and failure.kind == "exception":
        # If the exception's class cannot be loaded here, its text is still shown.
        with suppress(BundleError):
            error = _unpickle(store, tracker, call, rundir.EXCEPTION)
    if not isinstance(error, Exception):
        error = job_error(name, status)
    if failure and failure.traceback:
        where = f"in job {name} on {tracker.record.address.name}"
        hint = f"\n  hint: {failure.hint}" if failure.hint else ""
        error.__cause__ = RemoteTraceback(f"{where}\n{failure.traceback.rstrip()}{hint}")
    return error


def require(store: Store, record: Record, path: str) -> None:
    if with_reconnect(lambda: store.sizes([path])) == [None]:
        message = f"{path} is not on {record.address.name}"
        raise HostError(message, "it may have been purged: ship the job again")


def _unpickle(store: Store, tracker: Tracker, call: int | None, name: str) -> object:
    record = tracker.record
    entry = None if call is None else tracker.entries.get(call)
    path = record.task_file(
        (entry.file or rundir.JOURNAL) if entry else name, tracker.task_of(call or 0)
    )
    content: Iterable[bytes] = (
        [entry.inline] if entry and not entry.file else _read(store, record, path)
    )
    try:
        if isinstance(content, list):
            return pickle.loads(content[0])
        return pickle.load(io.BufferedReader(_Chunks(content)))
    except (HostError, KeyboardInterrupt):
        raise
    except BaseException as error:  # Importing its class's module may call `sys.exit`.
        missing = getattr(error, "name", None) if isinstance(error, ImportError) else None
        job = _name(tracker, call)
        raise JobError(
            f"the result of job {job} cannot be loaded here: {error}",
            f"install or define {missing or 'what is missing'} here, and ask again: it stays in "
            f"{path}, and `bundle result {job}` shows it as text",
            "succeeded",
        ) from error


class _Chunks(io.RawIOBase):
    """Lets a pickle be loaded as it arrives, with no copy on this machine's disk."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = iter(chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _read(store: Store, record: Record, path: str) -> Iterator[bytes]:
    is_empty = True
    for chunk in read_file(store, Span(path)):
        is_empty = False
        yield chunk
    if is_empty:
        require(store, record, path)


def _name(tracker: Tracker, call: int | None) -> str:
    return tracker.record.name_of(call)


def with_fix(store: Store, record: Record, task: int, status: Status) -> Status:
    """The same status, with a hint in its failure if there is a flag to name."""
    failure = status.failure
    if failure and (module := _STOPPED_FOR_MODULE.search(failure.message)):
        return replace(status, failure=_with_distribution(failure, module[1], record))
    if failure is None or failure.hint or failure.kind not in ("exception", "exit"):
        return status
    with suppress(BundleError, OSError):  # The job's own error matters more than our hint.
        text = f"{failure.type}: {failure.message}"
        if failure.kind == "exit":
            [log] = store.read([Span(record.log_of(task), -_LOG_BYTES)])
            text = (log or b"").decode(errors="replace")
        signs = (_MODULE, _DISTRIBUTION, _OF_A_PATH, _NOT_WRITABLE)
        is_lacking = any(each.search(text) for each in signs)
        if is_lacking and os.path.isdir(record.project):
            hint = next(_fixes(text, _Sides(store, record, task)), None)
            return replace(status, failure=replace(failure, hint=hint))
    return status


def _with_distribution(failure: Failure, module: str, record: Record) -> Failure:
    """The guard knows only the module's name, and `--require` takes its distribution's."""
    with suppress(BundleError, OSError):
        found = _workspace(Project.around(Path(record.project))).finder.find(module)
        if found and found.distribution and failure.hint:
            flag = f"--require {found.distribution.name}"
            return replace(failure, hint=failure.hint.replace(f"--require {module}", flag))
    return failure


def fix_for_module(name: str, project: Project) -> str | None:
    return _fix_for_library(name, _workspace(project))


def _fix_for_library(name: str, workspace: Workspace) -> str | None:
    owners = [m.distribution for m in workspace.finder.lineage(name) if m.kind == "installed"]
    is_there = owners and workspace.finder.find(name)
    return _require(owners[-1].name) if is_there and owners[-1] else None


def _workspace(project: Project) -> Workspace:
    from bundler.scan.modules.environment import project_environment
    from bundler.scan.workspace import open_workspace

    return open_workspace(project, project_environment(project), project.content)


class _Sides:
    """The project here, and its copy in the job."""

    def __init__(self, store: Store, record: Record, task: int) -> None:
        self.workspace = _workspace(Project.around(Path(record.project)))
        home = record.work.homes[task] if record.work.homes else record.task_file("", task)
        self._store, self._cwd = store, posixpath.normpath(f"{home}/{rundir.WORK}/{record.cwd}")
        self._record, self._project, self._home = record, self.workspace.project, home.rstrip("/")

    def only_here(self, text: str) -> str | None:
        """Returns the path as it is typed here, if the file is here and not in the job."""
        shown = self._as_typed(text)
        is_here = shown and os.path.exists(self._project.cwd / shown)
        return shown if shown and is_here and self._is_lacking(shown) else None

    def was_removed(self, shown: str) -> bool:
        """Whether it is a bundled file that a run which this job resumes has removed."""
        [data] = self._store.read([Span(f"{self._home}/{rundir.INPUTS}", limit=1 << 30)])
        inputs = rundir.parse(rundir.Inputs, data) if data else rundir.Inputs({})
        place = posixpath.normpath(f"{self._record.cwd}/{shown}")
        return bool(inputs.resumed) and place in inputs.removed

    def of_earlier_job(self, text: str) -> str | None:
        """Returns a hint, if the job lacks that file and an earlier one has written it."""
        from bundler.jobs.writers import hint_for_output

        if not ((shown := self._as_typed(text)) and self._is_lacking(shown)):
            return None
        file = Path(os.path.normpath(self._project.cwd / shown))
        record = self._record
        return hint_for_output(self._store, record.address.name, file, bool(record.work.homes))

    def data_set_of(self, text: str) -> str | None:
        """Returns the `--data` that the path lies in, as it is typed here."""
        place = posixpath.normpath(f"{self._record.cwd}/{self._as_typed(text) or ''}")
        for own, stored in self._data.items():
            if f"{place}/".startswith(f"{own}/") or text.startswith(stored):
                return posixpath.relpath(own, self._record.cwd)
        return None

    @functools.cached_property
    def _data(self) -> dict[str, str]:
        spec = b"".join(read_file(self._store, Span(f"{self._record.folder}/{rundir.SPEC}")))
        return rundir.parse(rundir.RunSpec, spec).data

    def _as_typed(self, text: str) -> str | None:
        if text.startswith("/") and not Path(text).is_relative_to(self._project.root):
            if f"/{rundir.WORK}/" not in text:
                return None
            text = posixpath.relpath(text, self._cwd)
        shown = self._project.show(self._project.cwd / text)
        return shown if shown.strip("./") else None

    def _is_lacking(self, shown: str) -> bool:
        return self._store.sizes([f"{self._cwd}/{shown}"]) == [None]


def _fixes(text: str, sides: _Sides) -> Iterator[str]:
    from bundler.scan.entries.command_needs import find_console_script

    workspace = sides.workspace
    for line in reversed(text.splitlines()[-40:]):
        for name in _MODULE.findall(line):
            module = workspace.finder.find(name) or workspace.finder.find(name.rpartition(".")[0])
            if fix := _fix_for_library(name, workspace):
                yield fix
            elif module and module.travels and (shown := sides.only_here(str(module.file))):
                yield _include(os.path.dirname(shown) if module.folders else shown)
        for name in _DISTRIBUTION.findall(line):
            if distribution := workspace.finder.installed.get(name):
                yield _require(distribution.name)
        words = sorted(("".join(groups) for groups in _WORD.findall(line)), key=len, reverse=True)
        if _OF_A_PATH.search(line):
            for shown in filter(None, map(sides.only_here, words)):
                yield _removed(shown) if sides.was_removed(shown) else _include(shown)
            paths = [
                w for w in words if re.search(r"[./]", w) or re.search(f"['\"]{re.escape(w)}", line)
            ]
            yield from filter(None, map(sides.of_earlier_job, paths[:_MOST_PATHS]))
        for data in filter(
            None, map(sides.data_set_of, words if _NOT_WRITABLE.search(line) else ())
        ):
            yield f"--data {data} is read-only: write elsewhere, or send it with --include instead"
        for word in re.findall(r"([\w.+-]+): (?:command )?not found|directory: '([\w.+-]+)'", line):
            if (script := find_console_script(workspace, "".join(word))) and script.distribution:
                yield _require(script.distribution.name)


def _require(name: str) -> str:
    return f"{name} is installed here, and the job lacked it: add --require {name}"


def _removed(shown: str) -> str:
    return f"the run that it resumes has removed {shown}: ship without --resume to have it again"


def _include(shown: str) -> str:
    from bundler.project.secrets import has_credential_name

    if has_credential_name(shown):
        return f"{shown} may hold secrets, so it stayed home: pass each value with --secret NAME"
    return f"{shown} is here, and did not travel: add --include {shlex.quote(shown)}"
