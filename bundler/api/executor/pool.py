"""Starts an Executor's workers, gives them calls and newer code, and lets them go."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundler.api.executor.bundle_cache import BundleCache, CachedBundle
from bundler.api.executor.queues import Line, Queues
from bundler.api.executor.worker import Worker
from bundler.jobs.job import handle_of
from bundler.jobs.launch import Destination
from bundler.jobs.progress import Progress
from bundler.jobs.submitting.planning import WrongPlatform, starts_ray
from bundler.jobs.submitting.submit import renew
from bundler.transport.connect import with_reconnect

MOST_BARREN_WORKERS = 3


@dataclass(frozen=True)
class Policy:
    max_workers: int
    min_workers: int
    calls_per_worker: int | None
    idle_seconds: float
    retries: int
    initializer: tuple[Callable[..., object], tuple[object, ...]] | None


class Pool:
    is_frugal = False  # It starts no worker for calls that those there are will get to.

    def __init__(self, destination: Destination, policy: Policy, lines: Queues) -> None:
        self.workers: list[Worker] = []
        self.supplies = BundleCache(destination, policy.initializer)
        self._destination, self._policy, self._lines = destination, policy, lines
        self._most = policy.max_workers

    def of(self, line: Line) -> list[Worker]:
        return [worker for worker in self.workers if worker.resources is line.resources]

    def hand_out(self, is_ending: bool) -> bool:
        """Starts one worker at most, so that results keep flowing, and says whether it did."""
        for line in self._lines:
            for worker in self.of(line):
                self._fill(worker, line)
        idle = [
            w for w in self.workers if w.is_idle and not self._lines.line_for(w.resources).errands
        ]
        short = [line for line in self._lines if self._is_short(line)]
        has_room = sum(bool(w.errands) or not w.is_closed for w in self.workers) < self._most
        if is_ending and not self._lines.arrivals:
            for worker in idle:
                worker.close()
        elif idle and not has_room and not all(map(self.of, short)):
            idle[0].close()  # Its place goes to calls that need other resources.
        usual = self._lines.usual
        is_below_least = (
            sum(not worker.is_closed for worker in self.of(usual)) < self._policy.min_workers
        )
        if is_below_least and not is_ending and usual.barren < MOST_BARREN_WORKERS:
            short += [usual] * (not self._is_spread(usual) or not self.of(usual))
        if not (has_room and short):
            return False
        for worker in self.workers:  # Hiring takes a while.
            with_reconnect(worker.send)
            worker.note_sent()
        return self._hire(min(short, key=lambda line: len(self.of(line))))

    def _is_short(self, line: Line) -> bool:
        crew = [worker for worker in self.of(line) if not worker.is_closed]
        if crew and self._is_spread(line):
            return False
        return len(line.errands) > sum(w.calls_left if self.is_frugal else w.is_idle for w in crew)

    def _fill(self, worker: Worker, line: Line) -> None:
        if line.errands and worker.is_idle and line.errands[0].epoch < worker.epoch:
            worker.close()  # That call counts on globals as a fresh import makes them.
        if line.errands and worker.is_idle and not worker.can_make(line.errands[0]):
            self._renew(worker, line)
        share = -(-len(line.errands) // self._most)
        while line.errands and worker.has_room_for(line.errands[0], share):
            if (errand := line.errands.popleft()).begin():
                worker.give(errand)

    def _hire(self, line: Line) -> bool:
        stock, is_wanted = self._stock(line), bool(line.errands)
        if stock is None or not (is_wanted or self._policy.min_workers):
            line.barren += stock is None
            return False
        try:
            job = self._to(line).send(stock.bundle)
        except WrongPlatform as error:
            if self._destination.content.platform:
                raise
            self.supplies.build_for(error.platform)
            return True
        except BundleError as error:
            line.barren, refusal = MOST_BARREN_WORKERS, error
            if any(not worker.is_closed for worker in self.of(line)):
                self._most = len(
                    self.workers
                )  # It may be the site's limit, and those there will do.
            else:
                line.drop(lambda _: refusal)
            return False
        slots = self._most if self._is_spread(line) else 1
        calls = None if self._is_spread(line) else self._policy.calls_per_worker
        self.workers.append(
            Worker(handle_of(job), line.resources, slots, calls, self._has_ray(stock, line))
        )
        self.workers[-1].adopt(stock, self.supplies.initializer)
        return True

    def _renew(self, worker: Worker, line: Line) -> None:
        stock = self._stock(line)
        if stock is None or not line.errands:
            return
        if stock.bundle.id != worker.bundle:
            if worker.has_ray or self._has_ray(stock, line):
                worker.close()  # Ray's workers would keep the old code.
                return
            try:
                renew(worker.job.record, stock.bundle, self._to(line).request, Progress())
            except BundleError as error:
                refusal = error
                line.drop(lambda errand: None if worker.can_make(errand) else refusal)
                return
        worker.adopt(stock, self.supplies.initializer)

    def _stock(self, line: Line) -> CachedBundle | None:
        stock, failures = self.supplies.stock_for(line.errands)
        if failures:
            line.drop(failures.get)
        return stock

    def _to(self, line: Line) -> Destination:
        calls = rundir.Calls(None, 1, self._policy.idle_seconds, self._is_spread(line))
        return self._destination.asking(resources=line.resources).doing(calls=calls)

    def _is_spread(self, line: Line) -> bool:
        return (self._destination.request.cluster.complete(line.resources).nodes or 1) > 1

    def _has_ray(self, stock: CachedBundle, line: Line) -> bool:
        return starts_ray(
            stock.bundle.manifest, self._destination.request.cluster.complete(line.resources)
        )
