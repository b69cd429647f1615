"""What a compiled module of the project imports, as far as its source and its strings show."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from bundler.scan.modules.finder import Module
from bundler.scan.source.facts import Import, Necessity

_CYTHON_IMPORT = re.compile(
    r"^([ \t]*)(?:from[ \t]+([\w.]+)[ \t]+)?(c?import)[ \t]+(\([^)]*\)|[^#;\n]+)", re.MULTILINE
)
# The calls of Python's C API, pybind11, nanobind and PyO3.
_NATIVE_IMPORT = re.compile(
    r"(?:PyImport_ImportModule|module_?::import_?|[.:]import(?:_bound)?)"
    r'\s*\((?:\s*py\s*,)?\s*"([\w.]+)"'
)
_HANDWRITTEN = (".c", ".cc", ".cpp", ".cxx", ".rs")
_MOST_SOURCES = 200


def imports_of(module: Module, binary: bytes, project: Path) -> Iterator[Import]:
    assert module.file
    if re.search(rb"numpy\._?core", binary):  # What `import_array()` loads.
        yield Import("numpy", (), 0, "", Necessity.OPTIONAL)
    owner = module.distribution and module.distribution.local_source
    root, stem = owner or project, module.file.name.partition(".")[0]
    inner = Path(*module.name.split(".")).parent
    folders = (module.file.parent, root / inner, root / "src" / inner)
    if cython := next(filter(Path.is_file, (folder / f"{stem}.pyx" for folder in folders)), None):
        yield from _cython_imports(cython.read_text("utf-8", "replace"))
        return
    beside = (file for folder in {*folders, root / "src"} for file in sorted(folder.glob("*.*")))
    for file in sorted(f for f in beside if f.suffix in _HANDWRITTEN)[:_MOST_SOURCES]:
        for name in _NATIVE_IMPORT.findall(file.read_text("utf-8", "replace")):
            if name.encode() in binary:  # The file may be another module's.
                yield Import(name, (), 0, "", Necessity.OPTIONAL)


def _cython_imports(source: str) -> Iterator[Import]:
    for indent, module, verb, listed in _CYTHON_IMPORT.findall(source.replace("\\\n", " ")):
        # A `cimport` may name only declarations, and an indented line may be in a `try`.
        need = Necessity.OPTIONAL if indent or verb == "cimport" else Necessity.MAYBE
        names = tuple(re.findall(r"(?:^|[(,])\s*([\w.]+)", listed))
        if module:
            yield Import(module, names if verb == "import" else (), 0, "", need)
        else:
            yield from (Import(name, (), 0, "", need) for name in names)
