import importlib
import os
import weakref
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings
from xdist.scheduler import LoadScopeScheduling

from tests.support import CHECKOUT, WHEELS
from tests.support.packages import fetch_wheels, make_venv
from tests.support.user import User

pytest.register_assert_rewrite("tests.backends.conformance")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Otherwise the Hub's client would ask the real Hub which tools there are, to name this one.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
importlib.import_module("huggingface_hub.constants")

_CLUSTERS = 3  # Each costs its start, and venvs of its own.
_THE_DEVELOPERS = (
    "BUNDLE_",
    "CONDA_",
    "CURNAGL_",
    "GITHUB_",
    "HF_",
    "PIP_",
    "PYTHONPATH",
    "SSH_",
    "UV_INDEX",
)


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        fetch_wheels()


def pytest_collection_modifyitems(items):
    """The largest modules start first, so that the workers end together."""
    sizes = Counter(item.path for item in items)
    # The one test of faults takes as long as a large module.
    items.sort(key=lambda item: (item.path.stem != "test_faults", -sizes[item.path], item.path))


class ClustersOnSomeWorkers(LoadScopeScheduling):
    """Cluster tests often wait, so one worker keeps a core busy with the others."""

    def _assign_work_unit(self, node):
        has_cluster = int(node.gateway.id.removeprefix("gw")) < _CLUSTERS
        own = (name for name in self.workqueue if name.startswith("tests/cluster/") == has_cluster)
        if name := next(own, None):
            self.workqueue.move_to_end(name, last=False)
        super()._assign_work_unit(node)


def pytest_xdist_make_scheduler(config, log):
    return ClustersOnSomeWorkers(config, log) if config.getvalue("dist") == "loadscope" else None


@pytest.fixture(scope="session")
def research_venv(tmp_path_factory):
    packages = ["attrs", "numpy", "openpyxl", "pandas", "pg8000", "pyyaml", "sqlalchemy"]
    return make_venv(tmp_path_factory.mktemp("research"), *packages)


@pytest.fixture(scope="session")
def shared_root(tmp_path_factory):
    """The venvs and the runner of local jobs, which the tests share so as to compile them once."""
    root = tmp_path_factory.mktemp("root")
    for name in ("envs", "runners"):
        (root / name).mkdir()
    return root


@pytest.fixture
def user(request, tmp_path, monkeypatch, research_venv, shared_root):
    """In an empty project, with a venv active, no configuration and no network."""
    for name in [n for n in os.environ if n.startswith(_THE_DEVELOPERS) and "TESTS" not in n]:
        monkeypatch.delenv(name)
    variables = {
        "VIRTUAL_ENV": research_venv,
        "BUNDLE_HOME": tmp_path / "home",
        "BUNDLE_KEEP_LOGIN": "20s",  # Or each test would leave a process for ten minutes.
        "XDG_CONFIG_HOME": tmp_path / "config",
        "UV_CACHE_DIR": CHECKOUT / ".cache/uv",
        "PIP_CACHE_DIR": tmp_path / "pip",
        "PIP_TOOLS_CACHE_DIR": tmp_path / "pip-tools",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": f"{WHEELS} {tmp_path / 'index'}",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    # An earlier test's agent, which has that test's PATH, may not have been collected yet.
    monkeypatch.setattr("bundler.backends.registry._OPEN", weakref.WeakValueDictionary())
    # A test that makes wheels of its own could get another test's, which has the same name.
    shared = ["runners"] if "index" in request.fixturenames else ["runners", "envs"]
    if not request.node.get_closest_marker("own_root"):
        (tmp_path / "home/host").mkdir(parents=True)
        for name in shared:
            (tmp_path / "home/host" / name).symlink_to(shared_root / name)
    return User(tmp_path / "project")


@pytest.fixture
def index(tmp_path):
    """A folder of wheels that the user's pip knows."""
    (tmp_path / "index").mkdir()
    return tmp_path / "index"


@pytest.fixture
def install(tmp_path, index, user, monkeypatch):
    """Makes and activates a venv with just these requirements."""

    def activate(*requirements):
        venv = make_venv(tmp_path / "venv", *requirements, links=[WHEELS, index])
        monkeypatch.setenv("VIRTUAL_ENV", str(venv))
        return venv

    return activate
