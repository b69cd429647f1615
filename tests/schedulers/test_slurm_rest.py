"""What the test cluster's slurmrestd cannot show: later versions, TLS, and odd replies."""

import base64
import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from bundle_runner.errors import BundleError, HostError
from bundle_runner.scripts import callback
from bundler.backends.base import Credentials
from bundler.backends.scheduler import Dependency, Report, SchedulerJobId, Task, Unanswered
from bundler.backends.slurm_rest import SlurmRestBackend
from bundler.backends.slurm_rest.queue import SlurmRest
from bundler.backends.slurm_rest.settings import SlurmRestSettings
from bundler.config.clusters import Address, find_cluster
from bundler.config.project import Project
from bundler.config.resources import Resources
from bundler.transport.base import Span
from bundler.transport.listener import Listener

OPTIONS = {"exclusive": "", "gres-flags": "enforce-binding"}
ASKED = Resources(nodes=2, gpus=1, mem="1G", time="90m", options=OPTIONS)
TASK = Task("ab", "a:b", "/r", ("python3",), ASKED, (), (), True, (Dependency("5", "succeeded"),))
RELEASES = {38: "22.05.8", 39: "23.02.7", 40: "23.11.4", 41: "24.05.1", 42: "24.11.5"}


def jwt(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('=')}.c2ln"


def wrapped(number):
    return {"set": number is not None, "infinite": False, "number": number or 0}


