"""Before queueing: tries the imports and looks for the programs that the job is sure to need.

It runs none of the project's code, and refuses only what would fail on a compute node too.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bundle_runner.context import SITE_PATH_VARIABLE
from bundle_runner.formats import records
from bundle_runner.formats.manifest import PROGRAMS, HostProgram, SureImport
from bundle_runner.lazy import regex
from bundle_runner.run import Run
from bundle_runner.supervision.node import hosts_import_path, job_environment
from bundle_runner.venvs.host_inputs import missing_inputs
from bundle_runner.venvs.report import CannotRun

SECONDS = 60
_HOST = os.uname().nodename
_SKIP = "if the compute nodes differ, --no-preflight skips this check"
# A site installs these only on the nodes that have GPUs.
_OF_GPUS = regex(r"nvidia-.*|nvcc|nsys|ncu|rocm.*|amd-smi|hipcc|xpu-smi")
_ON_A_LOGIN_NODE = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "CUDA_VISIBLE_DEVICES": "",
    "MPI4PY_RC_INITIALIZE": "0",
}
# It writes each import's result as it goes, so that a crash or the time limit loses only the rest.
_PROGRAM = """
import json, sys
with open(sys.argv[1], "w", buffering=1) as answers:
    for module, names in json.load(sys.stdin):
        try:
            exec(f"from {module} import {', '.join(names)}" if names else f"import {module}", {})
            answer = None
        except BaseException as error:
            answer = [type(error).__name__, str(error), getattr(error, "name", None)]
        print(json.dumps(answer), file=answers)
