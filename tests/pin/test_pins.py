import json
import socket
import subprocess
import tarfile

import pytest
from packaging.requirements import Requirement

from bundler import BundleError
from bundler.config.machine import this_machine
from bundler.pin.absent import HIDDEN, hidden_requirements
from bundler.scan.graph import GraphNode, UseSite
from bundler.scan.source.parser import Parser
from tests.support.packages import make_wheel, site_packages
from tests.support.user import codes, direct_pins, pins

USES_LIB = {"main.py": "import lib\ndef run(): return lib.VERSION"}


@pytest.fixture
def no_index(monkeypatch, user):
    """An index on loopback at which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.delenv("PIP_FIND_LINKS")
        monkeypatch.setenv(
            "PIP_INDEX_URL", f"http://me:hunter2pass@127.0.0.1:{unused.getsockname()[1]}/simple"
        )
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        yield


def set_origin(venv, name, origin):
    next(site_packages(venv).glob(f"{name}-*.dist-info")).joinpath("direct_url.json").write_text(
        json.dumps(origin)
    )


def test_installed_packages_are_pinned_with_no_network(user, no_index):
    manifest = user.write({"main.py": "import pandas\ndef run(): pass"}).manifest()
    assert {"pandas", "numpy", "python-dateutil"} <= set(pins(manifest))
    assert direct_pins(manifest) == {"pandas"}
    assert manifest.warnings == ()


def test_only_the_owner_of_a_namespaces_part_is_pinned(user, install, index):
    make_wheel(index, "first", files={"ns/a.py": ""})
    make_wheel(index, "second", files={"ns/b/__init__.py": ""})
    install("first", "second")
    assert pins(user.write({"main.py": "from ns import b\ndef run(): pass"}).manifest()) == {
        "second": "1.0"
    }
    with pytest.raises(BundleError, match=r"imports 'ns\.c'"):
        user.write({"main.py": "from ns import c\ndef run(): pass"}).build()


def test_another_platform_gets_its_own_dependencies(user, install, index):
    requires = ["for-mac; sys_platform == 'darwin'", "for-linux; sys_platform == 'linux'", "common"]
    make_wheel(index, "lib", requires=requires)
    for name in ("for-mac", "for-linux", "common"):
        make_wheel(index, name)
    install("lib")
    make_wheel(index, "common", "2.0")
    user.write(USES_LIB)
    assert pins(user.manifest(platform="linux-aarch64")) == {
        "lib": "1.0",
        "common": "1.0",
        "for-linux": "1.0",
    }
    assert pins(user.manifest(platform="macos-aarch64")) == {
        "lib": "1.0",
        "common": "1.0",
        "for-mac": "1.0",
    }


def test_extras_are_kept(user, install, index):
    make_wheel(index, "lib", requires=["speed; extra == 'fast'", "docs; extra == 'docs'"])
    make_wheel(index, "speed")
    install("lib[fast]")
    user.write({**USES_LIB, "pyproject.toml": "[project]\ndependencies = ['lib[fast]']"})
    assert [pin.spec for pin in user.manifest().requirements] == ["lib[fast]==1.0", "speed==1.0"]


def test_a_local_version_with_no_known_index_travels(user, install, index):
    wheel = make_wheel(index, "lib", "1.0+cpu")
    install("lib")
    wheel.unlink()
    make_wheel(index, "lib", "1.0")
    manifest = user.write(USES_LIB).manifest()
    assert (pins(manifest), codes(manifest)) == ({"lib": "1.0+cpu"}, [])
    assert user.result("main:run") == "1.0+cpu"


def test_a_torch_build_keeps_its_label_and_names_its_index(user, install, index):
    make_wheel(index, "torch", "2.8.0+cpu")
    install("torch")
    manifest = user.write({"main.py": "import torch\ndef run(): pass"}).manifest()
    assert pins(manifest) == {"torch": "2.8.0+cpu"}
    assert manifest.indexes[0].endswith("/whl/cpu")


def test_condas_build_path_is_no_origin(user, install, index):
    make_wheel(index, "lib")
    set_origin(
        install("lib"), "lib", {"url": "file:///home/conda/feedstock_root/work", "dir_info": {}}
    )
    assert [pin.spec for pin in user.write(USES_LIB).manifest().requirements] == ["lib==1.0"]


def test_a_commit_is_kept_and_its_credentials_are_not(user, install, index):
    make_wheel(index, "lib")
    vcs = {"vcs": "git", "commit_id": "a" * 40}
    set_origin(
        install("lib"), "lib", {"url": "https://me:token@git.example/lib.git", "vcs_info": vcs}
    )
    [pin] = user.write(USES_LIB).manifest().requirements
    assert pin.spec == f"lib @ git+https://git.example/lib.git@{'a' * 40}"


def test_a_git_install_runs_at_its_commit(user, install):
    project = "[build-system]\nrequires = ['flit_core']\nbuild-backend = 'flit_core.buildapi'\n[project]\nname = 'lib'\nversion = '1'\ndescription = 'x'"
    user.write(
        {**USES_LIB, "../repo/pyproject.toml": project, "../repo/lib.py": "VERSION = 'first'"}
    )
    git = [
        "git",
        "-C",
        user.folder.parent / "repo",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
    ]
    for step in (["init"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    install(f"lib @ git+file://{user.folder.parent}/repo")
    user.write({"../repo/lib.py": "VERSION = 'second'"})
    subprocess.run([*git, "commit", "-am", "second"], check=True, capture_output=True)
    assert user.result("main:run") == "first"


def test_a_database_url_pins_its_driver(user):
    main = "import sqlalchemy\ndef run(host='db'): return sqlalchemy.create_engine(f'postgresql+pg8000://{host}/x').driver"
    assert "pg8000" in direct_pins(user.write({"main.py": main}).manifest())
    assert user.result("main:run") == "pg8000"


def test_ray_tune_gets_its_extra(user, install, index):
    make_wheel(
        index,
        "ray",
        files={"ray/__init__.py": "", "ray/tune.py": ""},
        requires=["tables; extra == 'tune'"],
    )
    make_wheel(index, "tables")
    install("ray[tune]")

    def is_optional(line):
        manifest = user.write({"main.py": f"{line}\ndef run(): pass"}).manifest()
        return next(pin.optional for pin in manifest.requirements if pin.name == "tables")

    assert is_optional("import ray")
    assert not is_optional("from ray import tune")


@pytest.mark.parametrize("library", HIDDEN)
def test_each_hidden_dependency_can_be_triggered(user, library):
    parser = Parser(user.folder, this_machine(), "python")
    for trigger, names in HIDDEN[library].items():
        code = (
            f"f({trigger[:7]}{trigger[7:]!r})"
            if "=" in trigger
            else f"f('{trigger}x')"
            if "://" in trigger
            else f"x.{trigger or 'anything'}()"
        )
        signs = [trigger] if trigger.startswith("import ") else parser.facts(code.encode()).signs
        found = hidden_requirements(
            [library], dict.fromkeys(signs, UseSite(GraphNode.module("main")))
        )
        assert {Requirement(name) for name in names.split()} <= {
            requirement for requirement, *_ in found
        }


@pytest.mark.parametrize(
    "way",
    [
        {"flags": ["--require", "other-name"]},
        {"pyproject.toml": "[tool.bundle]\nrequire = ['other-name']"},
        {"header": "# /// script\n# dependencies = [\n#   'other-name',\n# ]\n# ///\n"},
    ],
)
def test_a_missing_import_works_once_declared(user, index, way):
    make_wheel(
        index, "other-name", files={"lib.py": "from helper import VERSION"}, requires=["helper"]
    )
    make_wheel(index, "helper")
    user.write(
        {
            "main.py": way.get("header", "") + USES_LIB["main.py"],
            "pyproject.toml": way.get("pyproject.toml", ""),
        }
    )
    document = user.json("build", "main:run", *way.get("flags", []))
    assert document["warnings"] == []
    assert user.result(document["path"]) == "1.0"


LOCKS = {
    "uv.lock": "[[package]]\nname = 'lib'\nversion = '1.0'\n[[package]]\nname = 'helper'\nversion = '1.0'",
    "poetry.lock": "[[package]]\nname = 'lib'\nversion = '1.0'\n[[package]]\nname = 'helper'\nversion = '1.0'",
    "pylock.toml": "[[packages]]\nname = 'lib'\nversion = '1.0'\n[[packages]]\nname = 'helper'\nversion = '1.0'",
    "requirements.txt": "\ufeff--prefer-binary\r\nLib==1.0 \\\r\n  --hash=sha256:0  # ours\r\n-e .\r\nhelper == 1.0\r\n",
}


@pytest.mark.parametrize("lock", LOCKS)
def test_a_lock_supplies_versions_where_nothing_is_installed(user, install, index, lock):
    for version in ("1.0", "2.0"):
        make_wheel(index, "lib", version, requires=["helper"])
        make_wheel(index, "helper", version)
    install()
    user.write(
        {
            **USES_LIB,
            lock: LOCKS[lock],
            "pyproject.toml": "[project]\ndependencies = ['lib', 'unused']",
        }
    )
    manifest = user.manifest()
    assert (pins(manifest), codes(manifest)) == ({"lib": "1.0", "helper": "1.0"}, [])


def test_a_requirement_overrides_the_installed_version(user, install, index):
    make_wheel(index, "lib", "1.0")
    install("lib")
    make_wheel(index, "lib", "2.0")
    assert user.write(USES_LIB).result("main:run", "--require", "lib>=2") == "2.0"
    with pytest.raises(BundleError, match="cannot be met"):
        user.build(require=("lib==3",))


def test_with_no_index_exact_pins_build_with_a_warning(user, no_index):
    bundle = user.write(USES_LIB).build(require=("lib==1.0",))
    assert (pins(bundle.manifest), codes(bundle.manifest)) == (
        {"lib": "1.0"},
        ["unresolved-pins"],
    )
    with tarfile.open(bundle.path) as archive:
        assert not any(b"hunter2pass" in archive.extractfile(member).read() for member in archive)
    with pytest.raises(BundleError, match="--require lib==VERSION"):
        user.build(require=("lib",))


@pytest.mark.parametrize("resolver", ["pip-tools", "uv"])
def test_hashes_hold_the_installed_versions_and_are_enforced(user, install, index, resolver):
    make_wheel(index, "lib", "1.0")
    install("lib")
    make_wheel(index, "lib", "2.0")
    user.write({**USES_LIB, "pyproject.toml": f"[tool.bundle]\nresolver = '{resolver}'"})
    manifest = user.build(output="b.tar.gz", hashes=True).manifest
    assert pins(manifest) == {"lib": "1.0"}
    assert all(pin.hashes for pin in manifest.pins(with_ray=False))
    assert user.result("b.tar.gz") == "1.0"
    make_wheel(index, "lib", "1.0", files={"lib.py": "VERSION = 'tampered'"})
    uncached = {"UV_NO_CACHE": "1"}
    assert "Hash mismatch" in user.refused(
        "run", "b.tar.gz", "--rebuild-env", expect=3, env=uncached
    )
    assert user.manifest(hashes=True) == manifest  # From the cache of locks.


def test_embedded_wheels_need_no_index(user, install, index):
    make_wheel(index, "lib", requires=["attrs"])
    install("lib")
    user.write(USES_LIB).build(output="b.tar.gz", wheels=True, hashes=True)
    assert user.result("b.tar.gz", env={"PIP_FIND_LINKS": ""}) == "1.0"


def test_a_wheel_that_the_target_lacks_is_named(user):
    user.write({"main.py": "import numpy\ndef run(): pass"})
    with pytest.raises(BundleError, match="numpy"):
        user.build(wheels=True, platform="macos-aarch64")


def test_our_own_package_is_never_pinned(user):
    manifest = user.write({"main.py": "import bundler\ndef run(): pass"}).manifest()
    assert manifest.requirements == ()
    assert [pin.name for pin in manifest.pins(with_ray=False)] == ["dill"]


def test_two_declarations_of_one_package_both_hold(user, index):
    for version in ("1.0", "2.0"):
        make_wheel(index, "lib", version)
    user.write({**USES_LIB, "pyproject.toml": "[tool.bundle]\nrequire = ['lib<2']"})
    assert pins(user.manifest(require=("lib",))) == {"lib": "1.0"}
    with pytest.raises(BundleError, match="cannot be met"):
        user.build(require=("lib==2.0",))


def test_with_nothing_installed_a_wheels_files_say_what_it_supplies(user, install):
    install()
    listed = "attrs\npyyaml\npandas\nopenpyxl"
    manifest = user.write(
        {"requirements.txt": listed, "main.py": "import yaml, pandas\ndef run(): pandas.read_excel"}
    ).manifest()
    assert ({name.lower() for name in direct_pins(manifest)}, codes(manifest)) == (
        {"pyyaml", "pandas", "openpyxl"},
        [],
    )


def test_an_unrelated_requirement_does_not_vouch_for_an_import(user, index):
    make_wheel(index, "other")
    assert codes(user.write(USES_LIB).manifest(require=("other",))) == ["assumed-import"]


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "project = 1"},
        {"pyproject.toml": "tool = 3"},
        {"poetry.lock": "[[package]]\nname = 'a'\nmarkers = 'bad'"},
    ],
)
def test_a_malformed_project_file_is_named(user, files):
    with pytest.raises(BundleError, match=r"pyproject\.toml"):
        user.write({"main.py": "def run(): pass", **files}).build()
