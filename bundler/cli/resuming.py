"""`ship --resume`, of a job, a point or a whole sweep."""

from __future__ import annotations

from bundle_runner.errors import BundleError
from bundler.cli import console
from bundler.cli.attach import StepPrinter, attend
from bundler.cli.options import ArgumentFlags, LaunchFlags
from bundler.cli.result_views import ResultFormat, show_results
from bundler.config.project import Content
from bundler.config.resources import Resources
from bundler.jobs.finding import FoundSweep, find_here_or_at, one_job, sweep_of
from bundler.jobs.handle import JobHandle
from bundler.sweeps.plan import Additions
from bundler.sweeps.resuming import plan_resumption, resume_sweep
from bundler.sweeps.tables import for_json


def find_to_resume(name: str, cluster: str | None, has_own_entry: bool) -> JobHandle | FoundSweep:
    """A point is resumed as a part of its sweep, unless another script is to get its files."""
    found = find_here_or_at(name, cluster)
    if has_own_entry:
        return one_job(found)
    found = (sweep_of(found) or found) if isinstance(found, JobHandle) else found
    if (
        isinstance(found, FoundSweep)
        and cluster
        and cluster.lower() != found.record.cluster.lower()
    ):
        message = f"{name} has its files on {found.record.cluster}, and not on {cluster}"
        raise BundleError(message, "use `bundle ship`, with no --cluster")
    return found


def resume_points(
    found: FoundSweep,
    words: tuple[str, ...],
    arguments: ArgumentFlags,
    content: Content,
    resources: Resources,
    how: LaunchFlags,
) -> int:
    if arguments.args is not None:
        raise BundleError("a sweep takes no --args", "give KEY=VALUE after --")
    after = {key: getattr(how, key) for key in ("after", "after_any", "inputs_from")}
    given, words = Additions(after, resources, content), (*words, *arguments.arg)
    printer = StepPrinter()
    if how.dry_run:
        points = [
            {"point": member.name, "config": planned.point.values}
            for part in plan_resumption(found, words, given, printer)
            for member, planned in zip(part.members, part.plan.points, strict=True)
        ]
        if how.as_json:
            console.answer_json({"points": points})
        else:
            console.answer("\n".join(str(each["point"]) for each in points))
        return 0
    sweep = resume_sweep(found, words, given, printer)
    if how.detach and how.as_json:
        console.answer_json({"sweep": sweep.id, "points": list(map(for_json, sweep.look()))})
    elif how.detach:
        console.answer(one_job(sweep.found).id if found.point else sweep.id)
    elif found.point:
        return attend(one_job(sweep.found), how.as_json, with_log=True)
    else:
        return show_results([sweep], ResultFormat(how.as_json))
    return 0
