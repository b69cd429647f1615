"""Starts an Executor's workers, gives them calls and newer code, and ends them."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.frozen import frozen
from bundler.api.executor.bundle_cache import BundleCache, CachedBundle
from bundler.api.executor.futures import PendingCall, as_broken
from bundler.api.executor.worker import Worker
from bundler.backends.scheduler import QueueFull
from bundler.config.resources import Resources
from bundler.jobs.status import job_error
from bundler.jobs.watching import never_starts_error
from bundler.launch.describing import describe_job
from bundler.launch.fitting import pauses_for_room
from bundler.launch.request import Progress, Request, WrongPlatform, starts_ray
from bundler.launch.steps import launch, renew, take_inventory
from bundler.transport.connect import with_reconnect

MOST_FAILED_STARTS = 3


@dataclass(eq=False)
class CallQueue:
    resources: Resources
    pending: deque[PendingCall] = field(default_factory=deque)
    failed_starts: int = 0  # Workers in a row that ended without making a call.

    def drop(self, why: Callable[[PendingCall], BaseException | None]) -> None:
        for item in [self.pending.popleft() for _ in range(len(self.pending))]:
            if error := why(item):
                item.fail(error)
            else:
                self.pending.append(item)


class Queues:
    """Any thread may add an arrival. All else is the dispatcher's."""

    def __init__(self, usual: Resources) -> None:
        self.arrivals: deque[PendingCall] = deque()
        self.usual = CallQueue(usual)
        self._queues = [self.usual]

    def __iter__(self) -> Iterator[CallQueue]:
        return iter(self._queues)

    def waiting(self) -> list[PendingCall]:
        queued = (item for queue in self._queues for item in queue.pending.copy())
        return [*self.arrivals.copy(), *queued]

    def is_empty(self) -> bool:
        return not self.arrivals and not any(queue.pending for queue in self._queues)

    def queue_for(self, resources: Resources) -> CallQueue:
        for queue in self._queues:
            if queue.resources is resources or queue.resources == resources:
                return queue
        self._queues.append(CallQueue(resources))
        return self._queues[-1]

    def admit(self, is_unwanted: Callable[[PendingCall], bool], bundles: BundleCache) -> None:
        """An arrival joins its queue once the jobs that it waits for have ended."""
        # The files are looked at once for all, after the last of these calls was submitted.
        count, need_for_files = len(self.arrivals), functools.cache(bundles.need_for_files)
        for _ in range(count):
            item = self.arrivals[0]
            jobs = [] if is_unwanted(item) else [*item.inputs, *item.after]
            going = next((job for job in jobs if not job.look().has_ended), None)
            if going and (error := never_starts_error(going.tracker)):
                item.fail(error)
            elif going:
                self.arrivals.append(item)
            elif failed := [j for j in item.inputs if jobs and j.known().state != "succeeded"]:
                item.fail(job_error(failed[0].id, failed[0].known()))
            else:
                item.need |= need_for_files()
                self.queue_for(item.resources).pending.append(item)
            self.arrivals.popleft()


@frozen
class Policy:
    max_workers: int
    min_workers: int
    calls_per_worker: int | None
    idle_seconds: float
    retries: int
    initializer: tuple[Callable[..., object], tuple[object, ...]] | None


