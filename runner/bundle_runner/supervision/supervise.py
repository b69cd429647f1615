"""Serves one node of a task. On the first node, it records an outcome however the call ends."""

from __future__ import annotations

import itertools
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from bundle_runner import dependencies, full_disk
from bundle_runner.context import Context, context_variable
from bundle_runner.errors import EXIT_INFRASTRUCTURE, NO_SPACE, BundleError, is_disk_full
from bundle_runner.formats import records, rundir
from bundle_runner.formats.rundir import Failure, Outcome
from bundle_runner.run import Run, read_if_there
from bundle_runner.supervision.allocation import Allocation, Attempt, claim_attempt, this_allocation
from bundle_runner.supervision.call_process import call_each, call_once, shell_opener
from bundle_runner.supervision.data_checks import using_data
from bundle_runner.supervision.folder_use import changing_own_files
from bundle_runner.supervision.guarding import forget_stop, guard_outcome
from bundle_runner.supervision.laptop_paths import dotenv_files, home_with_data
from bundle_runner.supervision.node import Node, say, task_environment
from bundle_runner.supervision.node_reports import reporting_usage
from bundle_runner.supervision.open_outputs import reporting_open_outputs
from bundle_runner.supervision.reused_files import count_files
from bundle_runner.supervision.signalling import watching_for_preemption
from bundle_runner.supervision.slurm_queue import is_being_stopped, outcome_for_queued_jobs
from bundle_runner.supervision.stopping import StopMonitor, Stopped
from bundle_runner.supervision.usage import UsageMeter
from bundle_runner.supervision.workspace import (
    copying_log,
    lay_out,
    open_home,
    remove_unchanged_copies,
)
from bundle_runner.system import hardware
from bundle_runner.system.processes import adopting_orphans, raise_open_files_limit
from bundle_runner.system.shared_files import is_listed, names_in
from bundle_runner.venvs.environments import ensure_environment
from bundle_runner.venvs.host_inputs import missing_inputs
from bundle_runner.venvs.node_copies import on_other_nodes, usable

# The modules that few jobs need are imported late, so that the others start faster.


def supervise(run: Run, array: str = rundir.FIRST_ARRAY) -> int:
    if array not in run.spec.arrays:
        say("this submission is from before the job was retried, and has nothing to do")
        return 0
    allocation = this_allocation(run.spec, run.spec.arrays[array])
    run = replace(run, index=allocation.task)
    monitor = StopMonitor(run)
    if earlier := read_if_there(Outcome, run.task / rundir.OUTCOME):
        return 0 if allocation.rank else _exit_code(earlier)
    open_home(run)
    raise_open_files_limit()
    if allocation.rank:
        return _follow(run, allocation, monitor)
    attempt = claim_attempt(run, allocation)
    if attempt is None:
        say("the scheduler has started this job twice, and the second has nothing to do")
        return 0
    return _lead(run, allocation, monitor, attempt)


def _lead(run: Run, allocation: Allocation, monitor: StopMonitor, attempt: Attempt) -> int:
    seconds: dict[str, float] = {}
    meter = UsageMeter(allocation, run)
    # The place in the queue is held until the outcome is written, for the jobs that wait on this.
    with ExitStack() as place:
        try:
            if run.spec.queue:
                from bundle_runner.queueing.host_queue import wait_for_turn

                os.environ.update(place.enter_context(wait_for_turn(run, run.spec.queue, monitor)))
            _check_may_start(run, attempt, monitor)
            full_disk.reserve_space(run)
            meter.restart_clock()
            ticket = None if run.spec.tasks > 1 else allocation.ticket
            node_name = os.environ.get(run.spec.variables.node or "")
            monitor.start_clock(may_requeue=run.spec.requeues and attempt.retries_left > 0)
            where = (os.uname().nodename, attempt.number, ticket, node_name)
            cards = hardware.cards() if _has_gpus(run, allocation) else ()
            started = rundir.Started(*where, monitor.stop_at, cards, run.spec.partition)
            records.publish(run.task / rundir.STARTED, records.encode(started))
            place.enter_context(changing_own_files(run, monitor))
            _restore_if_backed_up(run)
            with copying_log(run, allocation.ticket), using_data(run), adopting_orphans():
                for turn in itertools.count():
                    outcome = _serve(run, allocation, monitor, meter, attempt, seconds, turn)
                    if outcome.state != "running":
                        break
                    # The process has stopped for an Executor's newer code, or for another folder.
                    if run.work_number:  # Folder 0 stays whole, since error hints look there.
                        remove_unchanged_copies(run.inputs_file.parent)
                    run = replace(Run.open(run.folder, run.index), work_number=outcome.next_folder)
        except Stopped as stop:
            outcome = stop.outcome
        except (BundleError, OSError) as error:
            outcome = Outcome("failed", _setup_failure(error))
        return _record_outcome(
            run, monitor, attempt, replace(outcome, seconds=seconds, usage=meter.usage())
        )


