"""Kubernetes' real control plane on the lab's login node, with a stand-in kubelet on each node."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.pythons import unavailable
from tests.support.user import eventually

HERE = Path(__file__).parent
SOFTWARE = Path("/var/lib/bundle-lab-software/kubernetes")
NODES = {"node1": "10.213.0.11", "node2": "10.213.0.12"}
SERVER = "10.213.0.10"
CONTROLLERS = "job,garbagecollector,podgc,ttl-after-finished,persistentvolume-binder,resourcequota"


def install():
    with open("/var/lock/bundle-lab-kubernetes", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if all(
            (SOFTWARE / "bin" / name).exists() for name in ("etcd", "kubectl", "kube-apiserver")
        ):
            return
        if not shutil.which("micromamba"):
            unavailable("Kubernetes is installed with micromamba")
        packages = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"]
        create = ["micromamba", "create", "-q", "-y", "-p", SOFTWARE, "-c", "conda-forge"]
        subprocess.run([*create, *packages], check=True)


class Kube:
    """Users have the rights of the `edit` role, in one namespace."""

    namespace = "runai-research"

    def __init__(self, lab):
        self.lab, self.folder = lab, lab.folder / "kube"
        self.kubeconfig = self.folder / "alice.json"
        self.admin = self.folder / "admin.json"
        self._started = []

    @contextlib.contextmanager
    def running(self):
        install()
        self.folder.mkdir(exist_ok=True)  # An earlier control plane's venvs serve again.
        try:
            self._write_credentials()
            self._start_control_plane()
            self._furnish()
            yield self
        finally:
            for process in reversed(self._started):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def kubectl(self, *words, stdin=None, check=True):
        flags = (f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache")
        command = self.lab.command("on", "login", SOFTWARE / "bin/kubectl", *flags, *words)
        done = subprocess.run(command, cwd="/", input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))["items"]

    def of_job(self, job, kinds="jobs,pods"):
        return [each for each in self.get(kinds) if job in each["metadata"]["name"]]

    def add_volume(self, name, storage_class="", claimed=True):
        both = {"accessModes": ["ReadWriteMany"], "storageClassName": storage_class}
        volume = {**both, "capacity": {"storage": "1Ti"}, "hostPath": {"path": "/unused"}}
        claim = {**both, "resources": {"requests": {"storage": "1Gi"}}, "volumeName": name}
        for kind, spec in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)][
            : 1 + claimed
        ]:
            made = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            self.kubectl("create", "--filename=-", stdin=json.dumps(made))
        (self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return self.folder / "volumes" / name

    @contextlib.contextmanager
    def deleting_released_volumes(self):
        """As a cloud's storage driver does."""
        over = threading.Event()

        def watch():
            while not over.wait(1):
                for volume in self.get("persistentvolumes"):
                    if volume["status"]["phase"] == "Released":
                        self.kubectl("delete", "persistentvolume", volume["metadata"]["name"])

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()

    def equip(self, user, monkeypatch):
        """Gives the laptop kubectl, its configuration and the stand-in tools."""
        tools = user.folder.parent / "tools"
        tools.mkdir()
        (tools / "kubectl").symlink_to(SOFTWARE / "bin/kubectl")
        for name, script in dict.fromkeys(("eksctl", "gcloud", "az"), "cloud").items() | {
            ("runai", "runai")
        }:
            (tools / name).write_text(
                f'#!/bin/sh\nexec {sys.executable} -IS {HERE}/{script}.py {name} "$@"\n'
            )
            (tools / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
        monkeypatch.setenv("KUBECONFIG", str(shutil.copy(self.kubeconfig, tools)))
        monkeypatch.setenv("KUBECACHEDIR", str(self.folder / "cache"))
        monkeypatch.setenv("STAND_IN_ADMIN", str(self.admin))
        monkeypatch.setenv("STAND_IN_STATE", str(tools))
        return user

    def configure(self, user, scheduler, backend="", profile=""):
        lines = ["cluster = 'k'", "[clusters.k]", f"scheduler = '{scheduler}'"]
        lines += [f"find_links = ['{self.lab.wheels}']", profile, "[clusters.k.backend]", backend]
        return user.write({"../config/bundle/config.toml": "\n".join(lines)})

    def _write_credentials(self):
        names = f"subjectAltName=DNS:login,IP:{SERVER}"
        make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=lab"]
        make += ["-addext", names, "-keyout", "tls.key", "-out", "tls.crt"]
        subprocess.run(make, cwd=self.folder, check=True, capture_output=True)
        (self.folder / "tokens").write_text("admin,admin,0,system:masters\nalice,alice,1\n")
        cluster = {
            "server": "https://login:6443",
            "certificate-authority": f"{self.folder}/tls.crt",
        }
        for user in ("admin", "alice"):
            context = {"cluster": "lab", "user": user, "namespace": self.namespace}
            config = {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "lab",
                "clusters": [{"name": "lab", "cluster": cluster}],
                "users": [{"name": user, "user": {"token": user}}],
                "contexts": [{"name": "lab", "context": context}],
            }
            (self.folder / f"{user}.json").write_text(json.dumps(config))

    def _start(self, host, program, *arguments):
        command = self.lab.command("on", host, program, *arguments)
        with open(self.folder / f"{host}-{Path(program).name}.log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._started.append(
                subprocess.Popen(command, cwd="/", start_new_session=True, **streams)
            )

    def _start_control_plane(self):
        folder, programs = self.folder, SOFTWARE / "bin"
        self._start("login", programs / "etcd", f"--data-dir=/dev/shm/etcd-{os.urandom(4).hex()}")
        self._start(
            "login",
            programs / "kube-apiserver",
            "--etcd-servers=http://localhost:2379",
            f"--advertise-address={SERVER}",
            f"--tls-cert-file={folder}/tls.crt",
            f"--tls-private-key-file={folder}/tls.key",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            "--watch-cache=false",  # It needs a newer etcd than conda-forge's.
            "--service-account-issuer=https://login",
            f"--service-account-key-file={folder}/tls.key",
            f"--service-account-signing-key-file={folder}/tls.key",
            "--service-cluster-ip-range=10.214.0.0/24",
            "--kubelet-preferred-address-types=InternalIP",
            # Each needs a controller that is not running.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition,StorageObjectInUseProtection",
            # So that the stand-in gets kubectl's WebSocket as it is, and need not speak SPDY.
            "--feature-gates=TranslateStreamCloseWebsocketRequests=false",
        )
        eventually(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", pause=1)
        common = (f"--kubeconfig={self.admin}", "--leader-elect=false", "--secure-port=0")
        controllers = f"--controllers={CONTROLLERS},clusterrole-aggregation"
        binding = "--pvclaimbinder-sync-period=1s"
        self._start("login", programs / "kube-controller-manager", *common, controllers, binding)
        self._start("login", programs / "kube-scheduler", *common)
        shutil.copy(HERE / "kubelet.py", folder)  # The nodes have a /tmp of their own.
        for node, address in NODES.items():
            self._start(node, self.lab.python, folder / "kubelet.py", folder, node, address)

    def _furnish(self):
        self.kubectl("create", "namespace", self.namespace)
        self.kubectl("create", "rolebinding", "alice", "--clusterrole=edit", "--user=alice")
        self.volume = self.add_volume("bundle")
        may = ("auth", "can-i", "--as=alice", "create", "jobs")
        eventually(lambda: self.kubectl(*may, check=False) == "yes\n", pause=0.5)


def calls_of(tool):
    """What a stand-in has been asked."""
    log = Path(os.environ["STAND_IN_STATE"], f"{tool}.log")
    return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []
