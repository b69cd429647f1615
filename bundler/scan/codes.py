"""The codes of a build's warnings. Policies name them, so none is ever renamed."""

WARNING_CODES = (
    "assumed-import",
    "conda-variables",
    "dynamic-import",
    "dynamic-path",
    "dynamic-sys-path",
    "excluded-import",
    "git-ignored",
    "incomplete-environment",
    "local-version",
    "missing-file",
    "missing-import",
    "missing-name",
    "relative-import",
    "script-state",
    "shadows-stdlib",
    "signature",
    "syntax-error",
    "undefined-name",
    "unresolved-pins",
)

# Those that are only ever notes.
NOTE_CODES = (
    "absolute-path",
    "argument-file",
    "compiled-on-host",
    "conda",
    "dropped-pin",
    "earlier-output",
    "unusable-wheel",
    "host-path",
    "narrowed",
    "newer-glibc",
    "secret-file",
    "widened",
)

# Outside `--scope minimal`, these do not make the job differ from a local run: widening covers
# what is computed, and broken code that may never run is broken locally too.
MINOR_CODES = frozenset(
    {
        *("dynamic-import", "dynamic-sys-path", "git-ignored", "incomplete-environment"),
        *("missing-import", "missing-name", "relative-import", "syntax-error"),
    }
)
