"""A stand-in kubelet: runs the pods that the real scheduler binds to this node, and serves exec.

A container is a process, mount and name space on a read-only copy of the node's system. Every image
is that system with the lab's Python, but for those named `missing`, which no registry has.

    kubelet.py FOLDER NODE ADDRESS
"""

import base64
import contextlib
import hashlib
import http.server
import json
import os
import re
import shlex
import signal
import ssl
import struct
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

FOLDER, NODE, ADDRESS = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
SOFTWARE = "/var/lib/bundle-lab-software"
PATH = f"{SOFTWARE}/python-3.12/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TRUST = ssl.create_default_context(cafile=FOLDER / "tls.crt")
CONTAINERS = {}  # By the pod's uid.


def request(method, path, body=None):
    kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": "Bearer admin", "Content-Type": kind}
    data = body and json.dumps(body).encode()
    asked = urllib.request.Request(f"https://login:6443/api/v1{path}", data, headers, method=method)
    return urllib.request.urlopen(asked, context=TRUST)


def api(method, path, body=None):
    try:
        with request(method, path, body) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        if error.code != 404:
            print(method, path, error.read(), flush=True)
        return None


def expand(text, variables):
    """As Kubernetes does in a command."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


class Container:
    def __init__(self, pod):
        self.pod, self.spec = pod, pod["spec"]["containers"][0]
        self.name, self.namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        self.path = f"/namespaces/{self.namespace}/pods/{self.name}"
        self.root = FOLDER / "roots" / pod["metadata"]["uid"]
        self.process, self.deleted = None, threading.Event()
        threading.Thread(target=self.live, daemon=True).start()

    def live(self):
        if waiting := self.obstacle():
            self.report("Pending", {"waiting": waiting})
            self.deleted.wait()
            ending = {"exitCode": 137, "reason": "ContainerStatusUnknown"}
            self.report("Failed", {"terminated": ending})
        else:
            self.run()
        self.deleted.wait()
        api("DELETE", self.path, {"gracePeriodSeconds": 0})

    def obstacle(self):
        if "missing" in (image := self.spec["image"]):
            said = (
                f'failed to pull and unpack image "{image}": failed to resolve reference: not found'
            )
            return {"reason": "ErrImagePull", "message": said}
        self.env = {"PATH": PATH, "HOME": "/root"}
        for source in self.spec.get("envFrom", ()):
            name = source["secretRef"]["name"]
            secret = api("GET", f"/namespaces/{self.namespace}/secrets/{name}")
            if secret is None:
                said = f'secret "{name}" not found'
                return {"reason": "CreateContainerConfigError", "message": said}
            self.env |= {k: base64.b64decode(v).decode() for k, v in secret["data"].items()}
        for each in self.spec.get("env", ()):
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
            found = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field)
            value = self.pod["metadata"][found[1]][found[2]] if found else each.get("value", "")
            self.env[each["name"]] = value
        return None

    def run(self):
        command = [expand(word, self.env) for word in self.spec["command"]]
        spaces = ("--mount", "--uts", "--pid", "--fork", "--kill-child")
        self.root.mkdir(parents=True)
        start = ["unshare", *spaces, "sh", "-ec", self.set_up(), "container", *command]
        self.process = subprocess.Popen(start, env=self.env, stdin=subprocess.DEVNULL)
        while self.process.poll() is None and not self.is_inside():
            time.sleep(0.02)
        self.report("Running", {"running": {}})
        limit = self.spec.get("resources", {}).get("limits", {}).get("memory")
        limit = limit and int(limit[:-2]) << {"Mi": 20, "Gi": 30}[limit[-2:]]
        reason, deadline = None, None
        while self.process.poll() is None:
            if self.deleted.is_set() and not deadline:
                deadline = time.monotonic() + self.pod["spec"]["terminationGracePeriodSeconds"]
                self.signal(signal.SIGTERM)
            if limit and self.memory() > limit:  # As cgroup v2 does it: the whole container goes.
                reason = "OOMKilled"
            if reason or (deadline and time.monotonic() > deadline):
                self.signal(signal.SIGKILL)
            time.sleep(0.2)
        code = 137 if reason else abs(self.process.returncode)
        ending = {"exitCode": code, "reason": reason or ("Error" if code else "Completed")}
        self.report("Failed" if code else "Succeeded", {"terminated": ending})

    def set_up(self):
        root, name = self.root, self.pod["spec"].get("hostname", self.name)
        lines = [f"hostname {name}", f"mount -t tmpfs -o mode=755 root {root}", f"cd {root}"]
        for folder in ("/usr", "/etc", "/sys", SOFTWARE):
            lines += [f"mkdir -p .{folder}", f"mount --bind -o ro {folder} .{folder}"]
        lines += [
            "for name in bin sbin lib lib64; do ln -s usr/$name $name; done",
            "mkdir dev proc root; mkdir -m 1777 tmp; mount --rbind /dev dev; mount -t proc proc proc",
            f"printf '127.0.0.1 localhost\\n{ADDRESS} {name}\\n' >hosts; mount --bind hosts etc/hosts",
        ]
        volumes = {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}
        for mount in self.spec["volumeMounts"]:
            volume, target = volumes[mount["name"]], shlex.quote("." + mount["mountPath"])
            lines.append(f"mkdir -p {target}")
            if "emptyDir" in volume:
                lines.append(f"mount -t tmpfs tmpfs {target}")
                continue
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            source = FOLDER / "volumes" / (claim or f"disk-of-{NODE}")
            lines += [f"mkdir -p {source}", f"mount --bind {source} {target}"]
        return "\n".join([*lines, 'exec chroot . "$@"'])

    @property
    def first(self):
        """The id of the container's process 1, once there is one."""
        pid = self.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def is_inside(self):
        with contextlib.suppress(OSError, ValueError):
            return os.readlink(f"/proc/{self.first}/root") == str(self.root)
        return False

    def signal(self, number):
        with contextlib.suppress(OSError, ValueError):
            os.kill(self.first, number)

    def memory(self):
        pages = 0
        with contextlib.suppress(OSError, ValueError):
            for file in Path(f"/proc/{self.first}/root/proc").glob("[0-9]*/statm"):
                _, resident, shared, *_ = file.read_text().split()
                pages += int(resident) - int(shared)
        return pages * os.sysconf("SC_PAGE_SIZE")

    def report(self, phase, state):
        status = {"name": self.spec["name"], "image": self.spec["image"], "imageID": ""}
        status |= {"ready": phase == "Running", "restartCount": 0, "state": state}
        api(
            "PATCH",
            f"{self.path}/status",
            {"status": {"phase": phase, "containerStatuses": [status]}},
        )


