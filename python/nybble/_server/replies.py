"""Sending a reply, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from nybble._server.choice import Choice
from nybble._server.connections import Connection
from nybble._server.deferred import Deferred, encode
from nybble._server.dispatcher import Generation
from nybble._server.errors import ApiError, internal_error
from nybble._server.exchange import Exchange, LocalExchange
from nybble._server.pacing import Pace
from nybble._server.request_log import note_error, note_tokens
from nybble._server.service import Service

DONE = b"data: [DONE]\n\n"

_WRITE_BYTES = 256 << 10  # No more of a reply than this is made before its reader has taken the last.
_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}


def json_reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(value), status=status, content_type="application/json")


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)


class Writer(ABC):
    """A route's form of reply. Either `whole` is called, or the others.

    Each must return in milliseconds, and leaves what takes longer to `deferred`. A choice goes on
    growing meanwhile, but all that one call defers is sent before the next call.
    """

    def __init__(self, choices: Sequence[Choice]) -> None:
        self.choices = choices
        self.deferred = Deferred()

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
    service: Service, exchange: Exchange, writer: Writer, *, stream: bool, cache_salt: str
) -> web.StreamResponse:
    """A disconnect cancels this task, and with it the generation."""
    generation = Generation(writer.choices, exchange.arrived_at, exchange.memory, streams=stream)
    try:
        await service.dispatcher.start(generation, exchange.cache_scope(cache_salt))
        if not stream:
            await generation.changes()
            if isinstance(exchange, LocalExchange):
                return web.Response(body=b"".join(writer.deferred.expand([encode(writer.whole())])))
            return await send_json(service, exchange.request, writer.whole(), writer.deferred)
        response = web.StreamResponse(headers=_EVENT_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(exchange.request)
            await _stream(generation, writer, _Sender(service, exchange.request, response, writer.deferred))
        return response
    finally:
        service.dispatcher.end(generation)
        note_tokens(writer.choices)


async def send_json(
    service: Service, request: web.Request, value: Any, deferred: Deferred
) -> web.StreamResponse:
    """Left to aiohttp, the writing would follow the gate, and a drain would not wait for a slow reader."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with suppress(ConnectionError):
        try:
            rest = await _Sender(service, request, response, deferred).write_most([encode(value)])
        except Exception:
            if response.prepared:  # Too late for a status, so only a broken reply can tell.
                Connection.of(request).abort()
            raise
        if response.prepared:
            await response.write_eof(rest)
        else:
            response = web.Response(body=rest, content_type="application/json")
            await response.prepare(request)
            await response.write_eof()
    return response


class _Sender:
    def __init__(
        self, service: Service, request: web.Request, response: web.StreamResponse, deferred: Deferred
    ) -> None:
        self.response = response
        self._rests = service.rests
        self._request = request
        self._deferred = deferred

    async def write_most(self, pieces: Iterable[bytes]) -> bytes:
        """Returns the short rest, to share a write with what follows it."""
        pace, rest = Pace(self._rests), bytearray()
        for piece in self._deferred.expand(pieces):
            rest += piece
            while len(rest) >= _WRITE_BYTES:
                await self.response.prepare(self._request)
                await self.response.write(rest[:_WRITE_BYTES])
                del rest[:_WRITE_BYTES]
                await pace.rest_if_due()
            await pace.rest_if_due()
        return bytes(rest)


async def _stream(generation: Generation, writer: Writer, sender: _Sender) -> None:
    response, deferred_parts = sender.response, writer.deferred.parts
    try:
        while True:
            changed = await generation.changes()
            if len(changed) > 1:
                data = await sender.write_most(map(writer.events, generation.in_turn(changed)))
            else:  # Nearly every event comes this way.
                data = writer.events(*changed)
                if deferred_parts or len(data) > _WRITE_BYTES:
                    data = await sender.write_most([data])
            if not generation.unfinished and generation.has_given_all():
                last = [data, writer.ending()]
                break
            if data:
                await response.write(data)  # Waits for a slow reader, while its choices gather tokens.
    except ApiError as error:
        note_error(error)
        last = [writer.failure(error)]
    except ConnectionError:
        raise
    except Exception:  # The status has been sent, so only an event can tell.
        note_error(bug := internal_error())
        last = [writer.failure(bug)]
    data = b"".join(last)
    if deferred_parts or len(data) > _WRITE_BYTES:
        data = await sender.write_most([data])
    await response.write_eof(data)