class Service(BaseHTTPRequestHandler):
    """Answers from `server.replies`, by the end of the path, and notes each request."""

    def answer(self):
        server, size = self.server, int(self.headers.get("Content-Length", 0))
        server.requests.append((self.path, self.headers, json.loads(self.rfile.read(size) or "0")))
        _, _, version, path = self.path.split("/", 3)
        version = int(version.rpartition(".")[2])
        meta = {"slurm" if version > 39 else "Slurm": {"release": server.release}}
        replies = {"ping": (200, {"pings": [], "meta": meta}), "job/submit": (200, {"job_id": 7})}
        reply = (replies | server.replies).get(path, (200, {}))
        status, body = reply if version in server.versions else (404, "")
        if status:
            self.send_response(status)
            self.send_header("Location", "/slurm/v0.0.42/elsewhere")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Service) as server:
        server.versions, server.release, server.replies, server.requests = [42], "24.11.5", {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def backend(host="local", **table):
    return SlurmRestBackend(Address("site", host, backend=json.dumps(table, sort_keys=True)))


def host_of(service, token=None, **table):
    variables = {"SLURM_JWT": token or jwt(sun="me")}
    return backend(**{"url": service.url, **table}).connect(Credentials(variables))


def submit(host):
    with tempfile.TemporaryDirectory() as folder:
        return backend().queue(host).submit(TASK, f"{folder}/receipt")


def ask(host, *ids):
    return backend().queue(host).reports([SchedulerJobId(str(id), "ours") for id in ids])


@pytest.mark.parametrize("version", range(38, 47))
def test_the_newest_version_is_found_and_gets_its_own_payload(service, version):
    service.versions, service.release = (
        range(version - 2, version + 1),
        RELEASES.get(version, "26.05.0"),
    )
    assert submit(host_of(service)) == "7"
    path, headers, body = service.requests[-1]
    assert path == f"/slurm/v0.0.{version}/job/submit"
    assert (headers["X-SLURM-USER-NAME"], headers["X-SLURM-USER-TOKEN"]) == ("me", jwt(sun="me"))
    assert (body if version < 41 else body["job"])["script"].endswith("exec bash -l /r/job.sh\n")
    wanted = {"nodes": "2", "gres": "gpu:1", "time_limit": 90, "memory_per_node": 1024}
    wanted |= {"no_requeue": True, "exclusive": "exclusive", "kill_on_invalid_dependency": True}
    if version > 38:
        wanted = {"nodes": "2", "time_limit": wrapped(90), "memory_per_node": wrapped(1024)}
        wanted |= {
            "requeue": False,
            "shared": ["none"],
            "flags": ["KILL_INVALID_DEPENDENCY", "GRES_BINDING_ENFORCED"],
        }
        wanted["tres_per_node"] = "gres:gpu:1" if version == 39 else "gres/gpu:1"
    assert {key: body["job"].get(key) for key in wanted} == wanted
    assert isinstance(body["job"]["environment"], list if version > 38 else dict)


def test_a_set_version_is_kept_to_and_gpus_are_spelled_for_the_release(service):
    service.versions, service.release = [39, 40, 41], "24.05.1"
    submit(host_of(service, api_version="v0.0.39"))
    assert {path.split("/")[2] for path, *_ in service.requests} == {"v0.0.39"}
    assert service.requests[-1][2]["job"]["tres_per_node"] == "gres/gpu:1"
    with pytest.raises(HostError, match=r"does not serve v0\.0\.38"):
        submit(host_of(service, api_version="v0.0.38"))


def test_later_versions_reports(service):
    def job(element, *state, **more):
        ids = {"job_id": 70, "array_job_id": wrapped(7), "array_task_id": wrapped(element)}
        return {
            **ids,
            "job_state": state,
            "state_reason": "Priority",
            "comment": "bundle-ours-0-0",
            **more,
        }

    granted = {"partition": "p", "time_limit": wrapped(90), "tres_alloc_str": "cpu=2,gres/gpu=1"}
    jobs = [
        job(None, "PENDING"),
        job(0, "TIMEOUT"),
        job(1, "CANCELLED", "COMPLETING", nodes="n1", **granted),
    ]
    gone = {"errors": [{"error_number": 2017, "error": "Invalid job id specified"}]}
    service.replies = {"job/7": (200, {"jobs": jobs}), "job/8": (404, gone)}
    service.replies["jobs"] = (200, {"jobs": [*jobs, {"job_id": 99, "job_state": ["RUNNING"]}]})
    assert ask(host_of(service), 7, 8) == ask(host_of(service), *range(1, 30)) == {
        "7": Report("pending", "other jobs are ahead of it"),
        "7_0": Report("timeout", "Slurm says TIMEOUT"),
        "7_1": Report("running", "on n1", "partition=p time=1:30:00 cpu=2 gpu=1"),
    }  # fmt: skip


def test_errors_inside_a_200_are_named(service, caplog):
    errors = {"errors": [{"description": "Submission failed", "error": "Invalid account"}]}
    service.replies = {"job/submit": (200, {"job_id": 0, **errors}), "job/7": (200, errors)}
    host = host_of(service)
    with pytest.raises(HostError, match=r"(?s)Submission failed: Invalid account.*--account"):
        submit(host)
    assert ask(host, 7)["7"] == Report(
        "unknown", "slurmrestd says: Submission failed: Invalid account"
    )
    assert "Invalid account" in backend().queue(host).cancel(SchedulerJobId("7", "ours"))
    service.replies["job/submit"] = (
        200,
        {"job_id": 7, "warnings": [{"description": "Ignoring x"}]},
    )
    assert submit(host) == "7"
    assert "queued job 7, and says: Ignoring x" in caplog.text


def test_a_token_that_expires_during_the_wait_is_named_and_can_be_replaced(service, tmp_path):
    (file := tmp_path / "token").write_text(f"SLURM_JWT={jwt(sun='me', exp=86400)}\n")
    host = host_of(service, token_file=str(file))
    submit(host)
    service.replies["job/7"] = (401, "Authentication failure")
    assert f"the token in {file} expired at 1970-01-0" in ask(host, 7)["7"].detail
    file.write_text(token := jwt(sun="me", exp=2**32))
    service.replies["job/7"] = (403, f"<p>{token} is no good</p>")
    assert f"refused the token in {file} | HTTP 403: [token] is no good" in ask(host, 7)["7"].detail


def test_a_wrong_token_is_found_before_anything_is_uploaded(service):
    service.replies["licenses"] = (500, {"errors": [{"error": "Protocol authentication error"}]})
    with pytest.raises(HostError, match="refused the token in SLURM_JWT"):
        host_of(service).facts()


def test_the_token_follows_no_redirect(service):
    service.replies["ping"] = (302, "")
    with pytest.raises(HostError, match="HTTP 302"):
        submit(host_of(service))
    assert not any("elsewhere" in path for path, *_ in service.requests)


def test_a_submission_with_no_answer_is_looked_for(service, tmp_path):
    ours = {"job_id": 9, "comment": f"{TASK.marker} mine"}
    service.replies = {"job/submit": (0, ""), "jobs": (200, {"jobs": [{"job_id": 3}, ours]})}
    host, receipt = host_of(service), str(tmp_path / "receipt")
    with pytest.raises(Unanswered):
        backend().queue(host).submit(TASK, receipt)
    assert backend().recover(host, receipt, TASK.marker) == "9"


def test_a_submission_is_made_once(service, tmp_path):
    host, receipt = host_of(service), str(tmp_path / "receipt")
    queue = backend().queue(host)
    assert queue.submit(TASK, receipt) == queue.submit(TASK, receipt) == "7"
    assert sum(path.endswith("submit") for path, *_ in service.requests) == 1
    assert backend().recover(host, receipt, TASK.marker) == "7"


def test_tls_options(service, tmp_path):
    certificate, key = str(tmp_path / "certificate"), str(tmp_path / "key")
    making = (
        "openssl req -x509 -nodes -newkey ed25519 -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*making.split(), "-out", certificate, "-keyout", key], check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    service.get_request = lambda: (context.wrap_socket(service.socket.accept()[0], True), ("", 0))
    service.url = service.url.replace("http", "https")
    with pytest.raises(HostError, match=r"(?s)not trusted.*ca_file"):
        submit(host_of(service))
    assert service.requests == []
    assert submit(host_of(service, ca_file=certificate)) == "7"
    assert submit(host_of(service, verify=False)) == "7"
    context.verify_mode = ssl.CERT_REQUIRED
    with pytest.raises(HostError, match="client_certificate"):
        submit(host_of(service, verify=False))
    assert (
        submit(host_of(service, verify=False, client_certificate=certificate, client_key=key))
        == "7"
    )
    with pytest.raises(BundleError, match="cannot be loaded"):
        submit(host_of(service, ca_file=key))


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"token": "hunter2"}, "holds a secret"),
        ({"url": "https://me:hunter2@site"}, "holds credentials"),
        ({"url": "site:6820"}, "not the address"),
        ({"api_version": "v0.0.37"}, "v0.0.38 or later"),
        ({"ca_file": "a", "verify": False}, "remove verify"),
        ({"files": "shared"}, "shared_folder"),
        ({"callback_port": 1}, 'is for files = "callback"'),
        ({"helper": {"partiton": "a"}}, "helper.partiton"),
    ],
)
def test_a_bad_profile_is_refused(table, complaint):
    with pytest.raises(BundleError, match=complaint) as refusal:
        backend(**table).check()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "options", [{"x11": ""}, {"nice": "very"}, {"hold": "no"}, {"mem-per-cpu": "1G"}]
)
def test_an_option_that_cannot_travel_is_refused(options):
    with pytest.raises(BundleError, match=f"--option {next(iter(options))}"):
        SlurmRest().plan(replace(TASK, resources=replace(ASKED, options=options)))


