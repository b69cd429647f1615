from __future__ import annotations

from pathlib import Path

import click

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.bundle_names import open_bundle, open_contents
from bundler.contents.reader import BundleFile
from bundler.report.diff import as_markdown, as_text, with_patches
from bundler.report.manifest_diff import compare_bundles


@click.command()
@click.argument("a", metavar="FILE|JOB", type=click.Path(path_type=Path))
@click.argument("b", metavar="FILE|JOB", type=click.Path(path_type=Path))
@click.option("-u", "--unified", is_flag=True, help="Also show the lines that changed.")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@console.json_flag
def diff(a: Path, b: Path, unified: bool, markdown: bool, as_json: bool) -> int:
    """Show what differs between two bundles or jobs. Exits with 1 if anything does.

    \b
    Example:
      bundle diff main.bundle.tar.gz branch.bundle.tar.gz --unified
    """
    if markdown and as_json:
        raise BundleError("--markdown and --json are two formats", "give one")
    if unified:
        old, new = open_bundle(a), open_bundle(b)
        difference = with_patches(compare_bundles(old, new), old, new)
    else:
        both = (open_contents(a), open_contents(b))
        difference = compare_bundles(*both)
        for bundle in both:
            if isinstance(bundle, BundleFile):
                bundle.verify()
    if as_json:
        console.answer_json(difference)
    else:
        console.answer(as_markdown(difference) if markdown else as_text(difference))
    return int(not difference.same)
