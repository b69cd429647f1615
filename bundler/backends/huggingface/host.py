"""The Hub as a host: a bucket for files, and no shell."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

from bundle_runner.errors import HostError
from bundle_runner.formats import rundir
from bundler.backends.huggingface.bucket import Bucket
from bundler.backends.huggingface.hub import Hub
from bundler.transport.base import Command, HostFacts, Pipe, Reply, Upload


class HubHost(Bucket):
    def __init__(self, hub: Hub, bucket: str) -> None:
        super().__init__(hub, bucket)
        self.secrets: dict[str, dict[str, str]] = {}  # By run directory, until it is submitted.

    @property
    def has_started(self) -> bool:
        return self.hub.has_answered

    def facts(self) -> HostFacts:
        return HostFacts("linux-x86_64", "python3")

    def put(self, uploads: Iterable[Upload]) -> None:
        """Secrets never reach the bucket: they go to the service with the submission."""

        def others() -> Iterator[Upload]:
            for upload in uploads:
                folder, name = posixpath.split(upload.path)
                if name == rundir.SECRETS:
                    self.secrets[folder] = json.loads(b"".join(upload.chunks))
                else:
                    yield upload

        super().put(others())

    def run(self, command: Command, on_line: Callable[[str], None] | None = None) -> Reply:
        raise _no_shell()

    def open(self, argv: Sequence[str]) -> Pipe:
        raise _no_shell()


def _no_shell() -> HostError:
    return HostError("Hugging Face Jobs have no host to run a command on", "ship a job instead")
