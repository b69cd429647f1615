"""Evaluates programs on this machine, and remembers the results while what they read stays."""

from __future__ import annotations

import ast
import functools
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, cast

from bundle_runner.formats import records
from bundler.config.files import read_text
from bundler.project.variables import settings_here
from bundler.scan.evaluation.program import Evaluated, Program, Source
from bundler.scan.workspace import Workspace

_LARGEST_CONFIG = 1 << 20
_COMPOSER = Path(__file__).with_name("scripts") / "compose.py"


class Evaluations(ExitStack):
    """The `Surroundings` of a build's programs. Leaving it ends Hydra's process."""

    def __init__(self, workspace: Workspace, variables: Mapping[str, str]) -> None:
        super().__init__()
        self._workspace, self._variables = workspace, {**settings_here(), **variables}
        self._asked: dict[tuple[str, str], str] = {}  # Each question, with its answer's digest.
        self._tree_of = functools.cache(self._parse)

    def evaluate(self, program: Program, loads_models: bool, may_read: bool) -> Evaluated:
        key = pickle.dumps((program, loads_models, may_read, self._workspace.environment.python))
        evaluate = functools.partial(self._evaluate, program, loads_models, may_read)
        return self._workspace.parser.remembered(key, "evaluated", evaluate, self._holds)[0]

    def _evaluate(
        self, program: Program, loads_models: bool, may_read: bool
    ) -> tuple[Evaluated, dict[tuple[str, str], str]]:
        from bundler.scan.evaluation import argparse_model, click_model, hydra_model, typer_model
        from bundler.scan.evaluation.libraries import Libraries, ParserModel

        models: dict[str, ParserModel] = {
            "argparse": argparse_model.call_argparse,
            **dict.fromkeys(("click", "rich_click"), click_model.call_click),
            "typer": typer_model.call_typer,
            "hydra": hydra_model.call_hydra,
        }
        self._asked = {}
        for is_thorough in (loads_models, True):  # A refusal must hold with every module.
            given = (program, self, self._tree_of, is_thorough)
            is_short = not (loads_models or may_read)
            found = Libraries(*given, parser_models=models, ends_after_parsing=is_short).evaluate()
            if is_thorough or not found.may_refuse:
                break
        return found, self._asked

    def _holds(self, remembered: tuple[Evaluated, dict[tuple[str, str], str]]) -> bool:
        questions = remembered[1].items()
        return all(
            kind and _digest(getattr(self, kind)(name)) == had for (kind, name), had in questions
        )

    def _parse(self, source: Source) -> ast.Module | None:
        with suppress(SyntaxError):
            return self._workspace.parser.parse(source.text)
        return None

    def _noted(self, kind: str, name: str, answer: Any) -> Any:
        self._asked[kind, name] = _digest(answer)
        return answer

    def variable(self, name: str) -> str | None:
        return cast("str | None", self._noted("variable", name, self._variables.get(name)))

    def exists(self, path: str) -> bool:
        return bool(self._noted("exists", path, os.path.lexists(path)))

    def text_of(self, path: str) -> str | None:
        is_config = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_CONFIG
        text = (
            read_text(Path(path), is_strict=False)
            if is_config and os.access(path, os.R_OK)
            else None
        )
        return cast("str | None", self._noted("text_of", path, text))

    def compose(self, request: Mapping[str, Any]) -> dict[str, Any]:
        requests, replies = self._composer
        answer: dict[str, Any] = {}
        with suppress(OSError, ValueError):  # Its process has ended.
            os.write(requests.fileno(), json.dumps(request).encode() + b"\n")
            answer = json.loads(replies.readline())
        for file in answer.get("files", ()):
            self.text_of(file)
        if "configs" not in answer:  # A file that Hydra did not find may be there next time.
            self._asked["", ""] = ""
        return answer

    @functools.cached_property
    def _composer(self) -> tuple[IO[bytes], IO[bytes]]:
        workspace = self._workspace
        is_only_ours = find_spec("hydra") and not workspace.finder.installed.get("hydra-core")
        python = sys.executable if is_only_ours else workspace.environment.python
        command = [python, "-I", str(_COMPOSER), str(workspace.project.root)]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, **pipes))
        self.callback(process.kill)
        return cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)


def _digest(answer: object) -> str:
    return records.digest(repr(answer).encode(errors="backslashreplace"))
