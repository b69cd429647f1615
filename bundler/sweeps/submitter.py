"""What sweeps need from the layer above: a way to submit many calls as one job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bundler.archive.reader import BundleFile
from bundler.jobs.job import Map
from bundler.jobs.launch import Destination, Options
from bundler.serialize.packing import Pieces

# A function, or None for the bundle's own, and its arguments.
PackedCall = tuple[Pieces | None, Pieces]


class MapSubmitter(Protocol):
    """Builds a bundle and submits the calls as a map. `homes` gives each call its own folder."""

    def __call__(
        self,
        to: Destination,
        options: Options,
        calls: Sequence[PackedCall],
        build: Callable[[Destination], BundleFile],
        homes: tuple[str, ...] = (),
    ) -> Map[Any]: ...
