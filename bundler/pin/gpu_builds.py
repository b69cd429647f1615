"""The GPU builds of each framework, what they need of a card, and which one some pins hold."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from bundle_runner.formats.manifest import CondaPin, Pin
from bundle_runner.formats.rundir import Card, GpuBuild
from bundler.scan.package_sources import build_of
from bundler.scan.workspace import Workspace

# By CUDA's major version: the first driver that runs it, and the oldest cards that it has code for.
_CUDAS = {11: (450, 35), 12: (525, 50), 13: (580, 75)}
_USUAL_DRIVER = 525  # Nearly every site runs CUDA 12, and many cannot yet run 13.
_TOOLKIT = "cuda-toolkit[cublas,cudart,cufft,curand,cusolver,cusparse,nvrtc]=={cuda}.*"
SITES_CUDA = "cuda"  # The label of a build that is too old for this table. Nothing is known of it.


class Row(NamedTuple):
    """Builds that some versions of a framework have. The best comes first."""

    versions: str
    labels: str
    sign: str = ""  # The distribution that shows such a build. For torch, its version's label does.
    requirements: str = ""  # These bring it, if it can be chosen.
    least_capability: int = 0  # Where that is above CUDA's own.
    processors: tuple[str, ...] = ("x86_64", "aarch64")


class Framework(NamedTuple):
    module: str
    distributions: tuple[str, ...]  # Those that hold that module. They replace one another.
    conda: str
    rows: tuple[Row, ...]


_X86 = ("x86_64",)
# The first of torch's labels is the build on PyPI, and the others are on PyTorch's own index.
FRAMEWORKS = (
    Framework(
        "torch",
        ("torch",),
        "pytorch",
        (
            Row(">=2.15", "cu132 cu130 rocm7.14 rocm7.2"),
            Row("==2.14.*", "cu130 cu126 cu132 rocm7.2 rocm7.14"),
            Row(">=2.12,<2.14", "cu130 cu126 cu132 rocm7.1 rocm7.2"),
            Row("==2.11.*", "cu130 cu128 cu126 rocm7.1 rocm7.2"),
            Row("==2.10.*", "cu128 cu126 cu130 rocm7.0 rocm7.1"),
            Row("==2.9.*", "cu128 cu126 cu130 rocm6.3 rocm6.4"),
            Row("==2.8.*", "cu128 cu126 cu129 rocm6.3 rocm6.4"),
            Row("==2.7.*", "cu126 cu128 cu118 rocm6.2.4 rocm6.3"),
            Row("==2.6.*", "cu124 cu126 cu118 rocm6.1 rocm6.2.4"),
            Row("==2.5.*", "cu124 cu121 cu118 rocm6.1 rocm6.2"),
            Row("==2.4.*", "cu121 cu124 cu118 rocm6.0 rocm6.1"),
            Row("==2.3.*", "cu121 cu118 rocm5.7 rocm6.0"),
            Row("==2.2.*", "cu121 cu118 rocm5.6 rocm5.7"),
            Row("==2.1.*", "cu121 cu118 rocm5.5 rocm5.6"),
            Row("==2.0.*", "cu117 cu118"),
            Row("<2", SITES_CUDA),
        ),
    ),
    Framework(
        "jax",
        ("jax",),
        "jaxlib",
        (
            Row(">=0.4.27", "cu12", "jax-cuda12-plugin", "jax[cuda12]=={version}"),
            Row(">=0.7.2", "cu13", "jax-cuda13-plugin", "jax[cuda13]=={version}"),
            Row(">=0.9.1", "rocm7", "jax-rocm7-plugin", "jax[rocm7-local]=={version}", 0, _X86),
            Row("<0.9.1", "rocm6", "jax-rocm60-plugin"),
        ),
    ),
    Framework(
        "tensorflow",
        ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-rocm"),
        "tensorflow",
        (
            Row(">=2.15", "cu12", "tensorflow", "tensorflow[and-cuda]=={version}", 60, _X86),
            Row("==2.14.*", "cu11", "tensorflow", "tensorflow[and-cuda]=={version}", 0, _X86),
            Row("<2.14", SITES_CUDA, "tensorflow", "tensorflow=={version}", 0, _X86),
            Row("", "rocm", "tensorflow-rocm", "tensorflow-rocm=={version}.*", 0, _X86),
        ),
    ),
    Framework(
        "onnxruntime",
        ("onnxruntime", "onnxruntime-gpu", "onnxruntime-migraphx", "onnxruntime-rocm"),
        "onnxruntime",
        (
            Row(">=1.27", "cu13", "onnxruntime-gpu", "onnxruntime-gpu[cuda,cudnn]=={version}"),
            Row(
                ">=1.21,<1.27", "cu12", "onnxruntime-gpu", "onnxruntime-gpu[cuda,cudnn]=={version}"
            ),
            Row(
                ">=1.19,<1.21",
                "cu12",
                "onnxruntime-gpu",
                f"onnxruntime-gpu=={{version}} nvidia-cudnn-cu12~=9.0 {_TOOLKIT}",
            ),
            Row("<1.19", SITES_CUDA, "onnxruntime-gpu", "onnxruntime-gpu=={version}"),
            # AMD publishes these on its own site, so PyPI is not asked for them.
            Row("", "rocm", "onnxruntime-migraphx"),
            Row("", "rocm", "onnxruntime-rocm"),
        ),
    ),
    Framework(
        "cupy",
        ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x", "cupy-rocm-7-0"),
        "cupy",
        (
            Row(">=11.5", "cu12", "cupy-cuda12x", f"cupy-cuda12x=={{version}} {_TOOLKIT}"),
            Row(">=13.6", "cu13", "cupy-cuda13x", f"cupy-cuda13x=={{version}} {_TOOLKIT}"),
            Row("<14", "cu11", "cupy-cuda11x", "cupy-cuda11x=={version}"),
            Row(">=14", "rocm7", "cupy-rocm-7-0", "cupy-rocm-7-0=={version}", 0, _X86),
            Row("", SITES_CUDA, "cupy"),  # The host compiles it.
        ),
    ),
)
_FIRST_ARM_TORCH_WITH_CUDA = Version("2.11")  # Earlier ARM wheels on PyPI are for CPUs.
CONDA_BUILDS = [GpuBuild(f"cu{cuda}", "NVIDIA", *_CUDAS[cuda]) for cuda in (12, 13, 11)]
_CONDAS_CUDA = ("cuda-version", "pytorch-cuda", "cudatoolkit")


class Choice(NamedTuple):
    """A build, and the requirements that bring it. torch's own and its family's are worked out."""

    build: GpuBuild
    requirements: tuple[str, ...] = ()
    is_on_pypi: bool = True


class Used(NamedTuple):
    """A framework among some pins."""

    framework: Framework
    pin: Pin
    build: GpuBuild | None  # None is a build for CPUs.
    choices: tuple[Choice, ...]

    @property
    def title(self) -> str:
        return f"{self.pin.name} {self.pin.version}"


def replaced_by(key: str) -> set[str]:
    """The other distributions of the same framework."""
    return {other for f in FRAMEWORKS if key in f.distributions for other in f.distributions} - {
        key
    }


def build_named(label: str) -> GpuBuild:
    if not (cuda := cuda_of(label)):
        vendors = {"rocm": "AMD", "xpu": "Intel"}
        return GpuBuild(label, vendors.get(label[:4], "NVIDIA"))
    return GpuBuild(label, "NVIDIA", *_CUDAS.get(cuda, _CUDAS[13] if cuda > 13 else (0, 0)))


def cuda_of(label: str) -> int | None:
    found = re.fullmatch(r"cu(?:da)?(1\d)\d?", label)
    return int(found[1]) if found else None


def agree(label: str, other: str) -> bool:
    """Whether one label is the other, or a shorter form of it, as cu12 is of cu126."""
    return SITES_CUDA not in (label, other) and (label.startswith(other) or other.startswith(label))


def ranked(
    builds: Sequence[GpuBuild], own: GpuBuild | None, workspace: Workspace
) -> list[GpuBuild]:
    """Those that `--gpu-build` names, or else that fit the site, with the best first."""
    label = workspace.content.gpu_build or "auto"
    if label != "auto":
        return sorted((b for b in builds if agree(b.label, label)), key=lambda b: b != own)
    cards = workspace.gpus() if workspace.gpus else ()
    cards = cards or [Card("", "AMD" if own and own.vendor == "AMD" else "NVIDIA")]
    is_driver_known = all(card.driver for card in cards)
    return sorted(
        (build for build in builds if not build.fault_on(cards)),
        key=lambda b: (not is_driver_known and b.least_driver > _USUAL_DRIVER, b != own),
    )


def torch_build(label: str, version: Version) -> GpuBuild:
    """Each of torch's builds has code for fewer cards than its CUDA could serve."""
    build = build_named(label)
    if label in ("cu128", "cu129"):
        has_volta = (2, 8) <= version.release[:2] <= (2, 10)
        return replace(build, least_capability=70 if has_volta else 75)
    if cuda_of(label) in (11, 12):
        return replace(build, most_capability=89 if label < "cu118" else 90)
    return build


