"""Rules about the code itself."""

import ast
import re
import subprocess
import sys

import pytest

import bundler
from bundle_runner import in_job
from bundler.cli import COMMANDS
from bundler.scan.findings import WARNING_CODES
from tests.support import CHECKOUT

LAYERS = [
    "config",
    "project",
    "scan",
    "pin",
    "serialize",
    "archive",
    "contents",
    "report",
    "trace",
    "transport",
    "transfer",
    "backends",
    "jobs",
    "launch",
    "parallel",
    "sweeps",
    "api",
    "compat",
    "cli",
]


def imports(folder):
    for file in (CHECKOUT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((file.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((file.name, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    used = {
        name.split(".")[1] for _, name in imports(f"bundler/{layer}") if name.startswith("bundler.")
    }
    # A job that has ended may be launched again, by `retry` or by --escalate.
    allowed = [*LAYERS[: LAYERS.index(layer) + 1], *(["launch"] if layer == "jobs" else [])]
    assert used <= set(allowed)


def test_the_runner_keeps_to_the_standard_library_outside_the_venv():
    own = {*sys.stdlib_module_names, "annotationlib", "bundle_runner"}  # That is new in 3.14.
    foreign = {(file, name) for file, name in imports("runner") if name.split(".")[0] not in own}
    assert {file for file, _ in foreign} == {
        *("pickler.py", "revive.py", "ray_driver.py"),
        *("points.py", "tuning.py", "hydra_jobs.py", "notebook.py"),
        *("hub.py", "fetching.py", "command_trials.py"),
    }


def test_a_job_is_given_every_public_name():
    assert in_job.__all__ == bundler.__all__
    assert all(getattr(module, name) for module in (bundler, in_job) for name in bundler.__all__)


@pytest.mark.parametrize("module", ["bundler", "bundler.cli", "bundler.cli.commands.inspect"])
def test_light_commands_load_no_heavy_library(module):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert not {"libcst", "paramiko", "dill"} & set(loaded.split())


def test_every_warning_code_is_listed_and_documented():
    source = "".join(file.read_text() for file in (CHECKOUT / "bundler").rglob("*.py"))
    raised = re.findall(
        r'report\(\s*(?:"warning"|severity|_severity\(need\)),\s*"([a-z-]+)"', source
    )
    assert set(raised) == set(WARNING_CODES)
    manual = (CHECKOUT / "docs/reference/bundling.md").read_text()
    assert [code for code in WARNING_CODES if f"`{code}`" not in manual] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(user, command):
    assert f"bundle {command}" in user.bundle(command, "--help").stdout.partition("Example:")[2]


@pytest.mark.parametrize(
    "code", ["from bundler.cli import main; main()", "import bundler; bundler.remote"]
)
def test_windows_is_told_to_use_wsl(code):
    windows = "import sys, click, json; sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None)"
    done = subprocess.run(
        [sys.executable, "-c", f"{windows}; {code}"], capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1].endswith("on Windows, install it inside WSL")
    assert "main" not in code or len(done.stderr.splitlines()) == 1
