"""A package's own index, workspaces, and the host's own system. The indexes are on loopback."""

import hashlib
import os
import platform
import subprocess
from urllib.parse import quote

import pytest

from bundle_runner.venvs.indexes import Indexes
from bundler import BundleError
from bundler.config.machine import this_machine
from bundler.pin.wheel_files import files_in_wheel
from tests.support.indexes import PASSWORD
from tests.support.packages import make_wheel
from tests.support.user import note_codes, pins

pytestmark = pytest.mark.own_root

MAIN = {"main.py": "import lab\ndef run(): return lab.WHOSE"}
DEPENDS = "[project]\nname = 'p'\nversion = '0'\ndependencies = ['lab']\n"
UV_INDEX = "[[tool.uv.index]]\nname = 'our-lab'\nurl = 'URL'\nexplicit = true\n"
DECLARATIONS = {
    "uv": {
        "pyproject.toml": DEPENDS + "[tool.uv.sources]\nlab = { index = 'our-lab' }\n" + UV_INDEX
    },
    "poetry": {
        "pyproject.toml": "[tool.poetry.dependencies]\nlab = { version = '*', source = 'our-lab' }\n[[tool.poetry.source]]\nname = 'our-lab'\nurl = 'URL'\npriority = 'explicit'"
    },
    "pdm": {
        "pyproject.toml": DEPENDS
        + "[[tool.pdm.source]]\nname = 'our-lab'\nurl = 'URL'\ninclude_packages = ['la*']"
    },
    "uv.lock": {
        "pyproject.toml": DEPENDS,
        "uv.lock": "[[package]]\nname = 'lab'\nversion = '1.0'\nsource = { registry = 'URL' }",
    },
}


def declare(user, tool, private):
    files = {name: text.replace("URL", private.url) for name, text in DECLARATIONS[tool].items()}
    return user.write(MAIN | files)


def install_lab(install, index):
    make_wheel(index, "lab", files={"lab.py": "WHOSE = 'private'"}, requires=["helper"])
    make_wheel(index, "helper")
    install("lab")


@pytest.mark.parametrize("tool", DECLARATIONS)
def test_only_a_packages_own_index_hears_of_it(user, install, indexes, tool):
    public, private = indexes
    install()
    assert declare(user, tool, private).result("main:run") == "private"
    assert ("/helper/" in public.asked, any("lab" in path for path in public.asked)) == (
        True,
        False,
    )
    assert all("lab" in path for path in private.asked)


def test_a_private_package_that_only_another_one_needs(user, install, indexes):
    public, private = indexes
    make_wheel(
        public.folder / "app", "app", files={"app.py": "from lab import *"}, requires=["lab"]
    )
    install()
    declare(user, "uv.lock", private)
    lock = (user.folder / "uv.lock").read_text()
    user.write(
        {
            "main.py": "import app\ndef run(): return app.WHOSE",
            "pyproject.toml": DEPENDS.replace("lab", "app"),
            "uv.lock": f"{lock}\n[[package]]\nname = 'app'\nversion = '1.0'\ndependencies = [{{ name = 'lab' }}]",
        }
    )
    assert user.result("main:run") == "private"
    assert not any("lab" in path for path in public.asked)


@pytest.mark.parametrize("flags", ["", "--hashes", "--wheels"])
def test_credentials_stay_here_and_the_wheel_goes_instead(
    user, install, index, indexes, tmp_path, flags
):
    public, private = indexes
    install_lab(install, index)
    private.is_locked = True
    declare(user, "uv", private)
    user.write({".env": f"UV_INDEX_OUR_LAB_USERNAME=me\nUV_INDEX_OUR_LAB_PASSWORD={PASSWORD}"})
    done = user.bundle("run", "main:run", *flags.split())
    assert (done.stdout, "s3cret" in done.stderr) == ("private\n", False)
    assert not any("lab" in path for path in public.asked)
    assert subprocess.run(["grep", "-rqF", "s3cret", tmp_path / "home"]).returncode == 1


def test_inspect_diff_and_pylock_know_a_pins_index(user, install, index, indexes):
    public, private = indexes
    install_lab(install, index)
    user.write(MAIN).build(output="before.tar.gz")
    declare(user, "uv", private).build(output="after.tar.gz")
    assert f"lab:{private.url}" in user.bundle("inspect", "after.tar.gz").stdout
    assert (
        f"from {private.url}"
        in user.bundle("diff", "before.tar.gz", "after.tar.gz", expect=1).stdout
    )
    user.bundle("inspect", "after.tar.gz", "--pylock", "pylock.toml")
    assert f"{private.url}/lab/" in (user.folder / "pylock.toml").read_text()
    assert not any("lab" in path for path in public.asked)


