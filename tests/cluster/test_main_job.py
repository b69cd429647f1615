"""A new user, with the product installed outside the checkout, does the README's main job."""

import json
import re
import shutil
import subprocess
import sys

from tests.support import CHECKOUT, WHEELS
from tests.support.packages import make_venv, run_uv, site_packages
from tests.support.user import User


def install_product(tmp_path, origin):
    """Our dependencies come from the developer's venv, so that no index is needed."""
    source = tmp_path / "source"
    for name in ("bundler", "runner"):
        shutil.copytree(
            CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    links = ["--no-index", f"--find-links={WHEELS}"]
    if origin == "wheel":
        run_uv("build", "--python", sys.executable, *links, "--out-dir", tmp_path / "dist", source)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
            subprocess.run([*git, *step], check=True, capture_output=True)
        requirement = f"git+file://{source}"
    tool = make_venv(tmp_path / "tool")
    run_uv("pip", "install", "--python", tool, "--no-deps", *links, requirement)
    (site_packages(tool) / "dependencies.pth").write_text(str(site_packages(CHECKOUT / ".venv")))
    shutil.rmtree(source)
    return tool / "bin/bundle"


def test_an_install_from_git_ships(laptop, tmp_path):
    laptop.command = [str(install_product(tmp_path, "git"))]
    laptop.write({"main.py": "def run(): return 'there'"})
    assert laptop.bundle("ship", "main:run").stdout == "there\n"


def test_build_inspect_and_ship_to_two_nodes(lab, laptop, tmp_path):
    user = User(tmp_path / "search", laptop.prefix).copy("examples/model-search")
    user.command = [str(install_product(tmp_path, "wheel"))]

    file = user.bundle("build", "train:fit", "--arg", "trials=8").stdout.strip()
    assert "spirals.csv" in user.bundle("inspect", file).stdout
    done = user.bundle("ship", "--cluster", "curnagl", "--nodes", 2, "--gpus", 1, "--json")

    assert json.loads(done.stdout)["result"] == {
        "accuracy": 0.962,
        "model": "svm",
        "C": 1,
        "gamma": 3,
    }
    assert len(re.findall(r"on node[12] gpu=0", done.stderr)) == 8
    assert "partition=gpu" in done.stderr
    assert user.json("pull")["fetched"] == ["model.pkl"]
    lab.becomes_clean()


def test_a_code_edit_sends_one_file_and_reuses_the_venv(laptop):
    laptop.write({"main.py": "import numpy\ndef run(): return 'first'"}).bundle("ship", "main:run")
    done = laptop.write({"main.py": "import numpy\ndef run(): return 'second'"}).bundle("ship")
    assert done.stdout == "second\n"
    assert re.search(r"upload +1 file, \d+ B", done.stderr)
    assert re.search(r"venv +reused \(Python 3\.12\.1", done.stderr)
