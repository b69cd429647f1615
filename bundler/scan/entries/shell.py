"""Reads a shell line or script as bash would run it, and gives the programs that it starts."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from bundle_runner.errors import BundleError
from bundle_runner.frozen import frozen
from bundle_runner.lazy import regex
from bundler.scan.entries.programs import (
    ANCHOR,
    ENTERED,
    LISTED,
    READ,
    SOURCED,
    WRITTEN,
    Invocation,
    place_of,
)
from bundler.scan.entries.shell_syntax import levels_of, parse_shell
from bundler.scan.entries.shell_tools import depends_on_names, read_by, searched_by
from bundler.scan.entries.shell_words import Words, formatted, text_of
from bundler.scan.source.facts import Necessity
from bundler.scan.source.parser import room_for_trees
from bundler.scan.source.patterns import GAP

_MOST_LOOP_VALUES = 20
# Past either of these, a loop or a function is read once more at most.
_MOST_COMMANDS, _MOST_WORDS = 2_000, 100_000
_DEEPEST = 8  # The most functions and sourced files inside each other.
_MOST_NESTING = 1_000  # The most levels of syntax. Each `&&` is one.
_BRANCHES = ("if_statement", "case_statement", "negated_command")
_CLAUSES = ("case_item", "elif_clause", "else_clause")
_CHANGED_BY_ARITHMETIC = regex(r"(\w+) *(?:\+\+|--|[-+*/]?=(?!=))|(?:\+\+|--)(\w+)")
_EXTENDED_GLOB = regex(r"[+@!?*]\([^()\s]+\)")  # The parser does not know these.
# Before `&&`, these test a condition. Any other command is a step that is meant to succeed.
_IS_CONDITION = regex(
    r"(^|&& *)(\[|\(\(|!|(test|command|which|type|hash|grep|ls) )|/dev/null|\| *grep"
)
_FINDS_FOLDER = regex(r"(?s)..?\s*cd .*\bpwd\b")
_UNENCODABLE = regex(r"[\ud800-\udc7f\udd00-\udfff]")  # A Python string may hold such surrogates.
_BUILTINS = {
    *(":", "[", "alias", "break", "continue", "echo", "false", "getopts", "popd", "printf"),
    *("pwd", "return", "shopt", "test", "trap", "true", "type", "ulimit", "umask"),
    *("unset", "wait", "which"),
}
_FILE_TESTS = ("-e", "-f", "-r", "-s", "-x", "-L", "-nt", "-ot")
_IS_LOG = regex(r"\d|/dev/.*|.*\.(log|out|err)")
_MAKE_NO_FILES = {"cat", "date", "dirname", "hostname", "ls", "mkdir", "realpath", "rm", "sleep"}
# After these, the job may have programs that are not to be seen here, and another Python.
_CHANGES_PATH = regex(
    r"(module|ml|spack|workon|pyenv|eval|(conda|mamba|micromamba) (?!run)\w+)( |$)"
)
# After these, it may also have modules that are not to be seen here.
_BUILDS = regex(r"(make|cmake)( |$)|.*\b(pip3? install|setup\.py)\b")
# A script that submits itself does so under such a test, which is false in a job.
_IS_OUTSIDE_JOB = regex(r"""if +\[\[? +-z +"?\$\{?SLURM_JOB_?ID(:?-)?\}?"? +\]\]? *[;\n]""")


@frozen
class Reading:
    """How a shell's text is to be read."""

    variables: Mapping[str, str]
    text_of: Callable[[Path], str]  # Of a file that it sources.
    root: Path  # The project's folder.
    keeps_python: bool = False  # It is part of a job script, whose Python is always the job's.
    # Unknown variables keep their names, and `cd`, `source` and `<` are listed as programs.
    is_literal: bool = False
    anchored: Callable[[str], str] = str  # Marks the paths in a text that are the project's.