class Exec(http.server.BaseHTTPRequestHandler):
    """Kubernetes' WebSocket protocol: a message's first byte names its stream."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        name, command = url.path.split("/")[3], urllib.parse.parse_qs(url.query)["command"]
        running = [c for c in CONTAINERS.values() if c.name == name and c.process and c.is_inside()]
        if not running:
            return self.send_error(404, "container not found")
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.send_header("Sec-WebSocket-Accept", accept)
        self.end_headers()
        self.close_connection, self.lock = True, threading.Lock()
        enter = ["nsenter", f"--target={running[0].first}", "-m", "-u", "-p", "-r", "-w"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([*enter, *command], env=running[0].env, **pipes)
        threading.Thread(target=self.answer, args=(process,), daemon=True).start()
        with contextlib.suppress(OSError, struct.error), process.stdin:
            self.listen(process.stdin)
        return None

    def listen(self, stdin):
        while True:
            first, size = struct.unpack("BB", self.rfile.read(2))
            kind, size = first & 15, size & 127
            if size >= 126:
                size = int.from_bytes(self.rfile.read(2 if size == 126 else 8), "big")
            mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
            masked = int.from_bytes(self.rfile.read(size), "big")
            data = (masked ^ int.from_bytes(mask, "big")).to_bytes(size, "big")
            if kind == 8:
                return
            if kind == 9:
                self.send(data, kind=10)
            elif kind == 2 and data[:1] == b"\xff":
                stdin.close()
            elif not stdin.closed:
                stdin.write(data[1:] if kind == 2 else data)
                stdin.flush()

    def answer(self, process):
        def copy(stream, number):
            with contextlib.suppress(OSError, ValueError), stream:
                while data := stream.read1(1 << 15):
                    self.send(number + data)

        errors = threading.Thread(target=copy, args=(process.stderr, b"\2"))
        errors.start()
        copy(process.stdout, b"\1")
        errors.join()
        cause = {"reason": "ExitCode", "message": str(abs(process.wait()))}
        failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": [cause]}}
        with contextlib.suppress(OSError, ValueError):
            self.send(
                b"\3" + json.dumps(failure if process.wait() else {"status": "Success"}).encode()
            )
            self.send(struct.pack("!H", 1000), kind=8)

    def send(self, data, kind=2):
        size = bytes([len(data)]) if len(data) < 126 else struct.pack("!BH", 126, len(data))
        with self.lock:
            self.wfile.write(bytes([128 | kind]) + size + data)


def register():
    amounts = {"cpu": "4", "memory": "16Gi", "nvidia.com/gpu": "2", "pods": "50"}
    status = {
        "capacity": amounts,
        "allocatable": amounts,
        "addresses": [{"type": "InternalIP", "address": ADDRESS}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    }
    metadata = {"name": NODE, "labels": {"kubernetes.io/hostname": NODE, "pool": f"of-{NODE}"}}
    api("POST", "/nodes", {"metadata": metadata, "status": status})


def main():
    server = http.server.ThreadingHTTPServer((ADDRESS, 10250), Exec)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(FOLDER / "tls.crt", FOLDER / "tls.key")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.RequestHandlerClass.disable_nagle_algorithm = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    register()
    while True:
        for line in request("GET", f"/pods?watch=1&fieldSelector=spec.nodeName={NODE}"):
            pod = json.loads(line)["object"]
            if pod["kind"] != "Pod":  # An error, which ends the watch.
                break
            uid = pod["metadata"]["uid"]
            if uid not in CONTAINERS:
                CONTAINERS[uid] = Container(pod)
            if "deletionTimestamp" in pod["metadata"]:
                CONTAINERS[uid].deleted.set()


main()