def frameworks_in(pins: Iterable[Pin], conda: Sequence[CondaPin], processor: str) -> Iterator[Used]:
    by_key = {pin.key: pin for pin in pins}
    for framework in FRAMEWORKS:
        own = [pin for key, pin in by_key.items() if key in framework.distributions]
        package = next((each for each in conda if each.name == framework.conda), None)
        if not own:
            continue
        # Of onnxruntime and onnxruntime-gpu, the second is the one that counts.
        pin = max(own, key=lambda pin: len(pin.key))
        pin = replace(pin, direct=any(p.direct for p in own), optional=all(p.optional for p in own))
        if pin.from_conda and package:
            choices = tuple(map(Choice, CONDA_BUILDS))
            yield Used(framework, pin, conda_build(package, conda), choices)
        elif not pin.version:  # It comes from a URL, which says what the user wants.
            yield Used(framework, pin, build_named(SITES_CUDA), ())
        elif framework.module == "torch":
            yield _torch(framework, pin, processor)
        else:
            yield _by_rows(framework, pin, by_key, processor)


def conda_build(package: CondaPin, conda: Sequence[CondaPin]) -> GpuBuild | None:
    if "cuda" not in package.build and package.name != "cupy":
        return None
    major = next((p.version.partition(".")[0] for p in conda if p.name in _CONDAS_CUDA), None)
    return build_named(f"cu{major}" if major else SITES_CUDA)


