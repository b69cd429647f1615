"""What is refused before anything is contacted, and the states that the lab cannot bring about."""

import itertools
import json
from types import SimpleNamespace

import pytest
import yaml

from bundle_runner.errors import BundleError, HostError
from bundler.backends.kubernetes import KubernetesBackend, files_pod
from bundler.backends.kubernetes.files_pod import PodFinder
from bundler.backends.kubernetes.pods import pod_report
from bundler.backends.kubernetes.queue import KubernetesQueue
from bundler.backends.kubernetes.scheduler import Kubernetes
from bundler.backends.kubernetes.settings import PodSettings
from bundler.backends.scheduler import SchedulerJobId, Task, Unanswered
from bundler.config.clusters import Address
from bundler.config.files import parse_toml
from bundler.config.resources import Resources
from bundler.jobs.status import Traces, judge
from bundler.transport.base import Reply

NAME = "bundle-0000abcd-0-0"
QUOTA = (
    'pods "p" is forbidden: exceeded quota: q, requested: {0}={1}, used: {0}=1, limited: {0}={2}'
)
CONFLICT = 'Operation cannot be fulfilled on resourcequotas "q": the object has been modified'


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


def waiting(reason, message):
    return pod(state={"waiting": {"reason": reason, "message": message}})


def reports(*objects, nodes=1, spec=None, **status):
    metadata = {"name": NAME, "uid": "j", "annotations": {"function-bundler/nodes": str(nodes)}}
    spec = {"completions": nodes, "parallelism": nodes} | (spec or {})
    job = {"kind": "Job", "metadata": metadata, "spec": spec, "status": status}
    events = [each for each in objects if each["kind"] == "Event"]
    return ask(listed(job, *(each for each in objects if each not in events)), events)


def listed(*items):
    return Reply(0, json.dumps({"items": items}))


def ask(listing, events=()):
    def run(command):
        if "jobs,pods" in command.argv:
            return listing
        return listed(*events) if events else Reply(1, "Forbidden")

    return KubernetesQueue(Kubernetes(), run).reports([SchedulerJobId(NAME, "0000abcd")])


def warning(uid, message, **more):
    about = {"uid": uid, "name": uid}
    return {"kind": "Event", "metadata": {}, "involvedObject": about, "message": message, **more}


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
    notes = job["template"]["metadata"]["annotations"]
    assert notes["kubectl.kubernetes.io/default-container"] == container["name"]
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
        (
            "run_as_user = 1000\ncreate = {provider = 'gcp', region = 'r'}",
            {},
            "only root can write",
        ),
        ("context = 'c'\ncreate = {provider = 'gcp', region = 'r'}", {}, "context does not apply"),
    ],
)
def test_bad_input_is_refused(backend, more, words):
    with pytest.raises(BundleError, match=words):
        submit(backend, **more)


def test_a_missing_secret_ends_the_wait():
    report = pod_report(waiting("CreateContainerConfigError", 'secret "hub" not found'))
    assert 'secret "hub" not found' in report.failure.message


@pytest.mark.parametrize(
    ("reason", "message", "state"),
    [
        ("ImagePullBackOff", 'Back-off pulling image "i": ErrImagePull: pull access denied', "failed"),
        ("ImagePullBackOff", 'Back-off pulling image "i": ErrImagePull: 429 Too Many Requests', "pending"),
        ("ImagePullBackOff", 'Back-off pulling image "i"', "pending"),
        ("ErrImagePull", 'failed to resolve "r.io/geoffrey/timeout:500": r.io/geoffrey/timeout:500: not found', "failed"),
        ("ErrImagePull", 'Head "https://r.io/v2/i": dial tcp: i/o timeout', "pending"),
        ("ErrImagePull", "context deadline exceeded", "pending"),
        ("ErrImagePull", "dial tcp: lookup r.io on 127.0.0.53:53: server misbehaving", "pending"),
        ("RegistryUnavailable", "image pull failed for i because the registry is unavailable", "pending"),
        ("SignatureValidationFailed", "image pull failed for i because the signature validation failed", "failed"),
        ("CreateContainerConfigError", "failed to sync secret cache: timed out waiting for the condition", "pending"),
        ("CreateContainerConfigError", 'secret "timeout" not found', "failed"),
        ("CreateContainerError", "context deadline exceeded", "pending"),
        ("CreateContainerError", 'failed to reserve container name "c": name "c" is reserved for "1"', "pending"),
    ],
)  # fmt: skip
def test_a_container_that_may_yet_start_is_waited_for(reason, message, state):
    report = pod_report(waiting(reason, message))
    assert report.state == state
    assert message in (report.failure.message if report.failure else report.detail)


