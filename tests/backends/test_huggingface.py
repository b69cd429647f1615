import json
import re
from dataclasses import replace

import httpx2
import pytest

from bundle_runner.errors import BundleError, HostError
from bundle_runner.scripts.bucket_sync import BucketSync, files_in
from bundler.backends.huggingface.hub import Hub
from bundler.backends.huggingface.jobs import HubHost, HubQueue
from bundler.backends.huggingface.scheduler import (
    ROOT,
    Flavor,
    HuggingFace,
    choose_flavor,
    describe_wait,
)
from bundler.backends.registry import backend_named
from bundler.backends.scheduler import SchedulerJobId, Task
from bundler.config.clusters import Address
from bundler.config.resources import Resources
from bundler.transport.base import ConnectionLost, Span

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
        ("ERROR", "Failed to pull image: i/o timeout", "failed"),
        ("ERROR", "No room in the image", "failed"),
    ],
)
def test_stages(stage, message, state):
    assert HuggingFace().report(stage, message or "", "").state == state


def test_a_flavor_that_is_taken_is_told_of_with_one_that_is_free():
    large, small, _ = OFFERED
    is_free = {large: True, small: False, BASIC: True}
    assert describe_wait(BASIC, is_free, Resources()) == ""
    assert 'wait. With flavor = "l4x4", at $3.80' in describe_wait(
        small, is_free, Resources(gpus=1)
    )


@pytest.fixture
def host_with(monkeypatch):
    """The real client, whose requests are answered in this process, by a part of their path."""

    def make(answers):
        def answer(request):
            key = f"{request.method} {request.url.path}"
            return next(reply for part, reply in answers.items() if re.search(part, key))

        client = httpx2.Client(transport=httpx2.MockTransport(answer))
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)
        return HubHost(Hub("me", {"HF_TOKEN": "hf_me", "HF_ENDPOINT": "http://127.0.0.1"}), "b")

    return make


def refusal(status, error, code=""):
    return httpx2.Response(status, json={"error": error}, headers={"X-Error-Code": code})


def bucket_with_a_file():
    file = {"type": "file", "path": "a", "size": 1, "xetHash": "h"}
    facts = {"id": "me/b", "private": True, "createdAt": "2026-01-01T00:00:00.000Z"}
    return {
        "paths-info": httpx2.Response(200, json=[file]),
        "me/b$": httpx2.Response(200, json=facts | {"size": 1, "totalFiles": 1, "url": "http://127.0.0.1/buckets/me/b"}),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (httpx2.Response(200, json={"failed": [{"path": "a", "error": "no"}]}), "refused some of the changes"),
        (refusal(403, "Private repository storage limit reached"), "bundle gc"),
    ],
)  # fmt: skip
def test_a_refused_change_is_not_blamed_on_the_token(host_with, reply, words):
    with pytest.raises(HostError) as raised:
        host_with(bucket_with_a_file() | {"batch": reply}).touch([f"{ROOT}/a"])
    assert words in raised.value.message + raised.value.hint
    assert "token" not in raised.value.hint


def test_a_refused_download_is_not_blamed_on_credit(host_with):
    host = host_with(bucket_with_a_file() | {"resolve": refusal(402, "no", "EgressLimitReached")})
    with pytest.raises(HostError) as raised:
        host.read([Span(f"{ROOT}/a")])
    assert "allowance for downloads" in raised.value.hint


@pytest.mark.parametrize(("status", "hint"), [(402, "Billing"), (400, "--image")])
def test_a_refused_job_has_the_hint_for_its_cause(host_with, monkeypatch, status, hint):
    host = host_with({"GET": httpx2.Response(200, json=[]), "POST": refusal(status, "no")})
    monkeypatch.setattr(host, "put", lambda uploads: None)
    task = Task("1", "f", f"{ROOT}/runs/1", ("python3",), Resources(), (), (), False)
    with pytest.raises(HostError) as raised:
        HubQueue(host, HuggingFace(BASIC), None).submit(task, "receipt")
    assert hint in raised.value.hint


def report_from(host):
    return HubQueue(host, HuggingFace(), None).reports([SchedulerJobId("h", "1")])["h"]


def test_a_request_that_timed_out_is_made_again(host_with):
    with pytest.raises(ConnectionLost):
        report_from(host_with({"jobs": refusal(408, "Request Timeout")}))


@pytest.mark.parametrize("seconds", [None, 0])
def test_a_job_that_never_ran_is_not_blamed_on_its_script(host_with, seconds):
    job = {
        "id": "h",
        "owner": {"id": "1", "name": "me", "type": "user"},
        "status": {"stage": "ERROR", "message": "no hardware"},
        "durations": {"runningSecs": seconds, "totalSecs": 5},
    }
    failure = report_from(host_with({"jobs": httpx2.Response(200, json=job)})).failure
    expected = "its container never started: no hardware" if seconds is None else None
    assert (failure and failure.message) == expected


def failed_job(message, **more):
    owner = {"id": "1", "name": "me", "type": "user"}
    return {"id": "h", "owner": owner, "status": {"stage": "ERROR", "message": message}, **more}


def test_a_bucket_that_was_not_mounted_is_not_blamed_on_the_image(host_with):
    job = failed_job("Volume mount failed: init container exhausted retries", durations={"totalSecs": 5})  # fmt: skip
    report = report_from(host_with({"jobs": httpx2.Response(200, json=job)}))
    assert "bundle retry" in report.failure.hint


def test_a_log_that_breaks_off_is_kept_as_far_as_it_came(host_with, monkeypatch):
    def events():
        yield b'data: {"data": "last words"}\n\n'
        raise httpx2.RemoteProtocolError("incomplete chunked read")

    listing = httpx2.Response(200, json=[failed_job("killed", labels={"bundle-job": "1"})])
    host = host_with({"logs": httpx2.Response(200, content=events()), "jobs": listing})
    saved = []
    monkeypatch.setattr(host, "sizes", lambda paths: [None])
    monkeypatch.setattr(host, "put", saved.extend)
    HubQueue(host, HuggingFace(), None).rescue_log("1", f"{ROOT}/runs/1")
    assert [b"".join(upload.chunks) for upload in saved] == [b"last words\n"]


def test_a_failed_download_does_not_show_its_signed_link(host_with):
    redirect = httpx2.Response(302, headers={"Location": "/store/a?Signature=s3cret"})
    broken = httpx2.Response(503, html="<p>down</p>")
    host = host_with(bucket_with_a_file() | {"resolve": redirect, "store": broken})
    with pytest.raises(ConnectionLost, match="/store/a") as raised:
        host.read([Span(f"{ROOT}/a")])
    assert "s3cret" not in raised.value.message


def test_a_secret_is_hidden_as_javascript_would_quote_it(host_with, monkeypatch):
    quoting = refusal(400, 'bad value "s3cr\u00e9t\\"s"')
    host = host_with({"GET": httpx2.Response(200, json=[]), "POST": quoting})
    monkeypatch.setattr(host, "put", lambda uploads: None)
    task = Task("1", "f", f"{ROOT}/runs/1", ("python3",), Resources(), (), (), False)
    host.secrets[task.folder] = {"KEY": 's3cr\u00e9t"s'}
    with pytest.raises(HostError, match=r'bad value "\*\*\*"'):
        HubQueue(host, HuggingFace(BASIC), None).submit(task, "receipt")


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
