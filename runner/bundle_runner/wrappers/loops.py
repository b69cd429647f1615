"""Inside the venv: runs a function with its main loop split over Ray, or over jobs."""

from __future__ import annotations

import io
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn, Optional

from bundle_runner.calls import ray_driver
from bundle_runner.decorated import Decorated
from bundle_runner.errors import BundleError, warn
from bundle_runner.values import process_state
from bundle_runner.values.seeded import seeded_generators
from bundle_runner.wrappers.driver_state import with_driver_state
from bundle_runner.wrappers.loop_rewriting import Body, Loop, rewritten
from bundle_runner.wrappers.originals import (
    Originals,
    Reference,
    have_common_objects,
    references_in,
)
from bundle_runner.wrappers.random_generators import find_generators, get_state, set_state
from bundle_runner.wrappers.seeding import watch_seeding
from bundle_runner.wrappers.shared_state import Global, Snapshot, refusing_changes
from bundle_runner.wrappers.starting_values import described_globals, digest_of, refuse_other_start

_SHARES_PER_CPU = 4  # So that a slow share leaves the others something to do.


Mode = Literal["cpu", "gpu", "share", "merge"]


class _ShareDone(BaseException):
    """Leaves the function once this job has run its share of the loop."""


class Split:
    """Runs a function with its loop split: on Ray, or as one share's job, or as the merging job."""

    def __init__(self, function: Any, loop: Loop, how: Mode, arguments: Any = None) -> None:
        self._function, self._loop, self._how, self._arguments = function, loop, how, arguments
        self.__module__, self.__qualname__ = function.__module__, function.__qualname__

    def __call__(self, *given: Any) -> Any:
        if self._how in ("cpu", "gpu"):
            return self._call(_on_ray, self._how, dict(os.environ))
        if self._how == "merge":
            return self._call(_from_jobs, described_globals(), *given)
        try:
            self._call(_take_share, described_globals(), *given)
        except _ShareDone as done:
            return done.args[0]
        return Share(None, [])

    def _call(self, get_shares: Callable[..., Optional[Iterable[Share]]], *options: Any) -> Any:
        """`get_shares` returns None if the loop must run serially."""
        originals = Originals()

        def strategy(body: Body, iterable: Iterable[Any]) -> Iterator[Any]:
            items = _listed(iterable)
            start = Snapshot(body, items, find_generators(body, items).values())
            shares = get_shares(body, items, start, *options)
            if shares is not None:
                return join_shares(shares, body, items, originals)
            warn(
                f"the loop of {self.__qualname__} runs serially, as a change would not show in "
                f"{start.unseen}: make that inside the loop, or in a function with functools.cache"
            )
            return (addition for item in items for addition in body(item))

        (args, kwargs), function = self._arguments, self._function
        function = function.__wrapped__ if isinstance(function, Decorated) else function
        if isinstance(function, types.MethodType):
            args, function = (function.__self__, *args), function.__func__
            function = function.__wrapped__ if isinstance(function, Decorated) else function
        result = rewritten(function, self._loop, strategy)(*args, **kwargs)
        originals.refuse_changed_views()
        return result


def _run_pickled(pickled_body: bytes, pickled_part: bytes) -> bytes:
    """As bytes, since Ray would hand over arrays that cannot be written to."""
    (body, items), (span, part, among_items) = map(pickle.loads, (pickled_body, pickled_part))
    process_state.enter_call()
    generators = find_generators(body, items) | among_items
    share = run_share(body, items[span] or part, generators, span.start)
    return bytes(sys.modules["ray"].cloudpickle.dumps(share))


def _listed(items: Iterable[Any]) -> list[Any]:
    """An item that is itself an iterator, as from `groupby`, is exhausted once the next is read."""

    def kept(item: Any) -> Any:
        if isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            return iter(list(item))
        return tuple(map(kept, item)) if type(item) is tuple else item

    return list(map(kept, items))


