"""Real venvs, and small real wheels to put in them."""

import os
import subprocess
import sys
import zipfile

import uv

from bundler.pin.installed_wheels import hash_in_record
from tests.support import CHECKOUT, WHEELS


def fetch_wheels():
    """The only step that needs the network."""
    lists = [CHECKOUT / "tests/wheels.txt", CHECKOUT / "requirements.lock"]
    wanted = sys.version + "".join(file.read_text() for file in lists)
    stamp = WHEELS / "fetched"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    for old in WHEELS.glob("*.whl"):
        old.unlink()
    download = [sys.executable, "-m", "pip", "wheel", "-q", "--prefer-binary", "-w", WHEELS]
    subprocess.run([*download, "-r", lists[0], "-c", lists[1]], check=True)
    # For the host that compiles with another Python.
    other = ["--python-version=3.12", "--only-binary=:all:", "--no-deps", "-d", WHEELS, "cython"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *other], check=True)
    stamp.write_text(wanted)


def make_venv(folder, *requirements, python=sys.executable, links=(WHEELS,)):
    run_uv("venv", "--no-project", "--python", python, folder)
    if requirements:
        flags = [f"--find-links={link}" for link in links]
        run_uv("pip", "install", "--python", folder, "--no-index", *flags, *requirements)
    return folder


def make_mac_venv(folder, *requirements, links, python=sys.executable):
    """It holds wheels for macOS, and its Python says that it runs on a Mac."""
    make_venv(folder, python=python)
    flags = ["--python-platform=aarch64-apple-darwin", *(f"--find-links={link}" for link in links)]
    install = ["pip", "install", "--python", folder, "--no-index", *flags, *requirements]
    run_uv(*install, MACOSX_DEPLOYMENT_TARGET="14.0")
    uname = "os.uname_result(('Darwin', 'mac', '24.0.0', '', 'arm64'))"
    line = f"import os, sys; sys.platform = 'darwin'; os.uname = lambda name={uname}: name\n"
    (site_packages(folder) / "mac.pth").write_text(line)
    return folder


def run_uv(*arguments, **variables):
    command = [uv.find_uv_bin(), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def make_wheel(
    folder, name, version="1.0", files=None, requires=(), entry_points=None, tag="py3-none-any"
):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {line}\n" for line in requires)
    metadata += "".join(
        f"Provides-Extra: {r.split('==')[-1].strip(chr(39) + ' ')}\n"
        for r in requires
        if "extra ==" in r
    )
    contents = {
        **(files or {f"{name.replace('-', '_')}.py": f"VERSION = {version!r}\n"}),
        f"{stem}.dist-info/METADATA": metadata,
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **({f"{stem}.dist-info/entry_points.txt": entry_points} if entry_points else {}),
    }
    record = f"{stem}.dist-info/RECORD"
    contents[record] = (
        "".join(
            f"{path},{hash_in_record(data)},{len(data)}\n"
            for path, text in contents.items()
            for data in [text.encode() if isinstance(text, str) else text]
        )
        + f"{record},,\n"
    )
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
        for path, text in contents.items():
            wheel.writestr(path, text)
    return folder / f"{stem}-{tag}.whl"


def make_source_folder(folder, name, files):
    """A package that flit builds."""
    system = "[build-system]\nrequires = ['flit_core']\nbuild-backend = 'flit_core.buildapi'\n"
    project = f"[project]\nname = '{name}'\nversion = '1.0'\ndescription = 'x'"
    folder.mkdir()
    for path, text in {"pyproject.toml": system + project, **files}.items():
        (folder / path).write_text(text)
    return folder


def site_packages(venv):
    return next(venv.glob("lib/*/site-packages"))
