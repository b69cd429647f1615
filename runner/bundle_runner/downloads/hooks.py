"""In every Python of a job: acts on each library that downloads, once the program imports it."""

from __future__ import annotations

import functools
import json
from pathlib import Path

from bundle_runner.downloads.network import fail_at_once
from bundle_runner.formats.manifest import Manifest, parse_manifest


def act_on(library: str, settings: str) -> None:
    own = json.loads(settings)
    manifest = functools.partial(_manifest, own["manifest"])
    if library == "hub":
        from bundle_runner.downloads.hub import PinnedHub

        PinnedHub(manifest(), own["folders"][library], own["is_local"]).install()
    else:
        fail_at_once(library, own["folders"][library], lambda: manifest().excluded)


def _manifest(file: str) -> Manifest:
    return parse_manifest(Path(file).read_bytes())
