import json
from dataclasses import replace

import pytest

from bundle_runner.errors import BundleError
from bundle_runner.scripts.bucket_sync import BucketSync, files_in
from bundler.backends.huggingface.hub import Hub
from bundler.backends.huggingface.scheduler import ROOT, Flavor, HuggingFace, choose_flavor
from bundler.backends.registry import backend_named
from bundler.backends.scheduler import Task
from bundler.config.clusters import Address
from bundler.config.resources import Resources

BASIC = Flavor("cpu-basic", 2, 16384, 0, "", 0.01)
OFFERED = [
    Flavor("l4x4", 48, 190464, 4, "L4", 3.8),
    Flavor("t4-small", 4, 15360, 1, "T4", 0.4),
    BASIC,
]


@pytest.mark.parametrize(
    ("name", "asked", "chosen"),
    [
        (None, {}, "cpu-basic"),
        (None, {"gpus": 1}, "t4-small"),
        (None, {"gpus": 1, "mem": "16G"}, "l4x4"),
        ("l4x4", {}, "l4x4"),
    ],
)
def test_the_cheapest_flavor_that_fits_is_chosen(name, asked, chosen):
    assert choose_flavor(OFFERED, name, Resources(**asked)).name == chosen


@pytest.mark.parametrize(
    ("name", "asked", "message"),
    [
        ("t4-smal", {}, "did you mean 't4-small'"),
        ("cpu-basic", {"gpus": 1}, "fit none"),
        (None, {"cpus": 64}, "l4x4"),
    ],
)
def test_a_flavor_that_does_not_fit_is_refused(name, asked, message):
    with pytest.raises(BundleError, match=message):
        choose_flavor(OFFERED, name, Resources(**asked))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"flavour": "x"}, "did you mean 'flavor'"),
        ({"bucket": "a/b"}, "goes in `namespace`"),
        ({"startup_timeout": "2d"}, "5s to 1d"),
        ({"token": "x"}, "token is not a known key"),
    ],
)
def test_a_bad_profile_is_named(settings, message):
    with pytest.raises(BundleError, match=message):
        backend_named("huggingface", Address("hf", "hf", backend=json.dumps(settings))).check()


def test_a_missing_client_or_token_has_a_hint(monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    with pytest.raises(BundleError, match="hf auth login"), Hub(None, {}).asking():
        pass
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.36")
    with pytest.raises(BundleError, match=r"bundler\[huggingface\]"), Hub(None, {}).asking():
        pass


def test_the_services_limit_leaves_room_for_every_turn_and_retry():
    task = Task(
        "1", "f", f"{ROOT}/runs/1", ("python3",), Resources(time="1h", retries=1), (), (), False
    )
    arguments = HuggingFace(BASIC).run_arguments(replace(task, elements=5))
    assert arguments["timeout"] == 3 * 2 * 3600 + 900


@pytest.mark.parametrize(
    ("stage", "message", "state"),
    [
        ("SCHEDULING", None, "pending"),
        ("PAUSED", None, "unknown"),
        ("DELETED", None, "cancelled"),
        ("ERROR", "Job timeout", "timeout"),
        ("ERROR", "Scheduling timeout", "failed"),
        ("ERROR", "No room in the image", "failed"),
    ],
)
def test_stages(stage, message, state):
    assert HuggingFace().report(stage, message or "", "").state == state


@pytest.fixture
def sync(tmp_path):
    sync = BucketSync(tmp_path / "bucket", tmp_path / "root", tmp_path / "root/runs/1")
    for name in ("outcome.json", "journal.jsonl", "result.pkl", "token", "checkpoint/old"):
        (sync.run / "calls/0" / name).parent.mkdir(parents=True, exist_ok=True)
        (sync.run / "calls/0" / name).write_text(name)
    return sync


def saved(sync):
    return {file.name for file in files_in(sync.mount)}


def test_an_outcome_never_reaches_the_bucket_before_its_result(sync):
    (obstacle := sync.there(sync.run / "calls/0/result.pkl")).mkdir(parents=True)
    assert not sync.synchronize(everything=True)
    assert not saved(sync) & {"outcome.json", "journal.jsonl"}
    assert "could not be saved" in (sync.run / "job.log").read_text()
    obstacle.rmdir()
    assert sync.synchronize(everything=False)
    assert saved(sync) == {"outcome.json", "journal.jsonl", "result.pkl", "old", "job.log"}


def test_a_checkpoint_that_was_replaced_leaves_the_bucket(sync):
    sync.synchronize(everything=True)
    (sync.run / "calls/0/checkpoint/old").rename(sync.run / "calls/0/checkpoint/new")
    sync.synchronize(everything=True)
    assert saved(sync) & {"old", "new"} == {"new"}
