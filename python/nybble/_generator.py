"""Runs requests on the engine and turns its token events into text."""

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Generator, Iterator

from nybble import _core
from nybble._checkpoint import Checkpoint
from nybble._completion import Completion
from nybble._core import Error
from nybble._sampling import GenerationDefaults, Sampling
from nybble._terminal import progress_bar
from nybble._text.codec import Prompt, TextCodec
from nybble._text.detokenizer import TextStream

# For output that has no natural end: plain completion, and anything from generated weights.
DEFAULT_MAX_TOKENS = 256

Stream = Generator[Completion, None, None]


class _Request:
    def __init__(self, engine: _core.Engine, request_id: int) -> None:
        self.events: deque[_core.TokenEvent] = deque()
        # Also runs when a stream is dropped unread, so that its request stops holding KV pages.
        self.cancel = weakref.finalize(self, engine.cancel, request_id)
        self.cancel.atexit = False


class TextGenerator:
    """Any number of streams may be open, on any threads. Whichever needs a token steps the engine for all."""

    def __init__(self, checkpoint: Checkpoint, codec: TextCodec, options: _core.EngineOptions) -> None:
        self._codec = codec
        self._is_dummy = checkpoint.is_dummy
        self._defaults = GenerationDefaults(checkpoint.folder)
        model = checkpoint.open_weights(options)
        self._vocabulary = model.vocabulary
        with progress_bar("Loading") as progress:
            self.engine = _core.Engine(model, options, progress)
        for message in self.engine.warnings:
            warnings.warn(message, stacklevel=1)
        self._lock = threading.Lock()
        self._requests: weakref.WeakValueDictionary[int, _Request] = weakref.WeakValueDictionary()

    def start(self, prompts: list[Prompt], sampling: Sampling) -> list[Stream]:
        """Queues all the prompts, or raises and queues none."""
        requests: list[_Request] = []
        try:
            texts = [self._codec.stream_after(prompt) for prompt in prompts]
            requests.extend(self._add(prompt, sampling) for prompt in prompts)
        except BaseException:
            for request in requests:
                request.cancel()
            raise
        return [self._stream(*parts) for parts in zip(requests, prompts, texts, strict=True)]

    def _add(self, prompt: Prompt, sampling: Sampling) -> _Request:
        ends_by_itself = prompt.is_chat and not self._is_dummy
        settings = self._defaults.resolve(sampling, None if ends_by_itself else DEFAULT_MAX_TOKENS)
        if prompt.is_chat and not sampling.ignore_eos:
            settings["stop_token_ids"] += [
                token for token in self._codec.end_of_turn() if token < self._vocabulary
            ]
        with self._lock:
            request_id = self.engine.add_request(prompt.token_ids, **settings)
            request = self._requests[request_id] = _Request(self.engine, request_id)
        return request

    def _stream(self, request: _Request, prompt: Prompt, text: TextStream) -> Stream:
        try:
            for event in self._events(request):
                reason = event.finish_reason
                if reason == "error":
                    raise Error(event.error)
                piece = "" if reason == "stop" else text.push(event.token)
                yield Completion(
                    text=piece + text.finish() if reason else piece,
                    token_ids=[event.token],
                    prompt_token_ids=prompt.token_ids,
                    finish_reason=reason,
                )
                if reason:
                    return
        finally:
            request.cancel()

    def _events(self, request: _Request) -> Iterator[_core.TokenEvent]:
        while True:
            with self._lock:
                if not request.events:
                    self._step()
            if request.events:
                yield request.events.popleft()

    def _step(self) -> None:
        if not self.engine.has_requests():
            raise Error("the request was lost when an earlier step was interrupted")
        for event in self.engine.step():
            if request := self._requests.get(event.request):
                request.events.append(event)
