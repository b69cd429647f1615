"""The client on a model of a Mac, shipping to the Linux cluster."""

import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from bundle_runner.formats import records
from tests.support import CHECKOUT
from tests.support.packages import make_mac_venv

pytestmark = pytest.mark.own_login

MODEL = Path(__file__).with_name("mac_model.py")
NFC = "caf\u00e9"
NFD = unicodedata.normalize("NFD", NFC)


@pytest.fixture(scope="module")
def mac_venv(lab, tmp_path_factory):
    """With the real wheel for macOS of the numpy that the cluster has."""
    version = max(lab.wheels.glob("numpy-*cp312*")).name.split("-")[1]
    wheels = CHECKOUT / ".cache/mac-wheels" / records.identify(version)[:12]
    if not any(
        wheels.glob("*.whl")
    ):  # Like fetching the other wheels, this needs the network once.
        target = ["--python-version=3.12", "--platform=macosx_14_0_arm64", "--only-binary=:all:"]
        download = [sys.executable, "-m", "pip", "download", "-q", *target, "-d", wheels]
        subprocess.run([*download, f"numpy=={version}"], check=True)
    return make_mac_venv(tmp_path_factory.mktemp("mac"), "numpy", links=[wheels], python=lab.python)


@pytest.fixture
def mac(mac_venv, laptop, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(mac_venv))
    monkeypatch.setenv("BUNDLE_KEEP_LOGIN", "0")
    laptop.folder = laptop.folder.with_name("study")
    laptop.write({"pyproject.toml": ""})
    model = ["unshare", "--mount", "/usr/bin/python3", str(MODEL), str(laptop.folder)]
    laptop.prefix, laptop.may_fork = [*laptop.prefix, *model], False
    return laptop


def test_a_macs_packages_and_spellings_work_on_linux(mac):
    main = f"import numpy, sys\nprint(sys.platform, numpy.loadtxt('Data/Train.csv'), open('{NFC}.txt').read())"
    mac.write({"go.py": main, "data/train.csv": "7", f"{NFD}.txt": "open"}).commit()
    assert mac.execute([*mac.prefix, "cat", "DATA/TRAIN.CSV"]).stdout == "7"
    assert mac.bundle("ship", "go.py").stdout == "linux 7.0 open\n"
    mac.bundle("build", "go.py", "-o", "mac.tar.gz")
    built = mac.json("inspect", "mac.tar.gz")
    assert built["platform"] == "macos-aarch64"
    assert "data/train.csv" not in str(built["sources"])
    assert "--platform linux-x86_64" in mac.refused("ship", "mac.tar.gz")


def test_a_file_that_is_needed_by_two_spellings_is_refused(mac):
    main = "import glob\nprint(open('data/Train.csv').read(), glob.glob('data/*.csv'))"
    mac.write({"go.py": main, "data/train.csv": "7"})
    assert "mv data/train.csv data/Train.csv" in mac.refused("ship", "go.py")
    mac.execute([*mac.prefix, "mv", "data/train.csv", "moved"])
    mac.execute([*mac.prefix, "mv", "moved", "data/Train.csv"])
    assert mac.bundle("ship", "go.py").stdout == "7 ['data/Train.csv']\n"


def test_a_name_in_a_data_set_that_only_a_mac_finds_is_refused_or_stops_the_job(mac):
    files = {
        f"images/{NFD}.txt": "1",
        "names.txt": NFC,
        "a.py": f"print(open('images/{NFC}.txt').read())",
    }
    files["b.py"] = "import os\nprint(os.path.exists(f\"images/{open('names.txt').read()}.txt\"))"
    mac.write(files)
    assert "Unicode form" in mac.refused("ship", "a.py", "--data", "images")
    said = mac.refused("ship", "b.py", "--data", "images", expect=3)
    assert r"b.py:2 looks for 'images/caf\xe9.txt', which only on a Mac is" in said


def test_outputs_that_would_be_one_file_here_are_not_mixed_up(mac):
    main = "for name in ('T=1.txt', 't=1.txt', 'all.txt'):\n    open(name, 'w').write(name)"
    mac.write({"go.py": main}).bundle("ship", "go.py")
    pulled = mac.json("pull", "--force", expect=2)
    assert (pulled["fetched"], pulled["clashing"]) == (["all.txt"], ["T=1.txt", "t=1.txt"])
    mac.bundle("pull", "--only", "t=1.txt", "--to", "lower")
    assert (mac.folder / "lower/t=1.txt").read_text() == "t=1.txt"
