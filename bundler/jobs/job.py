"""`bundler.Job` and `bundler.Map`. Stored pickles name this module."""

from __future__ import annotations

import codecs
import subprocess
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast, overload

from bundle_runner.errors import BundleError, warn
from bundle_runner.formats import records, rundir
from bundler.config.options import check_count
from bundler.config.resources import read_resources
from bundler.jobs import outputs
from bundler.jobs.finding import find_job
from bundler.jobs.handle import JobHandle
from bundler.jobs.job_records import all_records, origin_of, parse_record
from bundler.jobs.listing import JobFilter
from bundler.jobs.watching import ended_calls
from bundler.serialize import Origin, ResultReference
from bundler.transfer.pull import Verdict, errors_of

T = TypeVar("T")


class Job(Generic[T]):
    """A job on a cluster. It outlives this object and this process, and the object pickles."""

    _result: tuple[T] | None = None

    def __init__(self, record: JobHandle) -> None:
        if not isinstance(record, JobHandle):
            message = f"a {type(self).__name__} is made by submitting, and not from {record!r}"
            raise BundleError(message, "find one by its id with bundler.Job.attach(id)")
        self._given = record

    @classmethod
    def attach(cls, job_id: str, cluster: str | None = None) -> Job[Any]:
        """Finds a job by its name or its id's start. With `cluster`, also another machine's."""
        return public_job(find_job(job_id, cluster))

    @classmethod
    def find(
        cls,
        name: str | None = None,
        state: str | None = None,
        here: bool = False,
        since: str | None = None,
    ) -> list[Job[Any]]:
        """This machine's jobs, the latest first, with the filters of `bundle jobs`."""
        wanted = JobFilter(name, (state,) if state else (), here, since)
        return [public_job(JobHandle(record)) for record, _ in wanted.apply(all_records())]

    @property
    def id(self) -> str:
        return self._handle.id

    @property
    def origin(self) -> dict[str, Any]:
        """Its command or arguments, name, resources, bundle and commit, as in `status --json`."""
        return origin_of(self._handle.record, self._handle.call) | {"entry": self._handle.entry}

    def status(self) -> rundir.State:
        return self._handle.look().state

    @overload
    def logs(self, follow: Literal[False] = False, tail: int | None = None) -> str: ...

    @overload
    def logs(self, follow: Literal[True], tail: int | None = None) -> Iterator[str]: ...

    def logs(self, follow: bool = False, tail: int | None = None) -> str | Iterator[str]:
        """The output so far; or, with `follow`, its lines as they come, until the job ends."""
        check_count("tail", tail, least=0)
        lines = lines_of(self._handle.log(follow, tail))
        return lines if follow else "".join(lines)

    def metrics(self, files: str | Sequence[str] = ()) -> dict[str, Any]:
        """The latest values in the files that `metrics=` has named, or in these, right now."""
        from bundler.jobs.metrics import latest_values

        handle, patterns = self._handle, [files] if isinstance(files, str) else files
        if not (patterns or handle.record.resources.metrics):
            raise BundleError(f"job {self.id} names no metrics", 'give their files, as "*.json"')
        handle.look()
        if handle.call is None and handle.record.has_several_folders:
            raise BundleError(f"job {self.id} has many calls", "ask each of its `jobs`")
        return latest_values(handle, patterns)

    def exec(self, command: str | Sequence[str]) -> subprocess.CompletedProcess[str]:
        """Waits until the job runs, and runs a command beside it. One text is a line for bash."""
        from bundler.jobs.beside import capture_beside

        words = [command] if isinstance(command, str) else command
        return subprocess.CompletedProcess(command, *capture_beside(self._handle, words))

    def remove(self, only: str | Sequence[str] | None = None, checkpoints: bool = False) -> None:
        """Removes the ended job from its host, or only those of its files, as `bundle gc` does."""
        from bundler.jobs.removing import remove

        remove(self._handle, only, checkpoints)

    def result(self, timeout: float | None = None) -> T:
        """Waits, and returns the function's value or raises its exception.

        Raises `JobError` if the job ended in another way, and `TimeoutError` after `timeout`
        seconds, which leaves the job running.
        """
        if self._result is None:
            has_succeeded = self._handle.wait(timeout).state == "succeeded"
            self._pull_if_asked(has_succeeded)
            if not has_succeeded:
                for helper in self._handle.helpers:  # If one of these failed, that is the cause.
                    public_job(helper).result()
            self._result = (cast(T, self._handle.value()),)
        return self._result[0]

    @contextmanager
    def forward(self, port: int, local: int = 0) -> Iterator[int]:
        """Waits until the job runs, and gives a port on 127.0.0.1 that leads to `port` there."""
        from bundler.jobs import forwarding

        forwarding.check_port(port, 1)
        forwarding.check_port(local, 0)
        forwarding.refuse_unreachable(self._handle, "forward")
        with forwarding.listening(local) as server:
            forwarding.await_running(self._handle)
            with forwarding.forwarding(self._handle, str(port), server):
                yield server.getsockname()[1]

    def pull(
        self,
        to: str | Path | None = None,
        force: bool = False,
        only: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        watch: bool = False,
    ) -> list[Path]:
        """Fetches the files that it has written so far, as `bundle pull` does, and lists them.

        A local file that differs is left alone and raises `BundleError`, unless `force` is set.
        A file that could not be fetched whole raises `HostError`, after the others are fetched.
        """
        handle = self._handle
        for _ in outputs.pulling_rounds(handle.has_ended if watch else None):
            found = handle.outputs_to_pull(only, exclude)
            verdicts = handle.pull(found, Path(to).absolute() if to else None, force)
        return pulled_paths(verdicts)

    def cancel(self) -> bool:
        """Ends the job. Returns False if it had ended already."""
        return self._handle.cancel()

    def retry(self, **resources: Any) -> None:
        """Queues an ended job again, with its checkpoints. Calls that succeeded are not repeated.

        The keywords are resources, as for `ship`, and replace those that it had.
        """
        from bundler.launch.request import Progress
        from bundler.launch.retrying import retry

        asked = read_resources(resources, "Job.retry")
        failed = [each for each in self._handle.helpers if each.look().state != "succeeded"]
        for handle in (*failed, self._handle):
            handle.poller.track(retry(handle.record, handle.call, asked, Progress()), is_fresh=True)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        async def wait() -> T:
            # No thread is held between looks, so any number of jobs can be awaited at once.
            while pause := await asyncio.to_thread(self._handle.pause_unless_ended):
                await asyncio.sleep(pause)
            return await asyncio.to_thread(self.result)

        return wait().__await__()

    def __repr__(self) -> str:
        record = self._handle.record
        return f"<{type(self).__name__} {self.id}: {self._handle.entry} on {record.address.name}>"

    def __reduce__(self) -> Any:
        # Users keep such pickles, so this holds a versioned record, and none of its classes.
        return Job._unpickle, (records.encode(self._handle.record), self._handle.call)

    @staticmethod
    def _unpickle(record: bytes, call: int | None) -> Job[Any]:
        return public_job(JobHandle(parse_record(record, "a pickled job"), call))

    def __result_reference__(self) -> ResultReference | None:
        handle, record = self._handle, self._handle.record
        origin = handle.origin or Origin(None, (record.entry.partition(":")[0],))
        return ResultReference(self.id, record.folder, record.work.calls, handle.call, origin)

    def _pull_if_asked(self, has_succeeded: bool) -> None:
        handle = self._handle
        if not handle.pulls:
            return
        verdicts = handle.pull(handle.outputs_to_pull())
        hint = f"`bundle pull {self.id} --force` replaces them; `bundle result` has the value"
        # Other calls of the same job may still be writing, and each pulls when it ends.
        if not handle.tracker.has_ended:
            verdicts = {path: its for path, its in verdicts.items() if its != "changing"}
        for error in errors_of(verdicts, hint):
            if has_succeeded:  # The caller would go on to read a file that is not the job's.
                raise error
            warn(str(error))

    @property
    def _handle(self) -> JobHandle:
        return self._given


