"""Hands jobs to the engine, and their outputs to whichever thread or event loop waits for them."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from nybble import _core
from nybble._completion import Completion
from nybble._core import Error
from nybble._jobs import Job, JobReader

# A job's index among those that were added with it, and what has come of it.
Event: TypeAlias = tuple[int, Completion | Exception]
Deliver: TypeAlias = Callable[[Event], None]

# How long the thread may outlast a last request that was cancelled.
_WAIT_SECONDS = 0.05


class RefusedJobError(Error):
    """The engine's own message, and the job that it is about."""

    index: int


class _Open(NamedTuple):
    place: int
    reader: JobReader
    deliver: Deliver


class Collector:
    """Its thread runs while any job is open.

    Outputs are read as they come, however slow their caller is: a job that waited to be read would run on
    past its stop string.
    """

    def __init__(self, engine: _core.Engine) -> None:
        self._engine: _core.Engine | None = engine
        self._open: dict[int, _Open] = {}
        self._thread: threading.Thread | None = None  # The latest, which holds the engine until it ends.
        self._is_reading = False
        self._lock = threading.Lock()  # Or an output could be looked up before its request is listed.

    @property
    def engine(self) -> _core.Engine:
        if (engine := self._engine) is None:
            raise Error("the LLM has been closed")
        return engine

    def add(self, jobs: Sequence[Job], deliver: Deliver, *, streams: bool) -> list[int]:
        """Queues all the jobs and gives their requests' ids, or raises and queues none."""
        entries = [_Open(index, JobReader(job, streams=streams), deliver) for index, job in enumerate(jobs)]
        with self._lock:
            engine = self.engine
            try:
                requests = engine.add_requests([(job.prompt, job.parameters) for job in jobs])
            except Error:
                if not engine.failure:
                    _find_refused(engine, jobs)
                raise
            self._open.update(zip(requests, entries, strict=True))
            if not self._is_reading:
                thread = threading.Thread(target=self._run, args=[engine], name="nybble-outputs", daemon=True)
                thread.start()
                self._thread, self._is_reading = thread, True
        return requests

    def cancel(self, requests: Sequence[int]) -> None:
        """Takes no lock, since the garbage collector may call it on any thread, at any time."""
        for request in requests:
            if self._open.pop(request, None) and (engine := self._engine):
                engine.cancel(request)

    def close(self) -> None:
        """Open jobs end in an error, and the engine's memory is let go."""
        engine, self._engine = self._engine, None
        if engine:
            engine.stop()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _run(self, engine: _core.Engine) -> None:
        while True:
            outputs = engine.take_outputs(_WAIT_SECONDS)
            with self._lock:
                entries = [self._open.get(output.request) for output in outputs]
            for output, entry in zip(outputs, entries, strict=True):
                if entry:
                    self._hand_out(output, entry)
            with self._lock:
                if not self._open:
                    del engine  # An error's traceback keeps this frame, which must not keep the model.
                    self._is_reading = False
                    return

    def _hand_out(self, output: _core.RequestOutput, entry: _Open) -> None:
        outcomes: list[Completion | Exception] = []
        has_failed = False
        try:
            outcomes.extend(entry.reader.read(output))
        except Exception as error:  # It is for the job's caller, and other jobs go on.
            outcomes.append(error)
            has_failed = True
        if has_failed or entry.reader.has_finished:
            self.cancel([output.request])  # The engine knows nothing of stop strings.
        for outcome in outcomes:
            entry.deliver((entry.place, outcome))


def _find_refused(engine: _core.Engine, jobs: Sequence[Job]) -> None:
    """The engine refuses a batch as a whole, so each job is offered alone, and taken back at once."""
    for index, job in enumerate(jobs):
        try:
            engine.cancel(*engine.add_requests([(job.prompt, job.parameters)]))
        except Error as error:
            refusal = RefusedJobError(str(error))
            refusal.index = index
            raise refusal from None
