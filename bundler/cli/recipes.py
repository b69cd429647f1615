"""How a bundle was built, so that `ship` alone can build it again from the code as it is now."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import TypeVar

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundle_runner.frozen import frozen
from bundler.cli import console
from bundler.cli.options import ArgumentFlags
from bundler.config.files import state_folder
from bundler.config.project import Content, Project
from bundler.contents.code import Code
from bundler.scan.entries.command_line import is_script_name, missing_script
from bundler.scan.findings import TooMuchData
from bundler.scan.modules.environment import Environment

T = TypeVar("T")

FORMAT = 1


@frozen
class Recipe:
    target: str
    cwd: str
    arg: tuple[str, ...]
    args: str | None
    content: Content
    command: tuple[str, ...] = ()  # The entry, where there is no target; else run among its files.
    # The flags that it was last shipped with, by name. They are only mentioned, never repeated.
    shipped_with: dict[str, tuple[str, ...]] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)  # A bare `ship` repeats `env` and `secrets`.
    secrets: tuple[str, ...] = ()
    format: int = FORMAT

    @classmethod
    def of(
        cls, target: str, arguments: ArgumentFlags, content: Content, command: tuple[str, ...] = ()
    ) -> Recipe:
        return cls(target, str(Path.cwd()), arguments.arg, arguments.args, content, command)

    @classmethod
    def typed(
        cls, what: str | None, words: tuple[str, ...], arguments: ArgumentFlags, content: Content
    ) -> Recipe:
        """From `TARGET`, `SCRIPT [-- ARGUMENTS]` or `-- COMMAND`."""
        if what is None and not words:
            raise BundleError("nothing is named", "give mod:func, train.py, or a command after --")
        if what is None and words[0].startswith("-"):
            raise BundleError(
                f"{words[0]} is no command", "name a script before --, or a command after it"
            )
        if what is None:
            return cls.of("", arguments, content, words)
        if is_script_name(what):
            if not os.path.isfile(what):
                raise BundleError(*missing_script(what, Path(what)))
            return cls.of("", arguments, content, (what, *words))
        if words:
            hint = (
                "give a function its arguments with --arg NAME=VALUE, and a whole command after --"
            )
            raise BundleError(f"{what} is no script, so it takes no words after --", hint)
        return cls.of(what, arguments, content)

    @property
    def project(self) -> Project:
        return Project.around(Path(self.cwd))

    def code(self, environment: Environment) -> Code:
        project = self.project
        call = ArgumentFlags(self.arg, _anchored(self.args, project.cwd)).call()
        commands = (self.command,) if self.command else ()
        return Code(project, self.content, self.target or None, call, commands, environment)

    def amended(self, given: ArgumentFlags, content: Content) -> Recipe:
        given.call()  # A repeated --arg is refused before the merge hides it.
        content = content.over(self.content)
        if given.args is not None:
            return replace(
                self, arg=given.arg, args=_anchored(given.args, Path.cwd()), content=content
            )
        by_name = {text.partition("=")[0]: text for text in (*self.arg, *given.arg)}
        return replace(self, arg=tuple(by_name.values()), content=content)

    def __str__(self) -> str:
        return " ".join(
            [self.target or shlex.join(self.command), *(f"--arg {text}" for text in self.arg)]
        )


def target_and_words(
    what: str | None, words: tuple[str, ...]
) -> tuple[str | None, tuple[str, ...]]:
    """A function or a bundle's file may itself stand after `--`, as any argument may."""
    if what is None and len(words) == 1:
        is_function = re.fullmatch(r"[^\s:]+:[\w.]+", words[0])
        if is_function or (os.path.isfile(words[0]) and not os.access(words[0], os.X_OK)):
            return words[0], ()
    return what, words


def with_data_offered(recipe: Recipe, build: Callable[[Recipe], T]) -> tuple[Recipe, T]:
    """On a terminal, inputs that are over the limit may become `--data`."""
    try:
        return recipe, build(recipe)
    except TooMuchData as error:
        if not console.is_interactive():
            raise
        console.say(error.message)
        flags = shlex.join(word for path in error.paths for word in ("--data", path))
        if not click.confirm(f"Upload it once and keep it on the host, as {flags}?", err=True):
            raise
        amended = replace(recipe, content=Content(data=error.paths).over(recipe.content))
        return with_data_offered(amended, build)


def remember(recipe: Recipe, shipped_with: dict[str, tuple[str, ...]] | None = None) -> None:
    """If `shipped_with` is None, as after `build`, the entry keeps its last ship's flags."""
    if shipped_with is None and has_recipe(recipe.project):
        with suppress(BundleError):
            last = last_recipe(recipe.project)
            is_same = (last.target, last.command[:1]) == (recipe.target, recipe.command[:1])
            shipped_with = last.shipped_with if is_same else None
    recipe = replace(recipe, shipped_with=shipped_with or {})
    records.publish(_file(recipe.project), records.encode(recipe))


def has_recipe(project: Project) -> bool:
    return _file(project).exists()


def last_recipe(project: Project) -> Recipe:
    file = _file(project)
    if not file.exists():
        raise BundleError(
            f"nothing has been built in {project.root} yet",
            "name a function or a bundle: bundle ship mod:func",
        )
    return records.decode(Recipe, file.read_bytes(), str(file), FORMAT)


def _anchored(args: str | None, folder: Path) -> str | None:
    return f"@{folder / Path(args[1:]).expanduser()}" if args and args.startswith("@") else args


def _file(project: Project) -> Path:
    return state_folder("builds") / f"{records.identify(str(project.root))}.json"
