"""Real conda-forge packages, in a small copy of that channel, and environments made of them."""

import asyncio
import fcntl
import functools
import json
import os
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import rattler
from rattler.networking import Client
from rattler.package import BuildString
from rattler.package_streaming import download_to_path

from bundle_runner.formats import records
from bundle_runner.venvs.conda import micromamba_for
from tests.support import CHECKOUT

# PyPI has no wheel of pycosat, and nothing of ESMF. Only linux-64's files are fetched.
SMALL = {
    "linux-64": ("python 3.13.*", "pycosat", "jq", "attrs", "pip"),
    "linux-aarch64": ("python 3.13.*", "pycosat"),
}
ESMF = {"linux-64": ("python 3.12.*", "esmpy", "esmf * nompi*", "pip")}


def mirror_of(wanted):
    """The folder above the channel. Like fetching wheels, this needs the network once."""
    micromamba = micromamba_for([], "linux-x86_64")
    folder = CHECKOUT / ".cache/conda" / records.identify([wanted, micromamba])[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "bin/micromamba").exists():
            asyncio.run(_fetch(wanted, micromamba, folder / "conda-forge"))
            with tarfile.open(folder / "conda-forge/linux-64" / micromamba.file_name) as archive:
                archive.extract("bin/micromamba", folder, filter="data")
    return folder


async def _fetch(wanted, micromamba, channel):
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), BuildString("0")
        )
        for name, version in {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}.items()
    ]
    listings, urls = {}, {micromamba.url}
    for subdir, specs in wanted.items():
        platforms = [subdir, "noarch"]
        for each in await rattler.solve(
            ["conda-forge"], specs, platforms=platforms, virtual_packages=system
        ):
            kind = "packages.conda" if each.file_name.endswith(".conda") else "packages"
            record = json.loads(each.to_json())
            listing = listings.setdefault(each.subdir, {}).setdefault(kind, {})
            listing[each.file_name] = {k: record[k] for k in record.keys() - {"url", "channel"}}
            urls |= {each.url} if subdir == "linux-64" else set()
    for subdir, listing in listings.items():
        (channel / subdir).mkdir(parents=True, exist_ok=True)
        document = {"info": {"subdir": subdir}, "packages": {}, **listing}
        (channel / subdir / "repodata.json").write_text(json.dumps(document))
    client = Client.default_client()
    await asyncio.gather(
        *(download_to_path(client, url, channel.joinpath(*url.split("/")[-2:])) for url in urls)
    )


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    handler = functools.partial(_Handler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def make_conda_environment(prefix, mirror, address, *specs):
    root = prefix.with_name(f"{prefix.name}-root")
    command = [mirror / "bin/micromamba", "create", "--no-rc", "-y", "-r", root, "-p", prefix]
    done = subprocess.run(
        [*command, "--override-channels", "-c", f"{address}/conda-forge", *specs],
        env={"PATH": os.defpath, "HOME": str(root)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return prefix


def activate(prefix, monkeypatch):
    monkeypatch.delenv("VIRTUAL_ENV")
    monkeypatch.setenv("CONDA_PREFIX", str(prefix))
    monkeypatch.setenv("PATH", f"{prefix}/bin", prepend=os.pathsep)