@pytest.mark.parametrize("kind", ["workspace", "path"])
def test_a_member_runs_with_nothing_installed_and_its_sibling_goes_to_no_index(
    user, install, indexes, kind
):
    source = "{ workspace = true }" if kind == "workspace" else "{ path = '../lab' }"
    user.write(
        {
            "pyproject.toml": "[tool.uv.workspace]\nmembers = ['packages/*']"
            * (kind == "workspace"),
            "packages/app/pyproject.toml": f"{DEPENDS}[tool.uv.sources]\nlab = {source}",
            "packages/app/main.py": MAIN["main.py"],
            "packages/lab/pyproject.toml": "[project]\nname = 'lab'\ndependencies = ['helper']",
            "packages/lab/src/lab/__init__.py": "import helper\nWHOSE = f'ours {helper.VERSION}'",
        }
    )
    install()
    user.folder /= "packages/app"
    assert user.result("main:run") == "ours 1.0"
    assert "ours" in user.output_of("python", "-c", "import main; print(main.run())")
    assert not any("lab" in path for path in indexes[0].asked)


def test_a_member_finds_the_workspaces_venv(user, install, index, monkeypatch):
    make_wheel(index, "lab", "3.0")
    user.write(
        {
            "pyproject.toml": "[tool.uv.workspace]\nmembers = ['app']",
            "app/pyproject.toml": "",
            "app/main.py": MAIN["main.py"],
        }
    )
    (user.folder / ".venv").symlink_to(install("lab"))
    monkeypatch.delenv("VIRTUAL_ENV")
    user.folder /= "app"
    assert pins(user.manifest()) == {"lab": "3.0"}


@pytest.mark.parametrize(
    ("installed", "condition", "expected"),
    [("2.0", ", extra = 'cpu'", None), ("2.0", "", None), ("2.0+cpu", ", extra = 'cpu'", "cpu")],
)
def test_an_index_of_another_build_is_not_taken_for_the_installed_one(
    user, install, index, installed, condition, expected
):
    make_wheel(index, "torch", installed)
    install("torch")
    declared = "".join(
        f"[[tool.uv.index]]\nname = '{b}'\nurl = 'http://127.0.0.1:1/{b}'\nexplicit = true\n"
        for b in ("cpu", "cu126")
    )
    sources = f"[tool.uv.sources]\ntorch = [{{ index = 'cpu'{condition} }}, {{ index = 'cu126', extra = 'gpu' }}]"
    user.write({"main.py": "import torch\ndef run(): pass", "pyproject.toml": declared + sources})
    assert [pin.index for pin in user.manifest().requirements] == [
        expected and f"http://127.0.0.1:1/{expected}"
    ]


@pytest.mark.parametrize(
    ("pyproject", "registry", "expected"),
    [
        ("", "http://me@lab.example:secret@127.0.0.1:1/simple/", "http://127.0.0.1:1/simple"),
        (
            "[tool.uv]\nfind-links = ['http://127.0.0.1:1/wheels']",
            "http://127.0.0.1:1/wheels",
            "links+http://127.0.0.1:1/wheels",
        ),
        ("", "http://127.0.0.1:1/releases.html", "links+http://127.0.0.1:1/releases.html"),
        ("", "https://pypi.org/simple", None),
    ],
)
def test_which_registries_of_a_lock_are_indexes(
    user, install, index, pyproject, registry, expected
):
    install_lab(install, index)
    lock = DECLARATIONS["uv.lock"]["uv.lock"].replace("URL", registry)
    lock += "\n[[package]]\nname = 'helper'\nversion = '1.0'"
    manifest = user.write({**MAIN, "pyproject.toml": pyproject, "uv.lock": lock}).manifest()
    assert {pin.name: pin.index for pin in manifest.requirements} == {
        "lab": expected,
        "helper": None,
    }


def test_credentials_in_pips_own_url_for_that_index(user, install, index, indexes, monkeypatch):
    _, private = indexes
    install_lab(install, index)
    private.is_locked = True
    monkeypatch.setenv(
        "PIP_EXTRA_INDEX_URL", private.url.replace("//", f"//me:{quote(PASSWORD, safe='')}@")
    )
    assert declare(user, "uv.lock", private).result("main:run") == "private"


def test_a_path_dependencys_own_index_counts_and_other_members_do_not(user, install, indexes):
    public, private = indexes
    of_lib = (
        DECLARATIONS["uv"]["pyproject.toml"].replace("URL", private.url).replace("'p'", "'lib'")
    )
    user.write(
        {
            "pyproject.toml": "[tool.uv.workspace]\nmembers = ['*']",
            "app/pyproject.toml": DEPENDS.replace("lab", "lib"),
            "app/main.py": "import lib, utils\ndef run(): return lib.WHOSE, utils.WHOSE",
            "app/src/utils.py": "WHOSE = 'own'",
            "lib/pyproject.toml": of_lib,
            "lib/lib.py": "from lab import WHOSE",
            "lib/utils.py": "WHOSE = 'sibling'",
        }
    )
    install()
    user.folder /= "app"
    assert user.result("main:run") == ["private", "own"]
    assert not any("lab" in path for path in public.asked)


