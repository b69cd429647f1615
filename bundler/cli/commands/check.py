from __future__ import annotations

import os
from pathlib import Path, PurePosixPath

import click

from bundler.cli import console
from bundler.cli.bundle_names import is_sweep_file, open_bundle
from bundler.config.clusters import LOCAL
from bundler.config.project import Project
from bundler.config.units import counted, describe_notice
from bundler.contents.listing import Contents
from bundler.report.check import (
    annotation,
    check_bundle,
    check_entry_command,
    check_snapshot,
    read_policy,
)


@click.command()
@click.argument("file", metavar="FILE|JOB|SWEEP", type=click.Path(path_type=Path))
@click.option("--strict", is_flag=True, help="Fail on any of the build's warnings.")
@click.option("--imports", is_flag=True, help="Make the venv and import the entry. Runs its code.")
@click.option(
    "--snapshot",
    type=click.Path(path_type=Path),
    metavar="JSON",
    help="Fail on drift from this `inspect --json`.",
)
@click.option("--github", is_flag=True, help="Print findings as GitHub annotations.")
@console.json_flag
def check(
    file: Path, strict: bool, imports: bool, snapshot: Path | None, github: bool, as_json: bool
) -> int:
    """Verify every hash, then the policy in [tool.bundle.check]. Exits with 1 on a finding.

    Of a sweep's file, it checks each point and the bundle that they would get.

    \b
    Example:
      bundle check train-fit.bundle.tar.gz --strict --imports
    """
    project = Project.around()
    policy, [bundle, *others] = read_policy(project), _bundles(file)
    findings = list(
        dict.fromkeys(f for each in (bundle, *others) for f in check_bundle(each, policy, strict))
    )
    if bundle.manifest.entry.command and not is_sweep_file(file):  # A sweep's build has checked it.
        findings += check_entry_command(bundle, project)
    if snapshot:
        findings += check_snapshot(bundle.manifest, snapshot)
    if imports and findings:
        console.labelled("note", "--imports was not tried, since a bundle that fails may not run")
    elif imports:
        from bundler.launch.trial import try_imports

        findings += try_imports(bundle, project)
    warnings = [warning for warning in bundle.manifest.warnings if warning not in findings]
    folder = PurePosixPath(
        os.path.relpath(project.root, os.environ.get("GITHUB_WORKSPACE", project.root))
    )
    show = console.say if as_json else console.answer
    for level, notices in (("warning", warnings), ("error", findings)):
        for notice in notices:
            if github:
                show(annotation(level, notice, folder))
            elif not as_json:
                show(f"{level}: {describe_notice(notice)}")
    if as_json:
        console.answer_json(
            {"ok": not findings, "id": bundle.id, "findings": findings, "warnings": warnings}
        )
    elif findings:
        console.answer(f"failed: {counted(len(findings), 'finding')}")
    else:
        imported = ", and the entry imports" if imports else ""
        console.answer(f"ok: {counted(len(bundle.manifest.files), 'member')} verified{imported}")
    return int(bool(findings))


def _bundles(file: Path) -> list[Contents]:
    if not is_sweep_file(file):
        return [open_bundle(file)]
    from bundler.sweeps.plan import SweepPlan

    return SweepPlan(file, (), LOCAL, purpose="check").bundles()
