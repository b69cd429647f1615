"""On the login node: fetches the Hub's files that the host lacks, with the job's own library."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_runner.downloads.folders import blob_of
from bundle_runner.errors import BundleError
from bundle_runner.formats import rundir
from bundle_runner.formats.manifest import Member, Model
from bundle_runner.run import Run
from bundle_runner.system.lease import lease
from bundle_runner.venvs.report import VenvReport


def fetch_models(run: Run) -> int:
    """The laptop sends any file that this does not fetch."""
    from bundle_runner.supervision.node import activated_environment
    from bundle_runner.venvs.environments import ensure_environment
    from bundle_runner.venvs.node_copies import usable

    with suppress(BundleError), usable(run, ensure_environment(run, _ignore).venv) as venv:
        command = [str(venv / "bin/python"), str(run.runner), "download", str(run.folder)]
        environment = {**activated_environment(run, venv), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return subprocess.run(command, env=environment).returncode
    return 1


def download(run: Run) -> int:
    """Runs inside the venv, which has `huggingface_hub`."""
    from huggingface_hub import constants

    from bundle_runner.downloads.network import reaches

    models = [model for model in run.manifest.models if model.library == "hub"]
    is_online = not constants.HF_HUB_OFFLINE and reaches(constants.ENDPOINT)
    done = 0
    for model, file in ((each, file) for each in models for file in each.files):
        folder = Path(run.spec.root, rundir.DOWNLOADS, f"fetching-{file.sha256[:32]}")
        if _is_stored(run, file):
            continue
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # If the Hub refuses this host or the disk is full, the laptop tries, and says why.
        with suppress(Exception), lease(folder / "LEASE", _ignore), _reporting(folder, done):
            shutil.rmtree(folder / "cache", ignore_errors=True)  # An earlier try was cut.
            if not _is_stored(run, file) and (
                found := _find(model, file, folder / "cache", is_online)
            ):
                _store(found, file, folder / "cache", blob_of(run, file))
                done += file.size
            shutil.rmtree(folder / "cache", ignore_errors=True)
        with suppress(OSError):  # Another ship is using it.
            folder.rmdir()
    return 0


def _is_stored(run: Run, file: Member) -> bool:
    blob = blob_of(run, file)
    return blob.is_file() and blob.stat().st_size == file.size


def _find(model: Model, file: Member, folder: Path, is_online: bool) -> Path | None:
    """The host's own cache may have it, as a site's shared one does."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name, commit, kind = model.name, model.commit, model.kind
    found = try_to_load_from_cache(name, file.path, revision=commit, repo_type=kind)
    if not isinstance(found, str) and is_online:
        found = hf_hub_download(name, file.path, revision=commit, repo_type=kind, cache_dir=folder)
    return Path(found).resolve() if isinstance(found, str) else None


def _store(found: Path, file: Member, folder: Path, blob: Path) -> None:
    own = found
    if folder.resolve() not in found.parents:  # Its owner could change the host's copy.
        folder.mkdir(exist_ok=True)
        own = Path(shutil.copyfile(found, folder / "copy"))
    digest = hashlib.sha256()
    with open(own, "rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    if digest.hexdigest() == file.sha256:
        own.chmod(0o400)
        os.utime(own)
        os.replace(own, blob)
    else:
        own.unlink()


@contextmanager
def _reporting(folder: Path, done: int) -> Iterator[None]:
    """Tells the laptop how many bytes have come, and ends this process if that has gone."""
    has_ended = threading.Event()

    def report() -> None:
        while not has_ended.wait(0.5):
            with suppress(FileNotFoundError):
                size = sum(each.lstat().st_size for each in folder.rglob("*") if each.is_file())
                try:
                    os.write(
                        sys.stdout.fileno(),
                        f"\n{VenvReport(fetched=done + size).line()}\n".encode(),
                    )
                except BrokenPipeError:
                    os._exit(1)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _ignore(*text: str) -> None:
    return None
