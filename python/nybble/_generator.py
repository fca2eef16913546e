"""A loaded model, which runs jobs and turns their outputs into text."""

import importlib
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING

from nybble import _core, _options
from nybble._checkpoint import Checkpoint
from nybble._collector import Collector, Deliver, Event
from nybble._completion import Completion
from nybble._constraints.compiler import GrammarCompiler
from nybble._core import Error
from nybble._jobs import Job
from nybble._sampling import GenerationDefaults, Sampling
from nybble._terminal import progress_bar
from nybble._text.codec import Prompt, TextCodec
from nybble._text.detokenizer import TextStream
from nybble._text.reply import PlainParser

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

# For output that has no natural end: plain completion, and anything from generated weights.
DEFAULT_MAX_TOKENS = 256

Stream = Generator[Completion, None, None]


class Submission:
    """Jobs under way. They keep their model loaded, and are cancelled if this is dropped."""

    def __init__(self, generator: "TextGenerator", cancel: Callable[[], None]) -> None:
        self._generator = generator
        self.cancel = weakref.finalize(self, cancel)
        self.cancel.atexit = False


class TextGenerator:
    """Any number of jobs may be open, on any threads. The engine runs ahead of their readers."""

    def __init__(self, checkpoint: Checkpoint, codec: TextCodec, options: _options.EngineOptions) -> None:
        self.codec = codec
        self._is_dummy = checkpoint.is_dummy
        self._defaults = GenerationDefaults(checkpoint.folder)
        model = checkpoint.open_weights(options)
        self._vocabulary = model.vocabulary
        self.compiler = GrammarCompiler(codec, model.vocabulary)
        with progress_bar("Loading") as progress:
            self._collector = Collector(checkpoint.load(options, progress))
        for message in self.engine.warnings:
            warnings.warn(message, stacklevel=1)
        # The engine's thread must not run on into the interpreter's exit.
        self._stop = weakref.finalize(self, self._collector.close)

    @property
    def engine(self) -> _core.Engine:
        return self._collector.engine

    def close(self) -> None:
        self._collector.close()

    def job(self, prompt: Prompt, sampling: Sampling) -> Job:
        """Its reply is one text."""
        parameters = self._resolve(prompt, sampling)
        return Job(prompt.token_ids, parameters, lambda: PlainParser(self._text_stream(prompt, sampling)))

    def submit(self, jobs: Sequence[Job], deliver: Deliver, *, streams: bool) -> Submission:
        """Queues all the jobs, or raises and queues none. `deliver` is called on another thread."""
        collector = self._collector
        with self.quiet_at_exit():
            requests = collector.add(jobs, deliver, streams=streams)
        return Submission(self, lambda: collector.cancel(requests))

    def stream(self, job: Job) -> Stream:
        """The job starts at once, and not when it is first read."""
        events: SimpleQueue[Event] = SimpleQueue()
        return self._read(self.submit([job], events.put, streams=True), events)

    def logits(self, token_ids: list[int]) -> "npt.NDArray[np.float32]":
        # Or the extension would import it, and abort the process if Python ended a daemon thread meanwhile.
        importlib.import_module("numpy")
        with self.quiet_at_exit():
            return self.engine.logits(token_ids)

    @contextmanager
    def quiet_at_exit(self) -> Iterator[None]:
        """A daemon thread that outlives the engine just ends, as it would in any other call."""
        try:
            yield
        except Error:
            if not self._stop.alive and threading.current_thread().daemon:
                raise SystemExit from None
            raise

    def _text_stream(self, prompt: Prompt, sampling: Sampling) -> TextStream:
        codec = self.codec
        if sampling.grammar and prompt.is_chat and codec.format and not codec.tokenizer.is_byte_level:
            return codec.format.text_after(".")  # A grammar counts the space that decoding would strip.
        return codec.stream_after(prompt)

    def _resolve(self, prompt: Prompt, sampling: Sampling) -> _core.SamplingParameters:
        if not prompt.is_chat and not sampling.grammar:
            return self._defaults.resolve(sampling, DEFAULT_MAX_TOKENS)
        end_tokens = [token for token in self.codec.end_of_turn() if token < self._vocabulary]
        has_end = prompt.is_chat and not self._is_dummy
        return self._defaults.resolve(sampling, None if has_end else DEFAULT_MAX_TOKENS, end_tokens)

    def _read(self, submission: Submission, events: SimpleQueue[Event]) -> Stream:
        try:
            with self.quiet_at_exit():
                while not isinstance(part := events.get()[1], Exception):
                    yield part
                    if part.finish_reason:
                        return
                raise part
        finally:
            submission.cancel()
