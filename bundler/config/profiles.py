"""Adds a cluster to the user's config file, and leaves the rest of that file as it is."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundler.config.clusters import LOCAL, Cluster
from bundler.config.files import config_file, parse_toml, read_text, read_toml


def new_cluster(name: str, host: str, ssh_config: str | None) -> Cluster:
    name = name.lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or name == LOCAL:
        raise BundleError(f"a cluster cannot be named {name!r}", "use letters, digits, - and _")
    if name in map(str.lower, read_toml(config_file()).get("clusters", {})):
        raise BundleError(
            f"{config_file()} has {name} already", "edit it there, or use another name"
        )
    return Cluster(name, host, ssh_config=ssh_config)


def append_profile(name: str, settings: Mapping[str, object], comments: Sequence[str]) -> Path:
    import tomlkit  # Here, so that the other `cluster` commands start without it.

    file = config_file().resolve()  # It may be a link into a repository of dotfiles.
    before = read_text(file).rstrip("\n") + "\n\n" if file.exists() else "format = 1\n\n"
    table = tomlkit.table()
    for comment in filter(str.isprintable, comments):
        table.add(tomlkit.comment(comment))
    for key, value in settings.items():
        if value:
            table.add(tomlkit.key(key.split(".") if "." in key else key), tomlkit.item(value))
    text = before + tomlkit.dumps({"clusters": {name: table}})
    parse_toml(text, str(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    records.publish(file, text.encode())
    return file


def remove_profile(name: str) -> Path | None:
    """Returns the file, if that had the profile. A default that names it goes too."""
    import tomlkit

    file = config_file().resolve()
    key = next((k for k in read_toml(file).get("clusters", {}) if k.lower() == name.lower()), None)
    if key is None:
        return None
    document = tomlkit.parse(read_text(file))
    del document["clusters"][key]
    if str(document.get("cluster")).lower() == name.lower():
        del document["cluster"]
    records.publish(file, tomlkit.dumps(document).encode())
    return file
