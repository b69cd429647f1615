"""Gives a GPU job the builds of the laptop's frameworks that fit the site's cards."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from bundle_runner.errors import BundleError
from bundle_runner.formats.manifest import CondaPin, Pin
from bundle_runner.formats.rundir import Card
from bundle_runner.lazy import regex
from bundler.pin.closure import TORCH_FAMILY, Closure, remove_reasons
from bundler.pin.gpu_builds import (
    SITES_CUDA,
    Choice,
    Used,
    agree,
    cuda_of,
    essential,
    frameworks_in,
    ranked,
    replaced_by,
    torch_build,
)
from bundler.pin.resolve import PinRequest, choose_pins
from bundler.pin.resolvers import NoIndex
from bundler.scan.declared import Declared
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.listed import Declaration
from bundler.scan.package_sources import torch_index
from bundler.scan.workspace import Workspace

# What belongs to one build of a framework, and would clash with another's.
_OF_A_BUILD = regex(
    r"nvidia-(?!ml-py|dali|modelopt).*|cuda-(toolkit|bindings|python)|(pytorch-)?triton(-rocm|-xpu)?"
    r"|jax-(cuda|rocm)\d+-(plugin|pjrt)|(jax|tensorflow)-metal"
)
_BUILD_IN_LABEL = regex(r"cpu|cu\d{2,3}|rocm[\d.]*\d")

Plan = Sequence[tuple[Used, Choice]]


def with_gpu_builds(
    request: PinRequest,
    required: list[Pin],
    wider: Closure,
    conda: Sequence[CondaPin],
    of_conda: Iterable[Pin],
) -> tuple[PinRequest, list[Pin]]:
    """Returns the request and the required pins as they are with the chosen builds."""
    workspace = request.closure.workspace
    maybe = [replace(pin, optional=True) for pin in wider.pins.values()]
    pins = [*maybe, *of_conda, *required]
    used = list(frameworks_in(pins, conda, workspace.target.processor))
    needed = essential(used)
    if not used:
        return request, required
    label = workspace.content.gpu_build or "auto"
    cards = workspace.gpus() if workspace.gpus and label == "auto" else ()
    by_pip = [] if label == "same" else [each for each in used if not each.pin.from_conda]
    options = {each: _options(each, workspace, required) for each in by_pip}
    if label not in ("auto", "same"):
        needed = [each for each in by_pip if options[each]] or needed
    failure = None
    for plan in _plans(options, [each for each in needed if each in options]):
        try:
            request, required = _resolved(request, required, plan, needed)
        except NoIndex as error:
            hint = "connect, and try again; or keep the build that is here with --gpu-build same"
            raise NoIndex(f"{_names(plan)} must be looked up, but {error.message}", hint) from None
        except BundleError as error:
            failure = failure or error
            continue
        if any(choice.build != each.build for each, choice in plan):
            _drop_other_builds(wider, plan, required)
        _announce(request.closure, used, dict.fromkeys(by_pip) | dict(plan), cards)
        return request, required
    raise _refusal(
        [each for each in needed if each in options], options, workspace, cards, required, failure
    )


def _options(used: Used, workspace: Workspace, pins: Sequence[Pin]) -> list[Choice]:
    own, label = used.build, workspace.content.gpu_build or "auto"
    choices = {choice.build: choice for choice in used.choices}
    is_self_built = own and own.label == SITES_CUDA and "+" in used.pin.version
    if own and (used.pin.url or own.vendor == "Intel" or is_self_built):
        return [Choice(own)]  # The user has chosen or built it, and only the job can try it.
    if own:
        choices.setdefault(own, Choice(own, is_on_pypi="+" not in used.pin.version))
    if used.framework.module != "torch":
        return [choices[build] for build in ranked(list(choices), own, workspace)]
    if re.fullmatch(r"cu\d{3}|rocm\d\.[\d.]+", label):  # Its index may be newer than the table.
        build = torch_build(label, Version(used.pin.version))
        choices.setdefault(build, Choice(build, is_on_pypi=False))
    tied = _tied_to_torch(workspace, pins).values() if label == "auto" else ()
    builds = [build for build in choices if all(agree(build.label, each) for each in tied)]
    return [choices[build] for build in ranked(builds, own, workspace)]


def _tied_to_torch(workspace: Workspace, pins: Sequence[Pin]) -> dict[str, str]:
    """What was compiled for one build of torch, or asks for one, each with that build's label."""
    versions = [pin.spec for pin in pins if pin.key not in (*TORCH_FAMILY, "jaxlib")]
    texts = (text.replace("%2B", "+") for text in (*workspace.content.require, *versions))
    found = (
        (text, _BUILD_IN_LABEL.search(text.partition("==")[2].partition("+")[2])) for text in texts
    )
    return {text: label[0] for text, label in found if label}


