"""The threads that build prompts and grammars."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from nybble._server.errors import ApiError
from nybble._server.exchange import Exchange

_Result = TypeVar("_Result")

# Tokenising takes about a second, and over 100 MiB, for each MiB of text.
_LARGE_BODY_BYTES = 512 << 10


class Workers:
    """A large body, a template or a grammar can hold a thread for seconds, so each kind has its own."""

    def __init__(self) -> None:
        self._for_texts = _Pool(8), _Pool(2)
        self._for_chats = _Pool(16), _Pool(2)
        self._for_grammars = _Pool(8)
        self._pools = *self._for_texts, *self._for_chats, self._for_grammars
        self._waiting: set[asyncio.Task[Any]] = set()
        self._failure: str | None = None

    @property
    def are_busy(self) -> bool:
        return any(pool.running for pool in self._pools)

    async def run(self, work: Callable[[], _Result], exchange: Exchange, *, is_chat: bool = False) -> _Result:
        for_small, for_large = self._for_chats if is_chat else self._for_texts
        pool = for_large if exchange.body_bytes > _LARGE_BODY_BYTES else for_small
        return await self._run_in(pool, work, exchange)

    async def compile(self, work: Callable[[], _Result], exchange: Exchange) -> _Result:
        return await self._run_in(self._for_grammars, work, exchange)

    async def _run_in(self, pool: "_Pool", work: Callable[[], _Result], exchange: Exchange) -> _Result:
        task = asyncio.current_task()
        assert task is not None
        self._waiting.add(task)
        try:
            return await pool.run(work, exchange.client)
        except asyncio.CancelledError:
            if self._failure:
                raise ApiError(self._failure, status=503) from None
            raise
        finally:
            self._waiting.remove(task)

    def fail_all(self, message: str) -> None:
        """Work that has begun goes on, with nobody waiting for it."""
        self._failure = message
        for task in self._waiting:
            task.cancel()

    def close(self) -> None:
        """Each thread ends once it has no work. This waits for none."""
        for pool in self._pools:
            pool.close()


class _Pool:
    """One client can take half of its threads."""

    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads)
        self.running = 0
        # The executor's own queue would keep the work, and the body, of a client that has gone.
        self._free_threads = asyncio.Semaphore(threads)
        self._threads_for_one = threads // 2
        self._shares: WeakValueDictionary[bytes, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, work: Callable[[], _Result], client: bytes) -> _Result:
        share = self._shares.setdefault(client, asyncio.Semaphore(self._threads_for_one))
        await share.acquire()
        try:
            await self._free_threads.acquire()
        except asyncio.CancelledError:
            share.release()
            raise
        self.running += 1
        result = asyncio.get_running_loop().run_in_executor(self._executor, work)
        # A disconnect cannot stop a thread, so it must not free the client's share either.
        result.add_done_callback(lambda _: self._release(share))
        return await asyncio.shield(result)

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    def _release(self, share: asyncio.Semaphore) -> None:
        self.running -= 1
        self._free_threads.release()
        share.release()
