"""What `inspect --json` prints. `inspect.schema.json` describes it, and snapshots store it."""

from __future__ import annotations

from dataclasses import replace

from bundle_runner.formats import records
from bundle_runner.formats.manifest import (
    RUNNER,
    SOURCES,
    Argument,
    CondaPin,
    DataSet,
    Directive,
    Edge,
    Extension,
    Global,
    JobScript,
    Manifest,
    Model,
    Notice,
    Pin,
)
from bundle_runner.frozen import frozen


@frozen
class ListedSource:
    path: str
    place: str
    module: str | None
    size: int
    sha256: str


@frozen
class Identities:
    code: str
    environment: str
    call: str
    runner: str


@frozen
class InspectDocument:
    """A bundle's description, as `inspect --json` prints it."""

    format: int
    id: str
    ids: Identities
    entry: str
    signature: str
    globals: tuple[str, ...]
    python: str
    platform: str
    cwd: str
    size: int
    sources: tuple[ListedSource, ...]
    requirements: tuple[Pin, ...]
    runtime: tuple[Pin, ...]
    indexes: tuple[str, ...]
    arguments: tuple[Argument, ...]
    pickled_names: tuple[str, ...]
    graph: tuple[Edge, ...]
    left_out: tuple[Edge, ...]
    warnings: tuple[Notice, ...]
    notes: tuple[Notice, ...]
    command: tuple[str, ...] = ()
    host_programs: tuple[str, ...] = ()
    global_values: tuple[Global, ...] = ()
    data: tuple[DataSet, ...] = ()
    models: tuple[Model, ...] = ()
    conda: tuple[CondaPin, ...] = ()
    extensions: tuple[Extension, ...] = ()
    header: tuple[Directive, ...] = ()
    header_flags: tuple[str, ...] = ()  # The flags of `bundle ship` that ask for the same.


def document_of(manifest: Manifest) -> InspectDocument:
    files = {member.path: member for member in manifest.files}
    calls = [member for member in manifest.files if member.path.startswith("calls/")]
    sources = ((source, files[SOURCES + source.path]) for source in manifest.sources)
    return InspectDocument(
        format=manifest.format,
        id=manifest.id,
        ids=Identities(
            manifest.code_id,
            manifest.environment_id,
            records.identify(calls),
            files[RUNNER].sha256[:32],
        ),
        entry=manifest.entry.name,
        signature=manifest.entry.signature,
        globals=manifest.entry.reads,
        python=manifest.python,
        platform=manifest.platform,
        cwd=manifest.cwd,
        size=sum(member.size for member in manifest.files),
        sources=tuple(
            ListedSource(s.path, s.place, s.module, m.size, m.sha256) for s, m in sources
        ),
        requirements=manifest.requirements,
        runtime=manifest.runtime.always + manifest.runtime.ray,
        indexes=manifest.indexes,
        arguments=manifest.arguments,
        pickled_names=manifest.pickled_names,
        graph=manifest.graph,
        left_out=manifest.left_out,
        warnings=manifest.warnings,
        notes=manifest.notes,
        command=manifest.entry.command,
        host_programs=tuple(program.name for program in manifest.host_programs),
        global_values=manifest.globals,
        data=manifest.data,
        models=manifest.models,
        conda=manifest.conda,
        extensions=manifest.extensions,
        header=manifest.script.header if manifest.script else (),
        header_flags=_header_flags(manifest.script),
    )


def _header_flags(script: JobScript | None) -> tuple[str, ...]:
    if not (script and script.header):
        return ()
    from bundler.config.headers.translation import chosen_directives, translate
    from bundler.config.resources import as_flags

    resources = replace(translate(chosen_directives(script), script).resources, ray=None)
    return tuple(word for words in as_flags(resources).values() for word in words)
