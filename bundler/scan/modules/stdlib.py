"""The target's standard library, which may be another Python's than the project's."""

from __future__ import annotations

_REMOVED_IN = {
    (3, 10): "formatter parser symbol",
    (3, 11): "binhex",
    (3, 12): "asynchat asyncore distutils imp smtpd",
    (3, 13): "aifc audioop cgi cgitb chunk crypt imghdr lib2to3 mailcap msilib nis nntplib "
    "ossaudiodev pipes sndhdr spwd sunau telnetlib uu xdrlib",
}
_ADDED_IN = {(3, 11): "tomllib", (3, 14): "annotationlib compression", (3, 15): "profiling"}


def standard_library(known: frozenset[str], version: tuple[int, int]) -> frozenset[str]:
    names = set(known)
    for changes, present_since in ((_ADDED_IN, True), (_REMOVED_IN, False)):
        for since, modules in changes.items():
            if (version >= since) is present_since:
                names.update(modules.split())
            else:
                names.difference_update(modules.split())
    return frozenset(names | {"__main__"})
