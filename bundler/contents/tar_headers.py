"""The tar header that a bundle's member has: no clock, owner or host."""

from __future__ import annotations

import struct
import tarfile

from bundle_runner.formats.manifest import Member

# 1980, the earliest that a zip file can hold: some tools refuse to pack files that are older.
_TIME = 315532800
_LARGEST_PLAIN = 8**11 - 1  # A larger size, like a long name, needs an extended header.
_FIRST_FIELDS = struct.Struct("100s8s8s8s12s12s")  # The name, mode, user, group, size and time.
_ID_ZERO = b"0000000"
_LAST_FIELDS = tarfile.TarInfo().tobuf(tarfile.PAX_FORMAT)[_FIRST_FIELDS.size + 8 :]
_SUM_OF_THE_REST = sum(b" " * 8 + _LAST_FIELDS)  # The checksum's own field counts as spaces.


def header_of(member: Member) -> bytes:
    """Gives the bytes that `tarfile` would, and for a plain header ten times as quickly."""
    path, size, mode = member.path, member.size, 0o755 if member.executable else 0o644
    if not path.isascii() or len(path) > tarfile.LENGTH_NAME or size > _LARGEST_PLAIN:
        header = tarfile.TarInfo(path)
        header.size, header.mtime, header.mode = size, _TIME, mode
        return header.tobuf(tarfile.PAX_FORMAT)
    fields = (path.encode(), b"%07o" % mode, _ID_ZERO, _ID_ZERO, b"%011o" % size, b"%011o" % _TIME)
    first = _FIRST_FIELDS.pack(*fields)
    return b"%b%06o\0 %b" % (first, sum(first) + _SUM_OF_THE_REST, _LAST_FIELDS)