def test_events_explain_a_quota_and_a_volume():
    assert reports(warning("j", "exceeded quota"))[NAME].detail == "exceeded quota"
    assert reports(pod(), warning("p", "mount failed"))[f"{NAME}_0"].detail == "mount failed"


def test_an_element_fails_only_once_the_job_gives_it_up():
    found = reports(pod(0, "Failed"), pod(1, "Failed"), failedIndexes="1-2")
    assert [found[f"{NAME}_{n}"].state for n in range(3)] == ["pending", "failed", "lost"]


def stopped(**status):
    made = pod(0, "Failed", {"terminated": {"reason": "ContainerStatusUnknown", "exitCode": 137}})
    made["status"] |= status
    return made


def true(kind, **more):
    return [{"type": kind, "status": "True", **more}]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        ({"reason": "OutOfcpu", "message": "Pod was rejected: no cpu"}, "rejected: no cpu"),
        ({"reason": "Evicted", "message": "low on resource: memory. "}, "resource: memory"),
        ({"conditions": true("DisruptionTarget", message="preempting")}, "preempting"),
    ],
)
def test_a_pod_that_the_cluster_stops_is_not_blamed_on_the_script(status, words):
    waits = reports(stopped(**status))[f"{NAME}_0"]
    assert (waits.state, waits.failure) == ("pending", None)
    assert words in waits.detail
    ending = judge(Traces(), reports(stopped(**status), failedIndexes="0")[f"{NAME}_0"])
    assert ending.state == "lost"
    assert words in ending.failure.message


def test_a_job_whose_pods_have_all_been_deleted_is_lost():
    found = reports(nodes=2, conditions=true("Failed", reason="BackoffLimitExceeded"))
    assert judge(Traces(), found[NAME]).state == "lost"


def test_a_failed_pod_no_longer_waits_for_its_image():
    gone = waiting("ErrImagePull", "i/o timeout")
    gone["status"] |= {"phase": "Failed", "conditions": true("DisruptionTarget", message="no node")}
    assert reports(gone, failedIndexes="0")[f"{NAME}_0"].state == "lost"


def test_a_deadline_that_the_cluster_sets_is_a_timeout():
    late = {"reason": "DeadlineExceeded", "message": "too long"}
    going = stopped()
    going["metadata"]["deletionTimestamp"] = "1"
    for report in (
        pod_report(stopped(**late)),
        reports(going, conditions=true("FailureTarget", **late))[f"{NAME}_0"],
        reports(conditions=true("Failed", **late), failedIndexes="0")[f"{NAME}_0"],
        reports(conditions=true("Failed", **late))[NAME],
    ):
        assert (report.state, report.failure.message) == ("timeout", "too long")


def test_a_container_too_small_to_start_is_out_of_memory():
    ended = {"reason": "StartError", "exitCode": 128, "message": "container init was OOM-killed"}
    assert pod_report(pod(0, "Failed", {"terminated": ended})).state == "out_of_memory"


def test_a_gated_pod_is_not_called_unschedulable():
    gated = pod()
    gated["spec"]["schedulingGates"] = [{"name": "example.org/quota"}]
    gated["status"]["conditions"] = [{"type": "PodScheduled", "status": "False"}]
    assert pod_report(gated).detail == "its pod is held back by example.org/quota"


def beside(theirs, ours, phase="Running", kind="containers"):
    """With a container that the cluster has put before ours."""
    made = pod(0, phase, ours)
    spec, status = made["spec"], made["status"]
    spec["containers"][0] |= {"name": "bundle", "resources": {"limits": {"cpu": "2"}}}
    status["containerStatuses"][0]["name"] = "bundle"
    spec.setdefault(kind, []).insert(0, {"name": "proxy", "image": "mesh"})
    status.setdefault(f"{kind[:-1]}Statuses", []).insert(0, {"name": "proxy", "state": theirs})
    return made


def test_a_sidecar_is_not_taken_for_the_job():
    killed = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
    report = pod_report(beside(killed, {"running": {}}))
    assert (report.state, report.granted) == ("running", "cpu=2")


def test_a_sidecar_does_not_hide_that_the_job_has_ended():
    ended = {"terminated": {"reason": "Error", "exitCode": 3}}
    kept = beside({"running": {}}, ended)
    assert reports(kept)[f"{NAME}_0"].state == "failed"
    assert not files_pod._is_usable(kept, "")
    kept["metadata"]["deletionTimestamp"] = "1"  # Another pod may follow this one.
    assert reports(kept)[f"{NAME}_0"].state == "running"


