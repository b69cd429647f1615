import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.backends.conformance import SLEEPER, Conformance
from tests.backends.sky import cloud as stand_in
from tests.support.user import eventually, read_until

GATED = """
    import os, time
    def run():
        print("waiting")
        while not os.path.exists(os.path.expanduser("~/gate")):
            time.sleep(0.1)
        with open("large", "wb") as file:
            file.write(bytes(range(256)) * 40_000)
        return os.environ.get("KEY")
"""


@pytest.fixture
def cloud(lab, tmp_path, monkeypatch):
    socket = lab.folder / "sky.socket"
    socket.unlink(missing_ok=True)
    monkeypatch.setenv("STAND_IN_SKY", str(socket))
    cloud = stand_in.Cloud(lab, socket)
    yield cloud
    cloud.close()


@pytest.fixture
def rent(lab, laptop, cloud, tmp_path, monkeypatch):
    """Writes the profile. Values are TOML."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{stand_in.HERE}:{os.environ['PATH']}")
    monkeypatch.setenv("BUNDLE_YES", "1")

    def configure(**settings):
        lines = ["cluster = 'cloud'", "[clusters.cloud]", "scheduler = 'skypilot'"]
        lines += [f"find_links = ['{lab.wheels}']", "[clusters.cloud.backend]"]
        lines += [f"{key} = {value}" for key, value in ({"provider": "'aws'"} | settings).items()]
        return laptop.write({"../config/bundle/config.toml": "\n".join(lines)})

    return configure


def ship_gated(user, *flags, env=None):
    job = user.write({"main.py": GATED}).json("ship", "main:run", "--detach", *flags, env=env)
    return job["job"]


def open_the_gate(cluster):
    (cluster.folder / "disk0/gate").touch()
    eventually(lambda: list(cluster.folder.glob("disk0/.bundle/runs/*/calls/0/outcome.json")))


def launched(cloud):
    return [cluster.task for cluster in cloud.requests.values()]


class TestSkyPilot(Conformance):
    resumes = False
    backend = "skypilot"
    time_limit = "2s"

    @pytest.fixture
    def site(self, rent, cloud):
        yield rent()
        assert cloud.clusters == {}  # However the job has ended.


def test_nothing_is_rented_until_the_price_is_agreed(rent, cloud):
    user = rent(gpu="'L4'")
    arguments = ("ship", "work:echo", "--gpus", 4, "--nodes", 2)
    said = user.refused(*arguments, env={"BUNDLE_YES": ""})
    assert "2 x g6.12xlarge (48 CPUs, 192 GB, L4:4) on AWS (us-east-1) costs $9.20 an hour" in said
    assert "BUNDLE_YES=1" in said
    user.write({"sweep.yaml": "target: work:echo\nconfig: {value: 0}\nsweep: {value: [1]}"})
    assert "has no sweeps" in user.refused("sweep", "sweep.yaml")
    assert launched(cloud) == []


def test_a_result_outlasts_the_idle_stop_and_the_machine(rent, cloud, tmp_path):
    user = rent()
    job = ship_gated(user, "--secret", "KEY", env={"KEY": "s3cret"})
    cluster = cloud.only
    assert cluster.task["resources"]["infra"] == "aws/us-east-1"  # Where the price was for.
    assert "s3cret" not in str([cluster.task, cloud.heard])
    eventually(lambda: "waiting" in user.bundle("logs", job).stdout)
    cloud.let_the_idle_time_pass()
    assert cluster.state == "UP"

    open_the_gate(cluster)
    eventually(lambda: cluster.is_idle)
    cloud.let_the_idle_time_pass()
    assert cluster.state == "STOPPED"
    (obstacle := tmp_path / f"home/state/machines/{cluster.name}/files").touch()
    said = user.refused("result", job, expect=3)
    assert "starting it to fetch the result" in said
    assert "cannot be copied" in said
    assert cloud.only.state == "UP"
    obstacle.unlink()
    assert "s3cret" in user.bundle("result", job).stdout
    assert cloud.clusters == {}

    cloud.heard.clear()
    user.bundle("pull", job, "--to", "out")
    assert os.listdir(user.folder / "out") == ["large"]
    assert (user.folder / "out/large").read_bytes() == bytes(range(256)) * 40_000
    assert cloud.heard == []
    assert not list((tmp_path / "home").rglob("secrets.json"))


def test_a_machine_that_cannot_be_stopped_waits_with_the_result(rent, cloud):
    user = rent(spot="true")
    job = ship_gated(user)
    cluster = cloud.only
    open_the_gate(cluster)
    other = ship_gated(rent(spot="true", hold="'1s'"))
    impatient = cloud.clusters[f"bundle-{other}"]
    open_the_gate(impatient)
    eventually(lambda: impatient.is_idle)
    cloud.let_the_idle_time_pass()
    assert cloud.only is cluster
    lost = user.json("result", other, expect=3)
    assert lost["state"] == "lost"
    assert "its machine is gone" in lost["error"]["message"]

    # If it cannot be deleted, the result still comes, and the idle timer does the rest.
    cloud.faults.add("no down")
    assert f"run `sky down bundle-{job}`" in user.bundle("result", job).stderr
    eventually(lambda: cluster.is_idle)
    cloud.let_the_idle_time_pass()
    assert cloud.clusters == {}


def test_a_kept_machine_stays_and_takes_the_users_key(lab, rent, cloud, tmp_path):
    key = tmp_path / "my key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path(f"{key}.pub").unlink()
    user = rent(keep="true", key_file=f"'{key}'")
    done = user.bundle("ship", "work:fail", expect=1)
    cluster = cloud.only
    assert f"`sky down {cluster.name}` deletes it" in done.stderr
    ssh = ["ssh", "-F/dev/null", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
    ssh += ["-oBatchMode=yes", "-i", str(key), "-p", str(cluster.port), "alice@node1", "true"]
    user.execute([*user.prefix, *ssh])
    assert "ship it again" in user.refused("retry")


def test_a_failure_before_the_job_deletes_the_machine(rent, cloud):
    user = rent()
    assert "no-such-venv" in user.refused("ship", "work:echo", "--venv", "no-such-venv", expect=3)
    cloud.faults.add("sold out")
    assert "Failed to provision" in user.refused("ship", "work:echo", expect=3)
    cloud.faults = {"no apt"}
    assert "apt-get: command not found" in user.refused("ship", "work:echo", "--nodes", 2, expect=3)
    assert (len(launched(cloud)), cloud.clusters) == (3, {})


def test_a_slow_start_is_called_off(rent, cloud):
    cloud.faults.add("slow")
    said = rent(startup_timeout="'2s'").refused("ship", "work:echo", expect=3)
    assert "did not start within 2s" in said
    assert [words[:2] for words in cloud.heard][-2] == ["api", "cancel"]
    assert cloud.clusters == {}


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_ctrl_c_deletes_the_machine(rent, cloud, moment):
    cloud.faults.update({"slow"} if moment == "starting" else ())
    user = rent().write({"main.py": SLEEPER})
    user.command = ["sh", "-c", 'echo $$ >pid; exec "$@"', "sh", *user.command]
    with user.start("ship", "main:run") as ship:
        if moment == "running":
            read_until(ship.stderr, "asleep")
        eventually(lambda: cloud.clusters)
        pid = (user.folder / "pid").read_text().strip()
        user.execute([*user.prefix, "kill", f"-{signal.SIGINT.value}", pid])
        ship.communicate()
    assert (ship.returncode, cloud.clusters) == (130, {})
