"""The runner keeps to Python 3.9, and what starts before any module is loaded to 3.6."""

import ast

import pytest

from bundler.contents.gathering import runner_zip
from tests.support import CHECKOUT
from tests.support.pythons import find_python

IMPORT_ALL = """
import importlib, sys, zipfile
sys.path.insert(0, "runner.pyz")
for name in zipfile.ZipFile("runner.pyz").namelist():
    # The second is the laptop's alone, and the third loads only in the job below.
    if name not in ("__main__.py", "bundler/compat/_sites.py", "bundle_runner/guard/hooks.py"):
        importlib.import_module(name[:-3].replace("/__init__", "").replace("/", "."))
"""


def test_every_module_loads_and_calls_are_made(user):
    python = find_python("3.9")
    user.write(
        {
            "runner.pyz": runner_zip(),
            "pyproject.toml": f"[tool.bundle]\npython = '3.9'\n[tool.bundle.clusters.local]\npython = '{python}'",
        }
    )
    user.execute([python, "-c", IMPORT_ALL])
    done = user.script("""
        import sys, bundler

        @bundler.remote(parallel=2, time="1m", retries=1)
        def minors(count):
            out = []
            for n in range(count):
                out.append(abs(n) + sys.version_info.minor)
            return out

        with bundler.Executor(max_workers=1) as pool:
            print(minors(2), pool.submit(lambda: sys.version_info.minor).result())
    """)
    assert done.stdout == "[9, 10] 9\n"


@pytest.mark.parametrize(
    "name",
    [
        "bootstrap",
        *map("scripts/{}".format, ["agent", "callback", "data_store", "garbage", "relay"]),
        *map("scripts/{}".format, ["disk_usage", "metric_files"]),
    ],
)
def test_the_first_to_start_are_valid_in_3_6(name):
    assert ast.parse(
        (CHECKOUT / f"runner/bundle_runner/{name}.py").read_text(), feature_version=(3, 6)
    ).body
