"""What a GPU job checks as it starts, and the refusal of a built bundle that is sure to fail it."""

from __future__ import annotations

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import Manifest
from bundle_runner.formats.rundir import GpuCheck
from bundler.jobs.gpu_cards import cards_for
from bundler.launch.request import Request
from bundler.pin.gpu_builds import Used, agree, essential, frameworks_in


def gpu_checks(manifest: Manifest, has_own_venv: bool) -> tuple[GpuCheck, ...]:
    """A build for CPUs gets this far only if the user has asked for it, and so is not checked."""
    return tuple(
        GpuCheck(
            each.framework.module,
            each.title,
            each.build if has_own_venv else None,
            tuple(choice.build for choice in each.choices if has_own_venv),
        )
        for each in _frameworks(manifest)
        if each.build or not has_own_venv
    )


def refuse_unfit_bundle(request: Request, manifest: Manifest) -> None:
    code, resources = request.code_for_site, request.resources
    label, frameworks = code.content.gpu_build or "auto", _frameworks(manifest)
    builds = (each.build.label for each in frameworks if each.build)
    is_users_choice = label == "same" or any(agree(build, label) for build in builds)
    if is_users_choice or resources.venv or manifest.platform.startswith("macos"):
        return
    cards = cards_for(request.site, resources, may_log_in=False)
    for each in frameworks:
        fault = each.build.fault_on(cards) if each.build else "it is a build for CPUs"
        if fault:
            fitting = (c.build.label for c in each.choices if cards and not c.build.fault_on(cards))
            where = ", ".join(map(str, cards)) or "a GPU"
            raise BundleError(
                f"the bundle's {each.title} cannot use {where}: {fault}",
                f"ship the code itself, or build again with --gpu-build {next(fitting, 'auto')}; "
                "--gpu-build same ships this bundle as it is",
            )


def _frameworks(manifest: Manifest) -> list[Used]:
    processor = manifest.platform.partition("-")[2]
    return essential(list(frameworks_in(manifest.requirements, manifest.conda, processor)))
