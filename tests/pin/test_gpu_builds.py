"""The builds that a GPU job gets, held against the packages' real metadata."""

import email
import os
import platform
import re
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from bundler import BundleError
from bundler.config.clusters import Cluster
from bundler.config.machine import Machine
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.jobs.gpu_cards import cards_for, cards_named_in
from bundler.jobs.site import Site
from tests.support.gpus import A100, B200, V100, built_for_gpus, give_gpu
from tests.support.indexes import serving_index
from tests.support.packages import make_mac_venv, make_venv, make_wheel
from tests.support.real_metadata import metadata_of, real_metadata
from tests.support.user import pins

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs linux-x86_64"
)

TARGET = Machine(f"3.{sys.version_info.minor}", "linux-x86_64")
# For each framework: what a Mac, a Linux laptop with no GPU and one with CUDA have installed.
LAPTOPS = {
    "torch 2.9": (
        "torch===2.9.1 torchvision===0.24.1",
        "torch==2.9.1+cpu torchvision==0.24.1+cpu",
        "torch===2.9.1 torchvision===0.24.1",
    ),
    "torch 2.13": (
        "torch===2.13.0 torchvision===0.28.0",
        "torch==2.13.0+cpu torchvision==0.28.0+cpu",
        "torch===2.13.0 torchvision===0.28.0",
    ),
    "jax": ("jax", "jax", "jax[cuda13]"),
    "tensorflow": ("tensorflow", "tensorflow", "tensorflow[and-cuda]"),
    "onnxruntime 1.26": (*["onnxruntime==1.26.0"] * 2, "onnxruntime-gpu==1.26.0"),
    "onnxruntime 1.29": (*["onnxruntime==1.29.0"] * 2, "onnxruntime-gpu[cuda,cudnn]==1.29.0"),
    "cupy": (None, None, "cupy-cuda13x[ctk]"),
}
# The CUDA that the job gets on the drivers 470, 535 and 580. A second is the CUDA laptop's own.
CUDAS = {
    "torch 2.9": (None, "12", "12"),
    "torch 2.13": (None, "12", "13"),
    "jax": (None, "12", "12 13"),
    "tensorflow": (None, "12", "12"),
    "onnxruntime 1.26": (None, "12", "12"),
    "onnxruntime 1.29": (None, None, "13"),
    "cupy": (None, "12", "13"),
}


@pytest.fixture(scope="module")
def metadata():
    with serving_index(real_metadata()) as server:
        yield server


@pytest.fixture
def laptop(metadata, user, index, tmp_path, monkeypatch):
    """Installs these requirements, and writes a function that imports those modules."""
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", f"{metadata.url}/pypi")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("bundler.scan.package_sources.TORCH_INDEX", f"{metadata.url}/")

    def install(requirements, modules, is_mac=False):
        make = make_mac_venv if is_mac else make_venv
        links = [index, *metadata.folder.glob("pypi/*"), *metadata.folder.glob("cpu/*")]
        monkeypatch.setenv(
            "VIRTUAL_ENV", str(make(tmp_path / "venv", *requirements.split(), links=links))
        )
        return user.write({"main.py": f"import {modules}\ndef run(): pass"})

    return install


def line_of(manifest):
    [line] = (note.message for note in manifest.notes if note.code == "gpu-build")
    return line


def unmet(manifest, metadata):
    """The requirements in the pins' own metadata that the pins do not meet."""
    chosen, missing = {pin.key: pin for pin in manifest.pins(False)}, []
    wheels = {
        (name, str(version)): wheel
        for wheel in metadata.folder.rglob("*.whl")
        for name, version, *_ in [parse_wheel_filename(wheel.name)]
        if TARGET.can_install(wheel.name)
    }
    pending = [(key, e) for key, pin in chosen.items() if key != "dill" for e in ("", *pin.extras)]
    for key, extra in pending:
        fields = email.message_from_string(metadata_of(wheels[key, chosen[key].version]))
        for each in map(Requirement, fields.get_all("Requires-Dist", ())):
            name = canonicalize_name(each.name)
            if each.marker and not each.marker.evaluate({**TARGET.markers, "extra": extra}):
                continue
            if name not in chosen or not each.specifier.contains(chosen[name].version, True):
                missing.append(f"{key} requires {each}")
            else:
                pending += [(name, e) for e in each.extras if (name, e) not in pending]
    return missing


def cudas_in(manifest):
    runtimes = (p for p in manifest.requirements if p.key.startswith("nvidia-cuda-runtime"))
    cudnns = re.findall(r"nvidia-cudnn-cu(\d+)", " ".join(pins(manifest)))
    return {*(pin.version.partition(".")[0] for pin in runtimes), *cudnns}