def test_the_dry_run_needs_no_token_and_shows_the_request(user):
    profile = (
        "[tool.bundle.clusters.site]\nscheduler = 'slurm-rest'\nbackend.api_version = '0.0.40'"
    )
    user.write({"main.py": "def run(): pass", "pyproject.toml": profile})
    plan = user.json("ship", "main:run", "--cluster", "site", "--cpus", 3, "--dry-run")
    assert plan["submit"][:2] == ["POST", "/slurm/v0.0.40/job/submit"]
    assert json.loads(plan["submit"][2])["job"]["cpus_per_task"] == 3


def test_a_shared_folder_is_never_left_nor_made_up(service, tmp_path):
    host = host_of(service, shared_folder="/scratch/me", mounted_at=str(tmp_path / "mount"))
    with pytest.raises(HostError, match="mount it"):
        host.facts()
    with pytest.raises(BundleError, match="could expand"):
        host.resolve(["~/.bundle"])
    with pytest.raises(BundleError, match="is outside"):
        host.read([Span("/scratch/me/../you")])


@pytest.fixture
def listener():
    listener = Listener("127.0.0.1", 0, "127.0.0.1")
    yield listener
    listener.close()


def calling_back(invitation):
    variables = os.environ | {callback.VARIABLE: json.dumps(invitation)}
    return subprocess.Popen([sys.executable, "-I", "-S", callback.__file__], env=variables)


def test_the_invited_job_is_let_in_after_a_stranger_and_calls_again(listener):
    invitation = json.loads(listener.invitation)
    with socket.create_connection(tuple(invitation[:2])) as stranger:
        stranger.sendall(invitation[3].encode())  # Even the key will not do in the clear.
        with calling_back(invitation) as job:
            for command in ("echo one", f"sh -c 'echo two${callback.VARIABLE}'"):
                pipe = listener.accept(command, 60)
                assert pipe.read(100) in (b"one\n", b"two\n")
                assert pipe.read(100) == b""
            listener.close()
    assert job.returncode == 0


@pytest.mark.parametrize("wrong", ["certificate", "key"])
def test_each_end_must_prove_itself_before_anything_runs(listener, tmp_path, wrong):
    other = Listener("127.0.0.1", 0, "127.0.0.1")
    other.close()
    invitation, place = json.loads(listener.invitation), 2 if wrong == "certificate" else 3
    invitation[place] = json.loads(other.invitation)[place]
    with calling_back(invitation) as job:
        while job.poll() is None:
            assert listener.accept(f"touch {tmp_path}/ran", 0.1) is None
    assert job.returncode == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("line", "way"), [("host = 'alps'", "ssh"), ("", "callback")])
def test_a_host_that_has_the_profiles_name_is_still_a_host(user, line, way):
    user.write({"pyproject.toml": f"[tool.bundle.clusters.alps]\nscheduler = 'slurm-rest'\n{line}"})
    address = find_cluster("alps", Project.around(user.folder)).address
    assert SlurmRestSettings().way_for(address) == way
