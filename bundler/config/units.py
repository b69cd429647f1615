"""Reads amounts and times from text, and shows them and a build's notices as text."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Sequence

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Notice

_MIB_PER = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_SECONDS_PER = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WARNING_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "URG", "XCPU", "ALRM")
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]+)?"
_SPAN = rf"({_NUMBER})\s*(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)\s*"


def parse_mem(text: str, flag: str = "--mem") -> int:
    """Returns MiB. As schedulers do, this takes GB to mean GiB."""
    match = re.fullmatch(rf"({_NUMBER})\s*([kmgt])(?:i?b?)", text.strip().lower())
    if not match or not float(match[1]):
        raise BundleError(
            f"{flag} {text!r} is not an amount of memory", "give a number and a unit: 64G or 500M"
        )
    return math.ceil(float(match[1]) * _MIB_PER[match[2]])


def parse_mem_or_all(text: str, flag: str = "--mem") -> int | None:
    """None is all that the node has, which Slurm's users know as 0."""
    return None if text.strip().lower() in ("all", "0") else parse_mem(text, flag)


def parse_gpus(text: str) -> dict[str, object]:
    match = re.fullmatch(r"(?:([A-Za-z0-9][\w.+-]*):)?(-?[0-9]{1,6})", text.strip(), re.ASCII)
    if not match:
        message = f"--gpus {text!r} is not a number of GPUs"
        raise BundleError(message, "write 2, or a100:2 for two of one type")
    return {"gpus": int(match[2]), **({"gpu_type": match[1]} if match[1] else {})}


def parse_signal(text: str, flag: str = "--signal") -> tuple[str, int | None]:
    """The signal's full name, and how many seconds ahead it is wanted, if that is given."""
    word, has_lead, lead = text.strip().upper().partition("@")
    by_number = {str(each.value): each.name for each in signal.Signals}
    name = by_number.get(word, f"SIG{word.removeprefix('SIG')}")
    if name[3:] not in _WARNING_SIGNALS:
        hint = f"give one of {', '.join(_WARNING_SIGNALS)}, as USR1 or USR1@5m"
        raise BundleError(f"{flag} {text!r} is not a signal that a job can be warned with", hint)
    if not has_lead:
        return name, None
    return name, parse_time(f"{lead}s" if lead.isdecimal() else lead.lower(), flag)


def parse_size(text: str) -> int:
    """Returns bytes, as file sizes are shown: kB is 1000, and KiB 1024."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(i?)b?|b)", text.strip().lower())
    if not match:
        raise BundleError(f"{text!r} is not a size", "give a number and a unit: 50MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def parse_time_or_zero(text: str, flag: str) -> int:
    return 0 if text.rstrip("smhd") == "0" else parse_time(text, flag)


def parse_time(text: str, flag: str = "--time") -> int:
    """Returns seconds."""
    clean, seconds = text.strip().lower(), 0.0
    if clock := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])", clean):
        seconds = sum(
            int(n or 0) * s for n, s in zip(clock.groups(), _SECONDS_PER.values(), strict=True)
        )
    elif re.fullmatch(f"(?:{_SPAN})+", clean):
        seconds = sum(float(n) * _SECONDS_PER[unit[0]] for n, unit in re.findall(_SPAN, clean))
    elif pair := re.fullmatch(r"([0-9]+):([0-9]+)", clean):
        raise BundleError(
            f"{flag} {text!r} is ambiguous: Slurm reads minutes and seconds, LSF hours and minutes",
            f"write {int(pair[1])}h{int(pair[2])}m or {int(pair[1])}m{int(pair[2])}s",
        )
    if not seconds:
        raise BundleError(
            f"{flag} {text!r} is not a length of time", "write 90m, 2h, 01:30:00 or 2-00:00:00"
        )
    return math.ceil(seconds)


def slurm_seconds(text: str) -> int:
    """Slurm reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Returns 0 for no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    found = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not found:
        hint = "write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS"
        raise BundleError(f"{text!r} is not a length of time for Slurm", hint)
    parts = found[2].split(":")
    units = "hms" if found[1] or parts[2:] else "ms"
    amounts = zip((found[1] or 0, *parts), f"d{units}", strict=False)
    return sum(int(number) * _SECONDS_PER[unit] for number, unit in amounts)


def show_size(count: int) -> str:
    size = float(count)
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5 or unit == "GB":
            break
        size /= 1000
    return f"{size:.0f} {unit}" if unit == "B" or size >= 10 else f"{size:.1f} {unit}"


def show_mem(mib: int) -> str:
    return f"{mib // 1024}G" if mib >= 10240 or mib % 1024 == 0 else f"{mib}M"


def show_time(seconds: int) -> str:
    """Writes a time in the largest unit that is exact."""
    return next(f"{seconds // n}{unit}" for unit, n in _SECONDS_PER.items() if seconds % n == 0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def show_duration(seconds: float) -> str:
    """Writes a time in its two largest units, rounded down."""
    days, hours, minutes, rest = (int(seconds) // n for n in _SECONDS_PER.values())
    parts = [f"{days}d", f"{hours % 24}h", f"{minutes % 60}m", f"{rest % 60}s"]
    first = next((i for i, count in enumerate((days, hours, minutes)) if count), 3)
    return "".join(parts[first : first + 2])


def printable(text: str) -> str:
    """A name may hold a line break or a terminal's escape codes, which must show and not act."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def located(file: str | None, line: int | None) -> str:
    return f"{file}:{line}" if file and line else file or ""


def describe_notice(notice: Notice) -> str:
    text = printable(
        f"{located(notice.file, notice.line)} {notice.message} [{notice.code}]".strip()
    )
    return f"{text}\n  hint: {printable(notice.hint)}" if notice.hint else text


def first_few(names: Sequence[str], most: int = 3) -> str:
    """For example, `a, b, c and 4 more`."""
    more = f" and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(names[:most]) + more
