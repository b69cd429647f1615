"""Indexes of wheels with the real names and metadata of PyPI's GPU frameworks, and no code."""

import fcntl
import re
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.utils import canonicalize_name
from pip._internal.network.lazy_wheel import LazyZipOverHTTP
from pip._internal.network.session import PipSession

from bundle_runner.formats import records
from bundle_runner.venvs.indexes import Indexes
from bundler.config.files import read_toml
from tests.support import CHECKOUT
from tests.support.packages import run_uv

MAC, LINUX = "aarch64-apple-darwin", "x86_64-manylinux_2_28"
ON_BOTH = [
    "torch==2.9.1 torchvision==0.24.1",
    "torch==2.13.0 torchvision==0.28.0",
    "jax==0.10.2",
    "tensorflow==2.21.0",
    "onnxruntime==1.26.0",
    "onnxruntime==1.29.0",
]
TOOLKIT = "cuda-toolkit[cublas,cudart,cufft,curand,cusolver,cusparse,nvrtc]"
ON_LINUX = [
    "torch==2.7.1",
    "jax[cuda12]==0.10.2",
    "jax[cuda13]==0.10.2",
    "jax[rocm7-local]==0.10.2",
    "torch==2.9.1 jax[cuda12]==0.10.2",
    "tensorflow[and-cuda]==2.21.0",
    "onnxruntime-gpu[cuda,cudnn]==1.26.0",
    "onnxruntime-gpu[cuda,cudnn]==1.29.0",
    f"cupy-cuda12x==14.2.0 {TOOLKIT}==12.*",
    f"cupy-cuda13x==14.2.0 {TOOLKIT}==13.*",
]
_MODULES = "torchvision|torch|jaxlib|jax|tensorflow|onnxruntime|cupy"


def real_metadata():
    """Like fetching wheels, this needs the network once. Only the ends of wheels are read."""
    key = records.identify([ON_BOTH, ON_LINUX, sys.version_info[:2]])[:12]
    folder = CHECKOUT / ".cache/metadata" / key
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "fetched").exists():
            wanted = [(MAC, s) for s in ON_BOTH] + [(LINUX, s) for s in ON_BOTH + ON_LINUX]
            session = PipSession(retries=8)  # It keeps its connections, where there are hundreds.
            session.verify = Indexes.of_this_machine().certificate or True
            with ThreadPoolExecutor(6) as pool:
                urls = {url for found in pool.map(_wheels_of, wanted) for url in found}
                list(pool.map(lambda url: _copy_metadata(url, folder, session), urls))
            _add_pytorchs_own(folder)
            (folder / "fetched").touch()
    return folder


def metadata_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        name = next(n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
        return archive.read(name).decode().replace("\r", "").partition("\n\n")[0].rstrip() + "\n"


def _wheels_of(wanted):
    platform, requirements = wanted
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.txt").write_text(requirements.replace(" ", "\n"))
        where = [f"--python-platform={platform}", f"--python={sys.executable}"]
        files = [f"{folder}/in.txt", "-o", f"{folder}/pylock.toml"]
        run_uv(
            "pip", "compile", "--only-binary=:all:", *where, *files, MACOSX_DEPLOYMENT_TARGET="14.0"
        )
        return [p["wheels"][0]["url"] for p in read_toml(Path(folder, "pylock.toml"))["packages"]]


def _copy_metadata(url, folder, session):
    with LazyZipOverHTTP(url, session, 1 << 18) as remote:
        _write(folder / "pypi", url.rpartition("/")[2], metadata_of(remote))


def _add_pytorchs_own(folder):
    """PyTorch's own index is not read. These take the CUDA libraries of a real cu126 build."""
    of_cuda = r"(?m)^Requires-Dist: (?:nvidia|cuda|triton).*\n"
    cu126 = "".join(re.findall(of_cuda, metadata_of(next(folder.glob("pypi/torch/torch-2.7.1-*")))))
    for wheel in folder.glob("pypi/torch*/*x86_64.whl"):
        name, version, *_, python, abi, platform = wheel.name.split("-")
        for label in ("cpu", "cu126", "rocm7.1"):
            text = re.sub(of_cuda, "", metadata_of(wheel))
            text = text.replace(f"\nVersion: {version}", f"\nVersion: {version}+{label}")
            text += cu126 if (name, label) == ("torch", "cu126") else ""
            _write(folder / label, f"{name}-{version}+{label}-{python}-{abi}-{platform}", text)


def _write(index, file_name, metadata):
    name, version, *_, python, abi, platform = file_name.removesuffix(".whl").split("-")
    wheel = index / canonicalize_name(name) / file_name
    wheel.parent.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    files = {f"{info}/METADATA": metadata}
    files[f"{info}/WHEEL"] = (
        f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {python}-{abi}-{platform}\n"
    )
    if module := re.fullmatch(rf"({_MODULES})(_gpu|_cuda\d+x)?", name):
        files[f"{module[1]}/__init__.py"] = ""
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
