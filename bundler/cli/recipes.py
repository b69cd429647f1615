"""How a bundle was built, so that `ship` alone can build it again from the code as it is now."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundler.archive.builder import BuildRequest, build_bundle
from bundler.archive.reader import Bundle
from bundler.cli import console
from bundler.cli.options import Flags, call_from, content_from
from bundler.config.folders import state_folder
from bundler.config.project import Content, Project
from bundler.config.units import counted, show_size
from bundler.report.text import describe_notice
from bundler.scan.modules.environment import Environment, project_environment

FORMAT = 1


@dataclass(frozen=True)
class Recipe:
    target: str
    cwd: str
    arg: tuple[str, ...]
    args: str | None
    content: Content
    format: int = FORMAT

    @classmethod
    def of(cls, target: str, flags: Flags) -> Recipe:
        return cls(target, str(Path.cwd()), flags["arg"], flags["args"], content_from(flags))

    def amended(self, flags: Flags) -> Recipe:
        call_from(flags)
        arguments = {text.partition("=")[0]: text for text in (*self.arg, *flags["arg"])}
        if flags["args"] is not None:
            arguments = {text: text for text in flags["arg"]}
        content = content_from(flags).over(self.content)
        args = self.args if flags["args"] is None else _anchored(flags["args"], Path.cwd())
        return replace(self, arg=tuple(arguments.values()), args=args, content=content)

    def __str__(self) -> str:
        return " ".join([self.target, *(f"--arg {text}" for text in self.arg)])


def build_from(
    recipe: Recipe, output: Path | None, extra: Content, is_called: bool = True
) -> tuple[Bundle, Environment]:
    """`extra` is what this command adds, and is not to be repeated by the next."""
    project = Project.around(Path(recipe.cwd))
    environment = project_environment(project)
    call = call_from({"arg": recipe.arg, "args": _anchored(recipe.args, project.cwd)})
    content = recipe.content.over(
        replace(extra, platform=project.content.platform or extra.platform)
    )
    request = BuildRequest(
        project, environment, recipe.target or None, call, content, is_whole_call=is_called
    )
    bundle = build_bundle(request, output)
    return bundle, environment


def remember(recipe: Recipe) -> None:
    records.publish(_file(Project.around(Path(recipe.cwd))), records.encode(recipe))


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


def announce(bundle: Bundle, seconds: float) -> None:
    manifest = bundle._manifest
    for label, notices in (("note", manifest.notes), ("warning", manifest.warnings)):
        for notice in notices:
            console.labelled(label, describe_notice(notice))
    parts = [counted(len(manifest.sources), "file"), counted(len(manifest.requirements), "pin")]
    parts += [f"Python {manifest.python}", show_size(bundle.path.stat().st_size)]
    console.step("build", f"{manifest.entry.name}: {', '.join(parts)}", seconds)


def _anchored(args: str | None, folder: Path) -> str | None:
    return f"@{folder / Path(args[1:]).expanduser()}" if args and args.startswith("@") else args


def _file(project: Project) -> Path:
    return state_folder("builds") / f"{records.identify(str(project.root))}.json"
