"""Takes a backlog through the server's routes, with no socket between."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from nybble._batch.backlog import Backlog
from nybble._batch.lines import Line
from nybble._batch.results import Outcome, ResultFile
from nybble._core import Error
from nybble._server.budget import Claim
from nybble._server.deferred import encode
from nybble._server.errors import ApiError
from nybble._server.exchange import LocalExchange
from nybble._server.gate import as_api_error
from nybble._server.routes import GENERATING
from nybble._server.service import Service

_OPEN_BODY_BYTES = 64 << 20
_SYNC_SECONDS = 1.0
_RETRY_SECONDS = 0.2


class Runner:
    def __init__(self, service: Service, results: ResultFile, most_open: int) -> None:
        self._service = service
        self._results = results
        self._most_open = most_open
        self._open: dict[asyncio.Task[Outcome], tuple[str, Line]] = {}
        self._open_bytes = 0
        self._asking = 0  # Open lines that hold some of the service's memory.
        self._waiting_for_room = 0
        self._ended: asyncio.Queue[asyncio.Task[Outcome]] = asyncio.Queue()

    async def run(self, backlog: Backlog, on_result: Callable[[], None]) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._service.engine.fileno()
        loop.add_reader(descriptor, self._service.dispatcher.dispatch)
        syncing = asyncio.create_task(self._keep_syncing())
        syncing.add_done_callback(self._ended.put_nowait)
        try:
            for key, line in backlog.unanswered():
                while self._open and self._is_full():
                    await self._write_next()
                    on_result()
                task = asyncio.create_task(self._answer(line))
                task.add_done_callback(self._ended.put_nowait)
                self._open[task] = key, line
                self._open_bytes += len(line.body)
            while self._open:
                await self._write_next()
                on_result()
        finally:
            for unfinished in (syncing, *self._open):
                unfinished.cancel()
            await asyncio.gather(syncing, *self._open, return_exceptions=True)
            loop.remove_reader(descriptor)
            self._service.workers.close()
            self._service.engine.stop()  # Its thread must not run on into the interpreter's exit.

    def _is_full(self) -> bool:
        is_crowded = len(self._open) >= self._most_open or self._open_bytes >= _OPEN_BODY_BYTES
        return is_crowded or self._waiting_for_room > 0

    async def _write_next(self) -> None:
        task = await self._ended.get()
        outcome = task.result()
        key, line = self._open.pop(task)
        self._open_bytes -= len(line.body)
        self._results.write(key, line, outcome)

    async def _keep_syncing(self) -> Outcome:
        """It ends only in an error, which stops the run as a line's would."""
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await asyncio.to_thread(self._results.sync)

    async def _answer(self, line: Line) -> Outcome:
        """An error counts as the line's result, so it must be the line's own fault."""
        if line.problem:
            return Outcome(code=line.code, problem=line.problem)
        service = self._service
        while isinstance(reply := await self._ask(line), ApiError):
            if failure := service.engine.failure:
                raise Error(f"the engine has failed: {failure}. Run again to go on")
            if reply.code != "memory_full" or not self._asking:
                body = reply.anthropic_body() if line.url == "/v1/messages" else reply.body()
                return Outcome(reply.status, encode(body), reply.code or body["error"]["type"], reply.message)
            self._waiting_for_room += 1
            await asyncio.sleep(_RETRY_SECONDS)
            self._waiting_for_room -= 1
        return Outcome(200, reply)

    async def _ask(self, line: Line) -> bytes | ApiError:
        service = self._service
        self._asking += 1
        try:
            with Claim(service.memory) as memory:
                response = await GENERATING[line.url](service, LocalExchange(line.body, b"", memory))
        except Exception as error:
            refusal = as_api_error(error, service.max_model_len)
            error.__traceback__ = error.__context__ = None  # Its frames hold the body, in a cycle.
            return refusal
        finally:
            self._asking -= 1
        assert isinstance(response, web.Response) and isinstance(response.body, bytes)
        return response.body