def _on_ray(
    body: Body, items: list[Any], start: Snapshot, unit: str, before: dict[str, str]
) -> Iterable[Share] | None:
    """`before` has the environment's variables from when the function began."""
    if start.unseen:
        return None
    variables = {name: os.environ.get(name) for name, _ in os.environ.items() ^ before.items()}
    seeded = seeded_generators(process_state.given_generators())
    states = _states(seeded)
    ray = ray_driver.connected()
    available, dumps = int(ray.cluster_resources().get(unit.upper(), 1)), ray.cloudpickle.dumps
    count = min(len(items), available if unit == "gpu" else available * _SHARES_PER_CPU)
    needs = {"num_gpus": 1, "num_cpus": 0} if unit == "gpu" else {}
    # Each task is sent only its own items, unless the body holds some of them too.
    with_body, apart = (items, []) if have_common_objects(body, items) else ([], items)
    task, shared = (
        ray.remote(max_retries=0, **needs)(_run_pickled),
        ray.put(dumps(with_driver_state((body, with_body), items, states, variables, dumps))),
    )
    # A task is told the names of the generators among all the items.
    of_body = find_generators(body, [])
    among_items = {k: v for k, v in find_generators(body, apart).items() if k not in of_body}
    spans = (_span_of(items, number, count) for number in range(count))
    parts = (dumps((span, apart[span], among_items)) for span in spans)
    tasks = [task.remote(shared, part) for part in parts]
    for module, generator in seeded.items():  # Ray has drawn from them meanwhile.
        set_state(generator, states[module])
    return (pickle.loads(ray.get(each)) for each in tasks)


def _take_share(
    body: Body,
    items: list[Any],
    start: Snapshot,
    earlier: dict[Global, str],
    number: int,
    count: int,
) -> NoReturn:
    digest, span = digest_of(body, items, start, earlier), _span_of(items, number, count)
    if start.unseen:  # The merging job runs the loop.
        raise _ShareDone(Share(digest, []))
    try:
        share = run_share(body, items[span], find_generators(body, items), span.start)
    except Exception as error:  # The merging job raises the earliest of the shares' errors.
        share = Share(None, [], error=error, traceback=traceback.format_exc())
    raise _ShareDone(share._replace(digest=digest))


def _from_jobs(
    body: Body, items: list[Any], start: Snapshot, earlier: dict[Global, str], shares: list[Share]
) -> Iterable[Share] | None:
    return None if start.unseen else _checked(shares, digest_of(body, items, start, earlier))


def _checked(shares: list[Share], digest: str) -> Iterator[Share]:
    for share in shares:
        refuse_other_start(digest, share.digest or "")
        if share.error:
            raise share.error from BundleError(f"in one of the loop's jobs:\n{share.traceback}")
        yield share


class GeneratorUse(NamedTuple):
    """What a share did with a random generator."""

    name: str
    at_start: bytes
    at_end: bytes
    is_seeded: bool
    is_seeded_first: bool  # Before anything drew from it.


class Share(NamedTuple):
    """The result of one part of the loop. Stored results hold its fields in this order."""

    digest: Optional[str]  # Of what a job's iterations started from. None if it ran no loop.
    additions: list[Any]
    generators: tuple[GeneratorUse, ...] = ()
    error: Optional[BaseException] = None
    traceback: str = ""
    references: tuple[Reference, ...] = ()


def _span_of(items: list[Any], number: int, count: int) -> slice:
    return slice(len(items) * number // count, len(items) * (number + 1) // count)


def run_share(body: Body, part: list[Any], generators: dict[str, Any], first: int = 0) -> Share:
    """`first` is the place of the part's first item among all the items."""
    start = _states(generators)
    with (
        refusing_changes(body, part, generators.values()),
        watch_seeding(generators, start) as seeded,
    ):
        additions = [addition for item in part for addition in body(item)]
    uses = tuple(
        GeneratorUse(name, start[name], end, name in seeded, seeded.get(name, False))
        for name, end in _states(generators).items()
        if end != start[name]
    )
    references = references_in(additions, body, dict(enumerate(part, first)))
    return Share(None, additions, uses, references=references)


def join_shares(
    shares: Iterable[Share], body: Body, items: list[Any], originals: Originals
) -> Iterator[Any]:
    """Yields their additions in order, and leaves the generators as a serial run would."""
    generators = find_generators(body, items)
    start = _states(generators)
    earlier: list[GeneratorUse] = []
    for share in shares:
        for use in share.generators:
            _check_independent(use, earlier)
        earlier += share.generators
        yield from originals.put_back(share.additions, share.references, body, items)
    for use in earlier:
        if use.name in generators and (use.is_seeded or use.at_start == start[use.name]):
            set_state(generators[use.name], use.at_end)


def _check_independent(use: GeneratorUse, earlier: list[GeneratorUse]) -> None:
    """Generators that nobody seeded start in different states, and so repeat nothing."""
    if not use.is_seeded_first and any(
        other.name == use.name and (other.is_seeded or other.at_start == use.at_start)
        for other in earlier
    ):
        raise BundleError(
            f"{use.name} gave the same random numbers to several shares of the loop, "
            "or other numbers than a serial run would get",
            "seed inside the loop, from the loop variable: rng = np.random.default_rng(i)",
        )


def _states(generators: dict[str, Any]) -> dict[str, bytes]:
    return {name: get_state(generator) for name, generator in generators.items()}
