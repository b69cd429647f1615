import json
import os
import subprocess
import sys
import time

import pytest

from bundle_runner.errors import BundleError, HostError
from bundler.backends.base import Credentials, Rental
from bundler.backends.registry import backend_named
from bundler.backends.scheduler import Task
from bundler.backends.skypilot.machine import LocalCopy
from bundler.backends.skypilot.request import (
    Quote,
    SkyPilotSettings,
    describe_terms,
    read_quote,
    read_state,
    render_task,
)
from bundler.backends.skypilot.scheduler import SkyPilot
from bundler.backends.skypilot.sky import Sky
from bundler.config.clusters import Address
from bundler.config.resources import Resources
from bundler.transport.agent import Agent
from bundler.transport.base import ConnectionLost
from bundler.transport.processes import LocalLink
from tests.support import CHECKOUT
from tests.support.packages import run_uv
from tests.support.pythons import unavailable

RELEASE = "0.14.1"
QUOTE = Quote("AWS (us-east-1a)", "g6.xlarge", "4", "16", "L4:1", 0.8)
TABLE = " AWS (us-east-1)   m6i.large   2   8   -   0.10   ✔\n"


def backend(host="cloud", **settings):
    table = json.dumps({"provider": "aws"} | settings)
    return backend_named("skypilot", Address("cloud", host, scheduler="skypilot", backend=table))


@pytest.fixture
def recording_sky(tmp_path, monkeypatch):
    """A program that writes its words down, and has an answer for every question."""
    monkeypatch.setenv("BUNDLE_HOME", str(tmp_path))
    program = tmp_path / "sky"
    program.write_text(
        f'#!/bin/sh\necho "$*" >>{tmp_path}/heard\n'
        f'[ "$1 $2" = "api logs" ] && [ -e {tmp_path}/slow ] && exec sleep 60\n'
        f"echo '{TABLE}Submitted sky.launch request: 1'; echo '[]'\n"
    )
    program.chmod(0o755)
    return str(program), lambda: list(map(str.split, (tmp_path / "heard").read_text().splitlines()))


@pytest.fixture
def real_skypilot():
    """Its Python, with no way out: SkyPilot probes clouds, and reports on its use."""
    alone = ["unshare", "--net"]
    if sys.platform != "linux" or subprocess.run([*alone, "true"]).returncode:
        unavailable("SkyPilot is run only in a network namespace, which needs root on Linux")
    venv = CHECKOUT / f".cache/skypilot-{RELEASE}"
    if not (venv / "whole").exists():
        run_uv("venv", "--clear", "--no-project", "--python", sys.executable, venv)
        run_uv("pip", "install", "--python", venv, f"skypilot=={RELEASE}")
        (venv / "whole").touch()
    return [*alone, venv / "bin/python"]


