"""Calls that import a module, touch a file, start a program or edit `sys.path`."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from bundle_runner.lazy import regex
from bundler.scan.source.facts import Use
from bundler.scan.source.patterns import GAP, SYMBOL, argument, dotted, keyword_argument, without
from bundler.scan.source.texts import OWN_NAME, OWN_PACKAGE, Texts

Kind = Literal[
    "imports",
    "imports lazily",
    "probes",
    "resolves names",
    "makes names",
    "exports",
    "reads metadata",
    "loads plug-ins",
    "starts a program",
    "starts Hydra",
    "sets variables",
    "changes folder",
]
_KINDS: dict[Kind, str] = {
    "imports": r"importlib\.import_module|(importlib\.)?__import__|runpy\.run_module",
    "imports lazily": r"lazy_loader\.attach.*",
    "probes": r"importlib\.util\.find_spec",
    "resolves names": r"logging\.config\.dictConfig|pkgutil\.resolve_name|pydoc\.locate",
    "makes names": r"globals|vars|locals|exec|setattr|pkgutil\.extend_path"
    r"|(.*\.)?(_convert_|global_enum)",
    "exports": r"__all__\.(append|extend)",
    "reads metadata": r"importlib[._]metadata\.(version|metadata|distribution|files|requires)"
    r"|pkg_resources\.get_distribution",
    "loads plug-ins": r".*metadata\.entry_points",
    "starts a program": r"subprocess\.(run|call|check_call|check_output|Popen|get(status)?output)"
    r"|os\.(system|popen|execvp?)|asyncio\.create_subprocess_(shell|exec)|shutil\.which",
    "starts Hydra": r"hydra\.(main|initialize)",
    "sets variables": r"os\.putenv|os\.environ\.(setdefault|update)|dotenv\.load_dotenv",
    "changes folder": r"os\.chdir",
}
_ANY_KIND = regex("|".join(_KINDS.values()))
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
    "os.path.isdir": ("mkdir", 0),  # These need the folder, and nothing in it.
    "shutil.rmtree": ("mkdir", 0),
    "os.chdir": ("mkdir", 0),
    "os.listdir": ("list", 0),
    "os.scandir": ("list", 0),
    "os.walk": ("list", 0),
    "glob.glob": ("list", 0),
    "glob.iglob": ("list", 0),
    "os.path.exists": ("test", 0),
    "os.path.isfile": ("test", 0),
    "os.path.getmtime": ("test", 0),
    "os.path.getsize": ("test", 0),
    "os.stat": ("test", 0),
    "os.access": ("test", 0),
    "os.remove": ("test", 0),
    "sqlite3.connect": ("may read", 0),
    "logging.FileHandler": ("may read", 0),
    "numpy.fromfile": ("read", 0),
    "numpy.load": ("read", 0),
    "numpy.loadtxt": ("read", 0),
    "numpy.genfromtxt": ("read", 0),
    "torch.load": ("read", 0),
    "joblib.load": ("read", 0),
    "torch.save": ("write", 1),
    "joblib.dump": ("write", 1),
}
_COPIERS = {f"shutil.{name}" for name in ("copy", "copy2", "copyfile", "copytree", "move")}
_COPIERS |= {"os.rename", "os.replace"}
ENVIRON = "os.environ"
_IN_TEXT = regex(r"\$[{(]?([A-Za-z_]\w*)|\benv:([A-Za-z_]\w*)")
_READERS = {"os.getenv", *(f"{ENVIRON}.{name}" for name in ("get", "setdefault", "pop"))}
_EXPANDS_VARIABLES, _FINDS_DOTENV = "os.path.expandvars", "rootutils.setup_root"
_DOTENV_LOADERS = ("load_dotenv", "dotenv_values")
_OPENERS = {"open", "io.open", "codecs.open", "gzip.open", "bz2.open", "lzma.open", "h5py.File"}
_OPENERS |= {"tarfile.open", "zipfile.ZipFile", "shelve.open"}
_PATH_METHODS: dict[str, Use] = {
    **dict.fromkeys(("read_text", "read_bytes"), "read"),
    **dict.fromkeys(("write_text", "write_bytes", "touch"), "write"),
    **dict.fromkeys(("mkdir", "is_dir"), "mkdir"),
    **dict.fromkeys(("exists", "is_file", "stat"), "test"),
}
_MODE = regex(r"[rwxabt+]{1,3}")
_LISTING_METHODS = ("glob", "rglob", "iterdir")
_LOADER = regex(
    r".*\.datasets\.\w+|(.*\.)?((load|restore|read|open)(_\w+|txt|mat)?|from_\w+|\w+(Dataset|Folder))"
)
_READER = regex(r"read_(csv|table|parquet|excel|feather|pickle|hdf)")
_WRITER = regex(r"save\w*|to_(csv|json|parquet|excel|feather|pickle|hdf|netcdf|html)|imwrite")
# The first argument of these names an option, and the others may give its default.
_DEFINES_OPTION = (".add_argument", ".add_option", ".option", ".argument", ".DEFINE_string")
_MODULE_NAME = regex(r"\.*[A-Za-z_][\w.]*")
_WITH_RULES = {*_FUNCTIONS, *_COPIERS, *_OPENERS, *_READERS, _EXPANDS_VARIABLES}
_DEEPEST = 6


class Option(NamedTuple):
    name: str
    is_positional: bool


def kind_of(name: str) -> Kind | None:
    """What a call does, if that is more than touching a path or reading a variable."""
    if not _ANY_KIND.fullmatch(name):
        return None
    return next(kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name))


@functools.cache
def has_rule(name: str, method: str) -> bool:
    """Whether a rule in this file matches the call by name. A new rule must be added here too."""
    return (
        name in _WITH_RULES
        or name.endswith(("SummaryWriter", *_DEFINES_OPTION, *_DOTENV_LOADERS, _FINDS_DOTENV))
        or method in (*_PATH_METHODS, *_LISTING_METHODS, "open")
        or bool(_READER.fullmatch(method) or _WRITER.fullmatch(method) or kind_of(name))
    )


def path_arguments(call: ast.Call, name: str, texts: Texts) -> list[tuple[Use, ast.expr]]:
    """The paths that a known call is given, each with what it does to it."""
    pairs = _path_arguments(call, name, texts)
    return [(use, node) for use, node in pairs if node is not None]


def _path_arguments(call: ast.Call, name: str, texts: Texts) -> list[tuple[Use, ast.expr | None]]:
    first = argument(call, 0)
    if name in _FUNCTIONS:
        use, position = _FUNCTIONS[name]
        return [(use, argument(call, position, "path"))]
    if name in _COPIERS:
        return [("may read", first), ("write", argument(call, 1, "dst"))]
    if name in _OPENERS:
        return [(_use_by_mode(argument(call, 1, "mode"), texts), argument(call, 0, "file"))]
    if name.endswith("SummaryWriter"):
        return [("mkdir", argument(call, 0, "log_dir"))]
    if not isinstance(call.func, ast.Attribute) or "resources." in name:
        return []
    method, owner = call.func.attr, call.func.value
    if method in _PATH_METHODS:
        return [(_PATH_METHODS[method], first if first and method == "exists" else owner)]
    if method in _LISTING_METHODS:
        return [("list", call)]
    mode = argument(call, 0, "mode")
    if method == "open" and (mode is None or _MODE.fullmatch(texts.of(mode) or "")):
        return [(_use_by_mode(mode, texts), owner)]
    if _READER.fullmatch(method):
        return [("read", first)]
    if _WRITER.fullmatch(method):
        return [(_use_by_mode(keyword_argument(call, "mode"), texts, "w"), first)]
    return []


def is_loader(name: str) -> bool:
    """Whether a library's function of this name is likely to read the path that it gets first."""
    return bool(_LOADER.fullmatch(name))


