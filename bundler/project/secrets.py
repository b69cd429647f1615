"""Finds what looks like a credential. It says where, and never what."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex

LARGEST_SEARCHED_TEXT = 4 << 20  # For a search that is `thorough`.
_OVERLAP = 512
_LONGEST_MATCH = 400  # A match and its context must fit in the overlap.

_PLACEHOLDER = regex(
    rb"(?i:example|placeholder|redacted|dummy|x{6}|your[_-]?(?:api|key|token))|0{10}|A{10}"
)
_CAMEL_CASE = regex(rb"hf_[a-z]*(?:[A-Z][a-z]{2,}){3,}")
_AMINO_ACIDS = regex(rb"[ACDEFGHIKLMNPQRSTVWYXBZU]+")
# The start of a word: also after an escape such as \n or %3D, and after a length in a pickle.
_WORD_START = regex(rb"(?s)(?:^|[^\w+-]|\\[nrt]|%[0-9A-F]{2}|\x8c.|:-)\Z")
_SAMPLE_PASSWORD = regex(
    rb"(?i)(?:my|your|the|some|db|test)?[_-]?"
    rb"(?:p(?:a|%40)ss(?:w[o0]r?d)?|pwd?|secret|token|key)[_-]?\d*!?"
)
_PASSWORD_WORDS = regex(
    rb"(?i)pass|pwd|secret|token|key|change|test|oauth|tiger|xxx|\*\*\*|%\w$|^[\d.]+$"
)
_SAMPLE_HOST = regex(
    rb"(?i)^[^.]*$|^127\.|example|host|domain|server|proxy|foo|\.(?:test|invalid)$"
)
# These names are used only for credentials. `*.key` and `*.env` are left out, as they may be data.
_CREDENTIAL_NAMES = """
    .env .env.* .env_* .env-* .envrc .ssh .aws .gnupg .kube .docker .netrc .pypirc .pgpass .s3cfg
    .my.cnf .boto .npmrc .git-credentials .*_history *.p12 *.pfx *.keytab id_rsa id_dsa id_ecdsa
    id_ed25519 credentials credentials.json kubeconfig kubeconfig.y*ml kaggle.json secrets.json
    secrets.toml secrets.y*ml