def test_skypilot_itself_takes_our_tasks_and_commands(real_skypilot, recording_sky, tmp_path):
    program, heard = recording_sky
    sky, task = Sky("bundle-0a1b2c3d", SkyPilotSettings("aws", sky=program), {}), tmp_path / "task"
    sky.price(task), sky.state(), sky.restart(), sky.keep_alive_log(), sky.delete()
    sky.launch(task, time.monotonic() + 100)
    (tmp_path / "slow").touch()
    with pytest.raises(TimeoutError):
        sky.launch(task, 0)
    sky.call_off()
    assert ["api", "cancel", "--yes", "1"] in heard()
    asked = Resources(nodes=2, cpus=4, gpus=1, mem="1500M")
    settings = [
        SkyPilotSettings("aws", instance_type="g6.xlarge", spot=True, disk_gb=100, hold="1d"),
        SkyPilotSettings("gcp", gpu="L4", region="us-central1", keep=True),
        SkyPilotSettings("azure", gpu="T4", idle="90s"),
    ]
    given = {
        "commands": heard(),
        "tasks": [render_task(each, asked, "ssh-ed25519 AAAA", QUOTE) for each in settings],
        "priced": render_task(SkyPilotSettings("lambda", gpu="A10"), asked),
    }
    done = subprocess.run(
        [*real_skypilot, CHECKOUT / "tests/backends/sky/offline.py"],
        input=json.dumps(given),
        env={
            "HOME": str(tmp_path),
            "PATH": os.environ["PATH"],
            "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (tmp_path / "table").write_text(done.stdout)
    (tmp_path / "sky").write_text(f"#!/bin/sh\n/bin/cat {tmp_path}/table\n")
    quote = read_quote(sky.price(task), asked)
    assert quote == Quote("Lambda (us-east-1)", "gpu_1x_a10", "30", "200", "A10:1", 1.51)


@pytest.mark.parametrize(
    ("place", "infra"),
    [
        ("AWS (us-east-1a)", "us-east-1"),
        ("GCP (us-central1-a)", "us-central1"),
        ("Azure (eastus2)", "eastus2"),
        ("Azure (centralindia)", "centralindia"),
    ],
)
def test_the_launch_keeps_to_the_region_and_price_that_were_agreed(place, infra):
    quote = Quote(place, "large", "2", "8", "-", 1.0)
    resources = render_task(SkyPilotSettings("aws"), Resources(nodes=2), "", quote)["resources"]
    assert (resources["infra"], resources["max_hourly_cost"]) == (f"aws/{infra}", 0.5025)


@pytest.mark.parametrize(
    ("settings", "autostop", "told"),
    [
        ({"provider": "aws"}, {"idle_minutes": 10, "down": False}, "stopped after 10 idle minutes"),
        (
            {"provider": "gcp", "spot": True, "idle": "61s"},
            {"idle_minutes": 2, "down": False},
            "stopped after 2",
        ),
        ({"provider": "lambda"}, {"idle_minutes": 10, "down": True}, "with the result after 24h"),
        (
            {"provider": "azure", "spot": True, "hold": "2h"},
            {"idle_minutes": 10, "down": True},
            "with the result after 2h",
        ),
        ({"provider": "lambda", "keep": True}, None, "billed until you delete it"),
    ],
)
def test_the_question_says_what_becomes_of_an_idle_machine(settings, autostop, told):
    settings = SkyPilotSettings(**settings)
    assert render_task(settings, Resources())["resources"].get("autostop") == autostop
    assert told in describe_terms(settings, QUOTE, 1)


def test_a_no_rents_nothing(recording_sky, tmp_path):
    program, heard = recording_sky
    rental = Rental("1", Resources(), Credentials({}), print, lambda question: False)
    with pytest.raises(BundleError, match="nothing was rented"):
        backend(sky=program).provision(rental)
    assert [words[:2] for words in heard()] == [["launch", "--dryrun"]]
    assert list((tmp_path / "state/machines").iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "asked", "message"),
    [
        ({"provider": "moon"}, {}, "clusters.cloud.backend: provider must be"),
        ({"regoin": "x"}, {}, "did you mean 'region'"),
        ({"gpu": "L4:2"}, {}, "count them with --gpus"),
        ({"idle": "soon"}, {}, "clusters.cloud.backend: idle 'soon'"),
        ({"hold": "1h"}, {}, "these can"),
        ({"provider": "lambda", "spot": True}, {}, "no spot"),
        ({"key_file": __file__}, {}, "not a readable key"),
        ({"host": "login"}, {}, "clusters.cloud.host is set"),
        ({"sky": "/no/sky"}, {}, "uv tool install"),
        ({}, {"gpus": 1}, "which GPUs"),
        ({"instance_type": "m6i.large"}, {"gpus": 1}, "fewer GPUs"),
    ],
)
def test_a_bad_profile_is_named_before_any_question(recording_sky, settings, asked, message):
    cloud = backend(**{"sky": recording_sky[0]} | settings)
    with pytest.raises(BundleError, match=message):
        cloud.check() or cloud.provision(
            Rental("1", Resources(**asked), Credentials({}), print, None)
        )


def test_what_cannot_be_read_is_not_taken_for_a_price_or_a_lost_machine():
    with pytest.raises(HostError, match="named no price"):
        read_quote("Considered resources: none", Resources())
    with pytest.raises(HostError, match="cannot be read"):
        read_state("NAME  STATUS\nbundle-1  UP", "bundle-1")


def test_a_machine_whose_laptop_went_before_the_job_goes_idle_and_takes_no_job(tmp_path):
    run = render_task(SkyPilotSettings("lambda"), Resources())["run"]
    variables = {"HOME": str(tmp_path), "SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "x"}
    with subprocess.Popen(["bash", "-c", run], env=os.environ | variables) as script:
        while script.poll() is None:
            for path in tmp_path.rglob("*"):
                os.utime(path, (0, 0))
            time.sleep(0.05)
    task = Task("1", "f", str(tmp_path), ("python3",), Resources(), (), (), False)
    submit = SkyPilot().plan(task).submit.argv
    done = subprocess.run(submit, env=os.environ | variables, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"the machine has gone idle: ship again\n")


def test_a_copy_that_was_cut_off_goes_on_where_it_was(tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "large").write_bytes(content := os.urandom(1 << 20) * 17)
    (run / "empty").touch()
    offsets = []

    class Flaky(Agent):
        def read(self, spans):
            offsets.extend(span.offset >> 20 for span in spans if span.path.endswith("large"))
            if offsets == [0, 8]:
                offsets.append("cut")
                raise ConnectionLost("cut")
            return super().read(spans)

    machine, copy = Flaky("m", LocalLink(), sys.executable, True), LocalCopy("m", tmp_path)
    with pytest.raises(ConnectionLost):
        copy.fetch(machine, str(run))
    copy.fetch(machine, str(run))
    assert offsets == [0, 8, "cut", 8, 16]
    assert copy.files_in(str(run)) == machine.files_in(str(run))
    assert (tmp_path / f"files/{run}/large").read_bytes() == content
