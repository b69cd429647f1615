"""Other Python versions, for the tests that cross them."""

import os
from pathlib import Path

import pytest

from bundle_runner.errors import HostError
from bundle_runner.venvs.interpreters import find_interpreter


def find_python(version):
    try:
        installed = map(
            str, Path("/var/lib/bundle-lab-software").glob(f"python-{version}/bin/python3")
        )
        return find_interpreter(version, list(installed)).path
    except HostError:
        unavailable(f"needs Python {version}: install it with pyenv, uv or conda")


def unavailable(reason):
    """CI installs everything, so there a test may not skip."""
    if os.environ.get("BUNDLE_TESTS_MAY_SKIP") == "0":
        pytest.fail(reason)
    pytest.skip(reason)
