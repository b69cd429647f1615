"""`bundler.ship`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from bundle_runner.errors import BundleError
from bundler.api.bundle import Bundle, file_of
from bundler.api.options import ShipOptions, check_names
from bundler.archive.reader import BundleFile, verify
from bundler.config.clusters import find_cluster
from bundler.config.project import Project
from bundler.jobs.history import HISTORY
from bundler.jobs.job import Job
from bundler.jobs.launch import Destination

if TYPE_CHECKING:
    from typing_extensions import Unpack


def ship(
    bundle: Bundle | str | os.PathLike[str],
    cluster: str | None = None,
    **options: Unpack[ShipOptions],
) -> Job[Any]:
    """Submits a bundle, or a bundle's file, and returns once the job is queued.

    The keyword options are the RESOURCES flags of `bundle ship`. `cluster="local"` runs it here.
    `user` and `password` come before those in the environment, and the password is never stored.
    """
    check_names(options, ShipOptions, "bundler.ship")
    if not isinstance(bundle, (str, os.PathLike)):
        raise BundleError(
            f"{bundle!r:.60} is not a bundle", "make one with bundler.build(function)"
        )
    profile = find_cluster(cluster, Project.around())
    destination = Destination.of({**options, "cluster": profile}, "bundler.ship")
    opened = file_of(bundle) if isinstance(bundle, Bundle) else BundleFile.open(bundle)
    if not isinstance(bundle, Bundle):
        verify(opened)
    return HISTORY.submit(destination, lambda to: to.send(opened))
