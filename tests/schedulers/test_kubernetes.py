"""What is refused before anything is contacted, and the states that the lab cannot bring about."""

import json

import pytest
import yaml

from bundle_runner.errors import BundleError
from bundler.backends.kubernetes import KubernetesBackend
from bundler.backends.kubernetes.pods import pod_report
from bundler.backends.kubernetes.queue import KubernetesQueue
from bundler.backends.kubernetes.scheduler import Kubernetes
from bundler.backends.scheduler import SchedulerJobId, Task, Unanswered
from bundler.config.clusters import Address
from bundler.config.files import parse_toml
from bundler.config.resources import Resources
from bundler.transport.base import Reply

NAME = "bundle-0000abcd-0-0"


def pod(index=0, phase="Pending", state=None):
    notes = {"batch.kubernetes.io/job-completion-index": str(index)}
    metadata = {"name": "p", "uid": "p", "labels": {"job-name": NAME}, "annotations": notes}
    status = {"phase": phase, "containerStatuses": [{"state": state or {}}]}
    return {
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": [{"image": "i"}]},
        "status": status,
    }


def reports(*objects, nodes=1, **status):
    metadata = {"name": NAME, "uid": "j", "annotations": {"function-bundler/nodes": str(nodes)}}
    items = [{"kind": "Job", "metadata": metadata, "status": status}, *objects]
    return ask(Reply(0, json.dumps({"items": items})))


def ask(listing):
    def run(command):
        return listing if "jobs,pods" in command.argv else Reply(1, "Forbidden")

    return KubernetesQueue(Kubernetes(), run).reports([SchedulerJobId(NAME, "0000abcd")])


def warning(uid, message):
    return {"kind": "Event", "metadata": {}, "involvedObject": {"uid": uid}, "message": message}


def submit(backend="", host="k", **resources):
    table = json.dumps(parse_toml(backend, "the test"))
    kubernetes = KubernetesBackend(Address("k", host, scheduler="kubernetes", backend=table))
    kubernetes.check()
    asked, runner = Resources(**resources), ("python3", "/bundle/runner.pyz")
    task = Task("j", "main:run", "/bundle/runs/j", runner, asked, (), (), bool(asked.nodes))
    script, sent = kubernetes.scheduler.plan(task).script, []

    def run(command):
        sent.append(json.loads(command.stdin))
        return Reply(1, "Error from server (AlreadyExists)")

    assert KubernetesQueue(kubernetes.scheduler, run).submit(task, "receipt") == task.marker
    return script, *sent


def test_the_script_shows_the_job_that_is_sent():
    backend = "gpu_resource = 'amd.com/gpu'\npull_secrets = ['registry']\nnode_selector = {a = 'b'}\ntolerations = ['gpu=yes:NoSchedule', 'spot']"
    script, sent = submit(
        backend, nodes=2, gpus=4, mem="1.5G", qos="high", constraint="c=d", image="docker://x:1"
    )
    shown = script.partition("starts it:\n")[2].partition("\n\n")[0]
    job = yaml.safe_load("\n".join(line[2:] for line in shown.splitlines()))["spec"]
    assert job == sent["spec"]
    spec = job["template"]["spec"]
    [container] = spec["containers"]
    assert (job["completions"], job["parallelism"], job["backoffLimit"]) == (2, 2, 0)
    assert container["image"] == "x:1"
    assert container["resources"]["limits"] == {"amd.com/gpu": "4", "memory": "1536Mi"}
    assert (spec["nodeSelector"], spec["priorityClassName"]) == ({"a": "b", "c": "d"}, "high")
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["tolerations"] == [
        {"key": "gpu", "operator": "Equal", "value": "yes", "effect": "NoSchedule"},
        {"key": "spot", "operator": "Exists"},
    ]


@pytest.mark.parametrize(
    ("backend", "more", "words"),
    [
        ("namspace = 'a'", {}, "did you mean 'namespace'"),
        ("volume = 'My Claim'", {}, "backend.volume is 'My Claim'"),
        ("mount = 'data'", {}, "mounts a volume at 'data'"),
        ("mount = '/data'", {}, "/bundle/runs/j is on no volume"),
        ("tolerations = ['a:Never']", {}, "no taint"),
        ("", {"host": "login"}, "clusters.k.host is set"),
        ("", {"constraint": "a100"}, "not a node selector"),
        ("", {"nodes": 2, "retries": 1}, "--retries does not apply"),
        ("create = {provider = 'azure', region = 'r'}", {}, "resource_group is missing"),
        ("create = {provider = 'aws', region = 'r', node_count = 2}", {}, "must share a volume"),
        ("create = {provider = 'aws', region = 'r', manifests = ['no.yaml']}", {}, "no.yaml"),
        ("context = 'c'\ncreate = {provider = 'gcp', region = 'r'}", {}, "context does not apply"),
    ],
)
def test_bad_input_is_refused(backend, more, words):
    with pytest.raises(BundleError, match=words):
        submit(backend, **more)


def test_a_missing_secret_ends_the_wait():
    waiting = {"reason": "CreateContainerConfigError", "message": 'secret "hub" not found'}
    assert 'secret "hub" not found' in pod_report(pod(state={"waiting": waiting})).failure.message


@pytest.mark.parametrize(
    ("message", "state"),
    [
        ('Back-off pulling image "i": ErrImagePull: pull access denied', "failed"),
        ('Back-off pulling image "i": ErrImagePull: 429 Too Many Requests', "pending"),
        ('Back-off pulling image "i"', "pending"),
    ],
)
def test_a_pull_that_may_yet_work_is_waited_for(message, state):
    report = pod_report(pod(state={"waiting": {"reason": "ImagePullBackOff", "message": message}}))
    assert report.state == state
    assert message in (report.failure.message if report.failure else report.detail)


def test_events_explain_a_quota_and_a_volume():
    assert reports(warning("j", "exceeded quota"))[NAME].detail == "exceeded quota"
    assert reports(pod(), warning("p", "mount failed"))[f"{NAME}_0"].detail == "mount failed"


def test_an_element_fails_only_once_the_job_gives_it_up():
    found = reports(pod(0, "Failed"), pod(1, "Failed"), failedIndexes="1-2")
    assert [found[f"{NAME}_{n}"].state for n in range(3)] == ["pending", "failed", "failed"]


def test_one_pod_out_of_memory_explains_its_fellows():
    killed = pod(1, "Failed", {"terminated": {"reason": "OOMKilled", "exitCode": 137}})
    assert reports(pod(0, "Running"), killed, nodes=2)[f"{NAME}_0"].state == "out_of_memory"


def test_a_silent_server_is_not_a_refusal_or_a_lost_job():
    silence = Reply(1, "Unable to connect to the server: dial tcp: i/o timeout")
    assert ask(silence) is None
    with pytest.raises(Unanswered):
        Kubernetes().submitted(silence)
