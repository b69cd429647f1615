"""The machine that a bundle is for, described as data."""

from __future__ import annotations

import platform
import re
import sys
from dataclasses import field

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen

_SYSTEMS = {"linux": "linux", "darwin": "macos", "macos": "macos", "macosx": "macos"}
_PROCESSORS = {
    "x86_64": "x86_64",
    "amd64": "x86_64",
    "aarch64": "aarch64",
    "arm64": "aarch64",
}
NEWEST_GLIBC = 40
OLDEST_PYTHON = (3, 9)
PLATFORMS = ("linux-x86_64", "linux-aarch64", "macos-aarch64", "macos-x86_64")


@frozen
class Machine:
    """The Python version and platform that a bundle is pinned for."""

    python: str  # X.Y
    platform: str  # SYSTEM-PROCESSOR
    # The minor version. By default that of RHEL 8, the oldest system that most clusters still run.
    glibc: int = field(default=28, compare=False)
    is_free_threaded: bool = False

    @property
    def python_name(self) -> str:
        """As 3.13, or 3.13t for the free-threaded build."""
        return self.python + "t" * self.is_free_threaded

    @property
    def abis(self) -> list[str] | None:
        """Returns None for the usual ones of that version."""
        return [f"cp{self.python.replace('.', '')}t"] if self.is_free_threaded else None

    @property
    def version(self) -> tuple[int, int]:
        major, minor = self.python.split(".")
        return int(major), int(minor)

    @property
    def is_mac(self) -> bool:
        return self.platform.startswith("macos")

    @property
    def processor(self) -> str:
        return self.platform.partition("-")[2]

    def can_install(self, wheel_name: str) -> bool:
        """By Python, system and processor. Only the host knows whether its libc is new enough."""
        from packaging import tags, utils

        own, system = (
            utils.parse_wheel_filename(wheel_name)[3],
            "macosx" if self.is_mac else "linux",
        )
        processors = (self.markers["platform_machine"], "universal2")
        named = (tag.platform for tag in own if "musl" not in tag.platform)
        platforms = [p for p in named if system in p and p.endswith(processors)] or ["any"]
        abis = self.abis or [f"cp{self.python.replace('.', '')}"]
        usable = {*tags.compatible_tags(self.version, None, platforms)}
        return not own.isdisjoint({*usable, *tags.cpython_tags(self.version, abis, platforms)})

    @property
    def markers(self) -> dict[str, str]:
        is_apple_arm = self.is_mac and self.processor == "aarch64"
        return {
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.0",
            "os_name": "posix",
            "platform_machine": "arm64" if is_apple_arm else self.processor,
            "platform_python_implementation": "CPython",
            "platform_release": "0",
            "platform_system": "Darwin" if self.is_mac else "Linux",
            "platform_version": "",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "darwin" if self.is_mac else "linux",
        }


def platform_name(system: str, processor: str) -> str:
    return f"{_SYSTEMS.get(system, system)}-{_PROCESSORS.get(processor.lower(), processor)}"


def this_machine() -> Machine:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    name = platform_name(sys.platform, platform.machine())
    return Machine(python, name, is_free_threaded="t" in sys.abiflags)


def parse_platform(text: str) -> str:
    """Also takes the spellings of Docker, uv and wheel tags."""
    lowered = text.lower()
    system = next((name for word, name in _SYSTEMS.items() if word in lowered), None)
    processor = next((name for word, name in _PROCESSORS.items() if word in lowered), None)
    if lowered == "linux":
        return "linux-x86_64"
    if not system or not processor or "musl" in lowered:
        raise BundleError(
            f"{text!r} is not a known platform",
            "use linux-x86_64, linux-aarch64, macos-aarch64 or macos-x86_64",
        )
    return f"{system}-{processor}"


def names_free_threading(python: str) -> bool:
    return python.strip().endswith(("t", "+freethreaded"))


def parse_python(text: str, origin: str) -> str:
    match = re.fullmatch(
        r"(?:c?python[-@]?)?(3\.\d+)(?:\.\d+)?(?:(?:a|b|rc)\d+)?(?:t|\+freethreaded)?", text.strip()
    )
    if not match or Machine(match[1], "").version < OLDEST_PYTHON:
        raise BundleError(
            f"{origin} names {text.strip()!r}, which is not CPython 3.9 or later",
            "give one as --python 3.12",
        )
    return match[1]