class Map(Job[list[T]]):
    """Iterating gives each value in order, as soon as it is there, or raises that call's error."""

    @cached_property
    def jobs(self) -> list[Job[T]]:
        """One for each call, with an outcome of its own."""
        return [Job(self._handle.part(call)) for call in range(len(self))]

    def as_completed(self, timeout: float | None = None) -> Iterator[Job[T]]:
        """Each call's job, as it ends in whatever way."""
        return (self.jobs[call] for call in self._endings(timeout))

    def __iter__(self) -> Iterator[T]:
        ended: set[int] = set()
        due = 0
        for call in self._endings(None):
            ended.add(call)
            while due in ended:
                yield self[due]
                due += 1

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> object:
        chosen = range(len(self))[index]
        return (
            [self[n] for n in chosen]
            if isinstance(chosen, range)
            else Job[T](self._handle.part(chosen)).result()
        )

    def __len__(self) -> int:
        calls = self._handle.record.work.calls
        return (calls and calls.count) or 0

    def result(self, timeout: float | None = None) -> list[T]:
        if self._result is None:
            for _ in self._endings(timeout):
                pass
        return super().result(timeout)

    def _endings(self, timeout: float | None) -> Iterator[int]:
        from tqdm import tqdm

        handle = self._handle
        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        bar = {"desc": handle.record.entry, "unit": "call", "disable": not is_watched, "delay": 0.5}
        with tqdm(total=len(self), **bar) as progress:  # type: ignore[call-overload]
            for call in ended_calls(handle.poller, handle.tracker, timeout):
                progress.update()
                yield call


def pulled_paths(verdicts: Mapping[str, Verdict]) -> list[Path]:
    """Raises if a file was not fetched."""
    hint = "replace them with force=True, or fetch elsewhere with to="
    if error := next(errors_of(verdicts, hint), None):
        raise error
    return list(map(Path, verdicts))


def handle_of(job: Job[Any]) -> JobHandle:
    return job._handle  # noqa: SLF001 (the one way from the public class to the inner)


def public_job(handle: JobHandle) -> Job[Any]:
    calls = handle.record.work.calls
    return Map(handle) if handle.call is None and calls and calls.count else Job(handle)


def lines_of(chunks: Iterable[bytes]) -> Iterator[str]:
    rest = ""
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        *lines, rest = (rest + text).split("\n")
        yield from (f"{line}\n" for line in lines)
    if rest:
        yield rest
