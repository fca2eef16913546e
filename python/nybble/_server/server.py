"""The server's life, from listening to the end of the drain."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

import uvloop
from aiohttp import web

from nybble._open_files import spare_open_files
from nybble._server import limits
from nybble._server.access import Access
from nybble._server.connections import Connections
from nybble._server.gate import Gate
from nybble._server.listener import Listener
from nybble._server.load_log import log_load
from nybble._server.log import logger
from nybble._server.request_log import add_request_id, http_logger
from nybble._server.routes import routes
from nybble._server.service import Service

# For the last bytes of replies, once no request is running.
_CLOSE_SECONDS = 2.0
# Python's default makes the collector walk every open request many times a second.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
# The loop takes the GIL anew for each ready socket, and waits this long each time while a worker has it.
_SWITCH_SECONDS = 0.0005
# A connection stops reading at twice this, until its request takes the body.
_READ_BUFFER_BYTES = 32 << 10
# For the listener's overshoot, the processes that render templates, and files that are read late.
_OTHER_FILES = 96


class Server:
    def __init__(self, service: Service, listener: Listener, *, access: Access, drain_seconds: float) -> None:
        self._service = service
        self._listener = listener
        self._drain_seconds = drain_seconds
        self._access = access
        self._gate = Gate(access, service.metrics, service.max_model_len)
        self._stopping = asyncio.Event()

    def run_as_process(self, on_ready: Callable[[], None]) -> None:
        """Serves until SIGTERM or SIGINT, with the interpreter tuned for it."""

        async def main() -> None:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
            await self.serve(on_ready)

        gc.collect()
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        uvloop.run(main())
        if self._service.workers.are_busy:
            # Python would wait for their threads, which a template that loops can hold for a minute.
            logging.shutdown()
            os._exit(0)

    def stop(self) -> None:
        """The first call starts the drain, and a second cuts it short."""
        if self._stopping.is_set():
            self._gate.drained.set()
        self._stopping.set()

    async def serve(self, on_ready: Callable[[], None]) -> None:
        application = web.Application(middlewares=[self._gate.admit])
        application.add_routes(routes(self._service, self._access))
        application.on_response_prepare.append(add_request_id)
        if self._access.allows_other_origins:
            application.on_response_prepare.append(self._access.add_cors_headers)
        runner = web.AppRunner(
            application,
            handler_cancellation=True,
            access_log=None,
            logger=http_logger(),
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
            shutdown_timeout=_CLOSE_SECONDS,
        )
        await runner.setup()
        assert runner.server is not None
        loop, descriptor = asyncio.get_running_loop(), self._service.engine.fileno()
        loop.add_reader(descriptor, self._service.dispatcher.dispatch)
        connections = Connections(self._connection_limit(), runner.server)
        deadlines = loop.create_task(connections.enforce_deadlines())
        load_lines = loop.create_task(log_load(self._service.engine))
        try:
            self._listener.start(connections)
            on_ready()
            await self._stopping.wait()
            await self._drain()
        finally:
            await runner.cleanup()
            deadlines.cancel()
            load_lines.cancel()
            loop.remove_reader(descriptor)
            self._service.workers.close()

    def _connection_limit(self) -> int:
        files = spare_open_files()
        wanted = self._service.max_sequences + limits.CONNECTIONS_BEYOND_QUEUE
        return min(wanted, max(files - _OTHER_FILES, files // 4))

    async def _drain(self) -> None:
        self._listener.close()
        self._gate.close()
        if not self._gate.drained.is_set():
            logger.info(
                f"Finishing the open requests, for up to {self._drain_seconds:g} s. Signal again to end them."
            )
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._gate.drained.wait(), self._drain_seconds)
        message = "the server shut down before the request finished"
        self._service.workers.fail_all(message)
        self._service.dispatcher.fail_all(message)
