"""Sending a reply, whole or as server-sent events."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from nybble._server.bodies import off_loop_if
from nybble._server.choice import Choice
from nybble._server.dispatcher import Generation
from nybble._server.errors import ApiError, internal_error
from nybble._server.service import Service

DONE = b"data: [DONE]\n\n"

_MANY_LOGPROBS = 1000  # Positions. A batch of scored prompts can have a hundred times as many.
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}
encode = msgspec.json.Encoder().encode


def json_reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(value), status=status, content_type="application/json")


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Writer(ABC):
    """A route's form of reply. Either `whole` is called, or the others."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = choices

    @abstractmethod
    def whole(self) -> Any: ...

    @abstractmethod
    def events(self, choice: Choice) -> bytes:
        """For what the choice has gathered since the last call."""

    def ending(self) -> bytes:
        return DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.body()) + DONE


async def respond(
    service: Service, request: web.Request, writer: Writer, arrived_at: float, *, stream: bool
) -> web.StreamResponse:
    """A disconnect cancels this task, and with it the generation."""
    generation = Generation(writer.choices, arrived_at, streams=stream)
    with service.dispatcher.running(generation):
        if not stream:
            await generation.changes()
            return await _send_whole(request, writer)
        response = web.StreamResponse(headers=_EVENT_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof(await _stream(generation, writer, response))
        return response


async def _send_whole(request: web.Request, writer: Writer) -> web.Response:
    logprobs = sum(len(choice.prompt_logprobs) + len(choice.logprobs) for choice in writer.choices)
    response = json_reply(await off_loop_if(logprobs >= _MANY_LOGPROBS, writer.whole))
    # Left to aiohttp, the writing would come after the gate, and a drain would not wait for a slow reader.
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()
    return response


async def _stream(generation: Generation, writer: Writer, response: web.StreamResponse) -> bytes:
    """Returns the last events, to share a write with the end of the body."""
    try:
        while True:
            data = b"".join(map(writer.events, await generation.changes()))
            if not generation.unfinished:
                return data + writer.ending()
            if data:
                await response.write(data)  # Waits for a slow reader, while its choices gather tokens.
    except ApiError as error:
        return writer.failure(error)
    except ConnectionError:
        raise
    except Exception:  # The status has been sent, so only an event can tell.
        return writer.failure(internal_error())
