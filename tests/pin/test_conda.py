"""Projects that need what only a conda channel has."""

import json
import platform
import shutil

import pytest
import yaml
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from bundle_runner.errors import BundleError
from bundler.scan.modules.installed import hash_in_record
from tests.support import WHEELS
from tests.support.conda import ESMF, SMALL, activate, make_conda_environment, mirror_of, serving
from tests.support.indexes import serving_index
from tests.support.packages import make_wheel, run_uv
from tests.support.user import follow_guide, note_codes, paths, pins

pytestmark = [
    pytest.mark.own_root,
    pytest.mark.skipif(
        (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs linux-64"
    ),
]

EVERYTHING = """
    import os, subprocess, sys
    import pycosat, six

    def run():
        answer = subprocess.check_output(["jq", "-n", "6 * 7"], text=True)
        return pycosat.solve([[1], [-2]]), answer, six.PY3, os.environ["CONDA_PREFIX"] == sys.prefix
"""
ANSWER = [[1, -2], "42\n", True, True]
ONLY_PYCOSAT = "import pycosat\ndef run(): return pycosat.solve([[1]])"
ENVIRONMENT_YML = """
    name: lab
    channels: [conda-forge]
    dependencies:
      - python=3.13
      - pycosat
      - jq
      - pip:
          - six
"""


@pytest.fixture(scope="module")
def channels():
    with serving(mirror_of(SMALL)) as address:
        yield address


@pytest.fixture(scope="module")
def prefix(channels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conda") / "lab"
    make_conda_environment(folder, mirror_of(SMALL), channels, *SMALL["linux-64"])
    run_uv("pip", "install", "--python", folder, "--no-index", "--find-links", WHEELS, "six")
    return folder


@pytest.fixture
def active(user, prefix, monkeypatch):
    activate(prefix, monkeypatch)
    return user


@pytest.fixture
def bare(user, channels, monkeypatch):
    """A user who has installed none of it."""
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", channels)
    return user.write({"main.py": EVERYTHING})


def conda_names(manifest):
    return {pin.name for pin in manifest.conda}


def test_conda_packages_and_programs_run_with_pips_on_top(active, tmp_path):
    first = active.write({"main.py": EVERYTHING}).bundle("run", "main:run", "--json")
    assert json.loads(first.stdout)["result"] == ANSWER
    assert "made with micromamba" in first.stderr
    assert "reused" in active.write({"main.py": EVERYTHING + "\n"}).bundle("run").stderr
    for library in tmp_path.glob("home/host/**/libonig.so*"):  # As a scratch purge would.
        library.unlink()
    again = active.bundle("run", "--json")
    assert "files have vanished" in again.stderr
    assert json.loads(again.stdout)["result"] == ANSWER


def test_the_guide_runs(active):
    active.write({"regrid.py": "import pycosat\nprint(pycosat.solve([[-1]]))"})
    said = follow_guide(active, "conda", **{"conda activate climate": "", "curnagl": "local"})
    assert "\n[-1]\n" in said


def test_only_what_is_needed_is_pinned(active):
    manifest = active.write({"main.py": ONLY_PYCOSAT}).manifest()
    assert {"python", "pycosat", "libgcc"} <= conda_names(manifest)
    assert not {"jq", "attrs"} & conda_names(manifest)
    assert (manifest.format, manifest.python, note_codes(manifest)) == (4, "3.13", ["conda"])


def test_a_file_that_conda_has_changed_is_no_edit(active, prefix):
    [file] = prefix.glob("lib/python3.13/site-packages/pycosat.*.so")
    [record] = file.parent.glob("pycosat-*/RECORD")
    assert hash_in_record(file.read_bytes()) not in record.read_text()
    file.touch()
    assert note_codes(active.write({"main.py": ONLY_PYCOSAT}).manifest()) == ["conda"]


def test_what_pypi_also_has_needs_no_conda(active, prefix, index):
    version = next(prefix.glob("conda-meta/attrs-*")).name.split("-")[1]
    make_wheel(index, "attrs", version)
    manifest = active.write({"main.py": "import attr\ndef run(): pass"}).manifest()
    assert (manifest.conda, manifest.format, pins(manifest)) == ((), 1, {"attrs": version})


def test_another_platform_is_solved_for_with_the_same_versions(active):
    active.write({"main.py": ONLY_PYCOSAT})
    here, there = (
        next(pin for pin in active.manifest(platform=name).conda if pin.name == "pycosat")
        for name in ("linux-x86_64", "linux-aarch64")
    )
    assert here.version == there.version
    assert "/linux-aarch64/" in there.url


def test_a_package_that_the_target_lacks_is_named(active):
    active.write({"main.py": EVERYTHING})
    message = active.refused("build", "main:run", "--platform", "linux-aarch64")
    assert "linux-aarch64" in message
    assert "jq" in message


def test_the_reports_cover_conda_packages(active):
    active.write({"main.py": ONLY_PYCOSAT}).build(output="old.tar.gz")
    active.write({"main.py": EVERYTHING}).build(output="new.tar.gz")
    assert "jq=" in active.bundle("inspect", "new.tar.gz").stdout
    assert "main.py:5" in active.bundle("inspect", "new.tar.gz", "--why", "jq").stdout
    assert "+ jq (conda)" in active.bundle("diff", "old.tar.gz", "new.tar.gz", expect=1).stdout
    sbom = active.bundle("inspect", "new.tar.gz", "--sbom").stdout
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(sbom) is None
    assert "pkg:conda/jq@" in sbom
    assert "pkg:pypi/pycosat" not in sbom
    active.write({"pyproject.toml": "[tool.bundle.check]\ndeny = ['jq']"})
    active.bundle("check", "old.tar.gz")
    assert "jq" in json.dumps(active.json("check", "new.tar.gz", expect=1))


def test_an_environment_yml_stands_in_for_an_installation(bare):
    assert bare.write({"environment.yml": ENVIRONMENT_YML}).result("main:run") == ANSWER
    assert "the host must have" not in bare.bundle("inspect", bare.json("status")["job"]).stdout


def test_a_package_that_cannot_be_read_in_parts_is_fetched_whole(bare, monkeypatch):
    def refuse(*arguments):
        raise OSError("invalid zip archive (async)")

    monkeypatch.setattr("bundler.pin.conda.channels.PackageArchive.from_url", refuse)
    assert "pycosat" in conda_names(bare.write({"environment.yml": ENVIRONMENT_YML}).manifest())


def test_an_extra_index_in_the_pip_section_is_asked(bare, tmp_path, monkeypatch):
    make_wheel(tmp_path / "extra/lab", "lab", files={"lab.py": "WHOSE = 'ours'"})
    (tmp_path / "empty").mkdir()
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("no_proxy", "*")
    with serving_index(tmp_path / "extra") as extra, serving_index(tmp_path / "empty") as default:
        monkeypatch.setenv("PIP_INDEX_URL", default.url)
        yml = f"dependencies: [python=3.13, pycosat, pip: [--extra-index-url {extra.url}, lab]]"
        main = "import lab, pycosat\ndef run(): return lab.WHOSE"
        assert bare.write({"environment.yml": yml, "main.py": main}).result("main:run") == "ours"


def test_an_environment_yml_that_nothing_needs_is_not_read(bare):
    files = {"main.py": "import numpy\ndef run(): pass", "environment.yml": "dependencies: ["}
    assert bare.write(files).manifest().conda == ()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dependencies:\n\t- jq", "not valid YAML"),
        ("dependencies: jq", "not a list"),
        ("dependencies: [pycosat, no-such-thing]", "no-such-thing"),
        ("dependencies: ['pycosat >>> 1']", ">>> 1"),
        ("dependencies:\n- pycosat\n- pip:\n  - six\n  - --user", "environment.yml:5: '--user'"),
        ("channels: [absent]\ndependencies: [pycosat]", "absent"),
    ],
)
def test_a_bad_environment_yml(bare, text, expected):
    with pytest.raises(BundleError, match=expected):
        bare.write({"environment.yml": text}).build()


