"""The `tune` table of a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bundle_runner.errors import BundleError, suggest
from bundle_runner.wrappers.tuning import Search
from bundler.config.project import read_table
from bundler.sweeps.documents import ConfigDocument, KeyPath
from bundler.sweeps.study import Setting, Study

# With how many numbers each takes, or None for any values.
_DOMAINS = {
    **dict.fromkeys(("uniform", "loguniform", "randint", "lograndint", "randn"), 2),
    **dict.fromkeys(("quniform", "qloguniform", "qrandint"), 3),
    **dict.fromkeys(("choice", "grid_search")),
}


def read_search(tune: Setting, study: Study) -> tuple[Search, list[Setting]]:
    """Also returns a sample value for each key of the space, to check against the config."""
    document, table = study.document, tune.value
    if (
        not isinstance(table, dict)
        or not isinstance(table.get("space"), dict)
        or not table["space"]
    ):
        hint = "write space: {optim.lr: {loguniform: [1e-4, 1e-1]}}"
        raise document.error(tune.place, "tune has no space", hint)
    given = {"metric": study.metric, "mode": study.mode, **table, "space": {}}
    if given["metric"] is None:
        raise document.error(tune.place, "tune has no metric", "add metric: loss, and mode: min")
    search = read_table(Search, given, document.where(tune.place), "tune")
    if search.samples < 1 or search.cpus < 0 or search.gpus < 0 or (search.concurrent or 1) < 1:
        raise document.error(tune.place, "tune has a count that is too low", "give 1 or more")
    samples = []
    space: dict[str, Any] = search.space
    for key, kind, values, place in _domains(table["space"], "", (*tune.place, "space"), document):
        space[key.lstrip("+")] = (kind, values)
        samples.append(Setting(key, values[0], place))
    if "samples" not in table and all(kind == "grid_search" for kind, _ in space.values()):
        search = replace(search, samples=1)  # Each sample is the whole grid again.
    return search, samples


def _domains(
    table: dict[str, Any], prefix: str, place: KeyPath, document: ConfigDocument
) -> Iterator[tuple[str, str, list[Any], KeyPath]]:
    for key, value in table.items():
        name, here = prefix + key, (*place, key)
        if isinstance(value, dict) and value and all(isinstance(v, dict) for v in value.values()):
            yield from _domains(value, f"{name}.", here, document)
            continue
        try:
            yield name, *_domain(name, value), here
        except BundleError as error:
            raise document.error(here, error.message, error.hint) from None


def _domain(name: str, value: object) -> tuple[str, list[Any]]:
    if not isinstance(value, dict) or len(value) != 1:
        raise BundleError(
            f"{name} must name exactly one domain", "write {uniform: [0, 1]} or {choice: [a, b]}"
        )
    [(kind, values)] = value.items()
    if kind not in _DOMAINS:
        hint = suggest(kind, _DOMAINS, f"the domains are: {', '.join(_DOMAINS)}")
        raise BundleError(f"{kind} is not a domain", hint)
    if not isinstance(values, list) or not values:
        raise BundleError(f"{kind} for {name} has no values", "write them as a list")
    if count := _DOMAINS[kind]:
        are_numbers = len(values) == count and all(type(v) in (int, float) for v in values)
        if (
            not are_numbers
            or (kind != "randn" and values[0] >= values[1])
            or ("log" in kind and values[0] <= 0)
        ):
            hint = f"give {count} numbers, the lower bound first; for a logarithm, above 0"
            raise BundleError(f"{kind} for {name} cannot take {values}", hint)
    return kind, values
