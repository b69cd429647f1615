"""An Executor's thread: it takes calls in, looks at the workers, and completes the futures."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import suppress
from typing import Any

from bundle_runner.errors import BundleError, JobError
from bundler.api.executor.futures import Future, PendingCall, as_broken
from bundler.api.executor.pool import MOST_FAILED_STARTS, Policy, Pool, Queues
from bundler.api.executor.worker import Worker
from bundler.config.resources import Resources
from bundler.jobs import results
from bundler.jobs.poller import Poller
from bundler.jobs.status import job_error
from bundler.jobs.watching import never_starts_error
from bundler.launch.history import HISTORY
from bundler.launch.request import Request
from bundler.serialize import Arguments
from bundler.transport.connect import with_reconnect

_LONGEST_PAUSE = 1.0
_RESTING_PAUSE = 0.25
_OUTPUT_SECONDS = 0.5
_BEAT_SECONDS = 30.0


class Dispatcher:
    """All that an Executor does. The public class checks arguments, and calls this."""

    future_type: type[Future[Any]] = Future

    def __init__(self, request: Request, policy: Policy) -> None:
        self.request, self._policy = request, policy
        self._login = request.site.host  # The login is kept while no worker is running.
        self._queues = Queues(request.given)
        self.pool = Pool(request, policy, self._queues)
        self._lock, self._wake_up, self._has_ended = (
            threading.Lock(),
            threading.Event(),
            threading.Event(),
        )
        self._is_closed = self._cancels_waiting = self._aborts_running = False
        self._has_cancellations = False
        self._broken: BaseException | None = None
        self._next_output = 0.0
        # No daemon: as with the standard executors, Python waits at exit for what was submitted.
        self._thread = threading.Thread(target=self._run, name="bundler.Executor")
        if policy.min_workers:
            self._start()

    def accept(
        self, function: Callable[..., Any], arguments: Arguments, resources: Resources
    ) -> Future[Any]:
        aborted = threading.Event()
        future: Future[Any] = self.future_type(self._note_cancellation, aborted)
        with self._lock:
            if self._broken:
                raise BrokenExecutor(f"the Executor has failed: {self._broken}")
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                item = self.pool.bundles.pack(future, aborted, function, arguments, resources)
                item.after = [job for job in HISTORY.before_barrier if not job.record.ended]
                self._queues.arrivals.append(item)
            except BundleError as error:
                future.set_exception(error)
            if self._thread.ident is None:
                self._start()
        self._wake_up.set()
        return future

    def close(self, cancel_waiting: bool = False) -> None:
        self._cancels_waiting |= cancel_waiting
        self._is_closed = True
        if cancel_waiting:
            for item in self._queues.waiting():
                item.future.cancel()
        self._wake_up.set()

    def abandon(self) -> None:
        self._aborts_running = True
        self.close(cancel_waiting=True)

    def join(self) -> None:
        if self._thread.ident is not None:
            self._thread.join()

    def _start(self) -> None:
        self._thread.start()
        # Apart, so that a slow callback or build is not taken for this process's death.
        threading.Thread(target=self._beat, name="bundler.Executor heartbeat", daemon=True).start()

    def _note_cancellation(self) -> None:
        self._has_cancellations = True
        self._wake_up.set()

    def _is_unwanted(self, item: PendingCall) -> bool:
        return self._cancels_waiting or item.future.cancelled() or item.aborted.is_set()

    def _beat(self) -> None:
        while not self._has_ended.wait(min(self._policy.idle_seconds, _BEAT_SECONDS)):
            for worker in list(self.pool.workers):
                with suppress(BundleError):
                    worker.beat()

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            with self._lock:
                self._broken = error
            sent = [item for worker in self.pool.workers for item in worker.pending.values()]
            for item in (*self._queues.waiting(), *sent):
                if not item.future.done():
                    item.fail(as_broken(error) if isinstance(error, BundleError) else error)
            for worker in self.pool.workers:
                with suppress(BundleError):
                    worker.job.send_cancel()
        finally:
            self._has_ended.set()

    def _serve(self) -> None:
        active_at = time.monotonic()
        while True:
            is_woken = self._wake_up.is_set()
            self._wake_up.clear()
            is_ending = self._is_closed or not threading.main_thread().is_alive()
            self._admit_calls()
            has_started_worker = self.pool.hand_out(is_ending)
            is_active = self._look() or is_woken or has_started_worker
            active_at = time.monotonic() if is_active else active_at
            quiet, pollers = time.monotonic() - active_at, {w.job.poller for w in self.pool.workers}
            pause = min(0.001 + quiet / 20, _LONGEST_PAUSE)
            pause = max([pause, *(poller.least_pause(quiet) for poller in pollers)])
            with self._lock:
                is_done = self._queues.is_empty() and not any(w.pending for w in self.pool.workers)
                if is_ending and is_done and not self.pool.workers:
                    self._is_closed = True
                    return
            if is_done and not (is_ending or has_started_worker):
                # A look that is under way would hold up the next call.
                self._wake_up.wait(max(pause, _RESTING_PAUSE))
            elif not is_active:
                self._wake_up.wait(pause)

    def _admit_calls(self) -> None:
        def why(item: PendingCall) -> CancelledError | None:
            if not self._is_unwanted(item):
                return None
            item.future.cancel()
            return CancelledError()

        has_cancellations, self._has_cancellations = self._has_cancellations, False
        self._queues.admit(self._is_unwanted, self.pool.bundles)
        if has_cancellations or self._cancels_waiting:
            for queue in self._queues:
                queue.drop(why)
        if self._aborts_running:
            for worker in self.pool.workers:
                worker.cancel()

    def _look(self) -> bool:
        """Whether anything has happened."""
        workers = list(self.pool.workers)
        before = sum(worker.tracker.news for worker in workers)
        for poller in {worker.job.poller for worker in workers}:
            with_reconnect(functools.partial(_exchange, poller, workers))
        for worker in workers:
            worker.note_sent()
        has_news = before != sum(worker.tracker.news for worker in workers)
        if is_output_due := time.monotonic() > self._next_output:
            self._next_output = time.monotonic() + _OUTPUT_SECONDS
        for worker in workers:
            has_ended = worker.tracker.has_ended
            if has_ended or is_output_due:
                worker.forward_output(is_last=has_ended)
            self._complete_futures(worker)
            if has_ended:
                self._remove_ended(worker)
            elif error := never_starts_error(worker.tracker):
                self._give_up_on(worker, error)
        return has_news

    def _complete_futures(self, worker: Worker) -> None:
        returned = []
        for item, entry in worker.answers():
            if entry.state == "cancelled" and item.aborted.is_set():
                item.fail(CancelledError())
            elif entry.state == "cancelled" or (entry.is_fatal and self._may_retry(item)):
                returned.append(item)
            else:
                try:
                    value = results.value_of(worker.job.host, worker.tracker, entry.call)
                except Exception as error:
                    item.fail(error)
                else:
                    item.future.set_result(value)
        self._queues.queue_for(worker.resources).pending.extendleft(reversed(returned))

    def _remove_ended(self, worker: Worker) -> None:
        self.pool.workers.remove(worker)
        worker.tidy()
        queue, status = self._queues.queue_for(worker.resources), worker.tracker.status
        error = job_error(worker.job.id, status)
        was_cancelled = status.state == "cancelled" and not status.failure  # By a user.
        for call, item in reversed(worker.pending.items()):
            if item.aborted.is_set() or self._aborts_running:
                item.fail(CancelledError())
            elif call not in worker.tracker.running or (
                not was_cancelled and self._may_retry(item)
            ):
                queue.pending.appendleft(item)
            else:
                item.fail(error)
        has_failed = status.state != "succeeded" and not worker.is_closed
        if worker.answered or worker.tracker.running:
            queue.failed_starts = 0
        elif has_failed or worker.pending:
            queue.failed_starts += MOST_FAILED_STARTS if was_cancelled else 1
        if queue.failed_starts >= MOST_FAILED_STARTS and not self.pool.of(queue):
            queue.drop(lambda _: as_broken(error))

    def _give_up_on(self, worker: Worker, error: JobError) -> None:
        worker.cancel()
        queue = self._queues.queue_for(worker.resources)
        queue.failed_starts = MOST_FAILED_STARTS
        queue.drop(lambda _: as_broken(JobError(error.message, "ask for other resources")))

    def _may_retry(self, item: PendingCall) -> bool:
        item.deaths += 1
        return item.deaths <= self._policy.retries


def _exchange(poller: Poller, workers: list[Worker]) -> None:
    """New calls go out, and answers come back, in one round trip."""
    own = [worker for worker in workers if worker.job.poller is poller]
    busy = [worker for worker in workers if worker.pending]
    with poller.host.together():
        for worker in own:
            worker.send()
            if busy == [worker]:
                worker.await_answer()
        poller.look([worker.tracker for worker in own])
