"""The job's venv has what this machine's has, whatever the host can fetch or build."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from bundler import BundleError
from tests.support import WHEELS
from tests.support.indexes import serving_index
from tests.support.packages import make_source_folder, make_wheel, run_uv, site_packages
from tests.support.user import pins

pytestmark = pytest.mark.own_root

USES_LIB = {"main.py": "import lib\ndef run(): return lib.VERSION"}


def add(venv, index, *requirements):
    run_uv(
        "pip", "install", "--python", venv, "--no-index", "-f", index, "-f", WHEELS, *requirements
    )


@pytest.mark.parametrize("last", ["infer", "infer-gpu"])
@pytest.mark.parametrize("imports", ["infer, tagger", "tagger"])
def test_of_two_distributions_with_one_module_the_last_installed_counts(
    user, install, index, last, imports
):
    make_wheel(index, "infer", files={"infer/__init__.py": "DEVICE = 'CPU'"})
    make_wheel(index, "infer-gpu", files={"infer/__init__.py": "DEVICE = 'GPU'"})
    make_wheel(index, "tagger", files={"tagger.py": "from infer import DEVICE"}, requires=["infer"])
    add(install("tagger" if last == "infer-gpu" else "infer-gpu"), index, "tagger", last)
    user.write({"main.py": f"import {imports}\ndef run(): return tagger.DEVICE"})
    assert user.result("main:run") == user.directly() == {"infer": "CPU", "infer-gpu": "GPU"}[last]


def edit(file, text):
    file.unlink(missing_ok=True)  # It may be a hard link into uv's cache.
    file.write_text(text)


def test_an_edited_package_travels_and_other_jobs_keep_the_original(user, install, index):
    files = {
        "lib/__init__.py": "from lib.core.a import VERSION",
        "lib/core/a.py": "VERSION = 'one'",
    }
    make_wheel(index, "lib", files=files)
    package = site_packages(install("lib")) / "lib"
    user.write(USES_LIB).build(output="before.tar.gz")
    edit(package / "core/a.py", "VERSION = 'two'")
    done = user.bundle("run", "main:run")
    assert (done.stdout, "lib has been edited here" in done.stderr) == ("two\n", True)
    edit(package / "core/new.py", "VERSION = 'three'")
    edit(package / "core/a.py", "from lib.core.new import VERSION")
    user.build(output="after.tar.gz", platform="linux-aarch64")
    user.bundle("check", "after.tar.gz", "--strict")
    assert [user.result(what) for what in ("main:run", "before.tar.gz")] == ["three", "one"]
    assert user.result("main:run", "--hashes") == "three"


@pytest.mark.parametrize("imports", ["lib", "lib.mine"])
def test_files_that_were_added_to_a_package_travel(user, install, index, imports):
    make_wheel(index, "lib", files={"lib/__init__.py": "VERSION = 1"})
    package = site_packages(install("lib")) / "lib"
    (package / "mine.py").touch()
    (package / "table.csv").touch()
    listing = "sorted(set(os.listdir(lib.__path__[0])) - {'__pycache__'})"
    user.write({"main.py": f"import os, {imports}\ndef run(): return [lib.VERSION, *{listing}]"})
    assert user.result("main:run") == [1, "__init__.py", "mine.py", "table.csv"]


def test_a_framework_that_only_a_dependency_looks_for_stays_here(user, install, index):
    tries = "try:\n    import jax\nexcept ImportError:\n    pass"
    make_wheel(index, "symbols", files={"symbols.py": tries})
    make_wheel(index, "lib", files={"lib.py": "import symbols"}, requires=["symbols"])
    make_wheel(index, "jax")
    install("lib", "jax")
    assert "jax" not in pins(user.write(USES_LIB).manifest())
    assert "jax" in pins(user.write({"main.py": "import symbols\ndef run(): pass"}).manifest())


@pytest.mark.parametrize("folder", ["tests", "include"])
def test_an_edit_travels_from_any_folder(user, install, index, folder):
    files = {
        "lib/__init__.py": f"from lib.{folder}.a import *",
        f"lib/{folder}/a.py": "VERSION = 1",
    }
    make_wheel(index, "lib", files=files)
    edit(site_packages(install("lib")) / f"lib/{folder}/a.py", "VERSION = 22")
    assert user.write(USES_LIB).result("main:run") == 22


@pytest.mark.parametrize("name", ["__init__.py", "new.py", "inner/__init__.py"])
def test_a_rebuild_finds_an_edit_or_a_new_module(user, install, index, monkeypatch, name):
    monkeypatch.setattr("bundler.project.inventory._SETTLING_NANOSECONDS", 0)
    make_wheel(index, "lab", files={"lab/__init__.py": "A = 1"})
    [folder] = install("lab").glob("lib/*/site-packages/lab")
    (folder / "inner").mkdir()
    user.write({"main.py": "import lab\ndef run(): pass"})
    assert "bundle-edits-lab" not in pins(user.manifest())
    (folder / name).unlink(missing_ok=True)  # It may be a link into uv's cache.
    (folder / name).write_text("A = 2")
    assert "bundle-edits-lab" in pins(user.manifest())


def test_an_edit_that_cannot_travel_is_refused(user, install, index):
    make_wheel(index, "lib", files={"lib/__init__.py": "VERSION = 1", "lib/fast.so": "old"})
    package = site_packages(install("lib")) / "lib"
    edit(package / "fast.so", "rebuilt")
    with pytest.raises(BundleError, match=r"(?s)lib/fast\.so was changed.*--force-reinstall"):
        user.write(USES_LIB).build(platform="linux-aarch64")
    edit(package / "__init__.py", "TOKEN = 'ghp_" + "a1B2c3D4e5F6" * 3 + "'")
    assert "on line 1" in user.refused("build", "main:run")


@pytest.mark.parametrize(
    ("source", "requires"),
    [
        ("try:\n    from .fast import SCORE\nexcept ImportError:\n    SCORE = 25", []),
        ("import importlib.util as u\nSCORE = 50 if u.find_spec('speed') else 25", []),
        (
            "import importlib.util as u\nSCORE = 25 + 25 * bool(u.find_spec('SPEED'.lower()))",
            ["speed; extra == 'quick'"],
        ),
    ],
)
def test_a_function_gets_what_its_library_uses_if_it_is_installed(
    user, install, index, source, requires
):
    files = {
        "fuzz/__init__.py": source,
        "fuzz/fast.py": "from speed import SCORE",
        "fuzz/plots.py": "import unused",
    }
    make_wheel(index, "fuzz", files=files, requires=requires)
    make_wheel(index, "speed", files={"speed.py": "SCORE = 50"})
    make_wheel(index, "unused")
    install("fuzz", "speed", "unused")
    user.write({"main.py": "def run():\n    import fuzz\n    return fuzz.SCORE"})
    assert (user.result("main:run"), "unused" in pins(user.manifest())) == (50, False)


def test_a_module_that_is_looked_for_by_a_computed_name_is_pinned(user):
    main = "import importlib.util as u\ndef have(n): return bool(u.find_spec(n))\ndef run(): return have('yaml')"
    assert user.write({"main.py": main}).result("main:run") is True


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_a_package_whose_build_needs_another_is_built_after_it(
    user, install, index, tmp_path, installer
):
    builds = tmp_path / "builds"
    setup = f"import base\nopen({str(builds)!r}, 'a').write(base.VERSION + ' ')\nopen('lib.py', 'w').write('VERSION = ' + repr(base.VERSION))\nimport setuptools\nsetuptools.setup(name='lib', version='1.0', py_modules=['lib'], install_requires=['base'])"
    source = tmp_path / "lib-1.0"
    source.mkdir()
    (source / "setup.py").write_text(setup)
    with tarfile.open(index / "lib-1.0.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    make_wheel(index, "base", "1.0")
    venv = install("base", "setuptools", "attrs")
    add(venv, index, "--no-build-isolation", "--no-cache", "lib")
    user.write(USES_LIB)
    env = {
        "UV_CACHE_DIR": str(tmp_path / "uv"),
        **({"UV_PYTHON_PREFERENCE": "bad"} if installer == "pip" else {}),
    }
    builds.unlink()
    done = user.bundle("run", "main:run", env=env)
    assert (done.stdout, f"made with {installer}" in done.stderr) == ("1.0\n", True)
    assert "supplied from here" not in done.stderr
    if installer == "uv":
        once = builds.read_text()
        assert user.result("main:run", "--require", "attrs", env=env) == "1.0"
        assert builds.read_text() == once
        make_wheel(index, "base", "2.0")
        add(venv, index, "base==2.0")
        assert user.result("main:run", env=env) == "2.0"
        assert user.result("main:run", "--wheels", env=env) == "1.0"


@pytest.mark.parametrize("kind", ["url", "git"])
@pytest.mark.parametrize("is_used", [True, False])
def test_what_the_host_cannot_reach_is_sent(
    user, install, index, tmp_path, monkeypatch, kind, is_used
):
    monkeypatch.setenv("no_proxy", "*")
    wheel = make_wheel(tmp_path / "served", "lib", files={"lib.py": "VERSION = 'ours'"})
    repository = make_source_folder(tmp_path / "repository", "lib", {"lib.py": "VERSION = 'ours'"})
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    with serving_index(wheel.parent) as server:
        venv = install(
            f"lib @ {server.url}/{wheel.name}" if kind == "url" else f"git+{repository.as_uri()}"
        )
    origin = next(site_packages(venv).glob("lib-*/direct_url.json"))
    edit(origin, origin.read_text().replace("file://", "ssh://git@127.0.0.1:1"))
    make_wheel(index, "lib", files={"lib.py": "VERSION = 'a stranger'"})
    code = "import lib" if is_used else "lib = __import__('LIB'.lower())"
    user.write({"go.py": f"{code}\nprint(lib.VERSION)", "requirements.txt": "lib"})
    done = user.bundle("run", "go.py", env={"UV_CACHE_DIR": str(tmp_path / "uv")})
    assert (done.stdout, "cannot install lib, so it is supplied from here" in done.stderr) == (
        "ours\n",
        True,
    )


def test_a_wheel_for_this_machine_alone_is_refused_for_another_until_the_user_chooses(
    user, install, index, tmp_path
):
    tag = f"py3-none-linux_{os.uname().machine}"
    install(
        make_wheel(
            tmp_path / "built",
            "lib",
            tag=tag if sys.platform == "linux" else "py3-none-macosx_11_0_universal2",
        )
    )
    make_wheel(index, "lib")
    other = "macos-aarch64" if sys.platform == "linux" else "linux-x86_64"
    assert "--require lib==1.0" in user.write(USES_LIB).refused(
        "build", "main:run", "--platform", other
    )
    assert pins(user.manifest(platform=other, require=("lib==1.0",))) == {"lib": "1.0"}


def test_a_repacked_wheel_keeps_its_programs(user, install, index):
    files = {
        "lib.py": "def main(): print('entry')",
        "lib-1.0+own.data/scripts/tool": "#!python\nprint('script')",
    }
    wheel = make_wheel(
        index, "lib", "1.0+own", files, entry_points="[console_scripts]\nentry = lib:main"
    )
    venv = install("lib")
    wheel.unlink()
    path = {"PATH": f"{venv}/bin:{os.environ['PATH']}"}
    assert user.output_of("entry && tool", env=path) == "entry\nscript\n"


def test_equal_pins_give_one_venv(user, install, index):
    make_wheel(index, "lib", requires=["speed; extra == 'fast'"])
    make_wheel(index, "speed")
    install("lib[fast]")
    user.write({"a.py": "import lib", "b.py": "import speed"})
    assert "made with" in user.bundle("run", "a.py").stderr
    assert "reused" in user.bundle("run", "b.py").stderr
    assert "reused" in user.bundle("run", "b.py", "--require", "lib[fast]").stderr


def test_a_venv_that_lacks_an_optional_pin_does_not_serve_a_job_that_needs_it(user, install, index):
    wheel = make_wheel(index, "lib")
    venv = install("lib")
    user.write({"a.py": "", "b.py": "import lib; print(lib.VERSION)"})
    for name in "ab":
        user.bundle("build", f"{name}.py", "-o", f"../{name}.tar.gz")
    kept = shutil.move(wheel, venv)
    assert "left out: lib" in user.bundle("run", "../a.tar.gz").stderr
    shutil.move(kept, index)
    assert user.bundle("run", "../b.tar.gz").stdout == "1.0\n"


@pytest.mark.parametrize(
    "setting",
    [
        "user = true",
        "target = /nowhere",
        "prefix = /nowhere",
        "require-hashes = true",
        "dry-run = true",
    ],
)
def test_the_hosts_pip_settings_cannot_break_a_venv(user, install, index, tmp_path, setting):
    make_wheel(index, "lib")
    install("lib")
    user.write(
        {
            **USES_LIB,
            "../pip.conf": f"[global]\nrequire-virtualenv = true\n[install]\n{setting.replace('/nowhere', str(tmp_path / 'elsewhere'))}",
        }
    )
    env = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "UV_PYTHON_PREFERENCE": "bad"}
    done = user.bundle("run", "main:run", env=env)
    assert (done.stdout, "made with pip" in done.stderr) == ("1.0\n", True)


def test_a_library_that_looks_for_a_pin_which_nobody_could_supply_stops_the_job(
    user, install, index
):
    source = "try:\n    from speed import SCORE\nexcept ImportError:\n    SCORE = 25"
    make_wheel(index, "fuzz", files={"fuzz.py": source})
    wheel = make_wheel(index, "speed", files={"speed.py": "SCORE = 50"})
    next(site_packages(install("fuzz", "speed")).glob("speed-*/WHEEL")).unlink()
    wheel.unlink()
    user.write({"main.py": "import fuzz\ndef run(): return fuzz.SCORE"})
    assert "--exclude speed" in user.refused("run", "main:run", expect=3)
    assert user.result("main:run", "--exclude", "speed") == 25
