import sys

import pytest

from bundler import BundleError
from bundler.scan.modules.installed import Installed
from tests.support.packages import make_venv, make_wheel
from tests.support.user import pins


def test_the_projects_environment_counts_and_not_our_own(user, index, tmp_path, monkeypatch):
    places = {"1": tmp_path / "active", "2": tmp_path / "conda", "3": user.folder / ".venv"}
    for version, folder in places.items():
        make_wheel(index, "lib", version)
        make_venv(folder, f"lib=={version}", links=[index])
    user.write(
        {"main.py": "import lib\ndef run(): pass", "ours.py": "import libcst\ndef run(): pass"}
    )
    monkeypatch.setenv("VIRTUAL_ENV", str(places["1"]))
    monkeypatch.setenv("CONDA_PREFIX", str(places["2"]))
    assert pins(user.manifest()) == {"lib": "1"}
    monkeypatch.delenv("VIRTUAL_ENV")
    assert pins(user.manifest()) == {"lib": "2"}
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "base")
    assert pins(user.manifest()) == {"lib": "3"}
    with pytest.raises(BundleError, match="imports 'libcst'"):
        user.build("ours:run")


def test_a_venv_that_is_gone_is_named(user, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", "/no/such/venv")
    with pytest.raises(BundleError, match="VIRTUAL_ENV is /no/such/venv"):
        user.write({"main.py": "def run(): pass"}).build()


@pytest.mark.parametrize(
    "text", ["3.12", "3.12.4\r\n", "\ufeff# ours\n3.12\n3.9\n", "cpython-3.12.1-linux-x86_64-gnu"]
)
def test_the_python_version_is_the_flags_then_the_venvs_then_the_files(user, monkeypatch, text):
    user.write({"main.py": "def run(): pass", ".python-version": text})
    assert user.manifest().python == f"3.{sys.version_info.minor}"
    monkeypatch.delenv("VIRTUAL_ENV")
    assert user.manifest().python == "3.12"
    assert user.manifest(python="3.10").python == "3.10"


def test_a_free_threaded_python_can_be_named(user, monkeypatch):
    monkeypatch.delenv("VIRTUAL_ENV")
    manifest = user.write({"main.py": "def run(): pass", ".python-version": "3.13t"}).manifest()
    assert (manifest.python_name, manifest.format) == ("3.13t", 7)


def test_metadata_is_read_from_eggs_and_in_any_encoding(tmp_path):
    wheel, egg, old_egg = (tmp_path / n for n in ("a-1.dist-info", "b.egg-info", "c-3.egg-info"))
    wheel.mkdir()
    egg.mkdir()
    (wheel / "METADATA").write_bytes(
        b"Name: A\nVersion: 1\nAuthor: Ren\xe9\nRequires-Dist: b\n >=2"
    )
    (egg / "PKG-INFO").write_text("Name: B\nVersion: 2\n")
    (egg / "requires.txt").write_text("c>=3\n")
    old_egg.write_text("Name: C\nVersion: 3\n")
    assert [(d.name, d.version, d.requirement_lines) for d in Installed([tmp_path])] == [
        ("A", "1", ["b >=2"]),
        ("B", "2", ["c>=3"]),
        ("C", "3", []),
    ]
