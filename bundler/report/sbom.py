"""A bundle's pins in the formats of other tools: an SBOM, and pylock.toml."""

from __future__ import annotations

import tempfile
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from packaging.utils import canonicalize_name

from bundle_runner.formats.manifest import CondaPin, Manifest, Model, Pin
from bundle_runner.venvs.indexes import Indexes, without_credentials
from bundler.config.machine import Machine
from bundler.config.project import Project
from bundler.pin.resolvers import run_tool, uv_compile, write_input
from bundler.report.document import document_of
from bundler.scan.graph import GraphNode, read_edges
from bundler.scan.package_sources import with_credentials


def sbom_of(manifest: Manifest) -> dict[str, Any]:
    """It has no time stamp, so that one bundle always gives one document."""
    document = document_of(manifest)
    pins = {
        GraphNode.dist(canonicalize_name(pin.name)): pin
        for pin in manifest.pip_pins(with_ray=False)
    }
    root = GraphNode("entry", document.entry)
    needs: dict[GraphNode, set[GraphNode]] = {
        root: {node for node, pin in pins.items() if pin.direct or pin in manifest.runtime.always}
    }
    needs |= {node: set() for node in pins}
    for source, target in read_edges(document.graph):
        if target in pins and source.kind in ("dist", "entry"):
            needs[source if source in pins else root].add(target)
    conda = {GraphNode.dist(f"conda/{pin.name}"): pin for pin in manifest.conda}
    needs[root] |= {node for node, pin in conda.items() if pin.direct}
    files = [
        {
            "type": "file",
            "name": source.path,
            "hashes": [{"alg": "SHA-256", "content": source.sha256}],
        }
        for source in document.sources
    ]
    python = {"type": "platform", "name": "CPython", "version": document.python}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.UUID(document.id, version=5).urn,
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "function-bundler"}]},
            "component": {
                "type": "application",
                "bom-ref": root.stored,
                "name": document.entry,
                "version": document.id,
            },
        },
        "components": [
            python,
            *(_library(node, pin) for node, pin in pins.items()),
            *(_conda_package(node, pin) for node, pin in conda.items()),
            *map(_model, manifest.models),
            *files,
        ],
        "dependencies": [
            {"ref": node.stored, "dependsOn": sorted(other.stored for other in others)}
            for node, others in needs.items()
        ],
    }


def _library(node: GraphNode, pin: Pin) -> dict[str, Any]:
    purl = f"pkg:pypi/{node.name}"
    if pin.version:
        purl += f"@{quote(pin.version, safe='')}"
    if pin.url:
        qualifier = "vcs_url" if "+" in pin.url.partition(":")[0] else "download_url"
        purl += f"?{qualifier}={quote(pin.url, safe='')}"
    component: dict[str, Any] = {
        "type": "library",
        "bom-ref": node.stored,
        "name": pin.name,
        "purl": purl,
    }
    if pin.version:
        component["version"] = pin.version
    # A lock has a hash for each platform's file; only a single one identifies what is installed.
    if len(pin.hashes) == 1 and pin.hashes[0].startswith("sha256:"):
        component["hashes"] = [{"alg": "SHA-256", "content": pin.hashes[0].removeprefix("sha256:")}]
    return component


def _conda_package(node: GraphNode, pin: CondaPin) -> dict[str, Any]:
    qualifiers = {
        "build": pin.build,
        "channel": pin.channel.rpartition("/")[2],
        "subdir": pin.url.split("/")[-2],
        "type": "conda" if pin.url.endswith(".conda") else "tar.bz2",
    }
    return {
        "type": "library",
        "bom-ref": node.stored,
        "name": pin.name,
        "version": pin.version,
        "purl": f"pkg:conda/{pin.name}@{quote(pin.version, safe='')}?{urlencode(qualifiers)}",
        "hashes": [{"alg": "SHA-256", "content": pin.sha256}] if pin.sha256 else [],
        "externalReferences": [{"type": "distribution", "url": pin.url}],
    }


def _model(model: Model) -> dict[str, Any]:
    is_model = model.kind == "model" and model.library in ("hub", "torch")
    component: dict[str, Any] = {
        "type": "machine-learning-model" if is_model else "data",
        "bom-ref": f"model:{model.flag}",
        "name": model.flag.partition("@")[0],
        "version": model.version,
        "components": [
            {"type": "file", "name": f.path, "hashes": [{"alg": "SHA-256", "content": f.sha256}]}
            for f in model.files
        ],
    }
    if model.library == "hub" and is_model:
        component["purl"] = f"pkg:huggingface/{model.name}@{model.commit}"
    return component


def pylock_of(manifest: Manifest) -> str:
    indexes = Indexes.of_this_machine().adding(manifest.indexes)
    command = uv_compile(Machine(manifest.python, manifest.platform), indexes)
    # Building a source distribution would run code that the bundle chose.
    command += ["--output-file=pylock.toml", "--no-header", "--quiet", "--no-build"]
    if manifest.runtime.complete:
        command.append("--no-deps")
    with tempfile.TemporaryDirectory() as folder:
        pins, project = [p for p in manifest.requirements if not p.from_conda], Project.around()
        own = {
            p.name: with_credentials(p.index, project)
            for p in pins
            if p.index and not indexes.offline
        }
        name, variables = write_input(Path(folder), [pin.spec for pin in pins], own)
        failure = "the pins' files could not be found"
        run_tool([*command, name], indexes, Path(folder), failure, "check the index", variables)
        return without_credentials(Path(folder, "pylock.toml").read_text("utf-8"))
