"""Inside the venv: a Ray Tune search over a point's config, on the job's Ray."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Optional

from bundle_runner.calls import ray_driver
from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundle_runner.wrappers.metrics import metrics_of


@frozen
class Search:
    """The settings of a Ray Tune search."""

    metric: str
    space: dict[str, str]  # For each key, the name of one of Tune's domains and its arguments.
    mode: Literal["min", "max"] = "min"
    samples: int = 10
    cpus: float = 1  # For each trial.
    gpus: float = 0
    concurrent: Optional[int] = None
    scheduler: Optional[Literal["asha", "median"]] = None
    seed: Optional[int] = None


def trial_metrics(value: object, metric: str, target: str) -> dict[str, Any]:
    """A function that returns nothing may have reported to Tune itself."""
    metrics = metrics_of(value)
    if metrics.keys() == {"result"}:
        return {metric: metrics["result"]}
    if metrics and metric not in metrics:
        hint = f"set metric to one of: {', '.join(metrics)}"
        raise BundleError(f"{target} returned no {metric}", hint)
    return metrics


def best_trial(
    call: Callable[[Path, dict[str, Any]], object], target: str, search: Search, folder: Path
) -> dict[str, Any]:
    ray = ray_driver.connected()
    from ray import tune
    from ray.tune.search.basic_variant import BasicVariantGenerator

    needs, there = {"CPU": search.cpus, "GPU": search.gpus}, ray.cluster_resources()
    for name, count in needs.items():
        if count > there.get(name, 0):
            message = f"a trial needs {count} of {name}, and the job has {there.get(name, 0)}"
            raise BundleError(message, "give the run more resources")

    def trial(sample: dict[str, Any]) -> Any:
        own = Path(tune.get_context().get_storage().trial_fs_path)
        own.mkdir(parents=True, exist_ok=True)
        return trial_metrics(call(own, sample), search.metric, target)

    schedulers = {
        # By default, it would end every trial at its hundredth report.
        "asha": lambda: tune.schedulers.ASHAScheduler(max_t=10**9),
        "median": tune.schedulers.MedianStoppingRule,
    }
    domains: dict[str, Any] = search.space
    grid = tune.Tuner(
        tune.with_resources(trial, needs),
        param_space={
            key: getattr(tune, kind)(*([values] if kind in ("choice", "grid_search") else values))
            for key, (kind, values) in domains.items()
        },
        tune_config=tune.TuneConfig(
            metric=search.metric,
            mode=search.mode,
            num_samples=search.samples,
            scheduler=schedulers[search.scheduler]() if search.scheduler else None,
            search_alg=BasicVariantGenerator(
                max_concurrent=search.concurrent or 0, random_state=search.seed
            ),
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(name="trials", storage_path=str(folder)),
    ).fit()
    if grid.num_errors == len(grid):
        raise grid.errors[0]
    best = grid.get_best_result()
    own = {k: v for k, v in best.metrics.items() if k not in tune.result.AUTO_RESULT_KEYS}
    own = {
        k: v for k, v in own.items() if k not in ("config", "experiment_tag", "checkpoint_dir_name")
    }
    return {
        **own,
        "best": best.config,
        "trial": Path(best.path).name,
        "trials": len(grid),
        "failed": grid.num_errors,
    }