def _plans(options: Mapping[Used, list[Choice]], needed: Sequence[Used]) -> Iterator[Plan]:
    """Libraries for two versions of CUDA overwrite each other, so all frameworks get the same."""
    fitting = [each for each in options if options[each] or each in needed]
    for group in dict.fromkeys((tuple(fitting), tuple(needed))):
        for choices in itertools.product(*(options[each] for each in group)):
            if len({cuda_of(choice.build.label) for choice in choices} - {None}) < 2:
                yield list(zip(group, choices, strict=True))


def _resolved(
    request: PinRequest, required: list[Pin], plan: Plan, needed: Sequence[Used]
) -> tuple[PinRequest, list[Pin]]:
    old, workspace = request.closure, request.closure.workspace
    findings = replace(old.findings, reasons=dict(old.findings.reasons), problems={})
    closure = old.copy(findings)
    asked, indexes = dict(request.asked), dict[str, str | None]()
    is_as_here = all(choice.build == each.build for each, choice in plan)
    is_as_here &= not workspace.is_foreign
    for each, choice in plan:
        site = UseSite(GraphNode.dist(each.pin.key))
        if each.pin.optional:
            closure.add(Requirement(each.pin.key), site, "", direct=True)
        if each.framework.module == "torch" and choice.build != each.build:
            family = {
                p.key: p for p in (*closure.pins.values(), *required) if p.key in TORCH_FAMILY
            }
            for key, pin in family.items():
                asked[key] = _torch_requirement(pin, choice, workspace)
                indexes[key] = None if choice.is_on_pypi else torch_index(choice.build.label)
        for requirement in map(Requirement, choice.requirements):
            key = canonicalize_name(requirement.name)
            if not (
                is_as_here and key not in asked and _add_if_installed(closure, requirement, site)
            ):
                asked[key], indexes[key] = requirement, None
                findings.link(site, GraphNode.dist(key), "needs it for a GPU")
        wanted = {canonicalize_name(Requirement(line).name) for line in choice.requirements}
        for pin in (*required, each.pin) if wanted else ():
            if pin.key in each.framework.distributions and pin.key not in wanted:
                closure.remove([pin.key])
                closure.provided.add(pin.key)  # Its replacement serves what requires it.
                asked.pop(pin.key, None)
    if not is_as_here:
        closure.kept = {key for key in closure.kept if not _OF_A_BUILD.fullmatch(key)}
        closure.declared = _without_limits_on_builds(closure, indexes)
    closure.remove(indexes)
    changed = replace(request, closure=closure, asked=asked, own_indexes=indexes)
    pins = _as_before(choose_pins(changed)[0], required, needed)

    keys = {pin.key for pin in pins}
    for key in {pin.key for pin in required} - keys:
        remove_reasons(key, findings, replacements=replaced_by(key) & keys)
    old.findings.reasons.clear()
    old.findings.reasons.update(findings.reasons)
    closure.findings = old.findings
    return changed, pins


def _torch_requirement(pin: Pin, choice: Choice, workspace: Workspace) -> Requirement:
    version, extras = Version(pin.version).public, f"[{','.join(pin.extras)}]" * bool(pin.extras)
    if choice.is_on_pypi:  # `==` would also match a `+cpu` that some index has.
        return Requirement(f"{pin.name}{extras}==={version}")
    # On ARM, and for xformers, only the index says which build a wheel is.
    has_label = pin.key == "torch" or (
        workspace.target.processor == "x86_64" and pin.key != "xformers"
    )
    return Requirement(f"{pin.name}{extras}=={version}" + f"+{choice.build.label}" * has_label)


def _add_if_installed(closure: Closure, requirement: Requirement, site: UseSite) -> bool:
    trial = Closure(
        closure.workspace, replace(closure.findings, reasons={}, problems={}), closure.declared
    )
    trial.add(requirement, site, "", direct=True)
    own = trial.pins.get(canonicalize_name(requirement.name))
    if trial.lacking or not (own and requirement.specifier.contains(own.version, True)):
        return False
    closure.add(requirement, site, "needs it for a GPU", direct=True)
    return True