def read_shell(
    source: str, start: Invocation, file: Path | None, reading: Reading
) -> list[Invocation]:
    """`start.words` are `$0` and the arguments. A script has a `file`, and a line has none."""
    shell = _Shell(start, reading)
    try:
        with room_for_trees():
            shell.run_source(source, file, _Ending.FATAL if start.is_fatal else _Ending.BY_OPTION)
            shell.run_postponed()
    except RecursionError:
        raise BundleError(
            f"{file.name if file else 'the shell line'} nests or chains over {_MOST_NESTING:,} "
            "commands, which is the limit",
            "put them on lines of their own, under `set -e`",
        ) from None
    return shell.started


class _Ending(IntEnum):
    """What a command's failure does where it stands."""

    IGNORED = 0  # As before `&&`, or in a test.
    BY_OPTION = 1  # It ends the script under `set -e`.
    FATAL = 2  # It is the script's last.


class _Folder(NamedTuple):
    own: Path  # The last one in the project.
    on_host: str  # Any of the host's since.
    is_known: bool  # The shell is sure to be in `own`.


class _Shell:
    def __init__(self, start: Invocation, reading: Reading) -> None:
        self._reading = reading
        self.started: list[Invocation] = []
        self._at = replace(start, stdin=None, settings=(), depth=start.depth + 1)
        variables = {**reading.variables, "PYTHONPATH": start.python_path}
        self._words = Words(start.words, start.cwd, variables, reading.is_literal)
        self._functions: dict[str, Node] = {}
        self._folders: list[_Folder] = []  # Those that `pushd` has left.
        self._is_folder_known = not start.host_folder
        self._last_folder = self._folder
        self._made_folders: set[str] = set()
        self._postponed: dict[tuple[str, Path | None], None] = {}  # Traps and exported functions.
        self._file: Path | None = None
        self._exits_on_error = False
        self._nesting = start.depth
        self._word_count = 0
        self._entered: set[bytes | None] = set()  # The functions and files that have been read.

    @property
    def _folder(self) -> _Folder:
        return _Folder(self._words.cwd, self._at.host_folder, self._is_folder_known)

    @_folder.setter
    def _folder(self, folder: _Folder) -> None:
        self._words.cwd, self._is_folder_known = folder.own, folder.is_known
        self._at = replace(self._at, host_folder=folder.on_host)

    @property
    def _is_long(self) -> bool:
        return len(self.started) > _MOST_COMMANDS or self._word_count > _MOST_WORDS

    def run_source(self, source: str, file: Path | None, ending: _Ending) -> None:
        source = source.replace("\0", "")  # Bash drops these too.
        source = _EXTENDED_GLOB.sub("*", source) if "extglob" in source else source
        _, root = parse_shell(os.fsencode(_UNENCODABLE.sub("?", self._reading.anchored(source))))
        if sum(1 for _ in levels_of(root)) > _MOST_NESTING:
            raise RecursionError
        if root.has_error:  # It may have been misread, so it must not fail the build.
            self._lower_need()
        if "$?" in source:  # It looks at how its programs end, and may go on without one.
            self._at = replace(self._at, is_checked=False)
        outer = self._file, self._words.source
        self._file, self._words.source = file, ANCHOR + str(file) if file else self._words.script
        self._run_nested(root, Necessity.CERTAIN, ending)
        self._file, self._words.source = outer

    def run_postponed(self) -> None:
        self._lower_need()
        for source, file in list(self._postponed):
            self.run_source(source, file, _Ending.IGNORED)

    def _postpone(self, source: str, node: Node) -> None:
        self._postponed["\n" * node.start_point.row + source, self._file] = None

    def _run_nested(self, body: Node, need: Necessity, ending: _Ending) -> None:
        if self._nesting < _DEEPEST and not (self._is_long and body.text in self._entered):
            self._entered.add(body.text)
            self._nesting += 1
            self._run(body, need, ending)
            self._nesting -= 1

    def _run_all(self, nodes: Sequence[Node], need: Necessity, ending: _Ending) -> None:
        statements = [node for node in nodes if node.type != "comment"]
        for node in statements:
            self._run(
                node, need, ending if node == statements[-1] else min(ending, _Ending.BY_OPTION)
            )

    def _run(self, node: Node, need: Necessity, ending: _Ending) -> None:
        children = node.named_children
        self._word_count += 1
        if node.type == "command":
            self._run_command(node, need, ending, None)
        elif node.type == "redirected_statement":
            self._run_redirected(node, need, ending)
        elif node.type == "file_redirect":
            self._open_file(node, need)
        elif node.type == "variable_assignment":
            self._run_substitutions([node], need)
            self._assign(node, need)
        elif node.type == "declaration_command" and re.match(r"\w+ -x?fx? ", text_of(node)):
            names = [name for name in map(text_of, children) if name in self._functions]
            self._at = replace(self._at, functions=self._at.functions.union(names))
            self._postpone(";".join(f"{name} $(:) $(:)" for name in names), node)
        elif node.type == "function_definition":
            self._functions[text_of(children[0])] = node.child_by_field_name("body") or node
            self._run_perhaps(node.children_by_field_name("redirect"), need)
        elif node.type == "for_statement":
            self._run_loop(node, need)
        elif node.type in ("while_statement", "c_style_for_statement"):
            self._run_perhaps(children, need)
            if not self._is_long:  # The second time stands for all later ones.
                self._run_perhaps(children, need)
        elif node.type.endswith("_expression"):
            self._run_substitutions([node], need)
            self._run_arithmetic(text_of(node))
        elif node.type == "test_command":
            self._run_substitutions([node], need)
            self._test_files(list(self._words_of_test(node)), node, need)
        elif node.type == "subshell":
            before = self._folder
            self._run_all(children, need, ending)
            self._folder = before
        elif self._reading.keeps_python and _IS_OUTSIDE_JOB.match(text_of(node)[:80]):
            self._run_perhaps([n for n in children if n.type.endswith("_clause")], need)
        elif node.type == "list":
            self._run_list(node, need, ending)
        elif node.type in _BRANCHES:
            self._run_perhaps(children, need)
        else:
            self._run_all(children, need, ending)

    def _run_list(self, node: Node, need: Necessity, ending: _Ending) -> None:
        left, right = node.named_children[0], node.named_children[-1]
        if node.children[1].type == "&&" and not _IS_CONDITION.search(text_of(left)):
            self._run(left, need, ending if ending is _Ending.FATAL else _Ending.IGNORED)
            self._run(right, need, ending)
        elif text_of(left).startswith(("cd ", "pushd ")):  # As in `cd code || exit`.
            self._run(left, need, _Ending.IGNORED)
        else:
            self._run_perhaps([left, right], need)

    def _run_perhaps(self, nodes: Sequence[Node], need: Necessity) -> None:
        before, need = self._words.cwd, min(need, Necessity.MAYBE)
        self._run_all([n for n in nodes if n.type not in _CLAUSES], need, _Ending.IGNORED)
        if self._words.cwd != before:  # What follows may run in either folder.
            if before in self._words.cwd.parents:
                self._emit(nodes[0], need, words=(), settings=((LISTED, "*"),))
            self._words.cwd, self._is_folder_known = before, False
            self._lower_need()
        for clause in (node for node in nodes if node.type in _CLAUSES):
            self._run_perhaps(clause.named_children, need)

    def _run_arithmetic(self, text: str) -> None:
        self._words.forget(map("".join, _CHANGED_BY_ARITHMETIC.findall(text)))

    def _run_substitutions(self, nodes: Iterable[Node], need: Necessity) -> None:
        """Each `$(...)` among them runs in a shell of its own."""
        for node in nodes:
            if node.type == "arithmetic_expansion":
                self._run_arithmetic(text_of(node))
            if node.type not in ("command_substitution", "process_substitution"):
                self._run_substitutions(node.named_children, need)
            elif not _FINDS_FOLDER.match(text_of(node)):
                before = self._folder
                self._run_all(node.named_children, need, _Ending.IGNORED)
                self._folder = before

    def _run_loop(self, node: Node, need: Necessity) -> None:
        given = node.children_by_field_name("value")
        self._run_substitutions(given, need)
        values = self._words.of_all(given) if given else self._words.arguments
        self._emit(node, need, words=(), settings=tuple(("", value) for value in values))
        self._list(self._words.globs_in(given), node, need)
        is_known = bool(values) and not any(GAP in value for value in values)
        name = text_of(node.child_by_field_name("variable"))
        for number, value in enumerate(values or [GAP]):
            is_last = self._is_long or number == _MOST_LOOP_VALUES
            self._words.variables[name] = [GAP if is_last else value]
            self._words.choices[name] = values[number:] if is_last else []
            own_need = need if is_known and not is_last else min(need, Necessity.MAYBE)
            self._run(node.named_children[-1], own_need, _Ending.BY_OPTION)
            if is_last:
                break

    def _run_redirected(self, node: Node, need: Necessity, ending: _Ending) -> None:
        body, stdin, following = node.child_by_field_name("body"), None, []
        for part in (each for each in node.named_children if each != body):
            # The parser puts the rest of a here-document's line inside it.
            for inner in part.named_children if part.type == "heredoc_redirect" else [part]:
                if inner.type == "file_redirect":
                    self._open_file(inner, need)
                elif inner.type in ("heredoc_body", "herestring_redirect"):
                    stdin = text_of(inner) if inner.type == "heredoc_body" else stdin
                    self._run_substitutions([inner], need)
                else:
                    following.append(inner)
        if body and body.type == "command":
            self._run_command(body, need, ending, stdin)
        elif body:
            self._run(body, need, ending)
        self._run_perhaps(following, need)

    def _open_file(self, redirect: Node, need: Necessity) -> None:
        self._run_substitutions([redirect], need)
        key = WRITTEN if re.match(r"[\d&]*>(?!>)", text_of(redirect)) else READ
        for target in self._words.of_all(redirect.children_by_field_name("destination")):
            if self._reading.is_literal and text_of(redirect).startswith("<"):
                self._emit(redirect, need, words=("<", target))
            self._emit(redirect, need, words=(), settings=((key, target),))
            if re.match(r"[\d&]*>", text_of(redirect)) and not _IS_LOG.fullmatch(target):
                self._at = replace(self._at, follows_redirect=True)
            self._read_computed([target] if key == READ else [], redirect, need)

    def _read_computed(self, words: Iterable[str], node: Node, need: Necessity) -> None:
        """A name whose start is computed may be any that the script lists, or that ends so."""
        for word in words:
            if word.startswith(GAP) and not self._has_made(word):
                ending = [word.replace(GAP, "*")] if re.fullmatch(r"[^/]*\w", word) else []
                settings = tuple((READ, each) for each in (*self._words.choices_in(node), *ending))
                self._emit(node, min(need, Necessity.MAYBE), words=(), settings=settings)

    def _list(
        self, patterns: Iterable[str], node: Node, need: Necessity, is_used: bool = True
    ) -> None:
        """Many scripts show or copy all of their folder, so that counts only if `is_used`."""
        cwd, root = self._words.cwd, self._reading.root
        for pattern in patterns:
            folder = place_of(re.sub(r"(\*+/?)+$", "", pattern) or ".", cwd)
            is_known = self._is_folder_known or pattern.startswith(ANCHOR)
            is_all = is_known and folder in (cwd, *cwd.parents) and folder.is_relative_to(root)
            key = LISTED if is_all and (is_used or folder != root) else READ
            self._emit(node, need, words=(), settings=((key, pattern),))

    def _run_command(self, node: Node, need: Necessity, ending: _Ending, stdin: str | None) -> None:
        redirects = [each for each in node.children if each.type == "file_redirect"]
        self._run_all(redirects, need, _Ending.IGNORED)
        self._run_substitutions((n for n in node.named_children if n not in redirects), need)
        arguments = node.children_by_field_name("argument")
        words = self._words.of_all([*node.children_by_field_name("name"), *arguments])
        self._word_count += len(words)
        if not words:
            return
        if words[0] == "mkdir":
            self._made_folders.update(words[1:])
            self._at = replace(self._at, made_folders=self._at.made_folders.union(words[1:]))
        elif words[0] != "rm":
            patterns = [*self._words.globs_in(arguments)]
            patterns += searched_by(words) if self._is_folder_known else ()
            self._list(patterns, node, need, depends_on_names(words, node))
        self._read_computed(read_by(words), node, need)
        if self._run_builtin(words, node, need, ending):
            return
        own = (self._words.assigned(n) for n in node.children if n.type == "variable_assignment")
        prefix = [f"{variable}={' '.join(value)}" for variable, value in own]
        if _CHANGES_PATH.match(" ".join(words)):
            self._change_path()
        is_fatal = ending is _Ending.FATAL or (ending is _Ending.BY_OPTION and self._exits_on_error)
        self._emit(node, need, words=(*prefix, *words), is_fatal=is_fatal, stdin=stdin)
        if _BUILDS.match(" ".join(words)):
            self._at = replace(self._at, has_unknown_programs=True, has_unknown_modules=True)
        if words[0] not in _MAKE_NO_FILES:
            self._at = replace(self._at, is_first=False)

    def _run_builtin(self, words: list[str], node: Node, need: Necessity, ending: _Ending) -> bool:
        """Says whether the shell itself deals with it."""
        name, arguments = words[0], words[1:]
        if name in self._functions:
            self._call(self._functions[name], arguments, need, ending)
        elif name == "trap" and arguments[1:]:
            self._postpone(arguments[arguments[0] == "--"], node)
        elif name == "popd" and self._folders:
            self._folder = self._folders.pop()
        elif name in ("cd", "pushd"):
            self._folders += [self._folder] if name == "pushd" else []
            self._change_folder(arguments[-1] if arguments else "~", node, need)
        elif name in ("source", ".") and arguments:
            self._run_sourced(arguments[0], node, need)
        elif name == "set" and "--" in arguments:
            given = arguments[arguments.index("--") + 1 :]
            self._words.arguments = given if need is Necessity.CERTAIN else [GAP]
        elif name == "set":
            for sign in re.findall(r"(?:^| )([-+])(?:\w*e|o errexit)", " ".join(arguments)):
                self._exits_on_error = sign == "-"
        elif name == "shift":
            self._words.arguments = (
                self._words.arguments[1:] if need is Necessity.CERTAIN else [GAP]
            )
        elif name == "exit":
            # Most are `|| exit 1`, or follow a test of the arguments. Others end the script early.
            if arguments in ([], ["0"]):
                self._lower_need()
        elif name == "test":
            self._test_files(arguments, node, need)
        elif name == "printf" and arguments[:1] == ["-v"] and arguments[2:]:
            self._words.variables[arguments[1]] = [formatted(arguments[2])]
        elif name == "let":
            self._run_arithmetic(" ".join(arguments))
        elif name in ("read", "mapfile", "readarray"):
            self._words.forget(filter(str.isidentifier, arguments))
        else:
            return name in _BUILTINS or name in self._at.functions
        return True

    def _change_folder(self, name: str, node: Node, need: Necessity) -> None:
        before, self._last_folder = self._last_folder, self._folder
        if name == "-":
            self._folder = before
            return
        is_hosts = name.startswith(("/", "~", "${", GAP))
        is_below = self._at.host_folder and not (is_hosts or name.startswith(ANCHOR))
        host_folder = f"{self._at.host_folder}/{name}" if is_below else name if is_hosts else ""
        if self._reading.is_literal and host_folder:
            self._emit(node, need, words=("cd", name))
        folder = place_of(name, self._words.cwd)
        if folder and folder.is_dir():
            is_known = self._is_folder_known or name.startswith(ANCHOR)
            self._folder = _Folder(folder, host_folder, is_known and not host_folder)
            self._emit(node, need, words=())
            return
        self._emit(node, need, words=(), settings=((ENTERED, name),))
        self._lower_need()
        # Each task often has a folder of inputs, as in `cd runs/$i`. One stands for them all.
        matches = [] if host_folder or self._has_made(name) else self._words.matches_of(name)
        folders = [f for f in matches if self._reading.root in f.parents and f.is_dir()]
        if folders:
            self._list([name.replace(GAP, "*")], node, need)
        self._folder = _Folder(min(folders, default=self._words.cwd), host_folder, False)

    def _has_made(self, name: str) -> bool:
        return any(f"{made}/".startswith(f"{name.rstrip('/')}/") for made in self._made_folders)

    def _words_of_test(self, node: Node) -> Iterator[str]:
        for child in node.named_children:
            if child.type == "test_operator":
                yield text_of(child)
            elif child.type.endswith("_expression"):
                yield from self._words_of_test(child)
            else:
                yield from self._words.of_all([child])

    def _test_files(self, words: list[str], node: Node, need: Necessity) -> None:
        # A test for a folder needs nothing that is in it, and nor does writing there.
        keys = {**dict.fromkeys(_FILE_TESTS, READ), "-d": WRITTEN}
        pairs = list(itertools.pairwise(words))
        pairs += [(after, before) for before, after in pairs if after in ("-nt", "-ot")]
        self._emit(
            node, need, words=(), settings=tuple((keys[a], b) for a, b in pairs if a in keys)
        )

    def _call(self, function: Node, arguments: list[str], need: Necessity, ending: _Ending) -> None:
        words = self._words
        outer, variables, words.arguments = words.arguments, dict(words.variables), arguments
        self._run_nested(function, need, ending)
        words.arguments = outer
        for name in re.findall(r"\blocal (\w+)", text_of(function)):
            words.variables[name] = variables.get(name, [GAP])

    def _run_sourced(self, name: str, node: Node, need: Necessity) -> None:
        file = place_of(name, self._words.cwd)
        self._emit(node, need, words=(), settings=((SOURCED, name),))
        if self._reading.is_literal:
            self._emit(node, need, words=("source", name))
        if file is None or not file.is_file():
            self._change_path()
        elif not name.endswith("bin/activate"):
            self.run_source(self._reading.text_of(file), file, _Ending.BY_OPTION)

    def _assign(self, node: Node, need: Necessity) -> None:
        name, value = self._words.assigned(node)
        self._words.choices[name] = self._words.choices_in(node)
        if (given := node.child_by_field_name("value")) and given.type == "array":
            self._list(self._words.globs_in(given.named_children), node, need)
        # Under an `if`, either value may hold. For an import path, the longer is the safer.
        is_only_value = self._words.variables.get(name, value) == value
        is_known = need is Necessity.CERTAIN or name == "PYTHONPATH" or is_only_value
        self._words.variables[name] = value if is_known else [GAP]
        self._emit(node, need, words=(), settings=tuple((name, v) for v in dict.fromkeys(value)))
        if name == "PATH":
            self._change_path()

    def _change_path(self) -> None:
        self._at = replace(self._at, has_unknown_programs=True)
        if not self._reading.keeps_python:
            self._lower_need()

    def _lower_need(self) -> None:
        self._at = replace(self._at, need=min(self._at.need, Necessity.MAYBE))

    def _emit(self, node: Node, need: Necessity, **fields: object) -> None:
        at = self._at
        site = at.site._replace(file=self._file, line=node.start_point.row + 1)
        known = replace(
            at,
            site=site if self._file else at.site,
            cwd=self._words.cwd,
            need=min(at.need, need),
            python_path=" ".join(self._words.variables["PYTHONPATH"]),
        )
        self.started.append(replace(known, **fields))  # type: ignore[arg-type]