"""
_CREDENTIAL = regex("|".join(map(fnmatch.translate, _CREDENTIAL_NAMES.split())))
_SAMPLE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_CONDA_FILE = regex(r".*\.ya?ml|pixi\.(toml|lock)|pyproject\.toml|\.(conda|mamba)rc")
_CHANNEL_TOKEN = regex(rb"://[^/\s]+/t/[\w-]+/[a-zA-Z]")
_CHUNK = 1 << 20


def _is_word(match: re.Match[bytes]) -> bool:
    start = match.start()
    return bool(_WORD_START.search(match.string[max(start - 3, 0) : start]))


def _is_token(match: re.Match[bytes]) -> bool:
    return _is_word(match) and not _CAMEL_CASE.fullmatch(match[0])


def _is_aws_key(match: re.Match[bytes]) -> bool:
    """A peptide or a heading may be 20 capitals too, and start with AKIA or ASIA."""
    key, before = match[0], match.string[max(match.start() - 40, 0) : match.start()]
    if not _is_word(match) or before.endswith(b"/"):
        return False
    if re.search(rb"(?i:access_?key)|AWS_|aws_", before):
        return True
    if key.startswith(b"ASIA"):
        return bool(re.fullmatch(rb"[A-Z]*[2-7][A-Z2-7]*", key))
    return not _AMINO_ACIDS.fullmatch(key)


def _is_real_password(match: re.Match[bytes]) -> bool:
    """Rules out the URLs of documentation, which have simple passwords and made-up hosts."""
    user, password, host = match.groups()
    if password == user or _SAMPLE_PASSWORD.fullmatch(password):
        return False
    bare = re.sub(rb"%[0-9A-Fa-f]{2}", b"", password)
    if len(bare) >= 8 and re.search(rb"\d", bare) and re.search(rb"[a-z]", bare):
        return True
    return len(bare) >= 6 and not (_PASSWORD_WORDS.search(password) or _SAMPLE_HOST.search(host))


@frozen
class _Kind:
    what: str
    pattern: bytes  # It starts with a literal, which makes the search fast enough for gigabytes.
    confirms: Callable[[re.Match[bytes]], bool] = _is_token


_TOKENS = (
    _Kind(
        "a private key",
        rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]){1,40}[A-Za-z0-9+/]{16}"
        rb"(?![A-Za-z0-9+/]{0,64}\.\.)",  # Documentation shortens a key with dots.
        bool,
    ),
    _Kind("an AWS access key", rb"AKIA[0-9A-Z]{16}(?![\w+])", _is_aws_key),
    _Kind("an AWS access key", rb"ASIA[0-9A-Z]{16}(?![\w+])", _is_aws_key),
    _Kind("a GitHub token", rb"gh[pousr]_[A-Za-z0-9]{36}(?![\w-])"),
    _Kind("a GitHub token", rb"github_pat_\w{60}"),
    _Kind("a GitLab token", rb"glpat-[\w-]{20}"),
    _Kind("a Hugging Face token", rb"hf_[A-Za-z0-9]{34}(?![\w-])"),
    _Kind("a Weights & Biases key", rb"wandb_v1_\w{60}"),
    _Kind(
        "an API key",
        rb"sk-(?=[a-z-]{0,40}[A-Z0-9])(?:(?:proj|ant|svcacct|or-v1)-[\w-]{32}|[A-Za-z0-9]{40})",
    ),
    _Kind("a Google API key", rb"AIza[\w-]{35}(?![\w+/=-])"),
    _Kind("a Slack token", rb"xox[abprs]-[0-9]{8}[\w-]{8}"),
    _Kind("a PyPI token", rb"pypi-AgE[\w-]{40}"),
    _Kind(
        "a password in a URL",
        rb"://([\w.%-]{0,100}):([\w.%!~*+=-]{4,100})@(\w[\w.-]{0,100})",
        _is_real_password,
    ),
)
# Letters and digits assigned to a name like `password`, in code, a config file or a pickle.
_ASSIGNED = _Kind(
    "a password or key",
    rb"(?i)(?:password|passwd|secret|api_?key|access_?key|(?:auth|access|api)_?token)"
    rb"(?:[\"']?\s*[:=]\s*[\"']|: |=(?=\S*\s)|\x94\x8c[\x08-\x7f])"
    rb"(?=[\w+/=!@#%^&*-]*[0-9])(?=[\w+/=!@#%^&*-]*[a-z])[\w+/=!@#%^&*-]{8,200}(?=[\"'\r\n\x94])",
    bool,
)
_SECRET_WORDS = (
    *(b"passw", b"secret", b"api_key", b"apikey", b"access_", b"accesskey"),
    *(b"auth_token", b"api_token", b"authtoken", b"apitoken", b"accesstoken"),
)

# For a file that nobody asked for, where a false alarm costs little: any long value of letters and
# digits that is given to such a name, or that is all the file holds.
_KEY_VALUE = rb"s?[\"']?[ \t]*[:=][ \t]*[\"']?(?=(?:[a-z_-]*\d){4})(?=\d*[a-z])[\w-]{24,}"
_PASSWORD_VALUE = rb"[ \t]+=[ \t]+(?=[a-z_-]*\d)[\w!@#%^&*+/=-]{8,}[ \t]*(?m:$)"
_LOOSELY_ASSIGNED = {  # The patterns are keyed by their first word, which is quick to find.
    b"key": _KEY_VALUE,
    b"token": _KEY_VALUE,
    b"passw": rb"(?:or)?d" + _PASSWORD_VALUE,
    b"secret": _PASSWORD_VALUE,
}
_LONE_TOKEN = regex(rb"\s*(?=[a-zA-Z_-]*\d)(?=\d*[a-zA-Z])[\w+/=.-]{32,400}\s*")


def may_hold_secret(content: bytes, known: Iterable[str]) -> bool:
    """A looser test than `find_secrets`. `known` are the values of this machine's secrets."""
    if b"\0" in content[:1024]:
        return False
    lower = content.lower()
    return (
        any(value.encode(errors="replace") in content for value in known)
        or bool(_LONE_TOKEN.fullmatch(content[:512]))
        or any(w in lower and re.search(w + rest, lower) for w, rest in _LOOSELY_ASSIGNED.items())
        or any(find_secrets([content], thorough=True))
    )


