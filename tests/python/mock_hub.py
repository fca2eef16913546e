"""The few routes of the Hugging Face Hub that downloading uses, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL_ID = "owner/model"
COMMIT = "c0ffee00" * 5


class MockHub(ThreadingHTTPServer):
    """Serves `folder` as MODEL_ID and as `dataset`, and records the files that were downloaded."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.dataset = "owner/data"
        self.gated = False
        self.downloads = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def hub_in_use(folder, home, monkeypatch):
    """Commands that the test starts ask this hub alone, and keep their cache in `home`."""
    server = MockHub(folder)
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(home / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        dataset = f"datasets/{self.server.dataset}"
        if match := re.fullmatch(f"/api/(?:models/{MODEL_ID}|{dataset})(?:/revision/(.+))?", path):
            self._describe(match[1] or "main")
        elif match := re.fullmatch(f"/(?:{MODEL_ID}|{dataset})/resolve/[^/]+/(.+)", path):
            self._send_file(match[1])
        else:
            self._send(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _describe(self, revision):
        if revision not in ("main", "v1", COMMIT):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        folder = self.server.folder
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
        self._send(200, {}, json.dumps({"id": MODEL_ID, "sha": COMMIT, "siblings": files}).encode())

    def _send_file(self, name):
        if self.server.gated:
            return self._send(403, {"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            self.server.downloads.append(name)
        body = (self.server.folder / name).read_bytes()
        self._send(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
