"""A model hub on loopback that holds one checkpoint, under any repository's name."""

import hashlib
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class LayaHub(ThreadingHTTPServer):
    """With no folder it has nothing. While `open` is clear, requests hang."""

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.requests = []
        self.open = threading.Event()
        self.open.set()
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.open.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        hub.open.wait()
        found = re.fullmatch(r"/[^/]+/[^/]+/resolve/(\w+)/(.+)", self.path)
        exists = found and hub.folder and (hub.folder / found[2]).is_file()
        body = (hub.folder / found[2]).read_bytes() if exists else b""
        with suppress(ConnectionError):
            self.send_response(200 if exists else 404)
            self.send_header("Content-Length", str(len(body)))
            if exists:
                self.send_header("X-Repo-Commit", found[1])
                self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
