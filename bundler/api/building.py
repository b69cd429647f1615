"""`bundler.Bundle` and `bundler.build`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from bundle_runner.errors import BundleError, warn
from bundler.api.remote import Remote, decorator_options
from bundler.config.clusters import find_cluster
from bundler.config.project import Content, Project, Scope, read_table
from bundler.config.resources import Resources
from bundler.config.units import describe_notice
from bundler.contents.arguments import Call
from bundler.contents.building import build_bundle
from bundler.contents.code import Code
from bundler.contents.reader import BundleFile
from bundler.jobs.job import Job, handle_of
from bundler.jobs.past_runs import lacking_in_bundle, write_bundle_of
from bundler.launch.request import Progress
from bundler.scan.entries.command_line import is_script_name


class Bundle:
    """A bundle's file. Opening one reads its manifest alone."""

    def __init__(self, path: str | os.PathLike[str] | BundleFile) -> None:
        self._file = path if isinstance(path, BundleFile) else BundleFile.open(path)
        self.path, self.manifest = self._file.path, self._file.manifest

    @property
    def id(self) -> str:
        """It names the content."""
        return self._file.id

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[type[Bundle], tuple[str]]:
        return Bundle, (str(self.path),)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"


def file_of(bundle: Bundle) -> BundleFile:
    return bundle._file  # noqa: SLF001 (the one way from the public class to the inner)


def build(
    target: str | Callable[..., object] | Sequence[str | os.PathLike[str]] | Job[Any],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    require: Sequence[str] = (),
    python: str | None = None,
    platform: str | None = None,
    slim: bool | None = None,
    hashes: bool | None = None,
    wheels: bool | None = None,
    gpu_build: str | None = None,
    scope: Scope | None = None,
    data: Sequence[str] = (),
    models: Sequence[str] = (),
    cluster: str | None = None,
    output: str | os.PathLike[str] | None = None,
) -> Bundle:
    """Bundles a function, or one named as "mod:func", with the arguments to call it on.

    A list of words is a command, as `["python", "train.py"]`, and so is a script's name alone.
    Of a Job, its bundle is fetched. The keyword options are those of `bundle build`. With no
    `output`, the file is temporary and lasts as long as the Bundle does. The build's warnings are
    issued through `warnings`.
    """
    if not isinstance(args, (list, tuple)) or not all(isinstance(key, str) for key in kwargs or ()):
        raise BundleError(
            "args must be a list or a tuple, and kwargs a dict of names", "write args=[x]"
        )
    project = Project.around()
    if cluster and not platform:
        platform = find_cluster(cluster, project).platform_for(Resources())
    options = {
        "include": include,
        "exclude": exclude,
        "require": require,
        "python": python,
        "scope": scope,
        "data": data,
        "models": models,
        "gpu_build": gpu_build,
    }
    switches = {"platform": platform, "slim": slim, "hashes": hashes, "wheels": wheels}
    content = read_table(Content, {**options, **switches}, "bundler.build")
    if isinstance(target, Job):
        if args or kwargs or content != Content():
            raise BundleError(
                f"the bundle of job {target.id} never changes", "give it only output="
            )
        bundle = write_bundle_of(handle_of(target), None if output is None else Path(output))
        for note in lacking_in_bundle(handle_of(target), bundle.manifest, str(bundle.path)):
            Progress().note(note)
        return Bundle(bundle)
    own = decorator_options(target) if isinstance(target, Remote) else {}
    unapplied = tuple(sorted(name for name, value in own.items() if value))
    call = Call(args, kwargs or {})
    function, commands = _function_or_command(target)
    code = Code(project, content, function, call, commands, unapplied=unapplied)
    bundle = build_bundle(code, None if output is None else Path(output))
    for notice in bundle.manifest.warnings:
        warn(describe_notice(notice))
    return Bundle(bundle)


def _function_or_command(
    target: str | Callable[..., object] | Sequence[str | os.PathLike[str]],
) -> tuple[str | Callable[..., object] | None, tuple[tuple[str, ...], ...]]:
    if isinstance(target, os.PathLike) or (isinstance(target, str) and is_script_name(target)):
        target = [target]
    if not isinstance(target, (list, tuple)):
        return cast("str | Callable[..., object]", target), ()
    for word in target:
        if not isinstance(word, (str, os.PathLike)):
            raise BundleError(f"the command holds {word!r:.60}, which is not text", "give str(it)")
    return None, (tuple(map(os.fspath, target)),)