def test_a_file_with_a_channels_token_stays_home(user):
    files = {"main.py": "", "environment.yml": "channels: [https://example.org/t/tk-123/lab]"}
    assert paths(user.write(files).command_manifest("main.py")) == {"main.py"}


def test_a_pixi_lock_is_taken_as_it_is(bare, prefix):
    installed = [json.loads(file.read_text()) for file in prefix.glob("conda-meta/*.json")]
    lock = {
        "version": 6,
        "environments": {
            "default": {
                "channels": [],
                "packages": {"linux-64": [{"conda": each["url"]} for each in installed]},
            }
        },
        "packages": [
            {"conda": each["url"], "sha256": each["sha256"], "depends": each["depends"]}
            for each in installed
        ],
    }
    bare.write({"pixi.lock": yaml.safe_dump(lock, sort_keys=False), "main.py": ONLY_PYCOSAT})
    assert {pin.url for pin in bare.manifest().conda} == {each["url"] for each in installed}
    message = bare.refused("build", "main:run", "--platform", "linux-aarch64")
    assert "pixi workspace platform add linux-aarch64" in message


def test_a_package_that_was_changed_on_the_channel_is_refused(user, tmp_path, monkeypatch):
    copy = shutil.copytree(mirror_of(SMALL), tmp_path / "mirror")
    user.write({"main.py": ONLY_PYCOSAT, "environment.yml": "dependencies: [pycosat]"})
    with serving(copy) as address:
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", address)
        file = user.build(output="built.tar.gz").path
        (pycosat,), (jq,) = (copy.glob(f"*/linux-64/{name}-*") for name in ("pycosat", "jq"))
        shutil.copyfile(jq, pycosat)
        assert "SHA256" in user.refused("run", file, expect=3)


def test_esmf_finds_its_files_through_activation(user, tmp_path, monkeypatch):
    mirror = mirror_of(ESMF)
    main = """
        import esmpy, numpy, os
        def run():
            return esmpy.Grid(numpy.array([3, 4])).rank, os.path.exists(os.environ["ESMFMKFILE"])
    """
    with serving(mirror) as address:
        folder = make_conda_environment(tmp_path / "esmf", mirror, address, *ESMF["linux-64"])
        activate(folder, monkeypatch)
        assert user.write({"main.py": main}).result("main:run") == [2, True]


def test_an_export_with_build_strings_builds(bare, prefix):
    installed = [json.loads(file.read_text()) for file in prefix.glob("conda-meta/*.json")]
    export = {"dependencies": [f"{p['name']}={p['version']}={p['build']}" for p in installed]}
    bare.write({"environment.yml": yaml.safe_dump(export), "main.py": ONLY_PYCOSAT})
    assert {pin.url for pin in bare.manifest().conda} == {each["url"] for each in installed}
