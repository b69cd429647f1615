from __future__ import annotations

import pdb
import traceback
from pathlib import Path
from typing import get_args

import click

from bundle_runner.calls.outcomes import CommandFailed
from bundle_runner.calls.result_view import view_of
from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import StepPrinter
from bundler.cli.options import after_options, cluster_option
from bundler.cli.result_views import ResultFormat, show_results
from bundler.config.units import counted
from bundler.sweeps.launch import Stale, submit_sweep
from bundler.sweeps.plan import Additions, Purpose, SweepPlan
from bundler.sweeps.tables import cells, for_json


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@cluster_option
@after_options
@click.option(
    "--dry-run", is_flag=True, help="Show the points and their hours; connect to nothing."
)
@click.option("--debug", metavar="POINT", help="Run this one here, by name or number, under pdb.")
@click.option("--yes", is_flag=True, help="Do not ask before a large sweep.")
@click.option(
    "--stale",
    type=click.Choice(get_args(Stale)),
    help="What to do with points that ran with other code, pins or data.",
)
@click.option("--detach", is_flag=True, help="Print the sweep's id, and do not wait.")
@console.json_flag
def sweep(
    file: Path,
    overrides: tuple[str, ...],
    cluster: str | None,
    after: tuple[str, ...],
    after_any: tuple[str, ...],
    inputs_from: tuple[str, ...],
    dry_run: bool,
    debug: str | None,
    yes: bool,
    stale: Stale | None,
    detach: bool,
    as_json: bool,
) -> int:
    """Submit the runs and sweeps of a file, apart from the points that are done or under way.

    The other commands then take the file in place of a job. Ctrl-C only detaches.

    \b
    Example:
      bundle sweep sweep.yaml --cluster curnagl optim.lr=1e-3 resources.time=2h
    """
    with console.warnings_shown():
        given = Additions({"after": after, "after_any": after_any, "inputs_from": inputs_from})
        purpose: Purpose = "check" if dry_run or debug else "submit"
        plan = SweepPlan(file, overrides, cluster, additions=given, purpose=purpose)
        if debug:
            return _debug(plan, debug)
        if dry_run:
            plan.check()
            return _show_points(plan, as_json)
        submitted = submit_sweep(plan, StepPrinter(), yes, stale)
    if not detach:
        return show_results([submitted], ResultFormat(as_json))
    if as_json:
        console.answer_json(
            {"sweep": submitted.id, "points": list(map(for_json, submitted.look()))}
        )
    else:
        console.answer(submitted.id)
    return 0


def _show_points(plan: SweepPlan, as_json: bool) -> int:
    rows = [
        {"#": n, "point": each.point.name, **each.parameters} for n, each in enumerate(plan.points)
    ]
    hours = plan.hours(plan.points)
    if as_json:
        configs = (each.point.values for each in plan.points)
        points = [row | {"config": config} for row, config in zip(rows, configs, strict=True)]
        console.answer_json({"points": points, "hours": hours})
    else:
        console.answer(f"{console.table(cells(rows))}\n{counted(len(rows), 'point')}: {hours}")
    return 0


def _debug(plan: SweepPlan, name: str) -> int:
    try:
        folder, value = plan.run_here(name)
    except BundleError:
        raise
    except CommandFailed as failure:
        console.labelled("error", str(failure))
        return 1
    except Exception as error:
        # The frames above the user's are ours.
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_globals["__name__"].startswith("bundle"):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        if isinstance(error, ImportError):
            console.labelled("note", "this runs in bundle's own Python; try `python -m bundler`")
        if console.is_interactive():
            pdb.post_mortem(trace)
        return 1
    console.step("done", f"its folder is {folder}")
    console.answer(view_of(value).text)
    return 0
