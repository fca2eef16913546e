"""Starts a server that takes vLLM's flags, keeps it on loopback, and stops it with all that it started."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

HOST = "127.0.0.1"
# Without these, vLLM reports its use, opens a socket to find its own address, and looks for NVIDIA's host.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "FLASHINFER_CUBINS_REPOSITORY": f"http://{HOST}:1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
}
_STOP_SECONDS = 60
_REPLY_SECONDS = 300
_LOG_LINES_SHOWN = 20
_ERROR_CHARACTERS_SHOWN = 300


class NoFigureError(Exception):
    """One measurement failed. The others go on, since a server takes minutes to start."""


def version_of(program: Sequence[str]) -> str:
    try:
        printed = subprocess.check_output([*program, "--version"], env=os.environ | OFFLINE, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{program[0]} does not run: {error}")
    return printed.split()[-1]  # vLLM logs first


def post(url: str, path: str, body: dict[str, Any] | None = None) -> bytes:
    """`url` is a `Server`'s."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=_REPLY_SECONDS)
    with contextlib.closing(connection):
        try:
            connection.request("POST", path, json.dumps(body or {}), {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise NoFigureError(f"{path} failed: {error}") from error
    if response.status != 200:
        reason = reply.decode(errors="replace")[:_ERROR_CHARACTERS_SHOWN]
        raise NoFigureError(f"{path} answered HTTP {response.status}: {reason}")
    return reply


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            response = connection.getresponse()
            response.read()  # Closing before that would reset the connection, which servers log.
            return response.status == 200
        except (OSError, http.client.HTTPException):
            return False


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    log: Path
    launched: float  # by time.monotonic()

    def wait_until_ready(self, start_seconds: float) -> str:
        """Gives its address."""
        while not _is_healthy(self.port):
            stopped = self.process.poll() is not None
            if stopped or time.monotonic() - self.launched > start_seconds:
                what = "stopped" if stopped else f"was not ready in {start_seconds:g} s"
                ending = self.log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
                sys.exit("\n".join([f"The server {what}. {self.log} ends:", *ending]))
            time.sleep(0.2)
        return f"http://{HOST}:{self.port}"


@contextlib.contextmanager
def running(command: Sequence[str], log: Path) -> Iterator[Server]:
    port = _free_port()
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            env=os.environ | OFFLINE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Server(server, port, log, time.monotonic())
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # A worker that is left would keep the GPU's memory.
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