def option_of(call: ast.Call, name: str) -> Option | None:
    """`add_argument("-o", "--out-dir")` defines `out_dir`."""
    if not name.endswith(_DEFINES_OPTION):
        return None
    names = [str(given.value) for given in call.args if isinstance(given, ast.Constant)]
    flag = next((each for each in names if each.startswith("--")), names[0] if names else "")
    destination = getattr(keyword_argument(call, "dest"), "value", flag)
    is_positional = name.endswith("argument") and not flag.startswith("-")
    return Option(str(destination).lstrip("-").replace("-", "_"), is_positional)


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


def _use_by_mode(mode: ast.expr | None, texts: Texts, default: str = "r") -> Use:
    text = default if mode is None else texts.of(mode)
    if text is None or text.startswith(("a", "x")):
        return "may read"
    return "read" if text.startswith("r") else "write"


def variables_in_text(text: str) -> Iterator[tuple[str, int]]:
    """Each `$NAME`, `${NAME}`, `$(NAME)` and `${oc.env:NAME}`, with its offset."""
    return ((match[1] or match[2], match.start()) for match in _IN_TEXT.finditer(text))


def variables_of_call(call: ast.Call, name: str, texts: Texts) -> Iterator[str]:
    """A name has a GAP for each part that is computed."""
    if name in _READERS:
        yield texts.of(argument(call, 0, "key")) or GAP
    elif name.endswith("dotenv_values"):  # The guard cannot watch its dictionary.
        yield GAP
    elif name == _EXPANDS_VARIABLES:
        yield from (each for each, _ in variables_in_text(texts.of(argument(call, 0)) or ""))
    for given in call.keywords:
        if given.arg == "envvar":  # click and typer take this keyword.
            yield texts.of(given.value) or GAP


