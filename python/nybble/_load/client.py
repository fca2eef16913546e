"""Sends requests to a server on a schedule."""

import asyncio
import os
import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

import msgspec
import uvloop

from nybble._core import Error
from nybble._load.connection import Connection, ResponseParser
from nybble._load.reply import Reply, error_message

_PROBE_SECONDS = 30
_REQUEST_SECONDS = 6 * 60 * 60  # vLLM's. A request may wait in the server's queue for the whole run.
_NETWORK_ERRORS = (OSError, asyncio.TimeoutError)


class ServedModel(msgspec.Struct):
    id: str
    root: str | None = None  # Where vLLM and nybble loaded it from.


class _ModelList(msgspec.Struct):
    data: list[ServedModel]


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    seconds: float
    cpu_seconds: float


class Client:
    def __init__(self, base_url: str, api_key: str | None) -> None:
        # OpenAI's clients take a base URL with /v1, and vLLM's benchmark one without.
        self.base_url = base_url.rstrip("/").removesuffix("/v1")
        try:
            url = urlsplit(self.base_url)
            self._host = (url.hostname or "").encode("idna").decode()
            self._port = url.port or (443 if url.scheme == "https" else 80)
            self._prefix = quote(url.path, safe="/%")
            if url.scheme not in ("http", "https") or not self._host or url.username or url.query:
                raise ValueError
        except ValueError:
            raise Error(
                f"{base_url!r} is not a --base-url of the form http[s]://HOST[:PORT][/PATH]"
            ) from None
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._headers = f"Host: {url.netloc}\r\nUser-Agent: nybble\r\nContent-Type: application/json\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self._idle: list[Connection] = []

    def list_models(self) -> list[ServedModel]:
        """Empty if the server has no such list. Raises if there is no server, or it refuses the key."""
        body = bytearray()
        response = ResponseParser(body.extend)

        async def fetch() -> None:
            await asyncio.wait_for(self._exchange("GET", "/v1/models", b"", response), _PROBE_SECONDS)
            self._close_idle()

        try:
            uvloop.run(fetch())
        except _NETWORK_ERRORS as error:
            raise Error(f"no server answers at {self.base_url}: {_describe(error)}") from error
        if response.status in (401, 403):
            raise Error(f"{self.base_url} answered HTTP {response.status}: check --api-key or OPENAI_API_KEY")
        try:
            return msgspec.json.decode(body, type=_ModelList).data
        except ValueError:
            return []

    def run(
        self,
        path: str,
        bodies: Sequence[bytes],
        arrival_seconds: Sequence[float],
        max_concurrency: int,
        progress: Callable[[int, int], None],
    ) -> Run:
        replies: list[Reply] = []
        slots = asyncio.Semaphore(max_concurrency)

        async def send(body: bytes) -> None:
            async with slots:  # As in vLLM, the wait for a slot is no part of a request's latency.
                replies.append(await self._stream(path, body))
            progress(len(replies), len(bodies))

        async def send_all() -> Run:
            start, cpu_start = time.perf_counter(), time.process_time()
            tasks = []
            for body, arrival in zip(bodies, arrival_seconds, strict=True):
                if (delay := start + arrival - time.perf_counter()) > 0:
                    await asyncio.sleep(delay)
                tasks.append(asyncio.create_task(send(body)))
            await asyncio.gather(*tasks)
            run = Run(replies, time.perf_counter() - start, time.process_time() - cpu_start)
            self._close_idle()
            return run

        return uvloop.run(send_all())

    async def _stream(self, path: str, body: bytes) -> Reply:
        reply = Reply(time.perf_counter())
        response = ResponseParser(lambda data: reply.receive(data, time.perf_counter()))
        try:
            await asyncio.wait_for(self._exchange("POST", path, body, response), _REQUEST_SECONDS)
        except _NETWORK_ERRORS as error:
            reply.fail(_describe(error))
        if response.status != 200:
            reply.fail(f"HTTP {response.status}: {error_message(bytes(response.error_body))}")
        reply.end(time.perf_counter())
        return reply

    async def _exchange(self, method: str, path: str, body: bytes, response: ResponseParser) -> None:
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        connection = await self._connect()
        await connection.exchange(head.encode() + body, response)
        self._idle.append(connection)

    async def _connect(self) -> Connection:
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                return connection
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(Connection, self._host, self._port, ssl=self._tls)
        return connection

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _describe(error: BaseException) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return "timed out"
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or type(error).__name__
