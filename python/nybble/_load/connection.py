"""Just enough of HTTP/1.1 to read replies.

aiohttp's client wakes a task for each event, which takes most of a core at 35,000 events a second. Here a
body goes straight from the socket to a callback.
"""

import asyncio
import math
from collections.abc import Callable

_LONGEST_HEAD = 2**16


class ResponseParser:
    """Raises ValueError for what is not HTTP."""

    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self.status = 0
        self.error_body = bytearray()  # Of any status but 200, whose body goes to `on_body`.
        self.is_complete = False
        self.keeps_alive = False
        self._on_body = on_body
        self._buffer = b""
        self._is_chunked = False
        self._bytes_left = math.inf  # Without chunks or a length, the body lasts until the connection closes.

    def feed(self, data: bytes) -> None:
        self._buffer += data
        if not self.status and not self._read_head():
            return
        if self._is_chunked:
            self._read_chunks()
            return
        body, self._buffer = self._buffer, b""
        self._on_body(body)
        self._bytes_left -= len(body)
        self.is_complete = self._bytes_left <= 0

    def feed_end(self) -> None:
        if self.status and not self._is_chunked and math.isinf(self._bytes_left):
            self.is_complete = True

    def _read_head(self) -> bool:
        head, separator, rest = self._buffer.partition(b"\r\n\r\n")
        if not b"HTTP/1.".startswith(head[:7]) or len(head) > _LONGEST_HEAD:
            raise ValueError("no status line")
        if not separator:
            return False
        self._buffer = rest
        status_line, *lines = head.lower().split(b"\r\n")
        status = int(status_line[9:12])
        if status < 200:  # An interim response: the real one follows.
            return self._read_head()
        self.status = status
        headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
        self._is_chunked = b"chunked" in headers.get(b"transfer-encoding", b"")
        if b"content-length" in headers:
            self._bytes_left = int(headers[b"content-length"])
        self.keeps_alive = status_line.startswith(b"http/1.1") and headers.get(b"connection") != b"close"
        if status != 200:
            self._on_body = self.error_body.extend
        return True

    def _read_chunks(self) -> None:
        buffer, start = self._buffer, 0
        while (line_end := buffer.find(b"\r\n", start)) >= 0:
            size = int(buffer[start:line_end].partition(b";")[0], 16)
            if size <= 0:
                self.is_complete = buffer.find(b"\r\n\r\n", line_end) >= 0  # Trailers may come between.
                break
            end = line_end + 2 + size
            if end + 2 > len(buffer):
                break
            self._on_body(buffer[line_end + 2 : end])
            start = end + 2
        self._buffer = buffer[start:]


class Connection(asyncio.Protocol):
    """Carries one exchange at a time."""

    def __init__(self) -> None:
        self._exchange: tuple[ResponseParser, asyncio.Future[None]] | None = None

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    async def exchange(self, request: bytes, response: ResponseParser) -> None:
        finished = asyncio.get_running_loop().create_future()
        self._exchange = response, finished
        self._transport.write(request)
        try:
            await finished
        finally:
            self._exchange = None
            if not (response.is_complete and response.keeps_alive):
                self.close()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._exchange is None:  # Such as a notice that the connection was idle for too long.
            self.close()
            return
        response = self._exchange[0]
        try:
            response.feed(data)
        except ValueError:
            self._finish(ConnectionError("the reply is not valid HTTP"))
        if response.is_complete:
            self._finish()

    def connection_lost(self, error: Exception | None) -> None:
        if self._exchange is not None:
            response = self._exchange[0]
            response.feed_end()
            moment = "during" if response.status else "before"
            broken = ConnectionError(f"the connection broke {moment} the reply")
            self._finish(None if response.is_complete else broken)

    def _finish(self, error: Exception | None = None) -> None:
        if self._exchange is None or (finished := self._exchange[1]).done():
            return
        if error:
            finished.set_exception(error)
        else:
            finished.set_result(None)