def test_pins_are_resolved_for_the_hosts_own_glibc(user, install, index):
    for version, glibc in (("1.0", 17), ("2.0", 31), ("3.0", 40)):
        tag = f"py3-none-manylinux_2_{glibc}_{platform.machine()}"
        make_wheel(index, "lab", version, {"lab.py": f"WHOSE = {version!r}"}, tag=tag)
    install()
    user.write(MAIN)
    assert pins(user.manifest(require=("lab",))) == {"lab": "1.0"}
    assert user.result("main:run", "--require", "lab<3") == "2.0"
    assert "newer-glibc" in note_codes(user.manifest(require=("lab>1",)))


def test_a_library_of_a_module_is_importable_behind_the_pins(user, install, index, tmp_path):
    install_lab(install, index)
    user.write({"../site/lab.py": "WHOSE = 'site'", "../site/solver.py": "NAME = 'site'"})
    setup = f"[tool.bundle.clusters.local]\nsetup = ['export PYTHONPATH={tmp_path}/site']"
    main = "import lab, solver\ndef run(): return lab.WHOSE, solver.NAME"
    user.write({"main.py": main, "pyproject.toml": setup})
    assert user.result("main:run", "--exclude", "solver") == ["private", "site"]
    user.write({"pyproject.toml": "", "main.py": "import sys\ndef run(): return sys.path"})
    at_home = {"PYTHONPATH": f"{tmp_path}/site"}
    assert at_home["PYTHONPATH"] not in user.result("main:run", env=at_home)


def test_a_wheelhouse_that_bans_manylinux(user, install, index, indexes, tmp_path):
    """A stand-in for Alliance Canada, after its public pip.conf and `_manylinux.py`."""
    public, _ = indexes
    install_lab(install, index)
    machine = platform.machine()
    for name in ("lab", "helper"):
        files, tag = {f"{name}.py": "WHOSE = 'wheelhouse'"}, f"py3-none-linux_{machine}"
        make_wheel(tmp_path / "wheelhouse", name, "1.0+computecanada", files, tag=tag)
    make_wheel(public.folder / "extra", "extra", tag=f"py3-none-manylinux_2_17_{machine}")
    make_wheel(index, "extra")
    setup = f"export PYTHONPATH={tmp_path}/custom PIP_CONFIG_FILE={tmp_path}/pip.conf"
    user.write(
        {
            **MAIN,
            "../custom/_manylinux.py": "def manylinux_compatible(*_): return False",
            "../pip.conf": f"[install]\nfind-links = {tmp_path}/wheelhouse\nonly-binary = lab,numpy\nprefer-binary = true",
            "pyproject.toml": f"[tool.bundle.clusters.local]\nsetup = ['{setup}']",
        }
    )
    assert user.result("main:run") == "wheelhouse"
    assert "manylinux" in user.refused("run", "main:run", "--require", "extra==1.0", expect=3)


@pytest.mark.parametrize("sends_parts", [True, False])
def test_a_wheels_files_are_listed_from_its_end_where_the_server_allows(indexes, sends_parts):
    private = indexes[1]
    private.is_locked, private.sends_parts = True, sends_parts
    files = {"inside/__init__.py": "", "inside/weights.txt": os.urandom(2_000_000).hex()}
    wheel = make_wheel(private.folder / "large", "large", files=files)
    size, digest = wheel.stat().st_size, hashlib.sha256(wheel.read_bytes()).hexdigest()
    wheel.with_name("index.html").write_text(f"<a href='{wheel.name}#sha256={digest}'>it</a>")
    url = private.url.replace("//", f"//me:{quote(PASSWORD, safe='')}@")
    assert set(files) < set(
        files_in_wheel("large", this_machine(), Indexes.of_this_machine().only(url))
    )
    assert (private.sent < size / 10) is sends_parts
    assert not indexes[0].asked
    private.asked.clear()
    assert set(files) < set(
        files_in_wheel("large", this_machine(), Indexes.of_this_machine().only(url))
    )
    assert not private.asked


def test_a_wheel_at_an_address_is_listed_with_its_own_login_and_a_source_zip_is_not(indexes):
    private = indexes[1]
    private.is_locked = private.sends_parts = True
    files = {"inside/weights.txt": os.urandom(2_000_000).hex()}
    wheel = make_wheel(private.folder, "large", files=files)
    wheel.with_name("main.zip").symlink_to(wheel)
    url = private.url.replace("//", f"//me:{quote(PASSWORD, safe='')}@")
    assert set(files) < set(
        files_in_wheel(f"large @ {url}/{wheel.name}", this_machine(), Indexes.of_this_machine())
    )
    assert private.sent < wheel.stat().st_size / 10
    for line in (f"large @ {url}/main.zip", f"large @ {wheel}"):
        with pytest.raises(BundleError):
            files_in_wheel(line, this_machine(), Indexes.of_this_machine())


def test_a_wheel_is_listed_though_pip_is_set_to_build_from_source(indexes, monkeypatch):
    monkeypatch.setenv("PIP_NO_BINARY", ":all:")
    assert "helper.py" in files_in_wheel("helper", this_machine(), Indexes.of_this_machine())
