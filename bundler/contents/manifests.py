"""Writes down what a build has found as its manifest, with no path of this machine in it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_runner.formats.manifest import (
    COMMAND_FORMAT,
    CONDA_FORMAT,
    DATA_FORMAT,
    FUNCTION_FORMAT,
    HEADER_FORMAT,
    LINKS,
    LINKS_FORMAT,
    MODELS_FORMAT,
    OUTSIDE_DATA_FORMAT,
    PROJECT_ALIAS,
    RUNNER_VERSION,
    DataSet,
    Edge,
    Entry,
    Manifest,
    Model,
    Notice,
    is_inside,
)
from bundler.contents.arguments import summarize
from bundler.contents.listing import Payload
from bundler.pin.pinner import Pins
from bundler.scan.findings import Findings, Reason, Severity
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.layout import Layout, relocations
from bundler.scan.roots import Extras
from bundler.scan.scanner import Scan
from bundler.scan.workspace import Workspace


def manifest_of(
    workspace: Workspace,
    entry: Entry,
    extras: Extras,
    found: Scan,
    pins: Pins,
    models: tuple[Model, ...],
    payloads: Sequence[Payload],
    findings: Findings,
) -> Manifest:
    layout = found.layout
    data: tuple[DataSet, ...] = ()
    if workspace.selection.data:
        from bundler.contents import data_sets

        data = data_sets.describe(workspace, layout.base, findings, found.host.reads_times)
    findings.raise_errors()
    relocated_paths, relocated_files = relocations(workspace, layout)
    project = workspace.project.root.relative_to(layout.base).as_posix()
    if found.script and found.script.host_copies:
        relocated_paths[PROJECT_ALIAS] = project
    for place in filter(relocated_files.get, relocated_files):
        message = f"{place} holds an absolute path of this machine, which means the job's copy"
        findings.report("note", "absolute-path", findings.root, message)
    reasons = _Reasons(findings, layout)
    manifest = Manifest(
        entry=entry,
        python=workspace.target.python,
        is_free_threaded=workspace.target.is_free_threaded,
        platform=workspace.target.platform,
        portable=found.host.is_portable and not (pins.requirements or pins.conda),
        files=tuple(payload.member for payload in payloads),
        sources=tuple(layout.sources),
        import_roots=layout.import_roots,
        site_roots=layout.site_roots,
        venv_links=found.host.venv_links,
        sure_imports=found.host.sure_imports,
        host_programs=found.host.programs,
        folders=layout.folders,
        cwd=layout.cwd,
        requirements=pins.requirements,
        runtime=pins.runtime,
        indexes=pins.indexes,
        uses_ray=any(pin.name.lower() == "ray" and pin.direct for pin in pins.requirements),
        arguments=summarize(extras.arguments),
        pickled_names=tuple(sorted(n for n in extras.names if not n.startswith("bundle_runner."))),
        graph=reasons.graph(),
        left_out=reasons.left_out(),
        warnings=reasons.notices("warning"),
        notes=reasons.notices("note") + reasons.notices("minor"),
        data=data,
        models=models,
        project=project,
        script=found.script,
        installs=found.host.installs,
        submitters=found.host.submitters,
        may_submit=found.host.may_submit,
        conda=pins.conda,
        extensions=found.extensions,
        variables=found.host.variables,
        reads_stdin=found.host.reads_stdin,
        runner=RUNNER_VERSION,
        globs=found.globs,
        host_inputs=found.host.inputs,
        relocations=relocated_paths,
        relocated=tuple(relocated_files),
        # Two clones differ in this order, so a bundle's file has it only if the code needs it.
        time_order=_time_order(found) if found.host.reads_times or extras.is_for_job else (),
        excluded=workspace.selection.exclude_patterns,
    )
    return replace(manifest, format=_first_format_for(manifest))


def _time_order(found: Scan) -> tuple[str, ...]:
    """The places of the data, from the oldest file to the newest."""
    used = {
        source.place: item.file
        for source, item in found.layout.sources.items()
        # Code that asks for times may do so in a folder that only widening sends.
        if item.file in found.used_data or (found.host.reads_times and item.content is None)
    }
    order = sorted(used, key=lambda place: (used[place].stat().st_mtime_ns, place))
    return tuple(order) if order[1:] else ()


def _first_format_for(manifest: Manifest) -> int:
    if manifest.models:
        return MODELS_FORMAT
    has_links = any((pin.index or "").startswith(LINKS) for pin in manifest.requirements)
    if has_links or manifest.is_free_threaded:
        return LINKS_FORMAT
    if manifest.script and manifest.script.header:
        return HEADER_FORMAT
    if not all(is_inside(each.path) for each in manifest.data):
        return OUTSIDE_DATA_FORMAT
    if manifest.conda or manifest.extensions:
        return CONDA_FORMAT
    if manifest.data:
        return DATA_FORMAT
    return COMMAND_FORMAT if manifest.entry.command else FUNCTION_FORMAT


class _Reasons:
    def __init__(self, findings: Findings, layout: Layout) -> None:
        self._findings, self._base = findings, layout.base
        self._places = {item.file: source.place for source, item in layout.sources.items()}

    def graph(self) -> tuple[Edge, ...]:
        return self._edges(self._findings.reasons.values())

    def left_out(self) -> tuple[Edge, ...]:
        taken = {target for _, target in self._findings.reasons}
        return self._edges(r for r in self._findings.left_out.values() if r.target not in taken)

    def notices(self, severity: Severity) -> tuple[Notice, ...]:
        is_minor = severity == "minor"
        notices = {
            Notice(
                p.code,
                p.message,
                p.hint,
                self._file_of(p.site),
                p.site.line,
                is_minor,
            )
            for p in self._findings.problems
            if p.severity == severity
        }
        return tuple(sorted(notices, key=lambda n: (n.file or "", n.line or 0, n.code, n.message)))

    def _edges(self, reasons: Iterable[Reason]) -> tuple[Edge, ...]:
        edges = (
            Edge(
                self._node(site.node),
                self._node(target),
                why,
                self._file_of(site),
                site.line,
            )
            for site, target, why in reasons
        )
        return tuple(sorted(edges, key=lambda edge: (edge.source, edge.target)))

    def _node(self, node: GraphNode) -> str:
        if node.kind == "file":
            node = GraphNode.file(self._place(Path(node.name)))
        return node.stored

    def _file_of(self, site: UseSite) -> str | None:
        if site.file is None or (site.file not in self._places and not site.line):
            return None
        return self._place(site.file)

    def _place(self, file: Path) -> str:
        return self._places.get(file) or os.path.relpath(file, self._base)