# The last word of a secret's name, and the words before it that give it another meaning.
_PASSWORD_NAME = regex(r"(?:PASSWORD|PASSWD|PASSPHRASE|SECRET|CREDENTIAL)S?$|^CREDS$")
_KEY_NAME = regex(
    r"(?:API|ACCESS|PRIVATE|SECRET|AUTH|LICEN[CS]E|SIGNING|ENCRYPTION|MASTER|ACCOUNT|APP|CLIENT"
    r"|WANDB|OPENAI|ANTHROPIC|HF|AWS|AZURE|KAGGLE|COMET|NEPTUNE)KEY(?:BASE)?$"
)
_OTHER_MEANINGS = {
    "PASS": "FIRST SECOND LAST ONE TWO SINGLE MULTI FORWARD BACKWARD LOW HIGH BAND RENDER COMPILER",
    "TOKEN": "BOS EOS EOT EOD PAD UNK SEP CLS MASK START END STOP SPECIAL IMAGE PLACEHOLDER PER",
    "KEY": "SORT CACHE PRIMARY FOREIGN PARTITION GROUP OBJECT PUBLIC GPG RUN IDEMPOTENCY",
}
_SETTING = regex(r"(?i)|true|false|yes|no|on|off|none|null|-?\d{1,3}|\d*\.\d+|<.*>|\[.*\]")
_RANDOM = regex(r"(?=[A-Za-z0-9+]*\d[A-Za-z0-9+]*[A-Za-z])[A-Za-z0-9+]{10}|[A-Za-z0-9]{20}")


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable or an option seems to hold a credential, by its name or its value."""
    return token_in(value) is not None or _is_secret_name(name, value)


def _is_secret_name(name: str, value: str) -> bool:
    words = re.findall(r"[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper())
    while words and words[-1] in ("PROD", "DEV", "TEST", "OLD", "NEW", "VALUE", "B", "V"):
        words.pop()
    is_path = value.startswith(("/", "~/", "./")) and os.path.exists(os.path.expanduser(value))
    if not words or is_path or _SETTING.fullmatch(value):
        return False
    last, before = words[-1], "".join(words[-2:-1])
    if before in _OTHER_MEANINGS.get(last, "").split():
        return False
    if _PASSWORD_NAME.search(last) or _KEY_NAME.search("".join(words)):
        return True
    if last in ("PASS", "SSHPASS", "PGPASS", "DBPASS") or (last in ("PWD", "PW") and before):
        return True
    if last.endswith("TOKEN"):
        return not (value.isdigit() and len(value) < 8)
    # These words also name columns, methods and patterns, so the value decides.
    return last in ("KEY", "AUTH", "PAT", "JWT", "COOKIE") and bool(_RANDOM.search(value))


def secret_values(variables: Mapping[str, str]) -> dict[str, str]:
    """The values of the variables that seem to be secrets, each with its name.

    Short ones are left out, since other text would hold them by chance.
    """
    return {v: name for name, v in variables.items() if len(v) >= 8 and looks_secret(name, v)}


def secret_named_in(text: str, secrets: Mapping[str, str]) -> str | None:
    """The name of the first of `secrets`, as `secret_values` gives them, that the text holds."""
    return next((name for value, name in secrets.items() if value in text), None)


@functools.lru_cache(1024)  # A ship asks about each variable several times.
def token_in(text: str) -> str | None:
    """What kind of recognised token the text holds, if any."""
    return next((what for _, what in find_tokens([text.encode(errors="replace")])), None)


def find_tokens(chunks: Iterable[bytes]) -> Iterator[tuple[int, str]]:
    """Yields each line with a recognised token, and its kind. A build is refused for these."""
    return find_secrets(chunks, thorough=False)


def find_secrets(chunks: Iterable[bytes], thorough: bool) -> Iterator[tuple[int, str]]:
    """Lines, and what each seems to hold. `thorough` is slower, and guesses from names as well."""
    seen: set[int] = set()
    for window, starts, first_line in _windows(chunks):
        # The pattern for names is many times slower than this look for any of them.
        has_names = thorough and any(map(window.lower().__contains__, _SECRET_WORDS))
        for kind in (*_TOKENS, _ASSIGNED) if has_names else _TOKENS:
            for match in re.finditer(kind.pattern, window):
                if match.start() not in starts or _PLACEHOLDER.search(match[0].split(b"@")[0]):
                    continue
                if kind.confirms(match):
                    line = first_line + window.count(b"\n", 0, match.start())
                    if line not in seen:
                        seen.add(line)
                        yield line, kind.what


def _windows(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, range, int]]:
    """Overlapping pieces, each with the places where a match may start, and its first line.

    A match near an edge is left to the neighbour, which sees what stands on both sides of it.
    """
    window, start, first_line = b"", 0, 1
    for chunk in chunks:
        if len(window) > _OVERLAP:
            yield window, range(start, len(window) - _LONGEST_MATCH), first_line
            first_line += window.count(b"\n", 0, len(window) - _OVERLAP)
            window, start = window[-_OVERLAP:], _OVERLAP - _LONGEST_MATCH
        window += chunk
    yield window, range(start, len(window)), first_line


def has_credential_name(path: str) -> bool:
    """`path` is relative to the project, since the project itself may lie in any folder."""
    names = list(filter(_CREDENTIAL.match, path.split("/")))
    return bool(names) and any(not name.endswith(_SAMPLE_SUFFIXES) for name in names)


def with_credential_names(folder: str, names: Iterable[str]) -> list[str]:
    """The names in `folder` for whose paths `has_credential_name` is true."""
    likely = names if has_credential_name(folder) else filter(_CREDENTIAL.match, names)
    return [name for name in likely if has_credential_name(f"{folder}/{name}")]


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
