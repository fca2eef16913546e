"""Starts vllm-router or sglang-router on loopback, in front of running servers."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile

import pytest

from serving import Client, wait_until

COMMANDS = {"vllm-router": ["vllm-router"], "sglang-router": ["sglang-router", "launch"]}


def skip_unless_installed(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not on PATH: install it from PyPI, in any environment")


@contextlib.contextmanager
def router(name, servers, *options):
    """Gives a `Client` once the router has every server."""
    port, metrics_port = _free_ports(2)
    command = [*COMMANDS[name], "--worker-urls", *(server.url for server in servers), *options]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    # No proxy, token or address of a trace collector reaches it. Unasked, neither reports to anyone.
    environment = {"PATH": os.environ["PATH"], "HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"}
    client = Client(f"http://127.0.0.1:{port}")

    def is_ready():
        assert process.poll() is None, f"{name} has ended"
        with contextlib.suppress(ConnectionError):
            reply = client.request("/readiness")
            return reply.status == 200 and reply.json()["healthy_workers"] == len(servers)

    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            wait_until(is_ready)
            yield client
        finally:
            process.kill()
            log.seek(0)
            print(log.read())  # pytest shows it after a failure.


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [taken.getsockname()[1] for taken in sockets]
