"""A stand-in container registry with one image, after the OCI distribution specification.

python3 registry.py FOLDER PORT     serves that folder as the image, until its input ends
"""

import hashlib
import json
import platform
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OCI = "application/vnd.oci.image"
BLOBS = {}
# Apptainer takes a minute of CPU to compress the whole folder, most of which no job reads.
UNUSED = (
    *("./dev/*", "./var/cache", "./var/lib", "./usr/share", "./usr/local/share", "*/include"),
    *("*/gconv", "*/perl-base", "*.a", "libicu*", "libstdc++*", "libpython*", "lib*san.so*"),
    *("./usr/local/bin/python", "./usr/local/bin/python3.1", "./usr/local/lib/python3.1"),
)


def blob(kind, data):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    BLOBS[digest] = data
    return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(data)}


def manifest_of(folder):
    excluded = (f"--exclude={pattern}" for pattern in UNUSED)
    layer = blob(
        "layer.v1.tar", subprocess.check_output(["tar", "-C", folder, *excluded, "-c", "."])
    )
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    parts = {"config": blob("config.v1+json", json.dumps(config).encode()), "layers": [layer]}
    return json.dumps(
        {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", **parts}
    ).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_manifest = "/manifests/" in self.path
        body = (
            self.server.manifest if is_manifest else BLOBS.get(self.path.rpartition("/")[2], b"{}")
        )
        self.send_response(200)
        self.send_header("Content-Type", f"{OCI}.manifest.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(body).hexdigest()}")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler)
    server.manifest = manifest_of(sys.argv[1])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()
