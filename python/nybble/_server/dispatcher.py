"""Between the engine's thread and the event loop."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from nybble import _core
from nybble._server.budget import Claim
from nybble._server.choice import Choice
from nybble._server.errors import ApiError, internal_error
from nybble._server.log import logger
from nybble._server.metrics import Metrics
from nybble._server.pacing import Pace

# Past these, a request's outputs could come faster than they can be read, and wait in its own backlog.
_MANY_CHOICES = 16
_MANY_STOP_CHARACTERS = 256
_BYTES_PER_WAITING_OUTPUT = 512
# The engine checks and copies a request of this size on a thread.
_LARGE_REQUEST_BYTES = 2 << 20
# That is the request's fault, and clients would try a 500 again.
_BAD_GRAMMAR = "the output cannot be held to its constraint"


class Generation:
    """The choices of one HTTP request, for its handler to wait on."""

    def __init__(self, choices: Sequence[Choice], arrived_at: float, memory: Claim, *, streams: bool) -> None:
        self.choices = choices
        self.arrived_at = self.queued_at = arrived_at
        self.memory = memory
        self.unfinished = len(choices)
        self.request_ids: list[int] = []
        self.is_heavy = len(choices) > _MANY_CHOICES or choices[0].stop_characters > _MANY_STOP_CHARACTERS
        self.backlog: deque[_core.RequestOutput] | None = None  # While a task works through it.
        self.has_ended = False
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

    def in_turn(self, changed: Iterable[Choice]) -> Iterator[Choice]:
        """For a caller that waits between choices: what one gathers before its turn is no further change."""
        for choice in changed:
            self._changed.pop(choice, None)
            yield choice

    def has_given_all(self) -> bool:
        return not self.unfinished and not self._changed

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

    def __init__(
        self,
        engine: _core.Engine,
        metrics: Metrics,
        max_sequences: int,
        rests: asyncio.Lock,
        seed: int | None,
    ) -> None:
        self._engine = engine
        self._metrics = metrics
        self._seeds = None if seed is None else random.Random(seed)
        self._max_sequences = max_sequences
        self._open: dict[int, tuple[Generation, Choice]] = {}
        self._rests = rests
        self._joining = 0  # Sequences that a thread is handing to the engine.
        self._unclaimed: list[_core.RequestOutput] = []  # Their outputs can come before their ids.
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_reported_failure = False
        self._shutdown_message: str | None = None

    def check_engine(self) -> None:
        if failure := self._engine.failure:
            raise ApiError(f"the engine has failed: {failure}", status=503, code="engine_failed")

    def check_room(self, sequences: int = 1) -> None:
        self.check_engine()
        limit = f"{self._max_sequences} sequences (--max-queued-requests)"
        if sequences > self._max_sequences:  # To try again would never help.
            raise ApiError(f"the request asks for {sequences} sequences, and the queue holds {limit}")
        if len(self._open) + self._joining + sequences > self._max_sequences:
            raise ApiError(f"the queue is full, at {limit}: try again later", status=429, code="queue_full")

    def load(self) -> tuple[int, int]:
        """The unfinished sequences, waiting or running, and the tokens of their prompts and outputs."""
        tokens = sum([len(choice.prompt) + len(choice.tokens) for _, choice in self._open.values()])
        return len(self._open), tokens

    async def start(self, generation: Generation, cache_scope: bytes) -> None:
        """Call `end` afterwards, even if this raises."""
        self.check_room(len(generation.choices))
        size = sum([choice.starting_bytes for choice in generation.choices])
        generation.memory.start(size)
        # In one call, since the scheduler shares its slots between calls.
        requests = [(choice.prompt, choice.parameters) for choice in generation.choices]
        add = partial(self._engine.add_requests, requests, cache_scope)
        if self._seeds:
            add = partial(add, seed=self._seeds.getrandbits(64))
        generation.queued_at = time.monotonic()
        try:
            if size < _LARGE_REQUEST_BYTES:
                self._register(generation, add())
            else:
                self._joining += len(requests)
                await asyncio.shield(self._keep(asyncio.create_task(self._add_on_thread(generation, add))))
        except _core.Error:
            self.check_engine()  # Otherwise the request is at fault.
            raise
        if self._shutdown_message:
            raise ApiError(self._shutdown_message, status=503)

    def end(self, generation: Generation, reason: str = "abort") -> None:
        """Cancels whatever has not finished, as after a disconnect."""
        generation.has_ended = True
        for request_id in generation.request_ids:
            if self._open.pop(request_id, None):
                self._engine.cancel(request_id)
                self._metrics.count_ended(reason)

    def dispatch(self) -> None:
        """Call when the engine's descriptor is readable."""
        self._hand_out(self._engine.take_outputs())

    def fail_all(self, message: str) -> None:
        """Also those that start later."""
        self._shutdown_message = message
        for generation in {generation for generation, _ in self._open.values()}:
            self._fail(generation, ApiError(message, status=503))

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _add_on_thread(self, generation: Generation, add: Callable[[], list[int]]) -> None:
        try:
            self._register(generation, await asyncio.to_thread(add))
            if generation.has_ended:
                self.end(generation)
        finally:
            self._joining -= len(generation.choices)
            outputs, self._unclaimed = self._unclaimed, []
            self._hand_out(outputs)

    def _register(self, generation: Generation, request_ids: list[int]) -> None:
        generation.request_ids = request_ids
        for request_id, choice in zip(request_ids, generation.choices, strict=True):
            self._open[request_id] = generation, choice

    def _hand_out(self, outputs: Iterable[_core.RequestOutput], *, has_waited: bool = False) -> None:
        for output in outputs:
            if entry := self._open.get(output.request):
                generation, choice = entry
                try:
                    if generation.is_heavy and not has_waited:
                        self._put_in_backlog(output, generation)
                    else:
                        self._deliver(output, generation, choice)
                except ApiError as error:
                    self._fail(generation, error)
                except Exception:  # The other requests' outputs have been taken, and must not be lost.
                    self._fail(generation, internal_error())
            elif self._joining and not has_waited:
                self._unclaimed.append(output)

    def _put_in_backlog(self, output: _core.RequestOutput, generation: Generation) -> None:
        if generation.backlog is None:
            generation.backlog = deque()
            self._keep(asyncio.create_task(self._work_through(generation, generation.backlog)))
        generation.backlog.append(output)
        generation.memory.grow(_BYTES_PER_WAITING_OUTPUT)

    async def _work_through(self, generation: Generation, backlog: deque[_core.RequestOutput]) -> None:
        pace = Pace(self._rests)
        while backlog and not generation.has_ended:
            generation.memory.grow(-_BYTES_PER_WAITING_OUTPUT)
            self._hand_out([backlog.popleft()], has_waited=True)
            await pace.rest_if_due()
        generation.backlog = None

    def _deliver(self, output: _core.RequestOutput, generation: Generation, choice: Choice) -> None:
        reason = output.finish_reason
        if reason == "error":
            message = output.error or "the engine failed"
            self._fail(generation, ApiError(message, status=400 if message.startswith(_BAD_GRAMMAR) else 500))
            self._report_failure(message)
            return
        now = time.monotonic()
        if choice.first_output_at:
            self._metrics.count_gap(now - choice.last_output_at)
        else:
            choice.begin(output, now)
            self._metrics.count_first_token(choice, generation.arrived_at, generation.queued_at)
        choice.last_output_at = now
        choice.feed(output, reason)
        if choice.finish_reason:
            del self._open[output.request]
            if reason is None:  # The text ended it, which the engine cannot know.
                self._engine.cancel(output.request)
            generation.unfinished -= 1
            self._metrics.count_finished(choice, generation.arrived_at)
            if not generation.unfinished:
                self._metrics.count_answered(generation.choices)
        elif len(choice.tokens) >= choice.settles_at:
            generation.memory.grow(choice.settle())
        generation.notify(choice)

    def _fail(self, generation: Generation, error: ApiError) -> None:
        self.end(generation, "error")
        generation.fail(error)

    def _report_failure(self, message: str) -> None:
        if not (failure := self._engine.failure):
            logger.error(message.partition(":")[0])  # What follows may quote a grammar.
        elif not self._has_reported_failure:
            self._has_reported_failure = True
            logger.critical("the engine has failed, and the server must be restarted: %s", failure)
