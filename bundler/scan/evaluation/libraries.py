"""What calls of the standard library and of other libraries give, read and download."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.scan.evaluation import containers
from bundler.scan.evaluation.branches import Leaving
from bundler.scan.evaluation.evaluator import Evaluator
from bundler.scan.evaluation.expressions import Stopped, computed
from bundler.scan.evaluation.parser_uses import may_change_parser
from bundler.scan.evaluation.program import LibraryCall, Mistake
from bundler.scan.evaluation.values import (
    CONSTANTS,
    ITEMS,
    UNKNOWN,
    Bound,
    Call,
    Class,
    External,
    Function,
    Instance,
    Items,
    Mapping,
    Modelled,
    Native,
    Value,
    join,
    options_of,
    plain_or,
    wrapped,
)
from bundler.scan.model_libraries import KEYWORDS, Loader, loader_of
from bundler.scan.source.patterns import GAP

_PURE: dict[str, Any] = {
    **{f"builtins.{each.__name__}": each for each in (str, int, float, bool, min, max, sorted)},
    **{f"os.path.{n}": getattr(posixpath, n) for n in ("join", "dirname", "basename", "splitext")},
    "os.fspath": os.fspath,
    "pathlib.Path": PurePosixPath,
    "builtins.range": lambda *limits: tuple(items) if len(items := range(*limits)) < 9 else UNKNOWN,
}
_TEXT_METHODS = regex(
    r"format|join|lower|upper|[lr]?strip|r?split|r?partition|replace|(starts|ends)with"
    r"|remove(pre|suf)fix|joinpath|with_(name|suffix)|as_posix"
)
_TESTS_PATH = ("os.path.exists", "os.path.lexists")
_PATH_PARTS = ("name", "stem", "suffix", "parent")
_OPENS = regex(r"(builtins|io|gzip|bz2|lzma|codecs)\.open|h5py\.File|zipfile\.ZipFile")
_READS = regex(
    r"numpy\.(load|loadtxt|fromfile)|torch\.load|joblib\.load|PIL\.Image\.open|os\.listdir"
    r"|pandas\.read_(csv|table|parquet|pickle|excel|feather|hdf)|omegaconf\.OmegaConf\.load"
)
_PARSES = regex(r"json\.loads?|yaml\.(safe_|full_)?load|omegaconf\.OmegaConf\.load")
_HOLDS_KEYWORDS = regex(
    r"argparse\.Namespace|types\.SimpleNamespace|easydict\.EasyDict|munch\.Munch|collections\.OrderedDict"
    r"|omegaconf\.(OmegaConf\.(create|to_container)|DictConfig)|copy\.(deep)?copy|builtins\.dict"
)
# These libraries make no file, unless the function's name says so.
_WRITES_NOTHING = regex(
    r"(builtins|os\.(path|environ|getenv|getcwd|listdir|cpu_count)|sys|logging|warnings|random|time"
    r"|datetime|math|re|json|yaml|pickle|collections|itertools|functools|typing|dataclasses|pprint"
    r"|tqdm|numpy|pandas|scipy|sklearn|torch|matplotlib)\b"
    r"(?!.*(?i:save|write|dump|\.to_|file|download|fetch|export|exec|eval\b|hub|memmap|Config)).*"
)
_SHOWS = regex(r"builtins\.(print|repr|len|isinstance|type)|(logging|warnings|pprint|loguru)\..*")
_CHANGES_ARGUMENTS = regex(r".*\.\w*(update|merge|set|load|parse|shuffle|heap)\w*")
_SYS, _EXIT = External("sys"), External("sys.exit")
_MAKES_FOLDER = ("os.makedirs", "os.mkdir", "pathlib.mkdir")
_CATCHES_EXIT = {"SystemExit", "BaseException"}
_PARSER_METHODS = regex(r"add_(\w*argument\w*|\w*parsers?|command|typer)|command")

# Is given a function's name inside its library. Raises NotImplementedError if it has no model.
ParserModel = Callable[["Libraries", str, Call], Value]


@frozen
class OpenFile:
    path: Value


class Libraries(Evaluator):
    def __init__(
        self, *arguments: Any, parser_models: dict[str, ParserModel], ends_after_parsing: bool
    ) -> None:
        super().__init__(*arguments)
        self._parser_models = parser_models  # By library.
        self.parsers: list[Modelled] = []
        self.is_guessing = False  # The values are the likely ones, and may not be the job's.
        self._ends_after_parsing = ends_after_parsing
        self._passed_on: set[str] = set()  # The first parts of paths that may be outputs.
        self._made_folders: list[str] = []
        words, main = self.program.words, self.program.modules.get("__main__")
        self._argv = Items([main.file, *words] if main and words is not None else ())
        if not main or words is None or self.program.may_get_more or GAP in "".join(words):
            self._argv.table[ITEMS] = External("sys.argv")
        self._first_argv = dict(self._argv.table)

    @property
    def words(self) -> tuple[str, ...] | None:
        """What a parser finds in `sys.argv`. None is unknown."""
        return self.program.words if self._argv.table == self._first_argv else None

    def store(self, owners: Value, key: Value, value: Value) -> None:
        super().store(self._argv if (owners, key) == (_SYS, "argv") else owners, key, value)

    @property
    def is_sure(self) -> bool:
        """Whether the job comes here with these values, and fails if the next call does."""
        return not (self.branches.doubts or self.branches.caught or self.is_guessing)

    def refuse(self, message: str, hint: str) -> None:
        """Our copy of the parser fails. That is reported if the job's is sure to fail too."""
        if self.branches.doubts or self.is_guessing or self.branches.caught & _CATCHES_EXIT:
            return
        if not any(may_change_parser(each, self.module_scopes) for each in self.unused_functions()):
            self.found.mistakes.append(Mistake(self.where, message, hint))
            raise Stopped

    def mentions(self, word: str) -> bool:
        """Whether a source or a module's name has it, however that is capitalised or split."""
        parts = (re.escape(letter.encode(errors="replace")) for letter in word if letter.isalnum())
        pattern = re.compile(rb"(?<![a-z])%b(?-i:(?![a-z]))" % b"[-_.]?".join(parts), re.IGNORECASE)
        modules = self.program.modules.items()
        return any(pattern.search(name.encode() + b" " + each.text) for name, each in modules)

    def has_parsed(self) -> None:
        if self._ends_after_parsing and not self.branches.doubts:
            raise Stopped

    def library_attribute(self, owner: Value, name: str) -> Value:
        if (owner, name) == (_SYS, "argv"):
            return self._argv
        if type(owner) is External:
            return External(f"{owner.name}.{name}")
        if type(owner) in (Mapping, Items) and (method := containers.method(self, owner, name)):
            return method
        is_text = type(owner) in (str, PurePosixPath) and hasattr(owner, name)
        if is_text and _TEXT_METHODS.fullmatch(name):
            return Native(partial(self._call_pure, getattr(owner, name)))
        if type(owner) is PurePosixPath:
            return self._of_path(owner, name)
        if type(owner) is OpenFile:
            reads = Native(lambda call: owner if not call.values else UNKNOWN)
            return {"__enter__": owner, "read": reads}.get(name, External(f"builtins.str.{name}"))
        if name == "exit":  # As click's context has it.
            return Native(lambda call: self.branches.perhaps(partial(self.call, _EXIT, call)))
        if _PARSER_METHODS.fullmatch(name):  # It may be any parser whose value is unknown here.
            self.escape(self.parsers)
        return External(f"builtins.str.{name}") if hasattr(str, name) else UNKNOWN

    def _of_path(self, path: PurePosixPath, name: str) -> Value:
        if name in _PATH_PARTS:
            return getattr(path, name)
        if name in ("open", "read_text", "read_bytes"):
            return Native(
                lambda call: self._open(call.after(path) if name == "open" else Call((path,), {}))
            )
        if name in ("resolve", "absolute"):
            return Native(lambda call: PurePosixPath(self._absolute(path)))
        is_test = name.startswith(("exists", "is_"))
        return Bound(External(f"{'os.path' if is_test else 'pathlib'}.{name}"), Call((path,), {}))

    def _absolute(self, path: object) -> str:
        return posixpath.normpath(posixpath.join(self.program.cwd, str(path)))

    def _call_pure(self, function: Any, call: Call) -> Value:
        count = len(call.args)
        if any(type(each) in (Function, Bound) for each in call.values):  # As a `key`.
            self.hand_over(call)

        def apply(*values: Any) -> Any:
            return function(
                *values[:count], **dict(zip(call.keywords, values[count:], strict=True))
            )

        return computed(apply, *call.values) if call.is_whole else UNKNOWN

    def call_unknown(self, call: Call) -> Value:
        self.may_have_written = True
        self._note_paths(call)
        self.hand_over(call)
        self.forget_all(call.values)
        return UNKNOWN

    def call_library(self, name: str, call: Call) -> Value:
        with suppress(NotImplementedError):
            return self._call_known(name, call)
        if _SHOWS.fullmatch(name) and not name.endswith(("Config", "FileHandler")):
            return External(f"{name}()")
        if name in ("builtins.exec", "builtins.eval") or name.startswith(("runpy.", "importlib.")):
            self.escape(self.parsers)
            self.is_guessing |= name == "builtins.exec"
            return self.call_unknown(call)
        if _READS.fullmatch(name):
            self.note_read(call.get(0))
        if _PARSES.fullmatch(name) and (parsed := self._parse_file(name, call.get(0))):
            return parsed
        if loader := loader_of(name):
            self._note_download(name, loader, call)
        else:
            self._note_paths(call)
        self.may_have_written |= not (_WRITES_NOTHING.fullmatch(name) or _READS.fullmatch(name))
        self.hand_over(call)
        if _CHANGES_ARGUMENTS.fullmatch(name):
            self.forget_all(call.values)
        elif self._argv in call.args and not _WRITES_NOTHING.fullmatch(name):
            self.forget(self._argv)
        return External(f"{name}()")

    def _call_known(self, name: str, call: Call) -> Value:
        """Raises NotImplementedError for a function that has no model."""
        first, top = call.get(0), name.partition(".")[0]
        if name in _PURE:
            return self._call_pure(_PURE[name], call)
        if name in ("os.path.abspath", "os.path.realpath"):
            return computed(self._absolute, first)
        if name in _MAKES_FOLDER and type(first) in (str, PurePosixPath):
            self._note_paths(call)
            self._made_folders.append(f"{self._absolute(first)}/")
            return None
        if name in _TESTS_PATH and self._is_input(first):
            return True
        if name in ("os.getenv", "os.environ.get") and type(first) is str:
            # The job or its host may set any variable to something else.
            return join([self.surroundings.variable(first) or call.get(1, "default"), UNKNOWN])
        if name in ("sys.exit", "os._exit", "builtins.exit", "builtins.quit"):
            is_failure = type(first) is str or (type(first) is int and first)
            raise Leaving("raise" if is_failure else "exit")
        if _OPENS.fullmatch(name):
            return self._open(call)
        if _HOLDS_KEYWORDS.fullmatch(name):
            return containers.copied(self, call, is_copy=top in ("copy", "omegaconf"))
        if name in ("importlib.import_module", "builtins.__import__") and type(first) is str:
            if call.values[1:] or (name == "builtins.__import__" and "." in first):
                raise NotImplementedError
            return self.imported(first)
        if (
            name == "builtins.super"
            and type(first) is Class
            and type(call.get(1)) in (Instance, Class)
        ):
            return _Super(self, call.get(1), first)
        if name == "functools.partial" and call.args:
            return Bound(first, Call(call.args[1:], call.keywords, call.is_whole))
        if name == "functools.wraps" and type(first) is Function:
            return Native(partial(_wrap, first))
        if name == "dataclasses.field":
            maker = call.keywords.get("default_factory")
            return self.call(maker, Call((), {})) if maker else call.get(None, "default", UNKNOWN)
        if top == "builtins":
            return containers.call_builtin(self, name.removeprefix("builtins."), call)
        if top in self._parser_models:
            return self._parser_models[top](self, name.partition(".")[2], call)
        raise NotImplementedError

    def _is_input(self, path: Value) -> bool:
        """Whether the project has it. The job then has it too, or the guard stops that."""
        is_inside = type(path) in (str, PurePosixPath) and self._absolute(path).startswith(
            f"{self.program.cwd}/"
        )
        return (
            is_inside and "\0" not in str(path) and self.surroundings.exists(self._absolute(path))
        )

    def _open(self, call: Call) -> Value:
        path, mode = call.get(0, "file"), call.get(1, "mode", "r")
        if call.is_whole and type(mode) is str and mode.startswith("r"):
            self.note_read(path)
            return OpenFile(path)
        self.may_have_written = True
        self._note_paths(call)
        return External("builtins.open()")

    def note_read(self, path: Value) -> None:
        is_named = type(path) in (str, PurePosixPath) and not any(c in str(path) for c in ":~\0")
        is_certain = is_named and self.is_sure and not self.may_have_written
        is_certain &= not any(f.startswith(f"{self._absolute(path)}/") for f in self._made_folders)
        if is_certain and not self.surroundings.exists(self._absolute(path)):
            self.found.absent_files.append((self.where, self._absolute(path)))
            self.may_have_written = True  # One is enough, since the job would end here.

    def _parse_file(self, name: str, source: Value) -> Value:
        """A config that the code loads. Returns None if it cannot be read here."""
        import yaml

        path = source.path if type(source) is OpenFile else "omegaconf" in name and source
        if type(path) in (str, PurePosixPath):
            with suppress(ValueError, yaml.YAMLError):
                text = self.surroundings.text_of(self._absolute(path)) or ""
                # OmegaConf reads some values in another way, and the job may have written the file.
                self.is_guessing |= "omegaconf" in name
                return wrapped((json.loads if "json" in name else yaml.safe_load)(text))
        return None

    def _note_paths(self, call: Call) -> None:
        texts = (each for each in self.parts(call.values) if type(each) in (str, PurePosixPath))
        self._passed_on.update(map(_first_part, texts))

    def _note_download(self, name: str, loader: Loader, call: Call) -> None:
        """Records one call for each name that the model may have."""
        given = dict[int | str, Value]([*enumerate(call.args), *call.keywords.items()])
        key = next((each for each in loader.argument if each in given), "")
        for option in options_of(given.get(key)):
            values = {k: _stored(option if k == key else value) for k, value in given.items()}
            args = tuple(values[number] for number in range(len(call.args)))
            keywords = {k: values[k] for k in call.keywords if k in KEYWORDS or k == key}
            is_sure = self.is_sure and option is given.get(key)
            is_sure &= _first_part(option) not in self._passed_on
            self.found.downloads.append(LibraryCall(name, args, keywords, self.where, is_sure))


class _Super(Modelled):
    def __init__(self, evaluator: Evaluator, owner: Instance | Class, after: Class) -> None:
        self._member = partial(evaluator.member, owner, after=after)

    def attribute(self, name: str) -> Value:
        return self._member(name)


def _wrap(original: Function, call: Call) -> Value:
    if type(wrapper := call.get(0)) is Function:
        wrapper.table.update(original.table)
    return wrapper


def _first_part(path: object) -> str:
    return posixpath.normpath(str(path)).partition("/")[0]


def _stored(value: Value) -> Any:
    """As a `LibraryCall` keeps it. A value that is only likely stands for itself."""
    known = [option for option in options_of(value) if option is not UNKNOWN]
    if len(known) != 1:
        return UNKNOWN
    return known[0] if type(known[0]) in (*CONSTANTS, External) else plain_or(known[0])
