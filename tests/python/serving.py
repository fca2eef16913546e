"""Starts `nybble serve` on a free loopback port, and talks to it with the standard library alone."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from command_line import COMMAND, TIMEOUT_SECONDS

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MESSAGES, COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes
    path: str = ""

    def json(self):
        return json.loads(self.body)

    def events(self):
        """The JSON of each server-sent event. The closing [DONE] is left out."""
        lines = [line for line in self.body.split(b"\n") if line.startswith(b"data: ")]
        return [json.loads(line[6:]) for line in lines if line != b"data: [DONE]"]

    def error(self):
        """Checks that the reply is an error in the form of its API."""
        body = self.json()
        error = body["error"]
        if self.path.startswith(MESSAGES):
            assert (body["type"], error.keys()) == ("error", {"message", "type"})
        else:
            assert error.keys() == {"message", "type", "param", "code"}
        assert self.headers["Content-Type"] == "application/json"
        return error


class Client:
    def __init__(self, url):
        self.url = url
        self.port = urlsplit(url).port

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with its reply unread. A body that is not bytes is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def request(self, path, body=None, headers=None, method=None):
        return replace(receive(self.send(path, body, headers, method)), path=path)

    def json(self, path, body=None):
        reply = self.request(path, body)
        assert reply.status == 200, reply.body
        return reply.json()

    def stream(self, path, body):
        reply = self.request(path, {**body, "stream": True})
        assert reply.status == 200, reply.body
        return reply.events()

    def favouring(self, text):
        """Fields that make a model choose the first of the text's tokens that it may."""
        tokens = self.json("/tokenize", {"prompt": text})["tokens"]
        return {"logit_bias": {token: 100 - 30 * place for place, token in enumerate(tokens)}}

    def metric(self, name):
        """The sum of its samples, over all labels."""
        lines = self.request("/metrics").body.decode().splitlines()
        values = [line.rpartition(" ")[2] for line in lines if re.match(rf"{re.escape(name)}[ {{]", line)]
        assert values, f"there is no metric {name}"
        return sum(map(float, values))


class RunningServer(Client):
    def __init__(self, url, process, log):
        super().__init__(url)
        self.process = process
        self.log = log  # The lines of standard error so far.


def receive(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def is_running(process):
    """An orphan that has ended may never be reaped, in a container."""
    try:
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def children(pid=None):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == (pid or os.getpid()):
                found.append(int(path.name))
    return found


@contextlib.contextmanager
def serve(model, *arguments, open_files=None, **environment):
    """Gives a `RunningServer`. On leaving it is stopped, and must not have printed a traceback."""
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    command = [*COMMAND, "serve", str(model), "--port", "0", *map(str, arguments)]
    if open_files:
        command = ["sh", "-c", f'ulimit -n {open_files} && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=inherited | environment) as process:
        log = []
        reader = threading.Thread(target=log.extend, args=[process.stderr])
        reader.start()
        try:
            wait_until(lambda: _ready_url(log) or not reader.is_alive())
            assert _ready_url(log), "".join(log)
            yield RunningServer(_ready_url(log), process, log)
        finally:
            process.kill()
            reader.join()
    assert "Traceback" not in "".join(log), "".join(log)


def _ready_url(log):
    ready = re.search(r"^Ready on (\S+)", "".join(log), re.MULTILINE)
    return ready and ready[1]
