"""The test cluster: real Slurm, sshd and Lmod, which `lab` starts in namespaces."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import CHECKOUT
from tests.support.packages import make_venv, site_packages
from tests.support.pythons import unavailable
from tests.support.user import eventually

SCRIPT = Path(__file__).with_name("lab")
SOFTWARE = Path("/var/lib/bundle-lab-software")
# Without paramiko, which shows that none is used there.
CLIENT_NEEDS = (
    "click",
    "cryptography",
    "libcst",
    "packaging",
    "pathspec",
    "platformdirs",
    "tomlkit",
    "tqdm",
    "tree-sitter",
    "tree-sitter-bash",
    "uv",
    "zlib-ng",
)
FORGETFUL = "echo 'slurm_load_jobs error: Invalid job id specified'; exit 1"  # As squeue.
PEERS = ("submitit", "slurminade", "pyslurmutils")


class Lab:
    wheels = SOFTWARE / "wheels"
    python = SOFTWARE / "python-3.12/bin/python3"
    password = "correct horse $5"

    def __init__(self, suffix=""):
        # Each of pytest's workers has a cluster to itself, and so must a second run at the same time.
        run = os.environ.get("BUNDLE_TESTS_LAB", "bundle-tests")
        self.name = run + os.environ.get("PYTEST_XDIST_WORKER", "") + suffix
        self.folder = Path("/var/lib", self.name)

    def command(self, *arguments):
        return ["env", f"LAB_NAME={self.name}", str(SCRIPT), *map(str, arguments)]

    def as_root(self, host, *words):
        command = self.command("on", host, *words)
        done = subprocess.run(command, cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def shell(self, host, script, user="alice"):
        lines = self.as_root(host, "runuser", "-l", user, "-c", script).splitlines()
        return [line for line in lines if not line.startswith(("Welcome", "Hello"))]

    @contextmanager
    def stale_caches(self, seconds=30):
        """A name that a host has missed stays missing, whatever it opens meanwhile."""
        (self.folder / "etc/stale").write_text(str(seconds))
        try:
            yield
        finally:
            (self.folder / "etc/stale").unlink()

    @contextmanager
    def quota_left(self, kilobytes):
        """For the run directories."""
        runs = self.folder / "home/alice/.bundle/runs"

        def shrink():
            """The remount fails if a job has written since the usage was measured."""
            size = shutil.disk_usage(runs).used + kilobytes * 1024
            return subprocess.run(["mount", "-o", f"remount,size={size}", runs]).returncode == 0

        eventually(shrink, 10, 0)
        try:
            yield
        finally:
            subprocess.run(["mount", "-o", "remount,size=1g", runs], check=True)

    @contextmanager
    def stalled_accounting(self):
        pid = (self.folder / "pid/slurmdbd").read_text().strip()
        self.as_root("login", "kill", "-STOP", pid)
        try:
            yield
        finally:
            self.as_root("login", "kill", "-CONT", pid)

    @contextmanager
    def site_rule(self, lua):
        (self.folder / "etc/policy.lua").write_text(lua)
        try:
            yield
        finally:
            (self.folder / "etc/policy.lua").write_text("")

    def leftovers(self):
        """The user's processes and temporary files on the compute nodes."""
        script = "ps -u alice -o args=; ls -A /tmp /dev/shm | grep -v '^/' | grep ."
        commands = (self.command("on", node, "sh", "-c", script) for node in ("node1", "node2"))
        return "".join(
            subprocess.run(c, cwd="/", capture_output=True, text=True).stdout for c in commands
        )

    def becomes_clean(self):
        with suppress(AssertionError):
            eventually(
                lambda: not self.leftovers() and not self.shell("login", "squeue -h"), 45, 0.3
            )
        assert (self.leftovers(), self.shell("login", "squeue -h")) == ("", [])

    def power_cycle(self, node):
        """Slurm is told at once, as a health check would tell it. By itself it takes minutes."""
        told = ("on", "login", "scontrol", "update", f"nodename={node}")
        for step in (("stop", node), (*told, "state=down", "reason=power"), ("start", node)):
            subprocess.run(self.command(*step), cwd="/", check=True)
        eventually(
            lambda: self.shell("login", f"sinfo -h -p cpu -n {node} -o %t") in (["idle"], ["mix"]),
            pause=0.3,
        )

    def install_client(self):
        """For a user on the login node, who can read neither the checkout nor our Python."""
        home = self.folder / "home/alice"
        shutil.copytree(CHECKOUT / "fixtures/jobs", home / "project")
        (home / "project/pyproject.toml").touch()
        for own in ("project", "project/pyproject.toml"):
            shutil.chown(home / own, 4201)
        links = f"find_links = ['{self.wheels}']"
        (home / "project/pyproject.toml").write_text(
            f"[tool.bundle.clusters.curnagl]\nhost = 'local'\n{links}\n[tool.bundle.clusters.local]\n{links}"
        )
        tool = make_venv(
            home / "tool", "ray", *CLIENT_NEEDS, *PEERS, python=self.python, links=[self.wheels]
        )
        for package in ("bundler", "runner/bundle_runner"):
            shutil.copytree(CHECKOUT / package, site_packages(tool) / package.rpartition("/")[2])
        subprocess.run(
            [
                tool / "bin/python",
                "-m",
                "compileall",
                "-qq",
                *site_packages(tool).glob("bundle*"),
                site_packages(tool) / "libcst",
            ]
        )
        return tool / "bin/python"

    def configure(self, user, /, **settings):
        """Points the `curnagl` preset at the lab. Values are TOML."""
        base = {
            "host": "'login'",
            "ssh_config": f"'{self.folder}/etc/ssh_config'",
            "find_links": f"['{self.wheels}']",
        }
        lines = [f"{key} = {value}" for key, value in (base | settings).items()]
        user.write(
            {
                "../config/bundle/config.toml": "\n".join(
                    ["cluster = 'curnagl'", "[clusters.curnagl]", *lines]
                )
            }
        )
        return user


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def lab():
    yield from running(Lab())


