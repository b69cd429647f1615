"""The errors that users see, on the laptop and inside a job."""

from __future__ import annotations

import errno
import sys
import warnings
from collections.abc import Iterable

# Exit codes of `bundle` and of the runner.
EXIT_FUNCTION_FAILED = 1  # The user's function or command failed.
EXIT_USAGE = 2  # The request was refused.
EXIT_INFRASTRUCTURE = 3  # The connection, the scheduler, the host or the process failed.

INSTEAD_OF_SUBMITTING = (
    "ship the inner script itself: --array makes a loop, --after a chain, and --retries goes on "
    "after the time limit; in Python, use bundler.Executor; or add --exclude sbatch to allow it"
)
NO_SPACE = "the disk or your quota is full: free some with `bundle gc`, or set another `root`"

_OUR_MODULES = ("bundler.", "bundle_runner.", "contextlib")


class BundleError(Exception):
    """The root of our errors: what went wrong, how to fix it, and the command's exit code."""

    exit_code = EXIT_USAGE

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n  hint: {self.hint}" if self.hint else self.message


class HostError(BundleError):
    """The connection, the scheduler or the host's environment failed."""

    exit_code = EXIT_INFRASTRUCTURE


class JobError(BundleError):
    """A job ended with neither a result nor an exception that can be raised here."""

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        state: str = "failed",
        exit_code: int = EXIT_INFRASTRUCTURE,
    ) -> None:
        super().__init__(message, hint)
        self.state = state
        self.exit_code = exit_code


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise BundleError("bundle needs Linux or macOS: on Windows, install it inside WSL")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_full_disk_text(output: str) -> bool:
    """Whether another program's output says so."""
    return "No space left" in output or "quota exceeded" in output


def suggest(word: str, known: Iterable[str], otherwise: str, cutoff: float = 0.6) -> str:
    """A hint that names the nearest known word, if one is near."""
    import difflib

    by_folded = {name.lower(): name for name in sorted(known)}
    nearest = difflib.get_close_matches(word.lower(), by_folded, 1, cutoff)
    return f"did you mean {by_folded[nearest[0]]!r}?" if nearest else otherwise


def quoted(output: str, last_lines: int = 15) -> str:
    """The end of another program's output, indented to go below a message."""
    lines = [line.rstrip() for line in output.splitlines() if line.strip()]
    return "".join(f"\n  | {line}" for line in lines[-last_lines:])


def warn(text: str) -> None:
    """Attributes the warning to the nearest caller outside this package."""
    import inspect  # Slow to load, and seldom needed.

    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(_OUR_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)
