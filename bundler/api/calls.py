"""Submits one call of a function, or many."""

from __future__ import annotations

import codecs
import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.journal import INITIALIZER, Order
from bundler.contents.arguments import Call
from bundler.contents.gathering import packer_for
from bundler.jobs.debugging import Debugger
from bundler.jobs.handle import JobHandle
from bundler.jobs.job import Job, Map, handle_of
from bundler.jobs.maps import EmptyMap
from bundler.jobs.outputs import describe_outputs
from bundler.launch.history import HISTORY, TOGETHER, order_of, submit_orders
from bundler.launch.options import Options, read_request
from bundler.launch.request import Request, Terminal
from bundler.serialize import Arguments
from bundler.serialize.seeded_generators import send_states
from bundler.transfer.fetch import read_whole

Function = Callable[..., Any]
ATTACHED = "is attached"  # Among the options of a call whose caller stays with it.


def submit_call(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object], options: Options
) -> Job[Any]:
    check_fit(function, args, kwargs)
    request, generators = read_request(options, _name(function)), send_states()
    request = request.with_code(
        target=function, call=Call(args, kwargs, generators=generators.sent)
    )
    job = HISTORY.launch(replace(request, terminal=Terminal(bool(options.get(ATTACHED)))))
    handle_of(job).generators = generators
    return job


def submit_map(
    function: Function,
    iterables: Sequence[Iterable[object]],
    kwargs: Mapping[str, object],
    options: Options,
) -> Map[Any]:
    if not iterables:
        raise TypeError("map() takes at least one iterable")
    if options.get("parallel"):
        raise BundleError("a map is parallel already", "add .options(parallel=False)")
    # A Map is the list of its values to come, so each of its calls feeds one of these.
    rows = list(zip(*(i.jobs if isinstance(i, Map) else i for i in iterables), strict=False))
    if not rows:
        return EmptyMap()
    check_fit(function, rows[0], kwargs)
    # What every call is given travels once.
    shared: Arguments = {
        place: value
        for place, value in enumerate(rows[0])
        if rows[1:] and all(row[place] is value for row in rows)
    }
    request = read_request(options, _name(function))
    packer = packer_for(request.code_for_site)
    own = ({place: value for place, value in enumerate(row) if place not in shared} for row in rows)
    orders = [order_of(Order(call), None, packer.arguments(a, True)) for call, a in enumerate(own)]
    call = Call((), {**shared, **kwargs})
    return submit_orders(
        request.with_code(target=function, call=call, packer=packer), options, orders
    )


def submit_together(
    request: Request,
    calls: Sequence[tuple[Function, Arguments]],
    first: tuple[Function, Arguments] | None = None,
) -> Map[Any]:
    """One job that makes these calls in turn. Each new process of it calls `first` before them."""
    packer = packer_for(request.code_for_site)
    packer.has_initializer = bool(first)

    def pack(number: int, function: Function, arguments: Arguments) -> bytes:
        return order_of(Order(number), *packer.call(function, arguments))

    orders = [pack(number, *call) for number, call in enumerate(calls)]
    orders[0] = (pack(INITIALIZER, *first) if first else b"") + orders[0]
    options = {"calls_per_job": len(calls), TOGETHER: True}
    return submit_orders(request.with_code(target=calls[0][0], packer=packer), options, orders)


def attend(job: Job[Any], also: Callable[[str], object] = len) -> Any:
    """Shows the job's output, and gives its result. It is attached, so Ctrl-C cancels it."""
    handle = handle_of(job)
    debugger, decoder = Debugger(handle), codecs.getincrementaldecoder("utf-8")("replace")
    try:
        for news in handle.watch(with_log=True):
            if isinstance(news, bytes):
                print(text := decoder.decode(news), end="", file=sys.stderr, flush=True)
                also(text)
            elif news.breakpoint:
                debugger.serve(news.breakpoint)
        _resume_generators(handle)
        _name_outputs(handle)
        return job.result()
    except KeyboardInterrupt:
        with suppress(BundleError):
            if not handle.is_from_cache:
                job.cancel()
        raise
    finally:
        debugger.close()


def _name_outputs(job: JobHandle) -> None:
    if outputs := job.written():
        summary, *names = describe_outputs(outputs)
        how = "" if job.pulls else f"; fetch with `bundle pull {job.id}`, or add pull=True"
        print(f"note: job {job.id} wrote {summary}{how}", *names, sep="\n  ", file=sys.stderr)


def _resume_generators(job: JobHandle) -> None:
    """After a call that it has waited for, the caller draws what it would have at home."""
    file = job.record.task_file(rundir.GENERATORS)
    if job.generators and job.generators.sent and (data := read_whole(job.host, file)):
        _, final = pickle.loads(data)
        job.generators.resume_from(final)


def check_fit(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Raises the TypeError that the call would, now and not after the queue."""
    try:
        signature = inspect.signature(
            getattr(function, "__wrapped__", function), follow_wrapped=False
        )
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{_name(function)}(): {error}") from None


def refuse_ambiguous(function: Function, kept: Collection[str]) -> None:
    """`kept` are the keywords that `map` takes for itself, and the function would never see."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for each in parameters:
        if each.name in kept and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise BundleError(
                f"{each.name} is both an option of map and a parameter of {_name(function)}",
                f"for the option, write .options({each.name}=N).map(...); for the parameter, give "
                f"it by position, or use .submit(x, {each.name}=...) in `with bundler.batch():`",
            )


def _name(function: Function) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))