def _check_may_start(run: Run, attempt: Attempt, monitor: StopMonitor) -> None:
    if attempt.retries_left < 0:
        message = f"it was preempted or lost its node, with all {run.spec.retries} retries used"
        hint = f"`bundle retry {run.spec.id}` goes on from its checkpoint"
        raise Stopped(Outcome("failed", Failure("killed", message, hint=hint)))
    needed = [awaited for awaited in run.spec.after if awaited.must_succeed]
    points = [point for point in run.awaited_points if point.must_succeed]

    def are_in_sight() -> bool:
        states = (*map(dependencies.state_of, needed), *map(dependencies.state_of_point, points))
        return all(states) or time.monotonic() > deadline

    if (needed or points) and not run.spec.queue:  # This node may not yet see that they have ended.
        deadline = time.monotonic() + rundir.STALE_SECONDS
        monitor.wait_until(are_in_sight, 2)
    for point in points:
        if (state := dependencies.state_of_point(point)) != "succeeded":
            raise Stopped(Outcome("cancelled", rundir.failure_of_point(point, state or "lost")))
    for awaited in needed:
        if (state := dependencies.state_of(awaited)) != "succeeded":
            raise Stopped(Outcome("cancelled", rundir.failure_of(awaited, state or "lost")))
    if attempt.number:
        say(f"--- attempt {attempt.number + 1} starts on {os.uname().nodename} ---")


def _restore_if_backed_up(run: Run) -> None:
    if any(name.startswith(rundir.BACKUP) for name in names_in(run.home)):
        from bundle_runner.supervision.backups import restore_own_files

        restore_own_files(run)