def require_software():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        unavailable("the test cluster needs root, on Debian or Ubuntu")
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
        unavailable("the test cluster needs namespaces, which this container forbids")
    subprocess.run([SCRIPT, "equip"], check=True)


def running(lab, **settings):
    require_software()
    try:
        subprocess.run(lab.command("up"), check=True, env=os.environ | settings)
        yield lab
    finally:
        subprocess.run(lab.command("down"), check=True)


@pytest.fixture(scope="session")
def laptop_venv(tmp_path_factory):
    require_software()
    return make_venv(
        tmp_path_factory.mktemp("laptop"),
        "ray",
        "scikit-learn",
        python=Lab.python,
        links=[Lab.wheels],
    )


@pytest.fixture(scope="session")
def shared_logins(tmp_path_factory):
    return tmp_path_factory.mktemp("logins")


@pytest.fixture
def laptop(request, lab, laptop_venv, shared_logins, user, tmp_path, monkeypatch):
    """A user on the lab's laptop, from which only the cluster can be reached."""
    if not request.node.get_closest_marker("own_login"):
        (tmp_path / "home/state").mkdir(0o700, parents=True)
        (tmp_path / "home/state/ssh").symlink_to(shared_logins)
    monkeypatch.setenv("VIRTUAL_ENV", str(laptop_venv))
    monkeypatch.setenv("PIP_FIND_LINKS", str(lab.wheels))
    user.prefix = lab.command("on", "laptop")
    yield lab.configure(user.copy("jobs"))
    # What a failed test left in the lab's queue would fail the tests after it too.
    subprocess.run(lab.command("on", "login", "scancel", "--user=alice"), cwd="/")


@pytest.fixture(scope="session")
def login_python(lab):
    return lab.install_client()


@pytest.fixture
def wrapping(lab):
    """Puts a script in front of one of Slurm's commands."""
    home = lab.folder / "home/alice"

    @contextmanager
    def wrap(command, script):
        (home / "front").mkdir()
        (home / "front").chmod(0o777)
        (home / "front" / command).write_text(f"#!/bin/bash\n{script}\n")
        (home / "front" / command).chmod(0o755)
        (home / ".bash_profile").write_text("PATH=~/front:$PATH\n")
        try:
            yield home
        finally:
            shutil.rmtree(home / "front")
            (home / ".bash_profile").unlink()

    return wrap


@pytest.fixture(scope="session")
def torch_venv(lab, tmp_path_factory):
    wanted = ("torch", "pytorch-lightning", "accelerate", "mpi4py", "mpich")
    folder = tmp_path_factory.mktemp("torch")
    return make_venv(folder, *wanted, python="/usr/bin/python3", links=[lab.wheels])


@pytest.fixture
def trainer(lab, laptop, torch_venv, monkeypatch):
    """The laptop's user, with the launchers' libraries installed."""
    monkeypatch.setenv("VIRTUAL_ENV", str(torch_venv))
    yield laptop.copy("launchers")
    for node in ("node1", "node2"):  # These libraries leave files behind.
        lab.as_root(node, "sh", "-c", "rm -rf /tmp/torch* /tmp/pymp* /dev/shm/*")
