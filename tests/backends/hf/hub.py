"""Stands in for the Hub's Jobs and buckets: python hub.py FOLDER PORT PATH. It needs root.

A bucket is a folder, and a job really runs, with /tmp, /mnt and processes of its own. Uploads go
through the client's own Xet code, to its store for local folders. The token hf_NAME is NAME's.
Under FOLDER/NAME, a test finds the requests for jobs, and may put a file that names a fault.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import hf_xet

FOLDER, PORT, PATH = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
T4 = {"type": "gpu", "model": "T4", "quantity": "1", "vram": "16 GB", "manufacturer": "Nvidia"}
HARDWARE = [
    {"name": name, "prettyName": name, "cpu": cpu, "ram": ram, "accelerator": gpu}
    | {"unitCostMicroUSD": micro, "unitCostUSD": micro / 1e6, "unitLabel": "minute"}
    | {"availability": "not_available" if gpu else "available"}
    for name, cpu, ram, gpu, micro in [
        ("t4-small", "4 vCPU", "15 GB", T4, 6667),
        ("cpu-upgrade", "8 vCPU", "32 GB", None, 500),
        ("cpu-basic", "2 vCPU", "16 GB", None, 167),
    ]
]
CONTAINER = """mount -t tmpfs tmpfs /tmp; mount -t tmpfs tmpfs /mnt
mkdir -p "$2"; mount --bind "$1" "$2"; shift 2; cd /tmp; exec "$@"
"""
JOBS, BY_HASH = {}, {}


class Refusal(Exception):
    pass


def when(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Job:
    def __init__(self, user, request):
        self.id, self.user, self.request = os.urandom(12).hex(), user, request
        self.created, self.ending = time.time(), None
        self.log = FOLDER / user / f"{self.id}.log"
        [volume] = request["volumes"]
        bucket = FOLDER / volume["source"].replace("/", "/buckets/")
        alone = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        container = ["sh", "-ec", CONTAINER, "sh", bucket, volume["mountPath"]]
        variables = request["environment"] | request.get("secrets", {})
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(
                [*alone, *container, *request["command"]],
                env={"PATH": PATH, "HOME": "/tmp", **variables},
                stdout=log,
                stderr=log,
            )

    def signal(self, number):
        pid = self.process.pid
        with suppress(OSError, ValueError):
            os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), number)

    def describe(self):
        if (FOLDER / self.user / "out of memory").exists() and self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()
            self.ending = ("ERROR", "Job failed with exit code: 137. Reason: OOMKilled")
        status = self.process.poll()
        stage, message = self.ending or (
            {None: "RUNNING", 0: "COMPLETED"}.get(status, "ERROR"),
            f"Job failed with exit code: {status}" if status else None,
        )
        seconds = int(time.time() - self.created)
        return {
            "id": self.id,
            "createdAt": when(self.created),
            "startedAt": when(self.created),
            "durations": {"schedulingSecs": 0, "runningSecs": seconds, "totalSecs": seconds},
            "labels": self.request["labels"],
            "owner": {"id": "1", "name": self.user, "type": "user"},
            "status": {"stage": stage, "message": message},
        }


class Hub(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def serve(self):
        url = urlsplit(self.path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.query = parse_qs(url.query)
        self.user = self.headers.get("Authorization", "").removeprefix("Bearer hf_")
        self.home = FOLDER / self.user
        try:
            if not (self.user.isalnum() and self.home.is_dir()):
                raise Refusal(401, "Invalid credentials in Authorization header")
            self.reply(200, self.route(unquote(url.path).strip("/").split("/")))
        except Refusal as refusal:
            status, error, *more = refusal.args
            self.reply(status, dict(*more, error=error))

    do_GET = do_POST = serve

    def reply(self, status, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(206 if status == 200 and "Range" in self.headers else status)
        kind = "application/octet-stream" if data is content else "application/json"
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        if isinstance(content, dict) and "casUrl" in content:
            self.send_header("X-Xet-Cas-Url", content["casUrl"])
            self.send_header("X-Xet-Access-Token", content["accessToken"])
            self.send_header("X-Xet-Token-Expiration", str(content["exp"]))
        self.end_headers()
        self.wfile.write(data)

    def route(self, parts):
        match parts:
            case ["api", "whoami-v2"]:
                return {"name": self.user}
            case ["api", "jobs", "hardware"]:
                return HARDWARE
            case ["api", "jobs", self.user, *rest]:
                return self.jobs(rest)
            case ["api", "buckets", self.user, name, *rest] | ["buckets", self.user, name, *rest]:
                return self.buckets(name, self.home / "buckets" / name, rest)
        raise Refusal(403, "You don't have the rights to do this in that namespace")

    def jobs(self, rest):
        if not rest and self.command == "POST":
            return self.start(json.loads(self.body))
        if not rest:
            wanted = dict(label.split("=") for label in self.query["label"]).items()
            return [j.describe() for j in JOBS.values() if wanted <= j.request["labels"].items()]
        if not (job := JOBS.get(rest[0])):
            raise Refusal(404, "Job not found")
        if rest[1:] == ["logs"]:
            lines = ["===== Job started =====", *job.log.read_text().splitlines()]
            events = (json.dumps({"data": line, "timestamp": when(job.created)}) for line in lines)
            return "".join(f"data: {event}\n\n" for event in events).encode()
        if rest[1:] == ["cancel"]:
            job.ending = ("CANCELED", None)
            job.signal(signal.SIGTERM)
        return job.describe()

    def start(self, request):
        if (self.home / "no credit").exists():
            raise Refusal(402, f"Pre-paid credit balance is insufficient for {request}")
        if not all(re.fullmatch(r"[\w-]{0,100}", v, re.ASCII) for v in request["labels"].values()):
            raise Refusal(400, "Invalid label")
        with open(self.home / "requests", "a") as requests:
            print(json.dumps(request), file=requests)
        job = Job(self.user, request)
        JOBS[job.id] = job
        if (self.home / "lost answer").exists():
            raise Refusal(504, "Gateway Timeout")
        return job.describe()

    def buckets(self, name, bucket, rest):
        if not rest and self.command == "POST":
            where = {"url": f"http://127.0.0.1:{PORT}/buckets/{self.user}/{name}"}
            if bucket.exists():
                raise Refusal(409, "The bucket already exists", where)
            assert json.loads(self.body) == {"visibility": "private"}
            bucket.mkdir(parents=True)
            return where
        if not bucket.exists():
            raise Refusal(404, "Bucket not found")
        match rest:
            case []:
                facts = {"id": name, "createdAt": when(0), "size": 0, "totalFiles": 0}
                return facts | {"private": not (self.home / "public").exists()}
            case ["paths-info"]:
                return self.described(bucket, [bucket / p for p in json.loads(self.body)["paths"]])
            case ["tree", *prefix]:
                # A prefix is the start of a name, and need not be a folder.
                start = "/".join(prefix) + "/" * unquote(urlsplit(self.path).path).endswith("/")
                near = (bucket / start.rpartition("/")[0]).rglob("*")
                found = (f for f in near if str(f.relative_to(bucket)).startswith(start))
                return self.described(bucket, sorted(found))
            case ["resolve", *path] if bucket.joinpath(*path).is_file():
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                return bucket.joinpath(*path).read_bytes()[first : last + 1]
            case ["xet-write-token"]:
                # Only one process at a time can have such a store open.
                store = self.home / "xet" / str(time.time_ns())
                return {"casUrl": f"local://{store}", "accessToken": "x", "exp": 2**31}
            case ["batch"]:
                self.change(bucket, list(map(json.loads, self.body.splitlines())))
                return {"success": True}
        raise Refusal(404, "Entry not found")

    def described(self, bucket, files):
        rows = []
        for file in files:
            with suppress(OSError):
                data, time = file.read_bytes(), when(file.stat().st_mtime)
                BY_HASH[digest := hashlib.sha256(data).hexdigest()] = data
                path = str(file.relative_to(bucket))
                row = {"type": "file", "path": path, "size": len(data), "xetHash": digest}
                rows.append(row | {"mtime": time})
        return rows

    def change(self, bucket, operations):
        added = {each["xetHash"] for each in operations if each["type"] == "addFile"}
        BY_HASH["0" * 64] = b""
        if missing := added - BY_HASH.keys():
            store = max((self.home / "xet").iterdir())
            copy = shutil.copytree(store, self.home / "read" / str(time.time_ns()))
            with hf_xet.XetSession().new_file_download_group(endpoint=f"local://{copy}") as group:
                for digest in missing:
                    group.start_download_file(hf_xet.XetFileInfo(digest, None), f"{copy}/{digest}")
            BY_HASH.update({digest: (copy / digest).read_bytes() for digest in missing})
        for each in operations:
            file = bucket / each["path"]
            if each["type"] == "deleteFile":
                file.unlink()
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                (self.home / "arriving").write_bytes(BY_HASH[each["xetHash"]])
                (self.home / "arriving").replace(file)


with ThreadingHTTPServer(("127.0.0.1", PORT), Hub) as server:
    print("up", flush=True)
    server.timeout = 0.2
    while FOLDER.exists():
        server.handle_request()
    for job in JOBS.values():
        job.process.kill()