def _serve(
    run: Run,
    allocation: Allocation,
    monitor: StopMonitor,
    meter: UsageMeter,
    attempt: Attempt,
    seconds: dict[str, float],
    turn: int,
) -> Outcome:
    spec = run.spec
    if spec.hold_seconds:
        from bundle_runner.supervision.hold import hold

        return hold(run, allocation, monitor, spec.hold_seconds)
    monitor.checks[:] = [meter.sample]
    with ExitStack() as stack:
        if spec.ray or spec.per:
            from bundle_runner.supervision.rendezvous import Rendezvous

            rendezvous = Rendezvous(run, allocation, turn)
            stack.enter_context(rendezvous.leading())
        stack.enter_context(watching_for_preemption(run, monitor))
        monitor.check()
        with _timed(seconds, "setup"):
            rebuild = spec.rebuild_env and spec.install_in_job and not attempt.number
            stored = ensure_environment(run, say, rebuild).venv
            venv = stack.enter_context(usable(run, stored))
            stack.enter_context(on_other_nodes(run, stored))
            venv = stack.enter_context(_own_if_it_installs(run, venv))
            stack.enter_context(_laid_out(run, venv, monitor))
            stack.enter_context(home_with_data(run))
            if spec.is_guarded and (error := next(missing_inputs(run), None)):
                raise error
        forget_stop(run)
        folders = (run.cwd, run.home / rundir.CHECKPOINT)
        warning, times = str(run.task / rundir.WARNED), (monitor.warn_at, monitor.stop_at)
        context = Context(spec.id, *folders, attempt.number, run.index, warning, *times)
        environment = task_environment(run, venv) | context_variable(context)
        node = Node(run, allocation, monitor, meter, venv, environment)
        with _timed(seconds, "setup"):
            _check_gpus(node, turn)
        if spec.ray:
            from bundle_runner.supervision import ray_cluster

            with _timed(seconds, "ray"):
                node = stack.enter_context(ray_cluster.lead(node, rendezvous))
        monitor.checks.append(shell_opener(node))
        stack.enter_context(reporting_open_outputs(run, 0, monitor))
        stack.enter_context(reporting_usage(node))
        with _timed(seconds, "call"):
            if spec.per:
                from bundle_runner.supervision import ranks

                outcome = ranks.lead(node, rendezvous)
            else:
                outcome = call_each(node) if spec.calls else call_once(node)
        if outcome.state in ("failed", "pending") and is_being_stopped(run):
            monitor.signal = monitor.signal or signal.SIGTERM
            monitor.check()
        outcome = guard_outcome(run) or outcome
        if outcome.state == "succeeded" and run.manifest.may_submit and spec.scheduler == "slurm":
            outcome = outcome_for_queued_jobs(run) or outcome
        if spec.ray or spec.per:
            if outcome.state == "running":
                rendezvous.post("next", outcome.next_folder)
            rendezvous.close(outcome.state)
        return outcome


@contextmanager
def _laid_out(run: Run, venv: Path, monitor: StopMonitor) -> Iterator[None]:
    generated = itertools.chain(_compiled_files(run, venv), dotenv_files(run))
    if run.spec.is_guarded and run.has_earlier_files:
        from bundle_runner.supervision.earlier_watch import watching_earlier_runs

        with watching_earlier_runs(run, monitor, lambda: lay_out(run, venv, generated)):
            yield
    else:
        lay_out(run, venv, generated)
        yield


def _has_gpus(run: Run, allocation: Allocation) -> bool:
    is_bare_head = run.spec.ray_shape.head_gpus == 0 and not allocation.rank
    return bool(run.spec.gpus) and not is_bare_head


def _check_gpus(node: Node, turn: int) -> None:
    if node.run.spec.gpu_checks and not turn and _has_gpus(node.run, node.allocation):
        from bundle_runner.supervision.gpu_check import check_gpus

        check_gpus(node)


def _own_if_it_installs(run: Run, venv: Path) -> AbstractContextManager[Path]:
    if not run.manifest.installs or run.spec.venv:
        return nullcontext(venv)
    from bundle_runner.venvs.own_copy import own_copy

    return own_copy(run, venv)


def _compiled_files(run: Run, venv: Path) -> Iterable[tuple[str, bytes]]:
    if not run.manifest.extensions:
        return ()
    from bundle_runner.venvs.extensions import built_wheels, compiled_files

    return compiled_files(built_wheels(run, venv, say))