@pytest.mark.parametrize(
    ("framework", "kind"),
    [(name, kind) for name, kinds in LAPTOPS.items() for kind in range(3) if kinds[kind]],
)
def test_each_laptop_gets_its_version_for_each_driver(
    laptop, metadata, monkeypatch, framework, kind
):
    module = framework.split()[0]
    user = laptop(
        LAPTOPS[framework][kind], module.replace("torch", "torch, torchvision"), kind == 0
    )
    [version] = {
        v.partition("+")[0]
        for n, v in pins(user.manifest()).items()
        if re.fullmatch(f"{module}(-gpu|-cuda13x)?", n)
    }
    for driver, cudas in zip((470, 535, 580), CUDAS[framework], strict=True):
        give_gpu(user, monkeypatch, A100, driver)
        if cudas is None:
            with pytest.raises(BundleError, match=rf"(?s)\(driver {driver}\).*needs driver"):
                built_for_gpus(user, f"site{driver}")
            continue
        manifest = built_for_gpus(user, f"site{driver}")
        assert cudas_in(manifest) == {cudas.split()[-1 if kind == 2 else 0]}
        assert unmet(manifest, metadata) == []
        [own] = (
            p for p in manifest.requirements if re.fullmatch(rf"{module}(-gpu|-cuda1.x)?", p.key)
        )
        assert (own.version.partition("+")[0], own.direct) == (version, True)
        assert own.key not in ("onnxruntime", "cupy")
        assert not any(pin.optional for pin in manifest.requirements if "nvidia-cudnn" in pin.key)
        assert f"{module} {version} for cu" in line_of(manifest)


@pytest.mark.parametrize(
    ("card", "driver", "expected"),
    [(V100, 580, "+cu126"), (B200, 580, ""), (A100, 535, "+cu126"), (None, 0, "+rocm7.1")],
)
def test_torch_and_its_family_fit_the_card(laptop, metadata, monkeypatch, card, driver, expected):
    user = laptop(LAPTOPS["torch 2.13"][0], "torchvision", is_mac=True)
    give_gpu(user, monkeypatch, card, driver)
    found = {pin.key: pin for pin in built_for_gpus(user).requirements}
    assert (found["torch"].version, found["torchvision"].version) == (
        f"2.13.0{expected}",
        f"0.28.0{expected}",
    )
    assert found["torch"].index == (f"{metadata.url}/{expected[1:]}" if expected else None)
    assert (found["torch"].direct, found["torchvision"].direct) == (False, True)


def test_with_nothing_known_the_build_fits_the_most_sites(laptop):
    user = laptop(LAPTOPS["torch 2.13"][2], "torch")
    manifest = built_for_gpus(user)
    assert (pins(manifest)["torch"], cudas_in(manifest)) == ("2.13.0+cu126", {"12"})
    assert line_of(manifest) == "the job gets torch 2.13.0 for cu126, to fit the most sites"
    assert pins(built_for_gpus(user, gpus=0))["torch"] == "2.13.0"
    assert pins(built_for_gpus(user, gpu_build="same"))["torch"] == "2.13.0"
    assert pins(user.manifest(gpu_build="auto"))["torch"] == "2.13.0+cu126"
    assert pins(user.manifest(gpu_build="rocm7.1"))["torch"] == "2.13.0+rocm7.1"
    assert "cu126" in user.refused("build", "main:run", "--gpu-build", "cuda")
    with pytest.raises(BundleError, match="one of: auto, same, cu130"):
        user.build(gpu_build="cu11")
    user.build(gpu_build="cu126", output="b.tar.gz")
    user.bundle("check", "b.tar.gz", "--strict")
    assert "main.py:1" in user.bundle("inspect", "b.tar.gz", "--why", "torch").stdout


def test_a_cuda_laptop_whose_build_fits_needs_no_index(laptop, metadata):
    user = laptop("jax[cuda12]", "jax")
    metadata.asked.clear()
    assert cudas_in(user.manifest()) == cudas_in(built_for_gpus(user)) == {"12"}
    assert metadata.asked == []


def test_two_frameworks_share_one_cuda(laptop, metadata, monkeypatch):
    user = laptop("torch==2.9.1+cpu jax", "torch, jax")
    give_gpu(user, monkeypatch, A100, 580)
    manifest = built_for_gpus(user)
    assert (cudas_in(manifest), unmet(manifest, metadata)) == ({"12"}, [])
    assert "jax-cuda12-plugin" in pins(manifest)


