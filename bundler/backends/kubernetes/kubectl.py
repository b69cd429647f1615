"""A cluster whose scheduler is spoken to from this machine, and whose files are behind a pod."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from bundle_runner.errors import HostError
from bundler.transport.agent import Agent
from bundler.transport.base import Command, Pipe, Reply
from bundler.transport.processes import ProcessPipe

ENTER = "@pod"  # With a pod's host name, it starts a command that is to run in that pod.


@dataclass(frozen=True)
class PendingCall(Command):
    """Runs on this machine. It has no receipt, since a cluster takes each name only once."""

    stdin: str = ""
    answer: str | None = None  # Stands for the output of a success.
    # What a success leads to. Their output follows its own, and the first to fail ends the lot.
    then: Callable[[Reply], Sequence[PendingCall]] | None = None
    # Makes the reply of a failure that is harmless, and is None for any other.
    excuse: Callable[[Reply], str | None] | None = None
    undo: PendingCall | None = None  # For when one of those that follow fails.


def find_program(name: str, variables: Mapping[str, str]) -> str:
    program = shutil.which(name, path=variables.get("PATH"))
    if program is None:
        raise HostError(f"{name} is not installed here", "install it, and put it on the PATH")
    return program


def run_errand(errand: PendingCall, variables: Mapping[str, str]) -> Reply:
    """A success has only standard output, so that no warning gets into the JSON."""
    done = subprocess.run(
        [find_program(errand.argv[0], variables), *errand.argv[1:]],
        input=errand.stdin,
        env=variables,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C is ours to answer.
    )
    reply = Reply(done.returncode, done.stdout + done.stderr * bool(done.returncode))
    if reply.status:
        excused = errand.excuse(reply) if errand.excuse else None
        if excused is None:
            return reply
        reply = Reply(0, excused)
    elif errand.answer is not None:
        reply = Reply(0, errand.answer)
    for following in errand.then(reply) if errand.then else ():
        more = run_errand(following, variables)
        if more.status:
            if errand.undo:
                run_errand(errand.undo, variables)
            return more
        reply = Reply(0, reply.output + more.output)
    return reply


class Pods(Protocol):
    """Finds the pods to run commands in."""

    def kubectl(self, *words: str) -> PendingCall: ...

    def files_pod(self, run: Callable[[PendingCall], Reply]) -> str:
        """The name of one that is running and mounts the volume. It is started if need be."""

    def pod_of(self, host_name: str, run: Callable[[PendingCall], Reply]) -> str: ...


class ExecLink:
    def __init__(self, pods: Pods, variables: Mapping[str, str]) -> None:
        self.pods, self.variables = pods, variables
        self._pipes: list[Pipe] = []

    def run(self, errand: PendingCall) -> Reply:
        return run_errand(errand, self.variables)

    def open(self, command: str) -> Pipe:
        return self.enter(self.pods.files_pod(self.run), shlex.split(command))

    def enter(self, pod: str, argv: Sequence[str]) -> Pipe:
        return self.start(self.pods.kubectl("exec", "--stdin", pod, "--", *argv).argv)

    def start(self, argv: Sequence[str]) -> Pipe:
        self._pipes.append(ProcessPipe(argv, self.variables))
        return self._pipes[-1]

    def close(self) -> None:
        while self._pipes:
            self._pipes.pop().close()


class PodHost(Agent):
    def __init__(self, name: str, link: ExecLink, python: str | None, home: str) -> None:
        super().__init__(name, link, python, is_local=False)
        # A login shell would replace the image's PATH. With this HOME, `~` is the volume.
        self._shell = shlex.join(["env", f"HOME={home}", "bash", "-s"])
        self.exec_link = link

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply:
        if isinstance(command, PendingCall):
            self._release_held()
            return self.exec_link.run(command)
        return super().run(command, on_line)

    def open(self, argv: Sequence[str]) -> Pipe:
        if argv[0] != ENTER:
            return super().open(argv)
        link = self.exec_link
        return link.enter(link.pods.pod_of(argv[1], link.run), argv[2:])

    def hang_up(self) -> None:
        """The next request opens the link afresh."""
        with self._lock:
            self._stream = None
            self.exec_link.close()