def dotenv_of_call(call: ast.Call, name: str, texts: Texts) -> str | None:
    """The path that it loads. "" stands for the nearest `.env` at or above the calling file."""
    if name.startswith("dotenv.") and name.endswith(_DOTENV_LOADERS):
        return texts.of(argument(call, 0, "dotenv_path")) or ""
    if name.endswith(_FINDS_DOTENV):
        return ""
    given = (each.value for each in call.keywords if each.arg in ("env_file", "_env_file"))
    return texts.of(next(given, None))


def variables_of_settings(node: ast.ClassDef, aliases: Mapping[str, str]) -> Iterator[str]:
    """pydantic's settings read one for each field, from a copy of the whole environment."""
    if not any(dotted(base, aliases).endswith("BaseSettings") for base in node.bases):
        return
    prefix = re.search(r"env_prefix'?\s*[=:]\s*'(\w+)'", ast.unparse(node))
    for statement in node.body:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            name = (prefix[1] if prefix else "") + statement.target.id
            yield from (name.upper(), name.lower())


class Choice(NamedTuple):
    texts: tuple[str, ...]
    are_alike: bool  # The table is flat, so that each text plays the same part.


class Choices:
    def __init__(self) -> None:
        self._values: dict[str, ast.expr] = {}
        self._top_level: dict[str, ast.expr] | None = None

    def note_assignment(self, target: ast.expr, value: ast.expr) -> None:
        for name in target.elts if type(target) is ast.Tuple else (target,):
            if type(name) is ast.Name:
                self._values[name.id] = value

    def enter_function(self, parameters: list[str]) -> None:
        if self._top_level is None:
            self._top_level = self._values
        self._values = without(self._top_level, parameters)

    def value_of(self, node: ast.expr | None) -> ast.expr | None:
        """For a variable, what was last assigned to it."""
        return self._values.get(node.id, node) if isinstance(node, ast.Name) else node

    def of(self, node: ast.expr | None) -> Choice | None:
        for _ in range(8):  # `x = x[0]` would go round for ever.
            match node:
                case ast.Name(name):
                    node = self._values.get(name)
                case ast.Subscript(table):
                    node = table
                case ast.Call(ast.Attribute(table, "get" | "values"), [] | [_]):
                    node = table
                case ast.Dict(_, items) | ast.List(items) | ast.Tuple(items) | ast.Set(items):
                    return _literal_choice(items)
        return None


def _literal_choice(items: list[ast.expr]) -> Choice | None:
    leaves = [leaf for item in items for leaf in getattr(item, "elts", [item])]
    if not leaves or not all(isinstance(leaf, ast.Constant) for leaf in leaves):
        return None
    texts = [str(leaf.value) for leaf in leaves if _MODULE_NAME.fullmatch(str(leaf.value))]
    return Choice(tuple(texts), len(leaves) == len(items)) if texts else None


def words_of(call: ast.Call, name: str, texts: Texts, choices: Choices) -> tuple[str, ...]:
    """With a GAP for whatever is computed. A single word is a line for the shell."""
    given = argument(call, int(name.startswith("os.exec")), "args")
    if name == "asyncio.create_subprocess_exec":
        given = ast.List(call.args)
    return tuple(_words(given, texts, choices, _DEEPEST)) or (GAP,)


def _words(node: ast.expr | None, texts: Texts, choices: Choices, depth: int) -> Iterator[str]:
    match value := choices.value_of(node) if depth else None:
        case ast.List(items) | ast.Tuple(items):
            for item in items:
                if isinstance(item, ast.Starred):
                    yield from _words(item.value, texts, choices, depth - 1)
                else:
                    yield texts.of_word(item)
        case ast.BinOp(left, ast.Add(), right) if _is_list(left, choices, depth):
            yield from _words(left, texts, choices, depth - 1)
            yield from _words(right, texts, choices, depth - 1)
        case ast.Call(ast.Attribute(ast.Name("shlex"), "split"), [line]):
            yield texts.of_word(line)
        case ast.Call(ast.Attribute(line, "split")):
            yield texts.of_word(line)
        case ast.Call(ast.Attribute(ast.Constant(" "), "join"), [parts]):
            yield " ".join(_words(parts, texts, choices, depth - 1))
        case _:
            yield texts.of_word(value)


def _is_list(node: ast.expr, choices: Choices, depth: int) -> bool:
    value = choices.value_of(node)
    if isinstance(value, ast.BinOp) and depth:
        return _is_list(value.left, choices, depth - 1)
    return isinstance(value, (ast.List, ast.Tuple))