class Pool:
    is_conservative = False  # It starts no worker for calls that its present workers will reach.

    def __init__(self, request: Request, policy: Policy, queues: Queues) -> None:
        self.workers: list[Worker] = []
        self.bundles = BundleCache(request, policy.initializer)
        self._request, self._policy, self._queues = request, policy, queues
        self._most = policy.max_workers
        self._resources: dict[int, Resources] = {}  # By queue, with the hold's and the cluster's.
        self._pauses: Iterator[float] | None = None  # While the site's queue has no room.
        self._no_room_until = 0.0

    def of(self, queue: CallQueue) -> list[Worker]:
        return [worker for worker in self.workers if worker.resources is queue.resources]

    def hand_out(self, is_ending: bool) -> bool:
        """Starts one worker at most, so that results keep flowing, and says whether it did."""
        for queue in self._queues:
            for worker in self.of(queue):
                self._fill(worker, queue)
        idle = [
            w for w in self.workers if w.is_idle and not self._queues.queue_for(w.resources).pending
        ]
        short = [queue for queue in self._queues if self._is_short(queue)]
        has_room = sum(bool(w.pending) or not w.is_closed for w in self.workers) < self._most
        if is_ending and not self._queues.arrivals:
            for worker in idle:
                worker.close()
        elif idle and not has_room and not all(map(self.of, short)):
            idle[0].close()  # Its place goes to calls that need other resources.
        usual = self._queues.usual
        is_below_least = (
            sum(not worker.is_closed for worker in self.of(usual)) < self._policy.min_workers
        )
        if is_below_least and not is_ending and usual.failed_starts < MOST_FAILED_STARTS:
            short += [] if self._is_spread(usual) and self.of(usual) else [usual]
        if not (has_room and short) or time.monotonic() < self._no_room_until:
            return False
        for worker in self.workers:  # Starting one takes a while.
            with_reconnect(worker.send)
            worker.note_sent()
        return self._start_worker(min(short, key=lambda queue: len(self.of(queue))))

    def _is_short(self, queue: CallQueue) -> bool:
        open_workers = [worker for worker in self.of(queue) if not worker.is_closed]
        if open_workers and self._is_spread(queue):
            return False
        return len(queue.pending) > sum(
            w.calls_left if self.is_conservative else w.is_idle for w in open_workers
        )

    def _fill(self, worker: Worker, queue: CallQueue) -> None:
        if queue.pending and worker.is_idle and queue.pending[0].epoch < worker.epoch:
            worker.close()  # That call counts on globals as a fresh import makes them.
        if queue.pending and worker.is_idle and not worker.can_make(queue.pending[0]):
            self._renew(worker, queue)
        share = -(-len(queue.pending) // self._most)
        while queue.pending and worker.has_room_for(queue.pending[0], share):
            if (item := queue.pending.popleft()).begin():
                worker.give(item)

    def _start_worker(self, queue: CallQueue) -> bool:
        cached, is_wanted = self._bundle_for(queue), bool(queue.pending)
        if cached is None or not (is_wanted or self._policy.min_workers):
            queue.failed_starts += cached is None
            return False
        try:
            job = launch(self._request_for(queue).with_bundle(cached.bundle), Progress())
        except WrongPlatform as error:
            self.bundles.build_for(error)
            return True
        except QueueFull:
            self._pauses = self._pauses or pauses_for_room(Progress())
            self._no_room_until = time.monotonic() + next(self._pauses)
            return False
        except BundleError as error:
            queue.failed_starts, refusal = MOST_FAILED_STARTS, as_broken(error)
            if any(not worker.is_closed for worker in self.of(queue)):
                # It may be a limit that we cannot recognise, so make do with the present workers.
                self._most = len(self.workers)
            else:
                queue.drop(lambda _: refusal)
            return False
        slots = self._most if self._is_spread(queue) else 1
        calls = None if self._is_spread(queue) else self._policy.calls_per_worker
        self.workers.append(
            Worker(job, queue.resources, slots, calls, self._has_ray(cached, queue))
        )
        self.workers[-1].adopt(cached, self.bundles.initializer)
        return True

    def _renew(self, worker: Worker, queue: CallQueue) -> None:
        cached = self._bundle_for(queue)
        if cached is None or not queue.pending:
            return
        if cached.bundle.id != worker.bundle:
            if worker.has_ray or self._has_ray(cached, queue):
                worker.close()  # Ray's workers would keep the old code.
                return
            try:
                request = self._request_for(queue).with_bundle(cached.bundle)
                renew(
                    worker.job.record, describe_job(request, cached.bundle, take_inventory(request))
                )
            except BundleError as error:
                refusal = error
                queue.drop(lambda item: None if worker.can_make(item) else refusal)
                return
        worker.adopt(cached, self.bundles.initializer)

    def _bundle_for(self, queue: CallQueue) -> CachedBundle | None:
        for_gpus = queue.resources if self._resources_of(queue).gpus else None
        cached, failures = self.bundles.bundle_for(queue.pending, for_gpus)
        if failures:
            queue.drop(failures.get)
        return cached

    def _request_for(self, queue: CallQueue) -> Request:
        calls = rundir.Calls(None, 1, self._policy.idle_seconds, self._is_spread(queue))
        return replace(
            self._request, given=queue.resources, work=replace(self._request.work, calls=calls)
        )

    def _is_spread(self, queue: CallQueue) -> bool:
        return (self._resources_of(queue).nodes or 1) > 1

    def _has_ray(self, cached: CachedBundle, queue: CallQueue) -> bool:
        return starts_ray(cached.bundle.manifest, self._resources_of(queue))

    def _resources_of(self, queue: CallQueue) -> Resources:
        if id(queue) not in self._resources:
            self._resources[id(queue)] = replace(self._request, given=queue.resources).resources
        return self._resources[id(queue)]