def _without_limits_on_builds(closure: Closure, replaced: Mapping[str, object]) -> Declared:
    """A lock or a frozen list names the parts of the build that it was made for."""
    declared = closure.declared

    def others(declarations: Sequence[Declaration]) -> tuple[Declaration, ...]:
        return tuple(
            d for d in declarations if not (d.key in replaced or _OF_A_BUILD.fullmatch(d.key))
        )

    needs = {key: needs for key, needs in declared.sources.needs.items() if key not in replaced}
    sources = replace(declared.sources, needs=needs)
    return replace(
        declared, offered=others(declared.offered), limits=others(declared.limits), sources=sources
    )


def _as_before(pins: list[Pin], before: list[Pin], needed: Sequence[Used]) -> list[Pin]:
    """A pin that takes a framework's place is direct only if that one was."""
    direct = {pin.key for pin in before if pin.direct}
    for each in needed:
        same = (p.key for p in pins if p.key in each.framework.distributions)
        direct.update(same if each.pin.direct or each.pin.optional else ())
    return [replace(pin, direct=pin.key in direct) for pin in pins]


def _drop_other_builds(wider: Closure, plan: Plan, required: Sequence[Pin]) -> None:
    """An optional pin of the laptop's build would be installed over the chosen one."""
    chosen, needed = (
        {each.framework.module: choice for each, choice in plan},
        {p.key for p in required},
    )
    for key, pin in list(wider.pins.items()):
        is_replaced = any(key in each.framework.distributions for each, _ in plan)
        if key in TORCH_FAMILY and key not in needed and "torch" in chosen:
            requirement = _torch_requirement(pin, chosen["torch"], wider.workspace)
            wider.pins[key] = replace(pin, version=next(iter(requirement.specifier)).version)
        elif (is_replaced or _OF_A_BUILD.fullmatch(key)) and key not in needed:
            wider.remove([key])
            remove_reasons(key, wider.findings)


def _announce(
    closure: Closure,
    used: Sequence[Used],
    chosen: Mapping[Used, Choice | None],
    cards: Sequence[Card],
) -> None:
    """`chosen` has None for a framework that no build was found for."""

    def described(each: Used) -> str:
        choice = chosen.get(each)
        build = choice.build if choice else each.build
        if build and each in chosen and not choice:
            return "as it is here"
        return f"for {build.label if build else 'CPUs only'}"

    label = closure.workspace.content.gpu_build or "auto"
    listed = ", ".join(
        f"{each.framework.module} {each.pin.version.partition('+')[0]} {described(each)}"
        for each in used
    )
    why = f"as --gpu-build {label} asks"
    if label == "auto":
        why = f"to fit {', '.join(map(str, cards))}" if cards else "to fit the most sites"
    closure.findings.report(
        "note", "gpu-build", closure.findings.root, f"the job gets {listed}, {why}"
    )


def _names(plan: Plan) -> str:
    return " and ".join(f"the {choice.build.label} build of {each.title}" for each, choice in plan)


def _refusal(
    needed: Sequence[Used],
    options: Mapping[Used, list[Choice]],
    workspace: Workspace,
    cards: Sequence[Card],
    pins: Sequence[Pin],
    failure: BundleError | None,
) -> BundleError:
    label, target = workspace.content.gpu_build or "auto", workspace.target
    lacking = [each for each in needed if not options[each]] or needed
    titles = " and ".join(each.title for each in lacking)
    where = ", ".join(map(str, cards)) or f"NVIDIA's GPUs on {target.platform}"
    message = f"no build of {titles} " + (f"fits {where}" if label == "auto" else f"is for {label}")
    if failure:
        message = f"the GPU build of {titles} cannot be had, since {failure.message}"
    unfit = (choice for each in lacking if not options[each] for choice in each.choices)
    faults = [choice.build.fault_on(cards) for choice in unfit]
    tied = _tied_to_torch(workspace, pins).items() if label == "auto" else ()
    faults += [f"{spec} is only for the build {build}" for spec, build in tied]
    message += "".join(f"\n  {fault}" for fault in dict.fromkeys(filter(None, faults)))
    hint = f"choose another version with --require {lacking[0].pin.name}==VERSION"
    if label != "auto":
        labels = dict.fromkeys(choice.build.label for each in lacking for choice in each.choices)
        labels.pop(label, None)
        hint = f"give --gpu-build one of: {', '.join(['auto', 'same', *labels])}"
    elif len(cards) > 1:
        hint = f"name one kind of GPU with --gpus TYPE:N or --partition, or {hint}"
    if len(lacking) > 1 or not lacking[0].pin.direct:
        hint += f"; or --exclude {lacking[-1].pin.name}, if the job does not use it"
    if label == "auto":
        hint += "; or keep this machine's build with --gpu-build same"
        message += "\n  `bundle cluster doctor` looks at the GPUs again" if cards else ""
    return BundleError(message, hint)