import os; os._exit(0)
"""


def preflight(run: Run, venv: Path, say: Callable[[str], None]) -> None:
    environment = job_environment(run, venv)
    faults = [*_missing_programs(run, environment)]
    faults += (CannotRun(each.message, each.hint) for each in missing_inputs(run, is_queued=False))
    if run.script:
        from bundle_runner.job_scripts.host_copies import doubts_about_copies
        from bundle_runner.job_scripts.module_check import unloadable_modules
        from bundle_runner.job_scripts.syntax_check import syntax_errors

        faults += syntax_errors(run, environment)
        faults += [*unloadable_modules(run, environment), *doubts_about_copies(run)]
    faults += _failing_imports(run, venv, environment, say) if run.runs_entry else []
    if faults:
        *others, last = faults
        raise CannotRun("\nerror: ".join([*map(str, others), last.message]), last.hint, last.module)


def _missing_programs(run: Run, environment: dict[str, str]) -> Iterator[CannotRun]:
    programs, command = run.manifest.host_programs, run.spec.command
    if command and not run.manifest.entry.command:  # A built bundle is only its environment.
        programs = tuple(p for p in programs if p.where == "the command")
        if (
            command[1:]
            and re.fullmatch(r"[\w.+-]+", command[0])
            and not _has_launcher(run, command[0])
        ):
            programs = tuple({HostProgram(command[0], "the command"), *programs})
    for name, where in ((program.name, program.where) for program in programs):
        if not _OF_GPUS.fullmatch(os.path.basename(name)) and not _is_found(name, environment):
            yield CannotRun(
                f"{where} starts {name}, which is neither in the bundle nor on {_HOST}",
                f"load it with --module, or name its distribution with --require; {_SKIP}",
            )


def _has_launcher(run: Run, name: str) -> bool:
    return any(source.place == f"{PROGRAMS}/{name}" for source in run.manifest.sources)


def _is_found(name: str, environment: dict[str, str]) -> bool:
    if shutil.which(os.path.expanduser(name), path=environment["PATH"]):
        return True
    # It may be a builtin, or a function that the site exports.
    ask = ["bash", "-c", 'command -v -- "$1"', "bash", name]
    return not subprocess.run(ask, env=environment, capture_output=True).returncode


def _failing_imports(
    run: Run, venv: Path, environment: dict[str, str], say: Callable[[str], None]
) -> Iterator[CannotRun]:
    passed_file = _passed_file(run, venv)
    passed: set[str] = set()
    with suppress(FileNotFoundError):
        passed = set(passed_file.read_text("utf-8").splitlines())
    untried = [each for each in run.manifest.sure_imports if _statement(each) not in passed]
    if not untried:
        return
    asked = {"PYTHONPATH": os.environ["PYTHONPATH"] if "PYTHONPATH" in run.spec.env else ""}
    answers = _try(
        untried,
        venv,
        {
            **environment,
            **_ON_A_LOGIN_NODE,
            **asked,
            SITE_PATH_VARIABLE: os.pathsep.join(hosts_import_path(run)),
        },
    )
    if len(answers) < len(untried):
        say(f"the import check stopped at {untried[len(answers)].module}; the job may still run")
    for each, answer in zip(untried, [*answers, *[None] * len(untried)]):
        if answer and _is_sure_to_fail(run, each, *answer):
            yield CannotRun(
                f"{each.where} `{_statement(each)}` fails in the job's venv on "
                f"{_HOST}: {answer[0]}: {_without_path(answer[1])}",
                f"{_fix(each, *answer)}; {_SKIP}",
                answer[2] if answer[0] == "ModuleNotFoundError" else None,
            )
        else:  # A result that proves nothing need not be tried again.
            passed.add(_statement(each))
    with suppress(OSError):
        passed_file.parent.mkdir(exist_ok=True)
        records.publish(passed_file, "\n".join(sorted(passed)).encode())


def _try(imports: list[SureImport], venv: Path, environment: dict[str, str]) -> list[Any]:
    question = json.dumps([[each.module, each.names] for each in imports]).encode()
    with tempfile.TemporaryDirectory() as folder:
        answers = Path(folder, "answers")
        answers.touch()
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [str(venv / "bin/python"), "-c", _PROGRAM, str(answers)],
                input=question,
                cwd=folder,
                env=environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=SECONDS,
            )
        return [json.loads(line) for line in answers.read_text().splitlines()]


def _is_sure_to_fail(run: Run, each: SureImport, kind: str, text: str, name: str | None) -> bool:
    """A driver or a shared library that is missing here may well be on the compute nodes."""
    is_absent = text.startswith(("No module named", "cannot import name"))
    if not (
        is_absent
        or kind == "SyntaxError"
        or (kind == "AttributeError" and text.startswith("module "))
    ):
        return False
    top = (name or "").partition(".")[0]
    compiled = (module for each in run.manifest.extensions for module in each.modules)
    # The project's code is not on the path here, and a library may import it.
    if top and (
        top in ("bundler", *compiled)
        or any(
            top in re.split(r"[/.]", s.place)
            for s in run.manifest.sources
            if s.place.endswith((".py", ".so"))
        )
    ):
        return False
    is_own_fault = is_absent and bool(name) and f"{each.module}.".startswith(f"{name}.")
    return is_own_fault or not each.after_setup


def _fix(each: SureImport, kind: str, text: str, name: str | None) -> str:
    if kind == "ModuleNotFoundError" and not f"{name}.".startswith(
        f"{each.module.partition('.')[0]}."
    ):
        return f"name the distribution that holds {name} with --require, or choose another --python"
    return "fix the import, or choose a version that has it: --require NAME==VERSION, or --python"


def _passed_file(run: Run, venv: Path) -> Path:
    """Our own venv never changes. One of the host's does, whenever something is installed in it."""
    if not run.spec.venv:
        return venv / "IMPORTED"
    contents = sorted(map(str, venv.glob("lib/*/site-packages/*-info")))
    return Path(run.spec.root, "imported", records.identify([str(venv), contents]))


def _statement(each: SureImport) -> str:
    return (
        f"from {each.module} import {', '.join(each.names)}"
        if each.names
        else f"import {each.module}"
    )


def _without_path(text: str) -> str:
    return re.sub(r" \(/.*\)$", "", text)
