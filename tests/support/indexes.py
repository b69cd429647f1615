"""Package indexes on loopback, which record what they are asked."""

import base64
import re
import threading
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PASSWORD = "s3cret/p@ss"


class Index(SimpleHTTPRequestHandler):
    """A folder's listing is a valid page of the simple API."""

    def do_GET(self):
        self.server.asked.append(self.path.removeprefix(self.server.prefix))
        wanted = f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
        if self.server.is_locked and self.headers.get("Authorization") != wanted:
            self.send_error(401)
        elif self.server.sends_parts and "Range" in self.headers:
            content = Path(self.translate_path(self.path)).read_bytes()
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            self.end_headers()
            self.server.sent += self.wfile.write(content[first : last + 1])
        else:
            super().do_GET()

    def translate_path(self, path):
        return super().translate_path(path.removeprefix(self.server.prefix))

    def end_headers(self):
        if self.server.sends_parts:
            self.send_header("Accept-Ranges", "bytes")
        super().end_headers()

    def copyfile(self, source, output):
        with suppress(ConnectionError):  # The client has wanted only a part.
            self.server.sent += output.write(source.read())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_index(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=folder)) as server:
        server.asked, server.is_locked, server.folder = [], False, folder
        server.sends_parts, server.sent = False, 0
        # uv's cache outlasts a test, and a later one may get the same port.
        server.prefix = f"/{uuid.uuid4().hex}"
        server.url = f"http://127.0.0.1:{server.server_port}{server.prefix}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
