"""Between the engine's thread and the event loop."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nybble import _core
from nybble._server.choice import Choice
from nybble._server.errors import ApiError, internal_error
from nybble._server.metrics import Metrics
from nybble._terminal import note


class Generation:
    """The choices of one HTTP request, for its handler to wait on."""

    def __init__(self, choices: Sequence[Choice], arrived_at: float, *, streams: bool) -> None:
        self.choices = choices
        self.arrived_at = arrived_at
        self.unfinished = len(choices)
        self.request_ids: list[int] = []
        self._streams = streams
        self._changed: dict[Choice, None] = {}
        self._error: ApiError | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    async def changes(self) -> dict[Choice, None]:
        """The choices with something new. Unless the request streams, it waits until all have finished."""
        if not self._changed and not self._error:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._error:
            raise self._error
        changed, self._changed = self._changed, {}
        return changed

    def notify(self, choice: Choice) -> None:
        if self._streams or not self.unfinished:
            self._changed[choice] = None
            self._wake()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Dispatcher:
    """Never waits for a reader. If the loop falls behind, the engine merges outputs and events get longer."""

    def __init__(self, engine: _core.Engine, metrics: Metrics, max_sequences: int) -> None:
        self._engine = engine
        self._metrics = metrics
        self._max_sequences = max_sequences
        self._open: dict[int, tuple[Generation, Choice]] = {}
        self._has_reported_failure = False

    def check_engine(self) -> None:
        if failure := self._engine.failure:
            raise ApiError(f"the engine has failed: {failure}", status=503, code="engine_failed")

    def check_room(self, sequences: int = 1) -> None:
        self.check_engine()
        limit = f"{self._max_sequences} sequences (--max-queued-requests)"
        if sequences > self._max_sequences:  # To try again would never help.
            raise ApiError(f"the request asks for {sequences} sequences, and the queue holds {limit}")
        if len(self._open) + sequences > self._max_sequences:
            raise ApiError(f"the queue is full, at {limit}: try again later", status=429, code="queue_full")

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """Whatever has not finished on leaving, as after a disconnect, is cancelled."""
        self.check_room(len(generation.choices))
        try:
            requests = [(choice.prompt, choice.parameters) for choice in generation.choices]
            generation.request_ids = self._engine.add_requests(requests)
        except _core.Error:
            self.check_engine()  # Otherwise the request is at fault.
            raise
        for request_id, choice in zip(generation.request_ids, generation.choices, strict=True):
            self._open[request_id] = generation, choice
        try:
            yield
        finally:
            self._cancel(generation, "abort")

    def dispatch(self) -> None:
        """Call when the engine's descriptor is readable."""
        for output in self._engine.take_outputs():
            if entry := self._open.get(output.request):
                try:
                    self._deliver(output, *entry)
                except Exception:  # The other requests' outputs have been taken, and must not be lost.
                    self._fail(entry[0], internal_error())

    def fail_all(self, message: str) -> None:
        for generation in {generation for generation, _ in self._open.values()}:
            self._fail(generation, ApiError(message, status=503))

    def _deliver(self, output: _core.RequestOutput, generation: Generation, choice: Choice) -> None:
        reason = output.finish_reason
        if reason == "error":
            self._fail(generation, ApiError(output.error or "the engine failed", status=500))
            self._report_failure()
            return
        if not choice.first_output_at:
            choice.begin(output, time.monotonic())
        choice.feed(output, reason)
        if choice.finish_reason:
            del self._open[output.request]
            if reason is None:  # The text ended it, which the engine cannot know.
                self._engine.cancel(output.request)
            generation.unfinished -= 1
            self._metrics.count_finished(choice, generation.arrived_at)
        generation.notify(choice)

    def _fail(self, generation: Generation, error: ApiError) -> None:
        self._cancel(generation, "error")
        generation.fail(error)

    def _cancel(self, generation: Generation, reason: str) -> None:
        for request_id in generation.request_ids:
            if self._open.pop(request_id, None):
                self._engine.cancel(request_id)
                self._metrics.count_ended(reason)

    def _report_failure(self) -> None:
        if not self._has_reported_failure and (failure := self._engine.failure):
            self._has_reported_failure = True
            note(f"error: the engine has failed, and the server must be restarted: {failure}")
