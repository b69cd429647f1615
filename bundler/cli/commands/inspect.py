from __future__ import annotations

from pathlib import Path

import click

from bundle_runner.errors import BundleError
from bundle_runner.formats import records
from bundler.cli import console
from bundler.cli.bundle_names import open_contents
from bundler.contents.reader import BundleFile
from bundler.report.document import document_of
from bundler.report.text import overview

_LARGEST_VERIFIED = 32 << 20
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("file", metavar="FILE|JOB", type=click.Path(path_type=Path))
@click.option("--why", metavar="NAME", help="Explain a file, a module or a distribution.")
@click.option("--html", type=_FILE, metavar="OUT", help="Write a page with the graph.")
@click.option("--sbom", is_flag=True, help="Print a CycloneDX bill of materials.")
@click.option("--pylock", type=_FILE, metavar="OUT", help="Write the pins as a pylock.toml.")
@console.json_flag
def inspect(
    file: Path, why: str | None, html: Path | None, sbom: bool, pylock: Path | None, as_json: bool
) -> None:
    """Show what a bundle holds, and why. Nothing in it is imported or unpickled.

    \b
    Example:
      bundle inspect train-fit.bundle.tar.gz --why scipy
    """
    if why is not None and sbom:
        raise BundleError("--why and --sbom both print an answer", "give one at a time")
    bundle = open_contents(file)
    manifest, document = bundle.manifest, document_of(bundle.manifest)
    if isinstance(bundle, BundleFile) and document.size <= _LARGEST_VERIFIED:
        bundle.verify()
    elif file.is_file():
        console.labelled("note", "only the manifest was read; `bundle check` verifies the rest")
    # Each view is imported when asked for, which keeps the plain one quick.
    if html:
        from bundler.report.page import page_of

        _write(html, page_of(document), file)
    if pylock:
        from bundler.report.sbom import pylock_of

        _write(pylock, pylock_of(manifest), file)
    if sbom:
        from bundler.report.sbom import sbom_of

        console.answer_json(sbom_of(manifest))
    elif why is not None:
        from bundler.report.why import describe_explanation, explain

        explanation = explain(document, why)
        if as_json:
            console.answer_json(explanation)
        else:
            console.answer(describe_explanation(document, explanation))
    elif as_json:
        console.answer_json(document)
    elif not (html or pylock):
        console.answer(overview(document))


def _write(path: Path, text: str, bundle_file: Path) -> None:
    if path.exists() and bundle_file.exists() and path.samefile(bundle_file):
        raise BundleError(f"{path} is the bundle itself", "write to another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    records.publish(path, text.encode())
    console.step("wrote", str(path))
