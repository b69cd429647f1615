"""A base config and its groups, composed by Hydra where it needs that, as plain data."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bundle_runner.errors import BundleError, suggest, warn
from bundle_runner.frozen import frozen
from bundle_runner.wrappers.points import leaves
from bundler.config.files import read_text
from bundler.config.project import Project
from bundler.sweeps.documents import ConfigDocument, read_document
from bundler.sweeps.study import Setting, Study


@frozen
class ComposedConfig:
    values: dict[str, Any]
    hydra: dict[str, Any] | None = None  # Hydra's own settings, if Hydra composed it.

    @property
    def choices(self) -> dict[str, Any]:
        """The option that Hydra took from each group."""
        return (self.hydra or {}).get("runtime", {}).get("choices") or {}


class ConfigComposer:
    def __init__(self, study: Study, project: Project) -> None:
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
        require_hydra(self._document.where(config.place))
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
        import hydra
        from hydra.core.global_hydra import GlobalHydra
        from omegaconf import OmegaConf

        # The caller may be a Hydra app itself.
        outer, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        try:
            with hydra.initialize_config_dir(str(file.parent), version_base="1.3"):
                made = _compose(file.stem, list(map(_as_override, groups)))
        except Exception as error:
            message = f"Hydra cannot compose {config.value}: {str(error).strip().splitlines()[0]}"
            hint = "check its defaults list; for configs that Python registers, use the launcher"
            raise self._document.error(config.place, message, hint) from None
        finally:
            GlobalHydra.instance().hydra = outer
        values: Any = OmegaConf.to_container(made, resolve=False, enum_to_str=True)
        if values["hydra"]["callbacks"]:
            warn(f"{config.value}: Hydra's callbacks run only through the launcher plugin")
        return ComposedConfig(values, values.pop("hydra"))


def _compose(name: str, words: list[str]) -> Any:
    import hydra

    try:
        return hydra.compose(name, words, return_hydra_config=True)
    except hydra.errors.ConfigCompositionException as error:
        # A group that the defaults list lacks has to be added to it.
        absent = re.findall(r"Could not override '(.*?)'", str(error))
        added = [f"+{word}" if word.partition("=")[0] in absent else word for word in words]
        if added == words:
            raise
    return _compose(name, added)


def require_hydra(where: str) -> None:
    try:
        import hydra  # noqa: F401
    except ImportError:
        message = f"{where}: defaults lists, groups and interpolation need Hydra, which is not here"
        raise BundleError(message, "install function-bundler[hydra]") from None


def unresolvable(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Keys that no job could resolve, with the reason. Resolvers are left to the job."""
    from omegaconf import OmegaConf, errors

    try:
        config = OmegaConf.create(values)
    except errors.OmegaConfBaseException as error:
        yield str(error.full_key), str(error).splitlines()[0]
        return
    for key, value in leaves(values):
        if isinstance(value, str) and re.search(r"\$\{[^:}]*\}", value):
            try:
                OmegaConf.select(config, key)
            except errors.InterpolationKeyError as error:
                yield key, str(error).splitlines()[0]
            except errors.OmegaConfBaseException:
                continue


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