@pytest.mark.parametrize(
    ("phase", "state", "words"),
    [
        ("Pending", {"waiting": {"reason": "ErrImagePull", "message": "not found"}}, "image mesh"),
        ("Failed", {"terminated": {"exitCode": 1}}, "init container proxy exited with 1"),
    ],
)
def test_an_added_init_container_that_fails_is_named(phase, state, words):
    made = beside(state, {"waiting": {"reason": "PodInitializing"}}, phase, "initContainers")
    failure = pod_report(made).failure
    assert words in failure.message
    assert "administrator" in failure.hint


def test_one_pod_out_of_memory_explains_its_fellows():
    killed = pod(1, "Failed", {"terminated": {"reason": "OOMKilled", "exitCode": 137}})
    assert reports(pod(0, "Running"), killed, nodes=2)[f"{NAME}_0"].state == "out_of_memory"


def test_a_silent_server_is_not_a_refusal_or_a_lost_job():
    silence = Reply(1, "Unable to connect to the server: dial tcp: i/o timeout")
    assert ask(silence) is None
    with pytest.raises(Unanswered):
        Kubernetes().submitted(silence)


def test_an_event_tells_why_an_older_kubelet_backs_off():
    found = reports(
        waiting("ImagePullBackOff", 'Back-off pulling image "i"'),
        warning("p", 'Failed to pull image "i": not found'),
        warning("p", "Error: ImagePullBackOff"),
    )
    assert all("not found" in report.failure.message for report in found.values())


def test_a_pod_that_outlived_a_killed_child_has_succeeded():
    ended = {"terminated": {"reason": "OOMKilled", "exitCode": 0}}
    assert pod_report(pod(0, "Succeeded", ended)).state == "succeeded"