def _record_outcome(run: Run, monitor: StopMonitor, attempt: Attempt, outcome: Outcome) -> int:
    asked_to_requeue = outcome.state == "pending"
    if asked_to_requeue and monitor.signal:
        outcome = replace(monitor.killed_by(monitor.signal), seconds=outcome.seconds)
    elif asked_to_requeue and monitor.is_preempted:
        outcome = replace(outcome, state="lost", failure=Failure("killed", "it was preempted"))
    elif asked_to_requeue and (monitor.is_late or monitor.is_warning_due):
        outcome = replace(outcome, state="timeout")
    elif asked_to_requeue:
        failure = Failure("exit", "the function asked to be requeued", hint="allow more --retries")
        outcome = replace(outcome, state="failed", failure=failure)
    # After a signal it is the scheduler that knows whether to start it again.
    is_interrupted = bool(monitor.signal or monitor.is_preempted)
    requeues = not is_interrupted and (asked_to_requeue or outcome.state == "timeout")
    requeues &= run.spec.requeues and not (run.spec.escalates and outcome.state == "timeout")
    will_restart = attempt.retries_left > 0 and (
        requeues or (is_interrupted and outcome.state == "lost")
    )
    if not will_restart and _is_last_to_need_secrets(run):
        (run.folder / rundir.SECRETS).unlink(missing_ok=True)
    name = rundir.INTERRUPTION if will_restart else rundir.OUTCOME
    with suppress(BundleError, OSError):  # Tidying must not cost the outcome.
        if outcome.state == "succeeded":
            for folder in {run.home, run.work.parent}:
                remove_unchanged_copies(folder)
        if outcome.state == "succeeded" or not (will_restart or is_interrupted):
            written, inherited = count_files(run.task)
            outcome = replace(outcome, outputs=written, inherited=inherited)
        if outcome.state == "succeeded" and run.has_earlier_files:
            from bundle_runner.supervision.shared_copies import link_unchanged_inherited

            for folder in (run.task, *run.task.glob(f"{rundir.MORE_FOLDERS}/*")):
                link_unchanged_inherited(run, folder)
    full_disk.publish(run, run.task / name, outcome)
    (run.task / rundir.VERDICT).unlink(missing_ok=True)
    full_disk.release_space(run)
    if will_restart:
        return rundir.REQUEUE_STATUS if requeues else rundir.INTERRUPTED_STATUS
    return _exit_code(outcome)


def _is_last_to_need_secrets(run: Run) -> bool:
    others = (run.folder / rundir.task_folder(n) for n in range(run.spec.tasks) if n != run.index)
    return (
        is_listed(run.folder / rundir.SECRETS)
        and sum(name.isdigit() for name in names_in(run.task.parent)) == run.spec.tasks
        and all(is_listed(task / rundir.OUTCOME) for task in others)
    )


def _follow(run: Run, allocation: Allocation, monitor: StopMonitor) -> int:
    from bundle_runner.supervision import ranks, ray_cluster
    from bundle_runner.supervision.rendezvous import Rendezvous

    meter = UsageMeter(allocation, run)
    for turn in itertools.count():
        rendezvous = Rendezvous(run, allocation, turn)
        monitor.checks.clear()
        try:
            with ExitStack() as stack:
                stack.enter_context(adopting_orphans())
                venv = stack.enter_context(usable(run, ensure_environment(run, say).venv))
                venv = stack.enter_context(_own_if_it_installs(run, venv))
                environment = task_environment(run, venv)
                node = Node(run, allocation, monitor, meter, venv, environment)
                _check_gpus(node, turn)
                with reporting_open_outputs(run, allocation.rank, monitor), reporting_usage(node):
                    (ranks if run.spec.per else ray_cluster).follow(node, rendezvous)
        except Stopped:
            return EXIT_INFRASTRUCTURE
        except (BundleError, OSError) as error:
            failure = _setup_failure(error)
            say(f"{os.uname().nodename} left the job: {failure.message}")
            rendezvous.post(f"failed-{allocation.rank}", [failure.message, failure.hint])
            return EXIT_INFRASTRUCTURE
        finally:
            rendezvous.post(f"left-{allocation.rank}")
        if (number := rendezvous.read("next")) is None:
            break
        run = replace(Run.open(run.folder, run.index), work_number=number)
    return 0


def _exit_code(outcome: Outcome) -> int:
    if outcome.state == "succeeded":
        return 0
    return outcome.failure.exit_code if outcome.failure else EXIT_INFRASTRUCTURE


def _setup_failure(error: BundleError | OSError) -> Failure:
    if isinstance(error, BundleError):
        return Failure("environment", error.message, hint=error.hint)
    message = f"the job could not be set up on {os.uname().nodename}: {error}"
    hint = NO_SPACE if is_disk_full(error) else "check that the node can write to the run directory"
    return Failure("environment", message, hint=hint)


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        seconds[phase] = round(seconds.get(phase, 0) + time.monotonic() - start, 3)
