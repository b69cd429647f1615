"""A base config and its groups, composed by Hydra where it needs that, as plain data."""

from __future__ import annotations

import copy
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from bundle_runner.errors import suggest, warn
from bundle_runner.frozen import frozen
from bundle_runner.wrappers.points import leaves
from bundler.config.files import read_text
from bundler.config.project import Project
from bundler.scan.modules.environment import Environment
from bundler.scan.modules.installed import Installed
from bundler.sweeps.documents import ConfigDocument, KeyPath, read_document
from bundler.sweeps.scripts import hydra_calls
from bundler.sweeps.study import Setting, Study


@frozen
class ComposedConfig:
    values: dict[str, Any]
    hydra: dict[str, Any] | None = None  # Hydra's own settings, if Hydra composed it.

    @property
    def choices(self) -> dict[str, Any]:
        """The option that Hydra took from each group."""
        return (self.hydra or {}).get("runtime", {}).get("choices") or {}


class ConfigComposer(ExitStack):
    """Leaving it ends Hydra's process."""

    def __init__(self, study: Study, project: Project, environment: Environment) -> None:
        super().__init__()
        self._environment = environment
        self._hydra: Any = None
        self._study, self._project, self._document = study, project, study.document
        self._known: dict[str, ComposedConfig] = {}
        self._is_group: dict[tuple[str, str], bool] = {}  # Every point asks about the same keys.

    def is_group(self, config: Setting | None, key: str) -> bool:
        if config is None or isinstance(config.value, dict):
            return False
        if (asked := (str(config.value), key)) not in self._is_group:
            has_folder = bool(self._options(config, key))
            self._is_group[asked] = has_folder or key in self._chosen_by_default(config)
        return self._is_group[asked]

    def _chosen_by_default(self, config: Setting) -> list[str]:
        """The groups of a config that names a search path, whose folders lie elsewhere."""
        file = self._file(config)
        if "searchpath" not in read_text(file):
            return []
        return list(self.compose(config, ()).choices)

    def compose(self, config: Setting | None, groups: Sequence[Setting]) -> ComposedConfig:
        """A copy that the caller may change."""
        if config is None or isinstance(config.value, dict):
            if groups:
                message = f"the group {groups[0].key} has no config file to belong to"
                raise self._document.error(groups[0].place, message, "add config: conf/config.yaml")
            self._document.refuse_doubts(config.place if config else ("config",))
            return ComposedConfig(copy.deepcopy(config.value) if config else {})
        key = repr([config.value, *((group.key, group.value) for group in groups)])
        if key not in self._known:
            self._known[key] = self._read(config, groups)
        return copy.deepcopy(self._known[key])

    def _file(self, config: Setting) -> Path:
        file = self._study.file.parent / Path(str(config.value)).expanduser()
        if not file.is_file():
            near = [str(Path(str(config.value)).with_name(f.name)) for f in file.parent.glob("*.*")]
            hint = suggest(str(config.value), near, "give its path from the sweep's own file")
            raise self._document.error(config.place, f"there is no file {config.value}", hint)
        return file.absolute()

    def _options(self, config: Setting, key: str) -> list[str]:
        folder = self._file(config).parent / key.lstrip("+").partition("@")[0]
        return sorted(str(file.relative_to(folder))[:-5] for file in folder.rglob("*.yaml"))

    def _read(self, config: Setting, groups: Sequence[Setting]) -> ComposedConfig:
        file = self._file(config)
        document = read_document(file, self._project.show(file))
        if not isinstance(values := {} if document.data is None else document.data, dict):
            raise document.error((), "a config must be a table", "write KEY: VALUE lines")
        if file.suffix == ".yml" and "defaults" in values:
            raise document.error(("defaults",), "Hydra reads no .yml file", "rename it to .yaml")
        if not groups and not (file.suffix == ".yaml" and {"defaults", "hydra"} & values.keys()):
            document.refuse_doubts()
            return ComposedConfig(values)
        for group in groups:
            self._check_group(config, group)
        composed = self._by_hydra(file, groups, config)
        chosen = composed.choices.items()
        files = (file.parent / group.partition("@")[0] / f"{name}.yaml" for group, name in chosen)
        for each in (file, *filter(Path.is_file, files)):
            _check_as_hydra_reads(read_document(each, self._project.show(each)))
        return composed

    def _check_group(self, config: Setting, group: Setting) -> None:
        options, folder = self._options(config, group.key), self._file(config).parent
        if group.key in self._chosen_by_default(config):
            return  # Hydra alone knows its options.
        if not options:
            known = sorted({str(f.parent.relative_to(folder)) for f in folder.glob("*/**/*.yaml")})
            hint = suggest(group.key, known, f"the groups are: {', '.join(known) or 'none'}")
            raise self._document.error(group.place, f"there is no config group {group.key}", hint)
        for name in group.value if isinstance(group.value, list) else [group.value]:
            if name is not None and str(name) not in options:
                hint = suggest(str(name), options, f"its options are: {', '.join(options)}")
                raise self._document.error(
                    group.place, f"the group {group.key} has no {name}", hint
                )

    def _by_hydra(self, file: Path, groups: Sequence[Setting], config: Setting) -> ComposedConfig:
        words = list(map(_as_override, groups))
        values, error = self._call_hydra(
            config.place, "compose", str(file.parent), file.stem, words
        )
        if error:
            message = f"Hydra cannot compose {config.value}: {error.splitlines()[0]}"
            hint = "check its defaults list; for configs that Python registers, use the launcher"
            raise self._document.error(config.place, message, hint)
        if values["hydra"]["callbacks"]:
            warn(f"{config.value}: Hydra's callbacks run only through the launcher plugin")
        return ComposedConfig(values, values.pop("hydra"))

    def refuse_unresolvable(self, values: dict[str, Any], place: KeyPath) -> None:
        texts = ((key, value) for key, value in leaves(values) if isinstance(value, str))
        keys = [key for key, text in texts if re.search(r"\$\{[^:}]*\}", text)]
        problem, error = self._call_hydra(place, "unresolvable", values, keys)
        if problem or error:
            key, reason = problem or ("the config", error)
            raise self._document.error(
                place, f"{key} cannot be resolved: {reason}", "check that name"
            )

    def _call_hydra(
        self, place: KeyPath, function: str, *arguments: object
    ) -> tuple[Any, str | None]:
        """Returns the answer, or else the text of the error."""
        self._hydra = self._hydra or self._start_hydra(place)
        try:
            self._hydra.stdin.write(pickle.dumps((function, arguments), 4))
            self._hydra.stdin.flush()
            return cast("tuple[Any, str | None]", pickle.load(self._hydra.stdout))
        except (EOFError, BrokenPipeError):
            return None, f"{self._hydra.args[0]} has ended with no answer"

    def _start_hydra(self, place: KeyPath) -> Any:
        """The project's own Hydra counts, since `bundle` may be installed apart from it."""
        environment = self._environment
        if Installed(environment.path).get("hydra-core"):
            python = environment.python
        elif find_spec("hydra"):
            python = sys.executable
        else:
            message = "defaults lists, groups and interpolation need Hydra, which is not here"
            raise self._document.error(place, message, "install hydra-core in the project's venv")
        command = [python, "-W", "ignore", hydra_calls.__file__]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.callback(process.communicate)
        return process


def _as_override(group: Setting) -> str:
    if group.value is None:
        return f"~{group.key}"
    names = group.value if isinstance(group.value, list) else None
    return f"{group.key}=" + (
        repr(str(group.value)) if names is None else repr(list(map(str, names)))
    )


def _check_as_hydra_reads(document: ConfigDocument) -> None:
    if misread := document.misread_numbers():
        place = misread[0]
        text = document.spellings[place]
        base = 60 if ":" in text else 8
        raise document.error(
            place, f"Hydra would read {text} in base {base}", f'write "{text}" in quotes'
        )
    for place in document.ambiguous_booleans:
        word = document.spellings[place]
        warn(f"{document.where(place)}: Hydra reads {word} as true or false; for text, quote it")
