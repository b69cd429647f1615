"""A cluster whose scheduler is spoken to from this machine, and whose files are behind a pod."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from bundle_runner.errors import HostError
from bundle_runner.frozen import frozen
from bundler.transport.agent import Agent
from bundler.transport.base import Pipe, Reply
from bundler.transport.processes import ProcessPipe

ENTER = "@pod"  # With a pod's host name, it starts a command that is to run in that pod.


@frozen
class LocalCommand:
    """Runs on this machine. It has no receipt, since a cluster takes each name only once."""

    argv: tuple[str, ...]
    stdin: str = ""


Run = Callable[[LocalCommand], Reply]


def find_program(name: str, variables: Mapping[str, str]) -> str:
    program = shutil.which(name, path=variables.get("PATH"))
    if program is None:
        raise HostError(f"{name} is not installed here", "install it, and put it on the PATH")
    return program


def run_here(command: LocalCommand, variables: Mapping[str, str]) -> Reply:
    """A success has only standard output, so that no warning gets into the JSON."""
    done = subprocess.run(
        [find_program(command.argv[0], variables), *command.argv[1:]],
        input=command.stdin,
        env=variables,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C is ours to answer.
    )
    return Reply(done.returncode, done.stdout + done.stderr if done.returncode else done.stdout)


class Pods(Protocol):
    """Finds the pods to run commands in."""

    def kubectl(self, *words: str) -> LocalCommand: ...

    def files_pod(self, run: Run) -> str:
        """The name of one that is running and mounts the volume. It is started if need be."""

    def pod_of(self, host_name: str, run: Run) -> str: ...


class ExecLink:
    """Runs kubectl here, and reaches the volume by `kubectl exec`."""

    def __init__(self, pods: Pods, variables: Mapping[str, str]) -> None:
        self.pods, self.variables = pods, variables
        self._pipes: list[Pipe] = []

    def run(self, command: LocalCommand) -> Reply:
        return run_here(command, self.variables)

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
    """The volume, through the pod that mounts it."""

    def __init__(self, name: str, link: ExecLink, python: str | None, home: str) -> None:
        super().__init__(name, link, python, is_local=False)
        # A login shell would replace the image's PATH. With this HOME, `~` is the volume.
        self._shell = shlex.join(["env", f"HOME={home}", "bash", "-s"])
        self.exec_link = link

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
