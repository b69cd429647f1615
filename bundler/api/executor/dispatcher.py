"""An Executor's thread: it takes calls in, looks at the workers, and settles the futures."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import suppress
from typing import Any

from bundle_runner.errors import BundleError
from bundler.api.executor.futures import Future, PendingCall
from bundler.api.executor.pool import MOST_BARREN_WORKERS, Policy, Pool
from bundler.api.executor.queues import Queues
from bundler.api.executor.worker import Worker
from bundler.archive.arguments import Arguments
from bundler.config.resources import Resources
from bundler.jobs.history import HISTORY
from bundler.jobs.launch import Destination
from bundler.jobs.request import host_of
from bundler.jobs.tracking import results
from bundler.jobs.tracking.endings import job_error
from bundler.jobs.tracking.poller import Poller
from bundler.transport.connect import with_reconnect

_LONGEST_PAUSE = 1.0
_RESTING_PAUSE = 0.25
_OUTPUT_SECONDS = 0.5
_BEAT_SECONDS = 30.0


class Dispatcher:
    future_type: type[Future[Any]] = Future

    def __init__(self, destination: Destination, policy: Policy) -> None:
        self.destination, self._policy = destination, policy
        self._login = host_of(destination.request)  # Kept while no worker holds it.
        self._lines = Queues(destination.request.resources)
        self.crew = Pool(destination, policy, self._lines)
        self._lock, self._news, self._over = threading.Lock(), threading.Event(), threading.Event()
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
        future: Future[Any] = self.future_type(self._note_cancellation)
        with self._lock:
            if self._broken:
                raise BrokenExecutor(f"the Executor has failed: {self._broken}")
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                errand = self.crew.supplies.pack(future, function, arguments, resources)
                errand.after = [job for job in HISTORY.before_barrier if not job.record.ended]
                self._lines.arrivals.append(errand)
            except BundleError as error:
                future.set_exception(error)
            if self._thread.ident is None:
                self._start()
        self._news.set()
        return future

    def close(self, cancel_waiting: bool = False) -> None:
        self._cancels_waiting |= cancel_waiting
        self._is_closed = True
        for errand in self._lines.waiting() if cancel_waiting else ():
            errand.future.cancel()
        self._news.set()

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
        self._news.set()

    def _is_unwanted(self, errand: PendingCall) -> bool:
        return self._cancels_waiting or errand.future.cancelled() or errand.future._is_aborted

    def _beat(self) -> None:
        while not self._over.wait(min(self._policy.idle_seconds, _BEAT_SECONDS)):
            for worker in list(self.crew.workers):
                with suppress(BundleError):
                    worker.beat()

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            with self._lock:
                self._broken = error
            sent = [errand for worker in self.crew.workers for errand in worker.errands.values()]
            for errand in (*self._lines.waiting(), *sent):
                if not errand.future.done():
                    errand.fail(error)
            for worker in self.crew.workers:
                with suppress(BundleError):
                    worker.job.send_cancel()
        finally:
            self._over.set()

    def _serve(self) -> None:
        active_at = time.monotonic()
        while True:
            is_woken = self._news.is_set()
            self._news.clear()
            is_ending = self._is_closed or not threading.main_thread().is_alive()
            self._take_in()
            has_hired = self.crew.hand_out(is_ending)
            is_active = self._look() or is_woken or has_hired
            active_at = time.monotonic() if is_active else active_at
            pause = min(0.001 + (time.monotonic() - active_at) / 20, _LONGEST_PAUSE)
            with self._lock:
                is_done = self._lines.is_empty() and not any(w.errands for w in self.crew.workers)
                if is_ending and is_done and not self.crew.workers:
                    self._is_closed = True
                    return
            if is_done and not (is_ending or has_hired):
                # A look that is under way would hold up the next call.
                self._news.wait(max(pause, _RESTING_PAUSE))
            elif not is_active:
                self._news.wait(pause)

    def _take_in(self) -> None:
        def why(errand: PendingCall) -> CancelledError | None:
            if not self._is_unwanted(errand):
                return None
            errand.future.cancel()
            return CancelledError()

        has_cancellations, self._has_cancellations = self._has_cancellations, False
        self._lines.admit(self._is_unwanted)
        for line in self._lines if has_cancellations or self._cancels_waiting else ():
            line.drop(why)
        for worker in self.crew.workers if self._aborts_running else ():
            worker.dismiss()

    def _look(self) -> bool:
        """Whether anything has happened."""
        workers = list(self.crew.workers)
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
            self._settle(worker)
            if has_ended:
                self._bury(worker)
        return has_news

    def _settle(self, worker: Worker) -> None:
        returned = []
        for errand, entry in worker.answers():
            if entry.state == "cancelled" and errand.future._is_aborted:
                errand.fail(CancelledError())
            elif entry.state == "cancelled" or (entry.is_fatal and self._may_retry(errand)):
                returned.append(errand)
            else:
                try:
                    value = results.value_of(worker.job.host, worker.tracker, entry.call)
                except Exception as error:
                    errand.fail(error)
                else:
                    errand.future.set_result(value)
        self._lines.line_for(worker.resources).errands.extendleft(reversed(returned))

    def _bury(self, worker: Worker) -> None:
        self.crew.workers.remove(worker)
        worker.tidy()
        line, status = self._lines.line_for(worker.resources), worker.tracker.status
        error = job_error(worker.job.id, status)
        was_withdrawn = status.state == "cancelled" and not status.failure  # By somebody's hand.
        for call, errand in reversed(worker.errands.items()):
            if errand.future._is_aborted or self._aborts_running:
                errand.fail(CancelledError())
            elif call not in worker.tracker.running or (
                not was_withdrawn and self._may_retry(errand)
            ):
                line.errands.appendleft(errand)
            else:
                errand.fail(error)
        has_failed = status.state != "succeeded" and not worker.is_closed
        if worker.answered or worker.tracker.running:
            line.barren = 0
        elif has_failed or worker.errands:
            line.barren += MOST_BARREN_WORKERS if was_withdrawn else 1
        if line.barren >= MOST_BARREN_WORKERS and not self.crew.of(line):
            line.drop(lambda _: error)

    def _may_retry(self, errand: PendingCall) -> bool:
        errand.deaths += 1
        return errand.deaths <= self._policy.retries


def _exchange(poller: Poller, workers: list[Worker]) -> None:
    """New calls go out, and answers come back, in one round trip."""
    own = [worker for worker in workers if worker.job.poller is poller]
    busy = [worker for worker in workers if worker.errands]
    with poller.host.together():
        for worker in own:
            worker.send()
            if busy == [worker]:
                worker.await_answer()
        poller.look([worker.tracker for worker in own])
