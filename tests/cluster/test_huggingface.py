import json
import os
import shutil
import subprocess
import sys

import pytest
import uv

from tests.backends.conformance import SLEEPER, Conformance
from tests.support import CHECKOUT
from tests.support.tidying import assert_tidies_after_the_command_has_ended
from tests.support.user import eventually

PORT = 8470
RESUMING = """
    import bundler
    def run():
        saved = bundler.context().checkpoint_dir / "step"
        if not saved.exists():
            saved.write_text("7")
            raise RuntimeError("the first attempt")
        open("it's 100% a $file", "w").write("out")
        return [saved.read_text(), bundler.context().attempt]
"""


@pytest.fixture(scope="module")
def hub(lab):
    """On the loopback of the lab's laptop."""
    folder = lab.folder / "hub"
    (folder / "bin").mkdir(parents=True)
    shutil.copy(uv.find_uv_bin(), folder / "bin")
    path = f"{lab.python.parent}:{folder}/bin:/usr/bin:/bin"
    server = (sys.executable, CHECKOUT / "tests/backends/hf/hub.py", folder, PORT, path)
    command = lab.command("on", "laptop", "env", f"HF_HOME={folder}/own", *server)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        yield folder
        folder.rename(lab.folder / f"hub-{process.pid}")  # Its sign to end.


@pytest.fixture
def account(hub, tmp_path, monkeypatch):
    """The folder of a new user of the Hub."""
    name = f"user{os.urandom(4).hex()}"
    (hub / name).mkdir()
    monkeypatch.setenv("HF_TOKEN", f"hf_{name}")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{PORT}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    return hub / name


