"""What every request passes through: the API key, the drain, and the form of errors."""

import asyncio
import hashlib
import hmac
import re

from aiohttp import web
from aiohttp.typedefs import Handler

from nybble._core import Error
from nybble._sampling import Sampling
from nybble._server.errors import ApiError, internal_error
from nybble._server.metrics import Metrics
from nybble._server.replies import json_reply

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_TOO_LONG_TO_TOKENISE = re.compile(r"the prompt has \d+ characters")


class Gate:
    def __init__(self, api_key: str | None, metrics: Metrics) -> None:
        self._key_digest = None if api_key is None else _digest(api_key)
        self._metrics = metrics
        self._inside = 0
        self._is_closed = False
        self.drained = asyncio.Event()

    def close(self) -> None:
        """Refuses new requests, and sets `drained` when the last of the others has been answered."""
        self._is_closed = True
        if not self._inside:
            self.drained.set()

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._inside += 1
        try:
            self._check(request)
            return await handler(request)
        except Exception as error:
            return self._refusal(request, error)
        finally:
            self._inside -= 1
            if self._is_closed:
                self.close()

    def _check(self, request: web.Request) -> None:
        if self._key_digest is not None and request.path != "/health":
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(key.strip()), self._key_digest) or scheme.lower() != "bearer":
                message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
                raise ApiError(message, status=401, code="invalid_api_key")
        if self._is_closed:
            raise ApiError("the server is shutting down", status=503)

    def _refusal(self, request: web.Request, cause: Exception) -> web.Response:
        error = _as_api_error(request, cause)
        self._metrics.count_error(error.status)
        reply = json_reply(error.body(), error.status)
        reply.headers.update(_HEADERS.get(error.status, {}))
        if isinstance(cause, web.HTTPMethodNotAllowed):
            reply.headers["Allow"] = cause.headers["Allow"]
        if self._is_closed:
            reply.force_close()  # So that the client's next try reaches the server that replaces this one.
        return reply


def _digest(key: str) -> bytes:
    """Digests have one length, so the time to compare them says nothing of the key's."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _as_api_error(request: web.Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(f"{error.reason}: {request.method} {request.path}", status=error.status)
    if isinstance(error, Error):
        if _TOO_LONG_TO_TOKENISE.match(str(error)):
            return ApiError(str(error), code="context_length_exceeded")
        # A message about a sampling setting starts with its name.
        subject = str(error).partition(" ")[0]
        return ApiError(str(error), subject if subject in Sampling.__dataclass_fields__ else None)
    return internal_error()
