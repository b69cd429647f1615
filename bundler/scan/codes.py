"""The codes of a build's warnings. Policies name them, so none is ever renamed."""

WARNING_CODES = (
    "absolute-path",
    "argument-file",
    "assumed-import",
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
    "secret-file",
    "shadows-stdlib",
    "signature",
    "syntax-error",
    "undefined-name",
    "unresolved-pins",
)