def _rows_for(framework: Framework, version: Version, processor: str) -> list[Row]:
    return [
        row
        for row in framework.rows
        if processor in row.processors and SpecifierSet(row.versions).contains(version.base_version)
    ]


def _torch(framework: Framework, pin: Pin, processor: str) -> Used:
    version = Version(pin.version)
    labels = _rows_for(framework, version, processor)[0].labels.split()
    has_pypi = processor == "x86_64" or version >= _FIRST_ARM_TORCH_WITH_CUDA
    choices = tuple(
        Choice(torch_build(label, version), (), has_pypi and label == labels[0])
        for label in labels
        if has_pypi or label != SITES_CUDA
    )
    if version.local:  # A label of another form is that of a torch that was built from source.
        own = torch_build(build_of(version.local) or SITES_CUDA, version)
        return Used(framework, pin, None if version.local == "cpu" else own, choices)
    return Used(framework, pin, choices[0].build if has_pypi else None, choices)


def _by_rows(framework: Framework, pin: Pin, pins: Mapping[str, Pin], processor: str) -> Used:
    version, own, choices = Version(pin.version), None, []
    for row in _rows_for(framework, version, processor):
        build = build_named(row.labels)
        build = replace(build, least_capability=max(build.least_capability, row.least_capability))
        if row.sign in pins and (row.sign == pin.key or "plugin" in row.sign):
            own = own or build
        if row.requirements:
            public = (
                ".".join(map(str, version.release[:3])) if "rocm" in pin.key else version.public
            )
            lines = row.requirements.format(version=public, cuda=cuda_of(row.labels))
            choices.append(Choice(build, tuple(lines.split())))
    jaxlib = pins.get("jaxlib") if framework.module == "jax" else None
    if jaxlib and (label := re.search(r"\+cuda(\d\d)", jaxlib.version)):  # Old JAX has no plug-in.
        own = build_named(f"cu{label[1]}")
    return Used(framework, pin, own, tuple(choices))


def essential(used: Sequence[Used]) -> list[Used]:
    """The frameworks that the job is taken to compute with.

    Those that the code imports, or else those that its libraries need, or else any that it has.
    """
    needed = [each for each in used if not each.pin.optional]
    return [each for each in needed if each.pin.direct] or needed or list(used)
