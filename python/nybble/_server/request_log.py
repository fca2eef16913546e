"""A request's id, and its line in the log. Of a client's text, only the id, path and `param` get there."""

import logging
import re
import secrets
import time
from collections.abc import Sequence
from contextvars import ContextVar
from urllib.parse import quote

from aiohttp import web
from aiohttp.http import HttpProcessingError

from nybble._server.choice import Choice
from nybble._server.errors import ApiError
from nybble._server.log import request_logger

_ID_HEADER = "X-Request-Id"
_MOST_CHARACTERS = 200  # Of one of a client's texts.
_USABLE_ID = re.compile(rf"[ -~]{{1,{_MOST_CHARACTERS}}}")
_CLIENT_LEFT = 499  # As nginx logs it.

# aiohttp gives each request a task, and so a context, of its own.
_current: ContextVar["RequestLine | None"] = ContextVar("request_line", default=None)


class RequestLine:
    def __init__(self, request: web.Request) -> None:
        given = request.headers.get(_ID_HEADER, "")
        self.id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)
        self.status = _CLIENT_LEFT  # Until there is a reply.
        self.error_status = 0  # It may come after a stream's 200.
        self.details = ""
        self._started_at = time.monotonic()
        _current.set(self)

    def write(self, request: web.Request) -> None:
        """Without the query, where some clients put their key."""
        status = self.error_status or self.status
        level = logging.INFO if not self.error_status else logging.WARNING if status < 500 else logging.ERROR
        if request_logger.isEnabledFor(level):
            route = f"{_word(request.method)} {_word(request.path)}"
            seconds = time.monotonic() - self._started_at
            origin = f"client={request.remote} id={_word(self.id)}"
            text = f"{route} {status} {seconds:.3f}s {origin}{self.details}"
            # `log` would search the stack for its caller, which no line shows.
            request_logger.handle(logging.LogRecord(request_logger.name, level, "", 0, text, None, None))


def note_tokens(choices: Sequence[Choice]) -> None:
    if (line := _current.get()) and request_logger.isEnabledFor(logging.WARNING):
        line.details += (
            f" prompt_tokens={sum([len(choice.prompt) for choice in choices])}"
            f" cached_tokens={sum([choice.cached_tokens for choice in choices])}"
            f" output_tokens={sum([len(choice.tokens) for choice in choices])}"
        )


def note_error(error: ApiError) -> None:
    """Not its message, which may quote the request."""
    if line := _current.get():
        line.error_status = error.status
        line.details += f" error={error.code or error.kind}"
        if error.param:
            line.details += f" param={_word(error.param)}"


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if line := _current.get():
        response.headers[_ID_HEADER] = line.id


class _BrokenRequests(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
            request_logger.warning("refused a request that is not valid HTTP (%s)", type(error).__name__)


def http_logger() -> logging.Logger:
    """For aiohttp, which would quote a broken request's headers. The gate reports bugs."""
    logger = logging.Logger(__name__)
    logger.addHandler(_BrokenRequests())
    return logger


def _word(text: str) -> str:
    """With no space or equals sign, it cannot pass for another field."""
    return quote(text[:_MOST_CHARACTERS], safe="/:@+,;[]", errors="replace")