def test_a_framework_that_only_a_library_needs_is_no_reason_to_refuse(laptop, index, monkeypatch):
    make_wheel(index, "tagger", requires=["onnxruntime"])
    user = laptop("torch==2.9.1+cpu onnxruntime==1.29.0 tagger", "torch, tagger")
    give_gpu(user, monkeypatch, A100, 535)
    assert "torch 2.9.1 for cu128, onnxruntime 1.29.0 for CPUs only" in line_of(
        built_for_gpus(user)
    )
    user.write({"main.py": "import tagger\ndef run(): pass"})
    give_gpu(user, monkeypatch, A100, 580)
    names = pins(built_for_gpus(user, "newer"))
    assert ("onnxruntime-gpu" in names, "onnxruntime" in names) == (True, False)


def test_a_framework_that_a_library_only_tries_gets_its_build_too(laptop, index, monkeypatch):
    tries = "try:\n    import onnxruntime\nexcept ImportError:\n    pass"
    make_wheel(index, "tagger", files={"tagger.py": tries}, requires=["onnxruntime; extra == 'x'"])
    user = laptop("torch==2.9.1+cpu onnxruntime==1.26.0 tagger", "torch, tagger")
    give_gpu(user, monkeypatch, A100, 535)
    manifest = built_for_gpus(user)
    assert "torch 2.9.1 for cu128, onnxruntime 1.26.0 for cu12" in line_of(manifest)
    assert ("onnxruntime-gpu" in pins(manifest), "onnxruntime" in pins(manifest)) == (True, False)


def test_a_back_end_that_is_only_declared_is_pinned(laptop, index, monkeypatch):
    make_wheel(index, "transformers")
    user = laptop("", "transformers").write({"requirements.txt": "transformers\ntorch==2.9.1"})
    give_gpu(user, monkeypatch, A100, 535)
    assert "torch 2.9.1 for cu128" in line_of(built_for_gpus(user))


def test_a_label_that_only_torchs_index_has_can_be_required(laptop):
    user = laptop("torch===2.13.0", "torch")
    assert pins(user.manifest(require=("torch==2.13.0+cu126",)))["torch"] == "2.13.0+cu126"


def test_asking_for_the_gpus_distribution_replaces_the_cpus(laptop):
    user = laptop("onnxruntime==1.26.0", "onnxruntime")
    names = pins(user.manifest(require=("onnxruntime-gpu==1.26.0",)))
    assert ("onnxruntime-gpu" in names, "onnxruntime" in names) == (True, False)


def test_what_was_compiled_for_one_build_keeps_torch_to_it(laptop, index, monkeypatch):
    make_wheel(index, "scatter", "2.1+pt213cu130", requires=["torch"])
    user = laptop("torch===2.13.0 scatter", "scatter")
    assert pins(built_for_gpus(user))["torch"] == "2.13.0"
    give_gpu(user, monkeypatch, A100, 535)
    with pytest.raises(BundleError, match=r"scatter==2\.1\+pt213cu130 is only for the build cu130"):
        built_for_gpus(user, "older")


def test_a_frozen_list_of_another_builds_libraries_does_not_hold_the_job_back(laptop, monkeypatch):
    user = laptop("torch===2.13.0", "torch")
    frozen = "\n".join(pin.spec for pin in user.manifest().requirements)
    user.write({"requirements.txt": frozen})
    for venv in (os.environ["VIRTUAL_ENV"], make_venv(user.folder.parent / "empty")):
        monkeypatch.setenv("VIRTUAL_ENV", str(venv))
        user.write({"main.py": "import torch\ndef run(n='os'): __import__(n)"})
        assert cudas_in(built_for_gpus(user)) == {"12"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu:a100:4(S:0-1)|amd,ib", [80]),
        ("gpu:nvidia_a100_3g.20gb:2,gpu:tesla_v100s:1|", [70, 80]),
        ("gpu:2|gpu_a40,gtx1080ti,cpu_gen4,mem_512", [61, 86]),
        ("gpu:rtxa6000:8|hpl4", [86]),
        ("gpu:gh200:1|", [90]),
        ("gpu:mi250x:8|", [None]),
        ("gpu:4|(null)", []),
    ],
)
def test_a_sites_names_for_its_cards(text, expected):
    assert [card.capability for card in cards_named_in(text)] == expected


def test_a_named_type_gets_the_driver_that_is_known_of_the_site(user, monkeypatch):
    give_gpu(user, monkeypatch, A100, 550)
    site = Site(Project.around(user.folder), Cluster("site", "local", scheduler="host"))
    assert cards_for(site, Resources(gpus=1), may_log_in=False) == []
    [card] = cards_for(site, Resources(gpus=1, gpu_type="v100"), may_log_in=True)
    assert (card.capability, card.driver) == (70, 550)
