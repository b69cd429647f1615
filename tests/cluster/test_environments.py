"""conda on a cluster with no network, and venvs on the nodes' own disks."""

import pytest

from bundle_runner.venvs.conda import micromamba_for
from bundler.pin.conda.channels import download
from tests.support.conda import SMALL, activate, make_conda_environment, mirror_of, serving

WHERE = """
    import subprocess, sys, attr
    PROBE = "import attr, platform; print(platform.node(), attr.__file__.startswith('/tmp/'))"
    def run():
        return sorted(subprocess.check_output(["srun", sys.executable, "-c", PROBE], text=True).splitlines())
    def here():
        return attr.__file__
"""


def test_conda_packages_are_sent_to_a_host_that_cannot_fetch_them(
    lab, laptop, tmp_path, monkeypatch
):
    mirror = mirror_of(SMALL)
    laptop.write({"main.py": "import pycosat\ndef run(): return pycosat.solve([[-1]])"})
    with serving(mirror) as address:
        prefix = make_conda_environment(tmp_path / "lab", mirror, address, "python", "pycosat")
        activate(prefix, monkeypatch)
        built = laptop.build()
        # The lab's laptop cannot reach this server either, so its cache is filled from here.
        pins = built.manifest.conda
        download([*pins, micromamba_for(pins, "linux-x86_64")])
    first = laptop.bundle("ship", built.path)
    assert first.stdout == "[-1]\n"
    assert "cannot fetch the conda packages" in first.stderr
    assert "reused" in laptop.bundle("ship", built.path).stderr


def test_stage_env_keeps_one_archive_and_unpacks_it_on_each_node(lab, laptop):
    lab.configure(laptop, stage_env="true", root="'~/staged'")
    laptop.write({"main.py": WHERE})
    assert laptop.json("ship", "main:here")["result"].startswith("/tmp/bundle-venvs-")
    spread = laptop.json("ship", "main:run", "--nodes", 2, "--no-ray")["result"]
    assert spread == ["node1 True", "node2 True"]
    assert laptop.json("ship", "main:here", "--nodes", 2, "--per", "node")["state"] == "succeeded"
    stored = [path for path in lab.folder.glob("home/alice/staged/envs/**/*") if path.is_file()]
    assert "venv.tar" in {path.name for path in stored}
    assert len(stored) < 10
    lab.becomes_clean()


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [("'/no/such/disk'", 3, "stage_env cannot use /no/such/disk"), ("'$TMPDIR'", 2, "plain path")],
)
def test_a_stage_env_that_cannot_work(lab, laptop, value, code, expected):
    lab.configure(laptop, stage_env=value, root="'~/staged'")
    assert expected in laptop.refused("ship", "work:echo", expect=code)


def test_stage_env_is_suggested_on_lustre(lab, laptop, wrapping):
    flags = ("alice@login", "--ssh-config", lab.folder / "etc/ssh_config")
    with wrapping("stat", '[ "$1" = -f ] && echo lustre || exec /usr/bin/stat "$@"'):
        assert "Lustre" in laptop.bundle("cluster", "add", "alps", *flags).stdout
