"""Decides whether a look at the job's files, variables or modules would differ on the laptop."""

from __future__ import annotations

import _io
import os
import posix  # Its functions are the ones that `hooks` has not wrapped.
import sys

from bundle_runner.guard import SAVED_PATH_HINT, table
from bundle_runner.guard.callers import Caller

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, Literal, NoReturn

    Action = Literal["test", "read", "write"]

_SIGKILL = 9
_STOPPED = 3
_WILDCARDS = "*?["


class Settings:
    def __init__(self, text: str) -> None:
        self.table, self.stop_file, self.work, self.cwd, *rest = text.split("\n")
        self.task, self.project, self.laptop_root, is_visible, *rest = rest
        # Each is empty if the job has a venv to itself, is no job script, or follows no run.
        self.shared_venv, self.code_places, runs_file = rest
        lines = os.fsdecode(_read(runs_file)) or "\n\n"
        resumed, others, self.earlier_places = lines.split("\n", 2)
        self.resumed = tuple(f"{home}/" for home in resumed.split("\0") if home)
        self.earlier = (*self.resumed, *(f"{home}/" for home in others.split("\0") if home))
        # Under `bundle run` the project itself can be reached, which on a cluster it cannot.
        self.hidden_root = self.laptop_root if is_visible else ""


class Checks:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._work = settings, settings.work
        self._table = table.Table(_read(settings.table))
        self._removed_file = f"{settings.stop_file}.removed"  # Shared by the job's processes.
        self._home = os.path.expanduser("~")
        self._ignores_case = self._has(table.FOLDED, "")
        self._folded_names: dict[str, dict[str, str]] = {}  # By folder.
        words = iter(settings.earlier_places.split("\0"))
        self._earlier_places = dict(zip(words, words))

    def after_missing(self, path: Any, action: Action) -> bool:
        """Says whether to try again, since an empty folder now stands where the laptop has one."""
        full = _absolute(path)
        place = self._place_of(full)
        if place is None:
            if full and action != "write":
                self._check_outside(full)
                self._check_earlier_run_has(full)
            return False
        kind = self._lacking(place)
        is_needed = kind == table.FILE and action != "write" and not _exists(full)
        if is_needed and not (action == "test" and Caller(self._work).is_saving):
            self._stop_for_file("looks for", place)
        if kind in (table.FOLDER, table.UNLISTED_FOLDER):
            return self._make_folder(place)
        if self._make_folder(os.path.dirname(place)):
            return True
        if self._ignores_case and kind is None:
            self._check_spelling(place)
        return False

    def before_write(self, path: str, keeps_content: bool) -> None:
        full = _absolute(path)
        place = self._place_of(full)
        if place is None:
            self._check_write_outside(path, full)
        elif keeps_content and self._lacking(place) == table.FILE and not _exists(full):
            self._stop_for_file("adds to", place)
        elif keeps_content and self._ignores_case and not _exists(full):
            self._check_spelling(place)

    def before_mkdir(self, path: str) -> None:
        """If the laptop has the folder, making it must fail in the job as it does there."""
        full = _absolute(path)
        place = self._place_of(full)
        if place is not None:
            self._make_folder(place)
        elif not _exists(full):
            self._check_write_outside(path, full)

    def before_listing(self, path: Any) -> None:
        if type(path) is int:
            self._note_rmtree(Caller(self._work))
            return
        place = self._place_of(full := _absolute(path))
        if (own := self._own_path(full)) and _exists(f"{own}/") and _exists(f"{full}/"):
            for name in sorted(n for n in posix.listdir(own) if not n.startswith((".", "__"))):
                self._check_earlier_run_has(f"{full}/{name}")
        if place is None or not self._may_differ(place):
            return
        caller = Caller(self._work)
        is_exempt = caller.is_glob or caller.is_tool or self._note_rmtree(caller)
        if not (is_exempt or caller.is_replacing_model or self._agrees(place)):
            self._stop_for_file("lists", place, "has more files on the laptop")

    def before_glob(self, folder: Any, pattern: Any) -> None:
        parts = os.path.join(_absolute(folder or "."), os.fsdecode(pattern)).rstrip("/").split("/")
        known = next((i for i, part in enumerate(parts) if _has_wildcard(part)), None)
        place = None if known is None else self._place_of(_absolute("/".join(parts[:known])))
        if place is None or known is None:
            return
        head = parts[-1][: min((parts[-1] + each).index(each) for each in _WILDCARDS)]
        suffix = table.suffix_of(parts[-1])
        key = table.pattern_key(place, head, "" if _has_wildcard(suffix) else suffix)
        is_deep = len(parts) > known + 1 or parts[known] == "**"
        differs = self._is_unlisted(place)
        if not is_deep or parts[known] == "**":
            differs |= self._has(table.PATTERN, key) and not self._agrees(place)
        if is_deep:
            differs |= self._has(table.DEEP_PATTERN, key)
            differs |= self._has(table.DEEP_PATTERN, f"{place}/{table.ANYTHING}")
        if differs and not self._was_removed(place):
            wanted = os.path.normpath("/".join([place, *parts[known:]]))
            if not self._has(table.WHOLE_PATTERN, _with_stars_only(wanted)):
                self._stop_for_file("lists", wanted, "may match more files on the laptop")

    def after_failed_program(self, command: Any) -> None:
        """Other programs cannot be watched, but one may have failed for a file in its words."""
        for path in filter(self.lacks_file, _paths_in(command)):
            place = str(self._place_of(_absolute(path)))
            self._stop_for_file("starts a program that fails on", place)

    def before_program(self, command: Any) -> None:
        """A program that is given an earlier run's file is taken to read it."""
        for path in _paths_in(command):
            if path.startswith(self._settings.earlier):
                self.before_earlier_file(path, is_updated=False)

    def lacks_file(self, path: Any) -> bool:
        full = _absolute(path)
        place = self._place_of(full)
        return place is not None and self._lacking(place) == table.FILE and not _exists(full)

    def before_change(self, path: Any) -> None:
        full = _absolute(path)
        # A library makes a lock file beside a cache that it only reads.
        is_earlier = full.startswith(self._settings.earlier) and not full.endswith(".lock")
        if is_earlier and not (caller := Caller(self._work)).is_runner:
            self.stop(f"{caller.line} changes {full}, in an earlier run", SAVED_PATH_HINT)

    def before_earlier_file(self, path: str, is_updated: bool) -> None:
        """An earlier run's file may be read, as long as this job's copy of it is the same."""
        if is_updated:
            self.before_change(path)
        own = self._own_path(path)
        are_files = all(_exists(each) and not _exists(f"{each}/") for each in (own, path))
        if not are_files or os.stat(own).st_mtime == os.stat(path).st_mtime:
            return
        caller = Caller(self._work)
        is_resumed = path.startswith(self._settings.resumed)
        if not caller.is_runner and (is_resumed or self._is_copy(own, path)):
            what = f"{caller.line} reads {path}, in an earlier run, and this job has a newer copy"
            self.stop(what, SAVED_PATH_HINT)

    def _check_earlier_run_has(self, path: str) -> None:
        own = self._own_path(path)
        # Tracebacks and compilers look for the source files that a pickled function names.
        if own and _exists(own) and not (path.endswith(".py") or _exists(path)):
            caller = Caller(self._work)
            if not (caller.is_tool or caller.within("makedirs", "realpath", "resolve")):
                what = f"looks for {path}, in an earlier run, and only this job has it"
                self.stop(f"{caller.line} {what}", SAVED_PATH_HINT)

    def _own_path(self, path: str) -> str:
        """What stands in this job for an earlier run's path. Returns "" for any other."""
        folder = path if f"{path}/".startswith(self._settings.earlier) else ""
        while folder and folder not in self._earlier_places:
            folder = folder.rpartition("/")[0]
        if not folder:
            return ""
        return os.path.normpath(f"{self._work}/{self._earlier_places[folder]}{path[len(folder) :]}")

    def _is_copy(self, own: str, original: str) -> bool:
        """Whether the job was given that file. It may have written another of the same name."""
        import json

        laid_out = json.loads(_read(f"{os.path.dirname(self._work)}/inputs.json"))["files"]
        status = os.stat(original)
        return bool(laid_out.get(self._place_of(own)) == [status.st_size, status.st_mtime_ns])

    def after_removal(self, path: Any) -> None:
        place = self._place_of(_absolute(path))
        if place and (self._has(table.PLACE, place) or self._may_differ(place)):
            _append(self._removed_file, f"{place}\0")

    def before_laptop_path(self, path: str) -> None:
        root = self._settings.laptop_root
        if not root or not f"{path}/".startswith(f"{root}/") or self._place_of(path) is not None:
            return
        place = os.path.normpath(f"{self._settings.project}/{os.path.relpath(path, root)}")
        caller = Caller(self._work)
        is_own = self._has(table.PLACE, place) or _exists(f"{self._work}/{place}")
        # To resolve a path, each folder above it is looked at, and the job may lie in the project.
        if is_own and not (caller.is_tool or self._work.startswith(f"{path}/")):
            what = f"{caller.line} uses {path}, the laptop's own path, which it has put together"
            self.stop(what, "write it relative to the project or to __file__")

    def after_missing_variable(self, name: Any) -> None:
        if flag := self._table.get(table.VARIABLE, str(name)):
            caller = Caller(self._work)
            is_removed = caller.within("pop") and not caller.is_project
            if not is_removed and not caller.is_runner:
                what = f"{caller.line} reads {name}, which is set on the laptop and not in the job"
                self.stop(what, f"send it with {flag}, or go without it with --exclude {name}")

    def after_missing_module(self, name: str, folders: Iterable[str]) -> None:
        pin = self._table.get(table.OPTIONAL, name)
        if pin and pin in _read(f"{sys.prefix}/DROPPED").decode().split(", "):
            what = f"the job looks for the module {name}, and {pin} could not be installed for it"
            self.stop(what, f"--require {pin} shows why; or go without it with --exclude {pin}")
        stem, flag = name.rpartition(".")[2], self._table.get(table.MODULE, name)
        places = (self._place_of(_absolute(f"{folder or '.'}/{stem}")) for folder in folders)
        for place in filter(None, places):
            for file in (f"{place}.py", f"{place}/__init__.py"):
                if self._has(table.PLACE, file):
                    flag = f"--include {self._as_typed(file.removesuffix('/__init__.py'))}"
        if flag and (caller := Caller(self._work)).is_project:
            what = f"{caller.line} looks for the module {name}, which only the laptop has"
            self.stop(what, f"send it with {flag}, or go without it with --exclude {name}")

    def _place_of(self, full: str) -> str | None:
        """Returns None for a path outside the working folder, and "." for that folder."""
        if full == self._work:
            return "."
        return full[len(self._work) + 1 :] if full.startswith(f"{self._work}/") else None

    def _has(self, kind: str, name: str) -> bool:
        return self._table.get(kind, name) is not None

    def _lacking(self, place: str) -> str | None:
        """The kind of entry that only the laptop has. Below an unlisted folder, all are files."""
        kind = self._table.get(table.PLACE, place)
        if kind is None and self._is_unlisted(os.path.dirname(place)):
            kind = table.FILE
        return None if kind and self._was_removed(place) else kind

    def _is_unlisted(self, place: str) -> bool:
        while self._table.get(table.PLACE, place or ".") != table.UNLISTED_FOLDER:
            if place in ("", "."):
                return False
            place = os.path.dirname(place)
        return True

    def _may_differ(self, place: str) -> bool:
        return self._has(table.LISTING, place) or self._is_unlisted(place)

    def _agrees(self, place: str) -> bool:
        """Whether the folder lists as on the laptop, once it has the empty folders that it can."""
        if self._was_removed(place):
            return True
        note = self._table.get(table.LISTING, place)
        if note is None:
            return not self._is_unlisted(place)
        self._make_folder(place)
        count, *folders = note.split("/")
        for name in folders:
            self._make_folder(os.path.normpath(f"{place}/{name}"))
        if not _exists(f"{self._work}/{place}"):
            return True
        here = {os.path.normpath(f"{place}/{n}") for n in posix.listdir(f"{self._work}/{place}")}
        here |= {each for each in self._removed() if (os.path.dirname(each) or ".") == place}
        return sum(self._has(table.PLACE, each) for each in here) >= int(count)

    def _make_folder(self, place: str) -> bool:
        """Says whether it has made one. Only a folder that the laptop has is made."""
        kind = self._table.get(table.PLACE, place)
        if kind in (None, table.FILE) or _exists(f"{self._work}/{place}"):
            return False
        if self._was_removed(place):
            return False
        self._make_folder(os.path.dirname(place))
        try:  # Importing contextlib would slow every process.
            posix.mkdir(f"{self._work}/{place}")
        except OSError as error:
            return isinstance(error, FileExistsError)
        return True

    def _check_spelling(self, place: str) -> None:
        """On the laptop, a name in another case or Unicode form would have been found."""
        actual = self._as_on_disk(place)
        is_left_out = self._has(table.FOLDED, table.folded(place)) and not self._was_removed(place)
        if (actual not in (None, place) or is_left_out) and not (
            caller := Caller(self._work)
        ).is_tool:
            other = ascii(self._as_typed(actual)) if actual else "a file that was not sent"
            what = (
                f"{caller.line} looks for {self._as_typed(place)!a}, which only on a Mac is {other}"
            )
            self.stop(what, "give the code and the file the same case and Unicode form")

    def _as_on_disk(self, place: str) -> str | None:
        folder = self._work
        for name in place.split("/"):
            if not _exists(f"{folder}/{name}"):
                if folder not in self._folded_names and posix.access(f"{folder}/", os.R_OK):
                    self._folded_names[folder] = {table.folded(n): n for n in posix.listdir(folder)}
                name = self._folded_names.get(folder, {}).get(table.folded(name), name)
            folder = f"{folder}/{name}"
        return self._place_of(folder) if _exists(folder) else None

    def _note_rmtree(self, caller: Caller) -> bool:
        """Notes a folder that `rmtree` is removing, whose content then makes no difference."""
        frame = caller.within("rmtree")
        if frame:
            self.after_removal(frame.f_locals["path"])
        return frame is not None

    def _removed(self) -> list[str]:
        return os.fsdecode(_read(self._removed_file)).split("\0")[:-1]

    def _was_removed(self, place: str) -> bool:
        return any(f"{place}/".startswith(f"{each}/") for each in self._removed())

    def _check_outside(self, full: str) -> None:
        self.before_laptop_path(full)
        name, _, rest = full.removeprefix(f"{self._home}/").partition("/")
        if name and self._has(table.IN_HOME, name) and not _exists(f"{self._home}/{name}"):
            caller = Caller(self._work)
            if caller.is_project and not caller.within("makedirs", "mkdir", "realpath", "resolve"):
                shown = f"~/{name}/{rest}".rstrip("/")
                what = f"{caller.line} looks for {shown}, and only the laptop has ~/{name}"
                hint = f"send it with --data {shown}, or go without it with --exclude ~/{name}"
                self.stop(what, hint)

    def _check_write_outside(self, path: str, full: str) -> None:
        task = self._settings.task
        self.before_change(full)
        if not task:
            return
        is_beside = full.startswith(f"{task}/") or (path.startswith(("..", task)) and ".." in path)
        if (
            is_beside
            and not full.startswith((f"{task}/checkpoint", f"{task}/home"))
            and not _exists(full)
        ):
            caller = Caller(self._work)
            if not (caller.is_tool or self._work.startswith(full)):
                shown = self._as_typed(os.path.relpath(full, self._work))
                folder = "/".join(shown.split("/")[: shown.count("../") + 1])
                what = f"{caller.line} writes {shown}, outside the project, where no pull finds it"
                self.stop(what, f"make sure that {folder} exists, and add --include {folder}")

    def _stop_for_file(self, verb: str, place: str, fault: str = "only the laptop has") -> None:
        caller = Caller(self._work)
        if caller.is_tool:
            return
        shown = self._as_typed(place)
        send, skip = f"--include {_quoted(shown)}", f"--exclude {_quoted(shown)}"
        if not shown.strip("./"):  # The folder is the current one, or one above it.
            send, skip = "--scope all", "--no-guard"
        hint = f"send it with {send}, or go without it with {skip}"
        if os.path.basename(place).startswith(".env"):
            hint = f"give its variables with --setenv or --secret, and add {skip}"
        self.stop(f"{caller.line} {verb} {shown}, which {fault}", hint)

    def _as_typed(self, place: str) -> str:
        """The place as a path from the folder that the job was shipped from."""
        return os.path.relpath(f"{self._work}/{place}", self._settings.cwd)

    def stop(self, what: str, hint: str) -> NoReturn:
        """Ends the job. No exception is raised, since the program could catch it."""
        try:
            if not _exists(self._settings.stop_file):
                _append(self._settings.stop_file, f"{what}\0{hint}\0")
            sys.stdout.flush()
            # The call must not go on after one of its children has stopped.
            if os.getpgid(int(os.environ["BUNDLE_CALLER"])) == os.getpgrp():
                os.killpg(0, _SIGKILL)
        finally:
            os._exit(_STOPPED)


