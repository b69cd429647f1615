"""What is to be bundled. This file does not import the scanner, so a login can start first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING

from bundle_runner.formats.manifest import JobScript
from bundle_runner.formats.rundir import Card
from bundle_runner.frozen import frozen
from bundler.config.project import Content, Project
from bundler.config.resources import Resources
from bundler.contents.arguments import Call
from bundler.scan.entries.command_line import job_script_of
from bundler.scan.modules.environment import Environment, named_environment

if TYPE_CHECKING:
    from bundler.serialize.packing import Packer


@frozen
class Code:
    """What is to be bundled, and from which project and environment."""

    project: Project
    content: Content = field(default_factory=Content)
    target: str | Callable[..., object] | None = None  # None where there is no one function.
    call: Call = field(default_factory=Call)
    # These run among the bundle's files. With no `target`, the first is the bundle's entry.
    commands: tuple[tuple[str, ...], ...] = ()
    environment: Environment | None = None  # By default, that of this interpreter.
    packer: Packer | None = None  # It has packed other calls, which the bundle is to serve too.
    # The arguments of the calls that a sweep will make of the target.
    planned_calls: tuple[dict[int | str, object], ...] = ()
    is_called: bool = True  # False if the job runs something else among the target's files.
    unapplied: tuple[str, ...] = ()  # Options of the function's decorator that are ignored.

    @property
    def is_whole_call(self) -> bool:
        return self.is_called and not self.packer

    @cached_property
    def script(self) -> JobScript | None:
        is_command = self.target is None and self.commands
        return job_script_of(self.commands[0], self.project) if is_command else None

    @cached_property
    def activated(self) -> Environment | None:
        """The environment that the job script activates, if this machine has it too."""
        name = self.script and self.script.environment
        return named_environment(name, self.project) if name else None


@frozen
class ForJob:
    """What a build knows of the job that it is for. A bundle that is kept as a file has none."""

    resources: Resources = field(default_factory=Resources)
    has_inputs: bool = False  # The job gets an earlier job's files.
    # The host's glibc takes a login, so it is looked up only when pins must be resolved.
    host_glibc: Callable[[], int | None] = lambda: None
    gpus: Callable[[], Sequence[Card]] | None = None  # It may log in too. None means no GPUs.
