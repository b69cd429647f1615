"""Calls that import a module, touch a file or edit `sys.path`."""

from __future__ import annotations

import ast
import re

from bundler.scan.source.facts import Use
from bundler.scan.source.names import argument
from bundler.scan.source.patterns import GAP, SYMBOL
from bundler.scan.source.texts import OWN_NAME, OWN_PACKAGE, Texts

IMPORTERS = {"importlib.import_module", "__import__", "importlib.__import__", "runpy.run_module"}
NAME_RESOLVERS = {"logging.config.dictConfig", "pkgutil.resolve_name", "pydoc.locate"}
METADATA_LOOKUPS = {
    *(
        f"importlib{dot}metadata.{name}"
        for dot in "._"
        for name in ("version", "metadata", "distribution", "files", "requires")
    ),
    "pkg_resources.get_distribution",
}

# By full name: how the call uses a path, and which argument holds it.
_FUNCTIONS: dict[str, tuple[Use, int]] = {
    "sys.path.insert": ("prepend", 1),
    "sys.path.append": ("append", 0),
    "sys.path.extend": ("append", 0),
    "site.addsitedir": ("append", 0),
    "pkgutil.iter_modules": ("modules", 0),
    "pkgutil.walk_packages": ("modules", 0),
    "runpy.run_path": ("script", 0),
    "importlib.util.spec_from_file_location": ("script", 1),
    "os.makedirs": ("mkdir", 0),
    "os.mkdir": ("mkdir", 0),
    "os.listdir": ("path", 0),
    "os.scandir": ("path", 0),
    "os.walk": ("path", 0),
    "os.chdir": ("path", 0),
    "glob.glob": ("path", 0),
    "glob.iglob": ("path", 0),
    "numpy.load": ("read", 0),
    "numpy.loadtxt": ("read", 0),
    "numpy.genfromtxt": ("read", 0),
    "torch.load": ("read", 0),
    "joblib.load": ("read", 0),
    "torch.save": ("write", 1),
    "joblib.dump": ("write", 1),
}
_OPENERS = {"open", "io.open", "codecs.open", "gzip.open", "bz2.open", "lzma.open", "h5py.File"}
_PATH_METHODS: dict[str, Use] = {
    "read_text": "read",
    "read_bytes": "read",
    "write_text": "write",
    "write_bytes": "write",
    "touch": "write",
    "mkdir": "mkdir",
}
_LOADER = re.compile(r"(load|restore)\w*|from_pretrained|listdir|scandir|walk|i?glob")
_READER = re.compile(r"read_(csv|table|parquet|excel|feather|pickle|hdf)")
_WRITER = re.compile(r"save\w*|to_(csv|json|parquet|excel|feather|pickle|hdf|netcdf|html)|imwrite")


def path_argument(call: ast.Call, name: str, texts: Texts) -> tuple[Use, ast.expr] | None:
    if name in _FUNCTIONS:
        use, position = _FUNCTIONS[name]
        return _paired(use, argument(call, position, "path"))
    if name in _OPENERS:
        return _paired(_use_by_mode(argument(call, 1, "mode"), texts), argument(call, 0, "file"))
    if not isinstance(call.func, ast.Attribute) or "resources." in name:
        return None
    method, owner = call.func.attr, call.func.value
    if method in _PATH_METHODS:
        return _PATH_METHODS[method], owner
    if method == "open" and texts.of(owner):
        return _use_by_mode(argument(call, 0, "mode"), texts), owner
    if _READER.fullmatch(method):
        return _paired("read", argument(call, 0))
    return _paired("write", argument(call, 0)) if _WRITER.fullmatch(method) else None


def is_loader(name: str) -> bool:
    """Whether a function of this name is likely to read the path that it is given first."""
    return bool(_LOADER.fullmatch(name.rpartition(".")[2]))


def imported_name(call: ast.Call, texts: Texts, is_package: bool) -> str:
    """The name that a call imports, with leading dots if relative and a GAP where computed."""
    name = texts.of(argument(call, 0, "name")) or GAP
    if name.startswith("."):
        package = texts.of(argument(call, 1, "package")) or GAP
        if package not in (OWN_PACKAGE, OWN_NAME):
            name = GAP if name.startswith("..") else package + name
        elif package == OWN_NAME and not is_package:
            name = name[1:]
    for own in (OWN_PACKAGE, OWN_NAME) if is_package else (OWN_PACKAGE,):
        name = name.removeprefix(own) if name.startswith(f"{own}.") else name
    return GAP if SYMBOL in name else name


def _use_by_mode(mode: ast.expr | None, texts: Texts) -> Use:
    text = "r" if mode is None else texts.of(mode)
    if text is None or "a" in text:
        return "path"
    return "read" if "r" in text else "write"


def _paired(use: Use, node: ast.expr | None) -> tuple[Use, ast.expr] | None:
    return None if node is None else (use, node)
