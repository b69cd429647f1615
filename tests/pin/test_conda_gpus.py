"""conda's builds for GPUs, from a channel that has conda-forge's names and no files."""

import json
from dataclasses import replace

import pytest
import yaml

from bundler import BundleError
from bundler.config.machine import Machine
from bundler.pin.conda.channels import CondaQuery, solve
from tests.support.conda import serving
from tests.support.gpus import A100, V100, built_for_gpus, give_gpu

PACKAGES = [
    ("python", "3.12.1", "h0", []),
    ("cuda-version", "12.9", "h0", []),
    ("cuda-version", "13.0", "h0", []),
    ("pytorch", "2.10.0", "cpu_mkl_100", ["python"]),
    ("pytorch", "2.10.0", "cuda129_mkl_300", ["python", "__cuda", "cuda-version >=12.9,<13"]),
    ("pytorch", "2.10.0", "cuda130_mkl_300", ["python", "__cuda", "cuda-version >=13,<14"]),
    ("pytorch", "2.11.0", "cpu_mkl_100", ["python"]),
    ("pytorch", "2.9.0", "cpu_mkl_100", ["python"]),
    ("_x86_64-microarch-level", "1", "x86_64", ["__archspec 1 x86_64"]),
    ("_x86_64-microarch-level", "3", "x86_64_v3", ["__archspec 1 x86_64_v3"]),
]


@pytest.fixture
def channel(user, install, tmp_path, monkeypatch):
    listed = {
        f"{name}-{version}-{build}.conda": {
            "name": name,
            "version": version,
            "build": build,
            "build_number": 0,
            "depends": depends,
            "subdir": "linux-64",
            "sha256": "0" * 64,
        }
        for name, version, build, depends in PACKAGES
    }
    for subdir, packages in (("linux-64", listed), ("noarch", {})):
        (tmp_path / "channels/conda-forge" / subdir).mkdir(parents=True)
        repodata = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": packages}
        (tmp_path / "channels/conda-forge" / subdir / "repodata.json").write_text(
            json.dumps(repodata)
        )
    files = ("site-packages/torch/__init__.py", "site-packages/torch-2.10.0.dist-info/METADATA")
    monkeypatch.setattr(
        "bundler.pin.conda.channels.with_files",
        lambda packages: [replace(p, files=files) for p in packages],
    )
    install()
    user.write({"main.py": "import torch\ndef run(): pass"})
    with serving(tmp_path / "channels") as address:
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", address)
        yield f"{address}/conda-forge"


def build_of(manifest):
    return next(pin.build.partition("_")[0] for pin in manifest.conda if pin.name == "pytorch")


def test_a_files_build_for_cpus_becomes_the_one_that_fits(user, channel, monkeypatch):
    user.write({"environment.yml": "dependencies: [python=3.12, pytorch=2.10.0=cpu_mkl_100]"})
    assert build_of(built_for_gpus(user, gpus=0)) == "cpu"
    assert build_of(built_for_gpus(user, gpu_build="same")) == "cpu"
    assert build_of(built_for_gpus(user, gpu_build="cu130")) == "cuda130"
    give_gpu(user, monkeypatch, V100, 580)
    assert build_of(built_for_gpus(user, "volta")) == "cuda129"
    user.write({"environment.yml": "dependencies: [python=3.12, pytorch=2.9]"})
    with pytest.raises(BundleError, match="conda has no build of this pytorch for Tesla V100"):
        built_for_gpus(user, "volta")


def test_an_open_version_becomes_the_newest_that_has_such_a_build(user, channel):
    user.write({"environment.yml": "dependencies: [python=3.12, pytorch]"})
    assert build_of(built_for_gpus(user, gpus=0)) == "cpu"
    assert build_of(built_for_gpus(user, gpu_build="cu130")) == "cuda130"


def test_of_a_locks_platforms_the_first_that_the_nodes_can_run_counts(user, channel, monkeypatch):
    def urls(*files):
        return [
            {"conda": f"{channel}/linux-64/{file}.conda"} for file in ("python-3.12.1-h0", *files)
        ]

    packages = {
        "new": urls("pytorch-2.10.0-cuda130_mkl_300", "cuda-version-13.0-h0"),
        "old": urls("pytorch-2.10.0-cuda129_mkl_300", "cuda-version-12.9-h0"),
        "cpu": urls("pytorch-2.10.0-cpu_mkl_100"),
    }
    needs = {"new": ["__cuda=13.0"], "old": ["__cuda=12.0"], "cpu": []}
    every = {each["conda"] for listed in packages.values() for each in listed}
    lock = {
        "version": 7,
        "platforms": [
            {"name": name, "subdir": "linux-64", "virtual-packages": needs[name]} for name in needs
        ],
        "environments": {"default": {"channels": [{"url": channel}], "packages": packages}},
        "packages": [
            {"conda": url, "sha256": "0" * 64, "depends": ["python"] * ("torch" in url)}
            for url in sorted(every)
        ],
    }
    user.write({"pixi.lock": yaml.safe_dump(lock, sort_keys=False)})
    assert {build_of(built_for_gpus(user, gpus=0, python="3.12")) for _ in range(6)} == {"cpu"}
    for driver, expected in ((580, "cuda130"), (535, "cuda129")):
        give_gpu(user, monkeypatch, A100, driver)
        assert build_of(built_for_gpus(user, f"site{driver}", python="3.12")) == expected


@pytest.mark.parametrize(("spec", "level"), [("", "1"), ("=3", "3")])
def test_a_package_may_depend_on_the_processors_level(channel, spec, level):
    query = CondaQuery(
        (f"_x86_64-microarch-level{spec}",), (channel,), Machine("3.12", "linux-x86_64")
    )
    assert solve(query)["_x86_64-microarch-level"].pin.version == level
