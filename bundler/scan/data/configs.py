"""Reads the paths and imports that config files and pickles name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from bundle_runner.lazy import regex
from bundler.config.files import read_text
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.imports import Walk
from bundler.scan.source.facts import Necessity

_TARGET = regex(
    rb"""^[^#\n]*\b_target_["']?\s*[:=]\s*["']?([A-Za-z_][\w.]*)(?![\w.$])""", re.MULTILINE
)
_CONFIGS = (".yaml", ".yml", ".toml", ".json")
_LARGEST_CONFIG = 1 << 20
_OTHER_CONFIGS = (".ini", ".cfg", ".conf", ".gin", ".jsonnet")
_LARGEST_SETTINGS = 128 << 10  # A larger JSON file is data.
# One pattern serves every format, and reads what a parser would refuse: templates and custom tags.
_STRING = regex(
    r"""(?P<comment>(?:^|\s)[#;].*)
      | (?:"(?P<double>[^"]*)" | '(?P<single>[^']*)'
          | (?P<bare>(?:\$\{[^}]*\} | [\w./*~+-] | :(?=[\w./]))+))
        (?P<is_key>\s*(?:=|:(?=[\s"'\[{]|$)))?""",
    re.VERBOSE,
)
_KEY_OR_COMMENT = regex(r"^\s*[\w.-]+=|(?:^|\s)[#;].*")
# A word that may be a path with `=` in it, as Lightning's `checkpoints/epoch=3.ckpt` is.
_WITH_EQUALS = regex(r"""(?<![^\s"'])(?=[^\s"']*=)[^\s"']*[./][^\s"']*""")
_PICKLE_START = regex(rb"\x80[\x02-\x05]")
_ZIPPED_PICKLES = (".pt", ".pth", ".ckpt")
_PICKLE_BYTES_READ = 32 << 20
# A module's name as GLOBAL and STACK_GLOBAL take it. `pickletools` would stop at joblib's raw
# arrays and at torch's zip; a false match names no module, and is passed over.
_PICKLED_MODULES = (
    regex(rb"c([A-Za-z_][\w.]{0,200})\n[\w.]+\n"),
    regex(rb"\x8c.([A-Za-z_][\w.]{0,200})\x94(?:\x8c.[\w.]+\x94|h.|j....)\x93", re.DOTALL),
)


def is_config(file: Path) -> bool:
    return file.suffix.lower() in (*_CONFIGS, *_OTHER_CONFIGS)


def may_be_settings(file: Path) -> bool:
    """Whether a file that the command names may hold settings."""
    return is_config(file) or file.suffix in (".py", ".txt", ".args", ".in", ".inp", ".lst", "")


def strings_in_config(file: Path) -> Iterator[tuple[str, str, int]]:
    """Each with the key before it, and its line."""
    if file.stat().st_size > _LARGEST_SETTINGS:
        return
    key, content = "", read_text(file, is_strict=False)
    if "\0" in content:  # The file is binary.
        return
    is_python = file.suffix == ".py"
    for number, line in enumerate(content.splitlines(), 1):
        for match in _STRING.finditer(line):
            quoted = match["double"] or match["single"]
            text = quoted or match["bare"] or ""
            if match["is_key"]:
                key = text
            # A dotted key may start with a module, as gin's do. In Python, a bare word is a name.
            if text and (quoted or not is_python) and ("." in text or not match["is_key"]):
                yield key, text, number
        if is_python:
            continue
        if "=" in line:
            for word in _WITH_EQUALS.findall(_KEY_OR_COMMENT.sub("", line)):
                yield key, word, number
        value = re.split(r"[:=]\s*|^\s*- ", line.partition(" #")[0], maxsplit=1)[-1].strip()
        if " " in value and value[0] not in "#;":  # YAML and INI need no quotes around a space.
            yield key, value, number


def follow_target(walk: Walk, dotted: str, site: UseSite, why: str, need: Necessity) -> None:
    parts = dotted.split(".")
    prefixes = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
    module = next(filter(walk.workspace.finder.find, prefixes), parts[0])
    walk.require(module, site, why, need, tuple(parts[module.count(".") + 1 :][:1]))


def follow_config(walk: Walk, file: Path) -> None:
    """The run may choose another option of its group, so what is missing is not surely needed."""
    if file.suffix in _CONFIGS and file.stat().st_size < _LARGEST_CONFIG:
        content = file.read_bytes()
        if b"_target_" in content:
            for match in _TARGET.finditer(content):
                site = UseSite(
                    GraphNode.file(file), file, content.count(b"\n", 0, match.start(1)) + 1
                )
                follow_target(
                    walk, match[1].decode(), site, "names it as a _target_", Necessity.MAYBE
                )


def follow_pickle(walk: Walk, file: Path) -> None:
    for name in sorted(set(_pickled_modules(file))):
        if walk.workspace.finder.find(name):
            walk.require(
                name, UseSite(GraphNode.file(file)), "is a pickle that names it", Necessity.MAYBE
            )


def _pickled_modules(file: Path) -> Iterator[str]:
    with open(file, "rb") as stream:
        start = stream.read(2)
        if _PICKLE_START.match(start) or (start == b"PK" and file.suffix in _ZIPPED_PICKLES):
            content = stream.read(_PICKLE_BYTES_READ)
            for pattern in _PICKLED_MODULES:
                yield from (name.decode() for name in pattern.findall(content))
