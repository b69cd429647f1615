"""Runs SkyPilot's command line. Its library needs an older click than ours, so cannot be loaded."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from bundle_runner.errors import BundleError, HostError, quoted
from bundle_runner.lazy import regex
from bundler.backends.skypilot.request import SkyPilotSettings, read_request_id, read_state
from bundler.config.units import parse_time

_SECONDS = 600  # For any command but a start.
_COLOURS = regex(r"\x1b\[[0-9;?]*[A-Za-z]")


class _Running:
    def __init__(self, argv: list[str], variables: Mapping[str, str], hint: str) -> None:
        is_launch = argv[1:3] == ["api", "logs"]  # Which is how a launch is waited for.
        self._words, self._hint = "launch" if is_launch else argv[1], hint
        # A file, since the server that the first command starts might keep a pipe open.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            argv,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is ours to answer.
        )

    def finish(self, seconds: float = _SECONDS) -> str:
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError(self._said()) from None
        if status:
            raise HostError(f"`sky {self._words}` failed{quoted(self._said())}", self._hint)
        return self._said()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()

    def _said(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        return _COLOURS.sub("", os.pread(self._output.fileno(), size, 0).decode(errors="replace"))


class Sky:
    """One of SkyPilot's clusters."""

    def __init__(self, name: str, settings: SkyPilotSettings, variables: Mapping[str, str]) -> None:
        self.name, self._settings, self._variables = name, settings, variables
        self._launch: _Running | None = None

    def price(self, task: Path) -> str:
        return self._run("launch", "--dryrun", "--yes", "--cluster", self.name, str(task))

    def launch(self, task: Path, deadline: float) -> None:
        """Raises `TimeoutError`, with what SkyPilot has said so far."""
        flags = ("--async", "--yes", "--detach-run", "--cluster", self.name)
        self._launch = self._begin("launch", *flags, str(task))
        request = read_request_id(self._launch.finish(deadline - time.monotonic()))
        self._wait_for("api", "logs", request, seconds=deadline - time.monotonic())
        self._launch.close()
        self._launch = None

    def call_off(self) -> None:
        """SkyPilot's server would go on with a launch that nobody waits for."""
        if self._launch:
            with suppress(HostError, TimeoutError):
                self._run("api", "cancel", "--yes", read_request_id(self._launch.finish()))
            self._launch.close()

    def state(self, refresh: bool = True) -> str | None:
        """Asking also makes SkyPilot write down the machines' addresses for ssh."""
        output = self._run("status", self.name, *["--refresh"] * refresh, "--output", "json")
        return read_state(output, self.name)

    def restart(self) -> None:
        idle = ("--idle-minutes-to-autostop", str(self._settings.idle_minutes))
        seconds = parse_time(self._settings.startup_timeout)
        self._run("start", self.name, "--yes", *idle, seconds=seconds)
        self.state(refresh=False)

    def keep_alive_log(self) -> str:
        with suppress(HostError):
            return self._run("logs", self.name, "--no-follow")
        return ""

    def delete(self) -> None:
        self._run("down", self.name, "--yes")

    def _run(self, *words: str, seconds: float = _SECONDS) -> str:
        try:
            return self._wait_for(*words, seconds=seconds)
        except TimeoutError as late:
            message = f"`sky {words[0]}` did not end within {seconds:.0f} s{quoted(str(late))}"
            raise HostError(message, "see `sky api status`") from None

    def _wait_for(self, *words: str, seconds: float) -> str:
        running = self._begin(*words)
        try:
            return running.finish(seconds)
        finally:
            running.close()

    def _begin(self, *words: str) -> _Running:
        provider = self._settings.provider
        program = shutil.which(os.path.expanduser(self._settings.sky))
        if not program:
            raise BundleError(
                f"SkyPilot's program {self._settings.sky!r} is not installed",
                f"run `uv tool install --with pip 'skypilot[{provider}]'`, or set `sky`",
            )
        hint = f"`sky check {provider}` tests your credentials; or choose another region or machine"
        return _Running([program, *words], self._variables, hint)