def _absolute(path: Any) -> str:
    """Returns "" for a file descriptor, or if the current folder has been removed."""
    try:
        return os.path.abspath(os.fsdecode(path))
    except (TypeError, OSError):
        return ""


def _paths_in(command: Any) -> list[str]:
    """The words of a command that could be paths."""
    is_line = isinstance(command, (str, bytes, os.PathLike))
    words = os.fsdecode(command).split() if is_line else map(os.fsdecode, command)
    return [p for word in words for p in (word.strip("'\";"), word.partition("=")[2]) if p]


def _exists(path: str) -> bool:
    return posix.access(path, os.F_OK)


def _has_wildcard(text: str) -> bool:
    return any(each in text for each in _WILDCARDS)


def _with_stars_only(pattern: str) -> str:
    """Replaces `?` and `[...]` with `*`, as the scan does when it reads a pattern."""
    import re

    return re.sub(r"(\?|\[[^\]]+\])+\*?|\*(\?|\[[^\]]+\])+", "*", pattern)


def _quoted(text: str) -> str:
    """`shlex` is not imported here, since the project may have a module of that name."""
    is_plain = all(each.isalnum() or each in "._-/=+" for each in text)
    return text if is_plain else "'" + text.replace("'", "'\\''") + "'"


def _read(path: str) -> bytes:
    if not _exists(path):
        return b""
    with _io.FileIO(path) as file:
        return file.readall()


def _append(path: str, text: str) -> None:
    with _io.FileIO(path, "a") as file:
        file.write(os.fsencode(text))
