"""A point's `point.json`: which config its folder belongs to, and which code it was given."""

from __future__ import annotations

import json
import posixpath
from dataclasses import dataclass, field

from bundle_runner.formats import records
from bundle_runner.formats.manifest import SOURCES, Manifest
from bundle_runner.wrappers import points
from bundler.sweeps.points import Planned
from bundler.transport.base import Span, Store, Upload


@dataclass(frozen=True)
class Label:
    digest: str
    code: dict[str, str] = field(default_factory=dict)

    def edited(self, code: dict[str, str]) -> set[str]:
        """A module that only one side has is no edit: a new point's `_target_` may bring it."""
        return {path for path, digest in self.code.items() if code.get(path, digest) != digest}


def label_for(planned: Planned, code: dict[str, str], folder: str) -> Upload:
    facts = {"format": points.FORMAT, "digest": planned.digest, "parameters": planned.parameters}
    text = json.dumps(facts | {"tags": planned.point.tags, "code": code}, indent=2)
    return Upload.of(f"{folder}/{points.POINT}", text.encode())


def code_of(manifest: Manifest) -> dict[str, str]:
    """A digest for each module and script. Data is left out, since it grows as points are added."""
    scripts = {posixpath.normpath(f"{manifest.cwd}/{word}") for word in manifest.entry.command}
    digests = {file.path: file.sha256[:12] for file in manifest.files}
    code = (s for s in manifest.sources if s.module or s.place in scripts)
    return {each.path: digests[SOURCES + each.path] for each in code}


def labels_under(store: Store, root: str) -> dict[str, Label]:
    """By the point's folder."""
    paths = [f"{root}/{each.path}" for each in store.matching(root, f"*/{points.POINT}")]
    return {
        posixpath.dirname(path): records.decode(Label, data, path, points.FORMAT)
        for path, data in zip(paths, store.read(list(map(Span, paths))), strict=True)
        if data
    }
