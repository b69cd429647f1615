"""Importing this wraps the few functions through which Python finds files and variables.

An audit hook would see more, and makes `id()` and `deepcopy` several times slower. A call for a
left-out file fails, so most calls are checked only after they have failed.
"""

from __future__ import annotations

import _io
import builtins
import io
import os
import sys
from _functools import partial  # type: ignore[import-not-found]

from bundle_runner.calls.import_hook import after_import
from bundle_runner.guard import VARIABLE
from bundle_runner.guard.checks import Checks, Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from bundle_runner.guard.checks import Action

_settings = Settings(os.environ[VARIABLE])
_checks = Checks(_settings)
_hidden_root, _work = _settings.hidden_root, f"{_settings.work}/"
_outside = (_settings.task or "\0", *_settings.earlier)
_checks_reads = bool(_hidden_root or _settings.earlier)


class _Wrapper:
    """Wraps a built-in function. A plain function would bind `self` as a class's attribute."""

    def __init__(self, function: Any, module: str) -> None:
        self.__wrapped__, self.__module__, self.__doc__ = function, module, function.__doc__
        self.__name__ = self.__qualname__ = function.__name__

    def __reduce__(self) -> str:
        return str(self.__name__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _LookUp(_Wrapper):
    _action: Action = "test"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _hidden_root and args and str(args[0]).startswith(_hidden_root):
            _checks.before_laptop_path(str(args[0]))
        try:
            return self.__wrapped__(*args, **kwargs)
        except FileNotFoundError as error:
            is_by_path = kwargs.get("dir_fd") is None
            if not (is_by_path and _checks.after_missing(error.filename, self._action)):
                error.__traceback__ = None  # This frame is no part of the program's traceback.
                raise
        return self.__wrapped__(*args, **kwargs)


class _QuickWrapper(partial):  # type: ignore[misc]
    """Wraps `open`, which jobs call millions of times. A `__call__` in Python is much slower."""

    def __get__(self, instance: object, owner: object = None) -> _QuickWrapper:
        return self

    def __reduce__(self) -> str:
        return "open"


def _open(
    file: Any,
    mode: Any = "r",
    buffering: int = -1,
    encoding: Any = None,
    errors: Any = None,
    newline: Any = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    if mode != "rb" and mode != "r" and type(mode) is str and "r" not in mode:
        _before_write(file, keeps_content="w" not in mode)
    elif _checks_reads:
        if _hidden_root and _hidden_root in f"{file}":
            _checks.before_laptop_path(f"{file}")
        if _settings.earlier and f"{file}".startswith(_settings.earlier):
            _checks.before_earlier_file(f"{file}", is_updated="+" in f"{mode}")
    try:
        return _io.open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    except FileNotFoundError as error:
        if not _checks.after_missing(file, "write" if "w" in mode else "read"):
            error.__traceback__ = None
            raise
    return _io.open(file, mode, buffering, encoding, errors, newline, closefd, opener)


class _OsOpen(_LookUp):
    _action = "read"

    def __call__(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & os.O_CREAT and kwargs.get("dir_fd") is None:
            _before_write(path, keeps_content=not flags & os.O_TRUNC)
        return super().__call__(path, flags, *args, **kwargs)


class _Access(_Wrapper):
    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        answer = self.__wrapped__(path, *args, **kwargs)
        if answer or kwargs.get("dir_fd") is not None or not _checks.after_missing(path, "test"):
            return answer
        return self.__wrapped__(path, *args, **kwargs)


class _List(_LookUp):
    def __call__(self, path: Any = None) -> Any:
        _checks.before_listing("." if path is None else path)
        return super().__call__(path)


class _MakeFolder(_LookUp):
    _action = "write"

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            _checks.before_mkdir(os.fsdecode(path))
        return super().__call__(path, *args, **kwargs)


class _Remove(_LookUp):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for path in args if _settings.earlier else ():
            _checks.before_change(path)
        answer = super().__call__(*args, **kwargs)
        if args and not any(kwargs.values()):
            _checks.after_removal(args[0])
        return answer


class _RemoveFile(_Remove):
    def __call__(self, path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is None and _checks.lacks_file(path):  # On the laptop this would succeed.
            _checks.after_removal(path)
        else:
            super().__call__(path, dir_fd=dir_fd)


def _before_write(path: Any, keeps_content: bool) -> None:
    if type(path) is not int:
        text = os.fsdecode(path)
        may_leave = ".." in text or (text.startswith(_outside) and not text.startswith(_work))
        if keeps_content or may_leave:
            _checks.before_write(text, keeps_content)


class _Environ(os._Environ):  # type: ignore[type-arg]  # noqa: SLF001
    def __getitem__(self, key: Any) -> Any:
        try:
            return super().__getitem__(key)
        except KeyError as error:
            _checks.after_missing_variable(key)
            error.__traceback__ = None
            raise


class _LastFinder:
    """This finder is asked only for modules that no other finder has."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if sys.meta_path[-1] is not self:  # A library has added a finder, which goes first.
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            if any(getattr(f, "find_spec", _nothing)(name, path, target) for f in later):
                return
        _checks.after_missing_module(name, sys.path if path is None else path)


def _nothing(*arguments: object) -> None:
    return None


def _watch_patterns(owner: Any, name: str, folder_and_pattern: Any) -> None:
    """Wraps a glob function, since the listings that it makes do not show its pattern."""
    original = getattr(owner, name, None)

    def watched(*args: Any, **kwargs: Any) -> Any:
        _checks.before_glob(*folder_and_pattern(*args, **kwargs))
        return original(*args, **kwargs)  # type: ignore[misc]

    if original:  # The project may have a module of that name.
        watched.__name__, watched.__qualname__ = name, original.__qualname__
        watched.__module__, watched.__doc__ = original.__module__, original.__doc__
        setattr(owner, name, watched)


def _watch_glob() -> None:
    _watch_patterns(
        sys.modules["glob"], "iglob", lambda pathname, root_dir=None, **_: (root_dir, pathname)
    )


def _watch_pathlib() -> None:
    path = getattr(sys.modules["pathlib"], "Path", None)
    _watch_patterns(path, "glob", lambda self, pattern, **_: (self, pattern))
    _watch_patterns(path, "rglob", lambda self, pattern, **_: (self, f"**/{pattern}"))


def _watch_subprocess() -> None:
    popen: Any = getattr(sys.modules["subprocess"], "Popen", None)
    original = getattr(popen, "wait", None)

    def wait(self: Any, timeout: float | None = None) -> Any:
        status = original(self, timeout)  # type: ignore[misc]
        if status > 0:
            _checks.after_failed_program(self.args)
        return status

    def init(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if isinstance(args, (str, bytes, list, tuple)):  # An iterator would be used up.
            _checks.before_program(args)
        original_init(self, args, *more, **options)

    if original:
        popen.wait = wait
    if original and _settings.earlier:
        original_init, popen.__init__ = popen.__init__, init


class _System(_Wrapper):
    def __call__(self, command: Any) -> Any:
        if _settings.earlier:
            _checks.before_program(command)
        status = self.__wrapped__(command)
        if status:
            _checks.after_failed_program(command)
        return status


def _watch_sqlite() -> None:
    module: Any = sys.modules["sqlite3"]
    module.connect = _Connect(module.connect, "sqlite3")


class _Connect(_Wrapper):
    """SQLite makes an empty database in place of one that is missing."""

    def __call__(self, database: Any, *args: Any, **kwargs: Any) -> Any:
        _before_write(database, keeps_content=True)
        return self.__wrapped__(database, *args, **kwargs)


def _install() -> None:
    kinds = {
        **dict.fromkeys(("stat", "lstat", "chdir"), _LookUp),
        **dict.fromkeys(("listdir", "scandir"), _List),
        **dict.fromkeys(("rmdir", "rename", "replace"), _Remove),
        **dict.fromkeys(("remove", "unlink"), _RemoveFile),
        "open": _OsOpen,
        "access": _Access,
        "mkdir": _MakeFolder,
        "system": _System,
    }
    abilities: list[Any] = [os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks]
    for name, kind in kinds.items():
        original = getattr(os, name)
        setattr(os, name, kind(original, "os"))
        for functions in (*abilities, os.supports_effective_ids):
            if original in functions:
                functions.add(getattr(os, name))
    quick: Any = _QuickWrapper(_open)
    vars(quick).update(vars(_Wrapper(io.open, "io")))
    builtins.open = io.open = quick
    os.environ.__class__ = _Environ
    sys.meta_path.append(_LastFinder())
    after_import("glob", _watch_glob)
    after_import("pathlib", _watch_pathlib)
    after_import("subprocess", _watch_subprocess)
    after_import("sqlite3", _watch_sqlite)
    if _settings.code_places:
        from bundle_runner.guard.old_copies import OldCopies

        sys.path_hooks.insert(0, OldCopies(_settings, _checks).finder_for)
    if sys.prefix == _settings.shared_venv and _is_pip_changing_venv():
        _checks.stop(
            f"the job runs `pip {sys.argv[1]}`, which would change a venv that other jobs share",
            "have the package in the venv from the start, with --require NAME",
        )


def _is_pip_changing_venv() -> bool:
    """A `pip install` that the build could see gets a venv of its own, and is not stopped."""
    program, *words = getattr(sys, "argv", [""])
    is_pip = "pip" in getattr(sys, "orig_argv", ["pip"])[1:3] if program == "-m" else False
    is_elsewhere = any(w.startswith(("-t", "--target", "--prefix", "--dry-run")) for w in words)
    is_change = words[:1] in (["install"], ["uninstall"]) and not is_elsewhere
    return is_change and (is_pip or os.path.basename(program).startswith("pip"))


_install()
