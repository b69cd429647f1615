"""Tells which files hold credentials, by their names or by a recognised token."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path

from bundler.project.secrets import LARGEST_SEARCHED_TEXT, find_tokens

# These names are used only for credentials. `*.key` and `*.env` are left out, as they may be data.
_CREDENTIAL_NAMES = """
    .env .env.* .env_* .env-* .envrc .ssh .aws .gnupg .kube .docker .netrc .pypirc .pgpass .s3cfg
    .my.cnf .boto .npmrc .git-credentials .*_history *.p12 *.pfx *.keytab id_rsa id_dsa id_ecdsa
    id_ed25519 credentials credentials.json kubeconfig kubeconfig.y*ml kaggle.json secrets.json
    secrets.toml secrets.y*ml
"""
_CREDENTIAL = re.compile("|".join(map(fnmatch.translate, _CREDENTIAL_NAMES.split())))
_SAMPLE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_CONDA_FILE = re.compile(r".*\.ya?ml|pixi\.(toml|lock)|pyproject\.toml|\.(conda|mamba)rc")
_CHANNEL_TOKEN = re.compile(rb"://[^/\s]+/t/[\w-]+/[a-zA-Z]")
_CHUNK = 1 << 20


def has_credential_name(path: str) -> bool:
    """`path` is relative to the project, since the project itself may lie in any folder."""
    return any(
        _CREDENTIAL.match(name) and not name.endswith(_SAMPLE_SUFFIXES) for name in path.split("/")
    )


def token_in_file(file: Path, content: bytes | None = None) -> tuple[int, str] | None:
    """The line of a recognised token, and its kind. Of a binary file, 4 MiB are searched."""
    if _CONDA_FILE.fullmatch(file.name):
        content = file.read_bytes() if content is None else content
        if match := _CHANNEL_TOKEN.search(content):
            return content.count(b"\n", 0, match.start()) + 1, "a conda channel's token"
    return next(find_tokens(_searched_chunks(file) if content is None else [content]), None)


def _searched_chunks(file: Path) -> Iterator[bytes]:
    with open(file, "rb") as stream:
        yield (start := stream.read(LARGEST_SEARCHED_TEXT))
        if b"\0" not in start:
            yield from iter(lambda: stream.read(_CHUNK), b"")