@pytest.fixture
def rent(lab, laptop, account, monkeypatch):
    """Writes the profile. Values are TOML."""
    monkeypatch.setenv("BUNDLE_YES", "1")

    def configure(**settings):
        lines = ["cluster = 'hf'", "[clusters.hf]", "scheduler = 'huggingface'"]
        lines += [f"find_links = ['{lab.wheels}']", "[clusters.hf.backend]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        return laptop.write({"../config/bundle/config.toml": "\n".join(lines)})

    return configure


def requests(account):
    file = account / "requests"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def files_with(text, *folders):
    files = (file for folder in folders for file in folder.rglob("*") if file.is_file())
    return [file.name for file in files if text.encode() in file.read_bytes()]


class TestHuggingFace(Conformance):
    resumes = False
    backend = "huggingface"
    time_limit = "2s"

    @pytest.fixture
    def site(self, rent):
        return rent()


def test_nothing_is_sent_until_the_price_is_agreed(rent, account):
    said = rent().refused("ship", "work:echo", "--gpus", 1, env={"BUNDLE_YES": ""})
    assert f"t4-small (4 CPUs, 15G, 1 x T4) costs {account.name} $0.40 an hour" in said
    assert "None is free at present" in said
    assert list(account.iterdir()) == []


def test_the_request_and_its_secrets(rent, account, tmp_path):
    user, secret = rent(flavor="'cpu-upgrade'", startup_timeout="'5m'"), "it's $s3cret"
    user.write(
        {"main.py": "import os\ndef run(): return [os.environ['KEY'][::-1], os.environ['A']]"}
    )
    flags = ("--secret", "KEY", "--setenv", "A=`b` c", "--image", "docker://python:3.12")
    (account / "lost answer").touch()
    job = user.json("ship", "main:run", *flags, "--name", "my run", env={"KEY": secret})
    assert job["result"] == [secret[::-1], "`b` c"]
    [request] = requests(account)  # Though the first answer never came.
    assert request.pop("secrets") == {"KEY": secret}
    assert (request["flavor"], request["dockerImage"]) == ("cpu-upgrade", "python:3.12")
    assert (request["timeoutSeconds"], request["schedulingTimeoutSeconds"]) == (86400, 300)
    for text in ("s3cret", os.environ["HF_TOKEN"]):
        assert text not in str(request)
        assert files_with(text, account / "buckets", tmp_path / "home") == []


def test_a_retry_goes_on_from_the_checkpoint(rent, tmp_path):
    user = rent().write({"main.py": RESUMING})
    job = user.json("ship", "main:run", expect=1)["job"]
    assert "cpu-basic (2 CPUs, 16G)" in user.refused("retry", job, "--gpus", 1)
    assert user.json("retry", job)["result"] == ["7", 1]
    another_laptop = {"BUNDLE_HOME": str(tmp_path / "elsewhere")}
    user.bundle("pull", job, "--cluster", "hf", "--to", "back", env=another_laptop)
    assert {f.name: f.read_text() for f in (user.folder / "back").iterdir()} == {
        "it's 100% a $file": "out"
    }


def test_a_sweep_keeps_its_points_in_the_bucket(rent, account):
    user = rent().write({"main.py": RESUMING.replace("run()", "run(x)")})
    user.write({"sweep.yaml": "target: main:run\nconfig: {x: 0}\nsweep: {x: [1]}"})
    user.bundle("sweep", "sweep.yaml", expect=1)
    user.bundle("sweep", "sweep.yaml")  # Another container, which needs the first's checkpoint.
    [home] = account.glob("buckets/*/sweeps/*/*/*")
    assert [file.name for file in (home / "work").iterdir()] == ["it's 100% a $file"]


def test_a_container_that_is_killed_is_explained(rent, account):
    user = rent().write({"main.py": SLEEPER})
    job = user.json("ship", "main:run", "--detach")["job"]
    eventually(lambda: files_with("asleep\n", account / "buckets") == ["job.log"])
    (account / "out of memory").touch()
    assert user.json("result", job, expect=3)["state"] == "out_of_memory"


def test_an_image_that_cannot_start_the_job_shows_the_services_log(rent):
    user = rent()
    config = user.folder / "../config/bundle/config.toml"
    config.write_text(config.read_text().replace("find_links", "python = 'python9'\nfind_links"))
    assert "python9: not found" in user.refused("ship", "work:echo", expect=3)


def test_refusals_are_named(rent, account):
    user = rent()
    assert "hf auth login" in user.refused("ship", "work:echo", expect=3, env={"HF_TOKEN": "hf_x"})
    (account / "no credit").touch()
    said = user.refused("ship", "work:echo", "--secret", "KEY", expect=3, env={"KEY": "s3cret"})
    assert "credit balance is insufficient" in said
    assert "s3cret" not in said
    shutil.rmtree(account / "buckets")
    (account / "public").touch()
    assert "is public" in user.refused("ship", "work:echo")
    assert files_with("", account / "buckets") == []


def test_the_daily_clean_up_outlives_the_command(rent):
    assert_tidies_after_the_command_has_ended(rent())


@pytest.mark.parametrize(("is_used", "left"), [(False, ["new"]), (True, ["new", "old"])])
def test_what_a_ship_touches_just_before_a_clean_up_removes_it_is_put_back(
    rent, account, is_used, left
):
    script = f"""
        import time
        from bundler.jobs.site import Site
        from bundler.transport.base import Upload

        bucket = Site.named(None).host
        old, new = bucket.resolve(["~/.bundle/blobs/old", "~/.bundle/blobs/new"])
        bucket.put([Upload.of(old, b"content")])
        time.sleep(0.05)
        since = time.time_ns()
        time.sleep(0.05)
        bucket.put([Upload.of(new, b"content")])
        change = bucket._change

        def touch_before_removal(**operations):
            if "delete" in operations and {is_used}:
                bucket._change = change
                assert bucket.touch([old]) == [7]
            change(**operations)

        bucket._change = touch_before_removal
        assert bucket.remove_unused([old, new], since) == [old] * (not {is_used})
    """
    rent().script(script)
    assert sorted(files_with("content", account / "buckets")) == [".bundle-used"] * is_used + left


def test_metrics_are_read_from_the_bucket(rent):
    user = rent().write({"t.py": "open('m.csv', 'w').write('step,loss\\n1,0.5')"})
    assert user.json("ship", "t.py", "--metrics", "m.csv")["metrics"] == {"step": 1, "loss": 0.5}
