"""Solves conda's packages so that a GPU job gets builds that fit the site's cards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import CondaPin
from bundle_runner.formats.rundir import GpuBuild
from bundler.pin.conda.channels import CondaQuery, Unsolvable
from bundler.pin.gpu_builds import CONDA_BUILDS, FRAMEWORKS, conda_build, cuda_of, ranked
from bundler.scan.modules.conda import CondaPackage
from bundler.scan.workspace import Workspace

Packages = dict[str, CondaPackage]


def frameworks_among(names: Collection[str], workspace: Workspace) -> list[str]:
    """Those whose builds are to be chosen."""
    if not workspace.wants_gpu_builds or workspace.content.gpu_build == "same":
        return []
    return [framework.conda for framework in FRAMEWORKS if framework.conda in names]


def fits_gpus(pins: Sequence[CondaPin], workspace: Workspace) -> bool:
    names = frameworks_among([pin.name for pin in pins], workspace)
    for build in (conda_build(pin, pins) for pin in pins if pin.name in names):
        if not (build and ranked([build], build, workspace)):
            return False
    return True


def solved_for_gpus(
    solve: Callable[[CondaQuery], Packages],
    query: CondaQuery,
    names: Collection[str],
    workspace: Workspace,
) -> Packages:
    """`names` are the packages that the job gets, as far as they are known."""
    if not (frameworks := frameworks_among(names, workspace)):
        return solve(query)
    failure = None
    for build in ranked(CONDA_BUILDS, None, workspace):
        try:
            return solve(_for_build(query, frameworks, build))
        except Unsolvable as error:
            failure = failure or error
    cards = ", ".join(map(str, workspace.gpus() if workspace.gpus else ())) or "NVIDIA's GPUs"
    message = f"conda has no build of this {' and '.join(frameworks)} for {cards}"
    hint = "install another version, or pip's; or keep this machine's build with --gpu-build same"
    raise BundleError(message + (f", since {failure.message}" if failure else ""), hint)


def _for_build(query: CondaQuery, frameworks: Sequence[str], build: GpuBuild) -> CondaQuery:
    cuda = cuda_of(build.label)
    builds = (f"{name} * *cuda*" for name in frameworks if name != "cupy")
    constraints = (*query.constraints, *builds, f"cuda-version {cuda}.*", f"pytorch-cuda {cuda}.*")
    return replace(query, constraints=constraints, cuda=f"{cuda}.9")
