"""Finds what looks like a credential. It says where, and never what."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

LARGEST_SEARCHED_TEXT = 4 << 20  # For a search that is `thorough`.
_OVERLAP = 512
_SECRET_NAME = re.compile(r"PASSWORD|PASSWD|SECRET|TOKEN$|(API|ACCESS|PRIVATE)_?KEY$")

# Each starts with a literal, which makes the search fast enough for gigabytes.
_TOKENS = {
    "a private key": rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\n)+[A-Za-z0-9+/]{16}",
    "an AWS access key": rb"A(?:KIA|SIA)[0-9A-Z]{16}(?![0-9A-Z])",
    "a GitHub token": rb"g(?:h[pousr]_[A-Za-z0-9]{36}|ithub_pat_\w{60})",
    "a GitLab token": rb"glpat-[\w-]{20}",
    "a Hugging Face token": rb"hf_[A-Za-z0-9]{34}",
    "an API key": rb"sk-(?<!\wsk-)(?:(?:proj|ant)-[\w-]{32}|[A-Za-z0-9]{40})",
    "a Google API key": rb"AIza[\w-]{35}",
    "a Slack token": rb"xox[abprs]-[0-9]{8}[\w-]{8}",
    "a PyPI token": rb"pypi-AgE[\w-]{40}",
    "a password in a URL": rb"://[\w.%-]+:(?!pass(?:word)?@)[\w.%!~*+=-]{4,100}@\w",
}
# Letters and digits assigned to a name like `password`, in code, a config file or a pickle.
_ASSIGNED = (
    rb"(?i)(?:password|passwd|secret|api_?key|access_?key|(?:auth|access|api)_?token)"
    rb"(?:[\"']?\s*[:=]\s*[\"']|: |=(?=\S*\s)|\x94\x8c[\x08-\x7f])"
    rb"(?=[\w+/=!@#%^&*-]*[0-9])(?=[\w+/=!@#%^&*-]*[a-z])[\w+/=!@#%^&*-]{8,200}(?=[\"'\r\n\x94])"
)
_SECRET_WORDS = (
    *(b"passw", b"secret", b"api_key", b"apikey", b"access_", b"accesskey"),
    *(b"auth_token", b"api_token", b"authtoken", b"apitoken", b"accesstoken"),
)

# For a file that nobody asked for, where a false alarm costs little: any long value of letters and
# digits that is given to such a name, or that is all the file holds.
_KEY_VALUE = rb"s?[\"']?[ \t]*[:=][ \t]*[\"']?(?=(?:[a-z_-]*\d){4})(?=\d*[a-z])[\w-]{24,}"
_PASSWORD_VALUE = rb"[ \t]+=[ \t]+(?=[a-z_-]*\d)[\w!@#%^&*+/=-]{8,}[ \t]*(?m:$)"
_LOOSELY_ASSIGNED = {  # By their first word, which is many times quicker to look for.
    b"key": _KEY_VALUE,
    b"token": _KEY_VALUE,
    b"passw": rb"(?:or)?d" + _PASSWORD_VALUE,
    b"secret": _PASSWORD_VALUE,
}
_LONE_TOKEN = re.compile(rb"\s*(?=[a-zA-Z_-]*\d)(?=\d*[a-zA-Z])[\w+/=.-]{32,400}\s*")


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


def secret_values(variables: Mapping[str, str]) -> dict[str, str]:
    """The values of the variables that seem to be secrets, each with its name."""
    return {
        value: name
        for name, value in variables.items()
        if len(value) >= 8 and (_SECRET_NAME.search(name) or re.search(r"://[^/@]+:[^/@]+@", value))
    }


def find_secrets(chunks: Iterable[bytes], thorough: bool) -> Iterator[tuple[int, str]]:
    """Lines, and what each seems to hold. `thorough` is slower, and goes by names as well."""
    seen: set[int] = set()
    tail, first_line = b"", 1
    for chunk in chunks:
        window = tail + chunk
        # The pattern for names is many times slower than this look for any of them.
        has_names = thorough and any(map(window.lower().__contains__, _SECRET_WORDS))
        patterns = _TOKENS | ({"a password or key": _ASSIGNED} if has_names else {})
        for what, pattern in patterns.items():
            for match in re.finditer(pattern, window):
                line = first_line + window.count(b"\n", 0, match.start())
                if line not in seen:
                    seen.add(line)
                    yield line, what
        tail = window[-_OVERLAP:]
        first_line += window.count(b"\n", 0, len(window) - len(tail))