def test_a_pod_on_a_dead_node_says_that_it_was_told_to_stop():
    stuck = pod(0, "Running")
    stuck["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    condition = {"type": "DisruptionTarget", "status": "True", "message": "NoExecute taint"}
    stuck["status"]["conditions"] = [condition]
    assert pod_report(stuck).detail.endswith("told to stop: NoExecute taint")


def test_the_complaint_that_was_repeated_last_counts():
    again = warning("j", "again", metadata={"creationTimestamp": "1"}, lastTimestamp="3")
    once = warning("j", "once", metadata={"creationTimestamp": "2"}, lastTimestamp="2")
    assert reports(again, once)[NAME].detail == "again"


def test_a_refusal_is_forgotten_once_a_pod_is_made():
    made = pod()
    made["metadata"]["creationTimestamp"] = "2"
    found = reports(made, warning("j", "violates PodSecurity", lastTimestamp="1"))
    assert found[NAME].detail == "it waits for a pod"


def test_a_call_that_got_only_some_of_its_pods_is_pending():
    said = QUOTA.format("limits.cpu", 2, 8)
    report = reports(pod(0, "Running"), warning("j", said), nodes=2)[f"{NAME}_0"]
    assert (report.state, report.detail) == ("pending", said)
    found = reports(pod(0, "Running"), nodes=2, completedIndexes="1")
    assert found[f"{NAME}_0"].state == "running"


def test_a_suspended_job_says_so():
    assert "suspended" in reports(spec={"suspend": True})[NAME].detail


@pytest.mark.parametrize(
    ("said", "nodes", "remedy"),
    [
        (QUOTA.format("limits.memory", "1536Mi", "2Gi"), 1, ""),
        (QUOTA.format("limits.memory", "1536Mi", "2Gi"), 2, "ask for less"),
        (QUOTA.format("limits.memory", "1Gi", "1G"), 1, "ask for less"),
        (QUOTA.format("requests.cpu", "500m", "1"), 2, ""),
        (QUOTA.format("requests.nvidia.com/gpu", "1", "0"), 1, "ask for less"),
        ("failed quota: q: must specify limits.cpu for: bundle", 1, "give --cpus and --mem"),
        ("maximum cpu usage per Container is 1, but limit is 2", 1, "limitrange"),
        ("no PriorityClass with name high was found", 1, "check --qos"),
        ('serviceaccount "mine" not found', 1, "`service_account`"),
        ('serviceaccount "default" not found', 1, ""),
    ],
)
def test_pods_that_will_always_be_refused_have_a_remedy(said, nodes, remedy):
    advice = reports(warning("j", said), nodes=nodes)[NAME].detail.removeprefix(said)
    assert remedy in advice
    assert bool(remedy) == bool(advice)


class Refusing(PodFinder):
    def candidates(self, run):
        return []

    def start(self, run):
        return "j"

    def discard(self, pod_or_maker, run):
        pass


@pytest.mark.parametrize(
    ("said", "hint"),
    [
        (QUOTA.format("pods", 1, 1), "allow more with `start_within`"),
        (CONFLICT, "allow more with `start_within`"),
        ("Internal error occurred: resource quota evaluation timed out", "`start_within`"),
        ("maximum cpu usage per Container is 500m, but limit is 1", "no flag sizes this pod"),
        ('violates PodSecurity "restricted:latest"', "`run_as_user`"),
    ],
)
def test_the_files_pod_waits_only_for_a_refusal_that_may_pass(said, hint, monkeypatch):
    clock = itertools.count(step=1000)
    monkeypatch.setattr(files_pod, "time", SimpleNamespace(monotonic=clock.__next__))
    events = listed(warning("j", said, reason="FailedCreate"))
    with pytest.raises(HostError) as raised:
        Refusing("k", PodSettings()).files_pod(lambda command: events)
    assert said in raised.value.message
    assert hint in raised.value.hint


FORBIDDEN = (
    'Error from server (Forbidden): error when creating "STDIN": jobs.batch "j" is forbidden: '
)


@pytest.mark.parametrize(
    ("said", "hint"),
    [
        (FORBIDDEN + "exceeded quota: q, requested: count/jobs.batch=1, used: count/jobs.batch=5, limited: count/jobs.batch=5", "wait for other jobs"),
        (FORBIDDEN + 'User "a" cannot create resource "jobs" in the namespace "timeout"', "`edit` role"),
        (FORBIDDEN + "ValidatingAdmissionPolicy 'p' with binding 'b' denied request: no", "a policy"),
        (FORBIDDEN + "unable to create new content in namespace n because it is being terminated", "`namespace`"),
        (f'Warning: would violate PodSecurity: must set securityContext\n{FORBIDDEN}odd', "check the flags"),
        ("Unable to connect to the server: getting credentials: exec: executable aws failed", "log in"),
        ("Unable to connect to the server: tls: failed to verify certificate: x509: expired", "certificate"),
        ('error: context "c" does not exist', "get-contexts"),
        ('error: error when creating "STDIN": Post "https://k/apis": unexpected EOF', "the network"),
        ('Error from server: error when creating "STDIN": etcdserver: request timed out', "the network"),
    ],
)  # fmt: skip
def test_a_failed_submission_has_the_right_hint(said, hint):
    with pytest.raises(HostError) as raised:
        Kubernetes().submitted(Reply(1, said))
    assert hint in raised.value.hint
    assert isinstance(raised.value, Unanswered) == (hint == "the network")


def test_a_submission_that_loses_a_race_for_the_quota_is_sent_again():
    task = Task("j", "main:run", "/bundle/runs/j", ("python3",), Resources(), (), (), False)
    replies = iter([Reply(1, CONFLICT), Reply(0, f"job.batch/{task.marker}")])
    assert KubernetesQueue(Kubernetes(), lambda _: next(replies)).submit(task, "") == task.marker
    with pytest.raises(HostError) as raised:
        KubernetesQueue(Kubernetes(), lambda _: Reply(1, CONFLICT)).submit(task, "")
    assert "try again" in raised.value.hint


def test_a_waiting_job_that_cannot_be_started_hides_no_other():
    def job(name, **notes):
        notes = {f"function-bundler/{key}": note for key, note in {"nodes": "1", **notes}.items()}
        metadata = {"name": name, "uid": name, "annotations": notes}
        spec = {"completions": 1, "parallelism": 1}
        return {"kind": "Job", "metadata": metadata, "spec": spec, "status": {}}

    held = job("held", hold=json.dumps({"after": [["gone", "ended"]], "parallelism": 1}))
    listing = listed(job(NAME), pod(0, "Running"), held)
    queue = KubernetesQueue(
        Kubernetes(), lambda command: listing if "jobs,pods" in command.argv else Reply(1, "denied")
    )
    found = queue.reports([SchedulerJobId(NAME, "1"), SchedulerJobId("held", "2")])
    assert found[f"{NAME}_0"].state == "running"
    assert found["held"].detail.endswith("could not be started: denied")


def test_a_large_map_is_split_where_the_api_server_would_refuse_it():
    assert KubernetesQueue(Kubernetes(), None).limits().array_size == 100_000
