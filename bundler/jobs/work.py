"""What a job does with its bundle, and how a job's record stores that."""

from __future__ import annotations

from dataclasses import dataclass

from bundle_runner.formats import rundir

USUAL_IDLE_TIME = "15m"


@dataclass(frozen=True)
class OneCall:
    """Runs the bundle's entry."""

    has_overrides: bool = False  # Some of the bundle's arguments are replaced.


@dataclass(frozen=True)
class RunCommand:
    """Runs a command among the bundle's files."""

    words: tuple[str, ...]


@dataclass(frozen=True)
class Shell:
    """Opens a terminal among the bundle's files."""


@dataclass(frozen=True)
class ImportOnly:
    """Loads the bundle's entry, and does not run it."""


@dataclass(frozen=True)
class ManyCalls:
    """Makes calls that are all known beforehand: a map, a batch or a sweep."""

    calls: rundir.Calls
    throttle: int | None = None
    homes: tuple[str, ...] = ()  # A sweep's folder for each call.


@dataclass(frozen=True)
class ServeCalls:
    """Makes calls as they arrive: an Executor's worker."""

    calls: rundir.Calls


@dataclass(frozen=True)
class Hold:
    """Keeps an allocation for other jobs to start in."""

    idle_seconds: int


Work = OneCall | RunCommand | Shell | ImportOnly | ManyCalls | ServeCalls | Hold


@dataclass(frozen=True)
class StoredWork:
    """Any kind of work, in the one shape that job records and the run's spec have."""

    calls: rundir.Calls | None = None
    throttle: int | None = None
    homes: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    terminal: bool = False
    import_only: bool = False
    has_overrides: bool = False
    log_copy: str | None = None
    hold_seconds: int | None = None

    @classmethod
    def of(cls, work: Work, log_copy: str | None = None) -> StoredWork:
        match work:
            case OneCall(has_overrides):
                return cls(has_overrides=has_overrides, log_copy=log_copy)
            case RunCommand(words):
                return cls(command=words, log_copy=log_copy)
            case Shell():
                return cls(terminal=True, log_copy=log_copy)
            case ImportOnly():
                return cls(import_only=True, log_copy=log_copy)
            case ManyCalls(calls, throttle, homes):
                return cls(calls, throttle, homes, log_copy=log_copy)
            case ServeCalls(calls):
                return cls(calls, log_copy=log_copy)
            case Hold(idle_seconds):
                return cls(hold_seconds=idle_seconds)

    def typed(self) -> Work:
        if self.calls and self.calls.count:
            return ManyCalls(self.calls, self.throttle, self.homes)
        if self.calls:
            return ServeCalls(self.calls)
        if self.hold_seconds:
            return Hold(self.hold_seconds)
        if self.terminal:
            return Shell()
        if self.import_only:
            return ImportOnly()
        return RunCommand(self.command) if self.command else OneCall(self.has_overrides)


def calls_of(work: Work) -> rundir.Calls | None:
    return work.calls if isinstance(work, (ManyCalls, ServeCalls)) else None
