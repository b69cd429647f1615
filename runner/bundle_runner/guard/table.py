"""What a job lacks, stored so that only one who knows a name can find its entry.

The first line has the format and a salt. Each other line has the digest of a kind and a name, and
a note that is encrypted with them.
"""

from __future__ import annotations

import os
from _blake2 import blake2b  # `hashlib` would load OpenSSL in every process.

FORMAT = 1

# The kinds of entries. A place is a path inside the job's working folder.
PLACE = "place"  # A place's note is FILE, FOLDER or UNLISTED_FOLDER.
FILE, FOLDER, UNLISTED_FOLDER = "f", "d", "u"
# A listing's note counts the folder's lacking entries, and may name them if all are folders.
LISTING = "listing"
PATTERN = "pattern"  # A pattern FOLDER/HEAD*.SUFFIX that a left-out name would match.
DEEP_PATTERN = "deep"  # The same, for something in a subfolder at any depth.
WHOLE_PATTERN = "whole"  # A glob in the code, for which the job has every match.
IN_HOME = "home"  # A name in the laptop's home folder.
VARIABLE = "variable"  # The note of a variable or a module is the flag that sends it.
MODULE = "module"
OPTIONAL = "optional"  # A module of an optional pin. Its note is that pin's name.
# A left-out file, by its `folded` place. One with no name says that the laptop ignores case.
FOLDED = "folded"

ANYTHING = "?"  # This replaces the pattern if a folder was too large to list.
HEAD_LENGTH = 3
_DIGEST_BYTES = 8


def encode(entries: dict[tuple[str, str], str]) -> bytes:
    salt = os.urandom(16)
    lines = (
        f"{_digest(salt, *key)} {_cipher(salt, *key, _bytes(note)).hex()}"
        for key, note in entries.items()
    )
    return "\n".join([f"{FORMAT} {salt.hex()}", *sorted(lines), ""]).encode()


class Table:
    def __init__(self, data: bytes) -> None:
        """Empty `data` gives a table with no entries."""
        header, *rows = data.decode().splitlines() or [""]
        self._salt = bytes.fromhex(header.partition(" ")[2])
        self._notes = {row[: 2 * _DIGEST_BYTES]: row[2 * _DIGEST_BYTES + 1 :] for row in rows}

    def get(self, kind: str, name: str) -> str | None:
        note = self._notes.get(_digest(self._salt, kind, name))
        if note is None:
            return None
        return _cipher(self._salt, kind, name, bytes.fromhex(note)).decode(errors="surrogateescape")


def pattern_key(folder: str, head: str, suffix: str) -> str:
    return f"{folder}/{head[:HEAD_LENGTH]}*{suffix}"


def folded(name: str) -> str:
    """The same for all the spellings that a Mac takes for one name."""
    if name.isascii():
        return name.lower()
    import unicodedata

    return unicodedata.normalize("NFD", name).casefold()


def suffix_of(name: str) -> str:
    return name[name.rindex(".") :] if "." in name else ""


def _digest(salt: bytes, kind: str, name: str) -> str:
    return blake2b(_bytes(f"{kind}\0{name}"), digest_size=_DIGEST_BYTES, key=salt).hexdigest()


def _cipher(salt: bytes, kind: str, name: str, data: bytes) -> bytes:
    """XORs the data with a key stream, and so both encrypts and decrypts."""
    blocks = (_bytes(f"{kind}\0{name}\0{start}") for start in range(0, len(data), 64))
    stream = b"".join(blake2b(block, key=salt).digest() for block in blocks)
    return bytes(a ^ b for a, b in zip(data, stream))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
