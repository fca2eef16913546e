"""The real server on a thread of this process, over an engine that plays the tokens a test has chosen."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

import uvloop

from nybble import Error
from nybble._sampling import GenerationDefaults
from nybble._server.access import Access
from nybble._server.conversation.variables import default_variables
from nybble._server.listener import Listener
from nybble._server.server import Server
from nybble._server.service import ServedModel, Service
from nybble._text.codec import TextCodec
from reply_formats import write_format
from serving import Client, wait_until

# Shows what a template is given.
SHOWING_TEMPLATE = (
    "{{ {'messages': messages, 'tools': tools, 'effort': reasoning_effort | default(none),"
    " 'thinks': enable_thinking | default(none)} | tojson }}{{ '<think>\n' if opening }}{# <tool_call> #}"
)


@dataclass
class Output:
    request: int
    tokens: list
    finish_reason: str | None = None
    error: str | None = None
    logprobs: tuple = ()
    prompt_logprobs: tuple = ()
    cached_tokens: int = 0
    started_at: float = field(default_factory=time.monotonic)


class ScriptedEngine:
    """Every request gets the current script, one group of tokens for each call of `take_outputs`."""

    max_model_len = 100_000

    def __init__(self):
        self.failure = None
        self.prompts = []
        self.cache_scopes = []
        self.open = {}  # The outputs still to come, by request.
        self.on_prompt = None  # Called before a request takes the script.
        self._script = ([[0]], "length")
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._signal = os.eventfd(0, os.EFD_NONBLOCK)

    def play(self, groups, reason):
        """With no reason, requests stay open after their last group, until `send` ends them."""
        self._script = groups, reason

    def send(self, tokens, reason=None, error=None):
        """One more output for every open request."""
        with self._lock:
            for request, outputs in self.open.items():
                outputs.append(Output(request, tokens, reason, error))
            os.eventfd_write(self._signal, 1)

    def fail(self, message):
        self.failure = message
        self.send([], "error", message)

    def add_requests(self, requests, cache_scope=b""):
        if self.failure:
            raise Error(self.failure)
        if self.on_prompt:
            self.on_prompt(requests[0][0])
        groups, reason = self._script
        ids = [next(self._ids) for _ in requests]
        with self._lock:
            self.prompts += [prompt for prompt, _ in requests]
            self.cache_scopes.append(cache_scope)
            for request in ids:
                outputs = self.open[request] = deque(Output(request, tokens) for tokens in groups)
                if reason:
                    outputs[-1].finish_reason = reason
            os.eventfd_write(self._signal, 1)
        return ids

    def cancel(self, request):
        with self._lock:
            self.open.pop(request, None)

    def take_outputs(self):
        with self._lock:
            taken = [outputs.popleft() for outputs in self.open.values() if outputs]
            for output in taken:
                if output.finish_reason:
                    del self.open[output.request]
            if not any(self.open.values()):
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(self._signal)
            return taken

    def statistics(self):
        return defaultdict(int)

    def fileno(self):
        return self._signal

    def close(self):
        os.close(self._signal)


class ScriptedServer(Client):
    def __init__(self, url, engine, tokenizer, stop):
        super().__init__(url)
        self.engine = engine
        self.stop = stop  # As SIGTERM does.
        self._tokenizer = tokenizer

    def encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def say(self, text, reason="stop", sizes=(1,)):
        """The model's next replies, in groups of these sizes. With "stop", a stop token follows the text."""
        tokens = deque(self.encode(text) + [0] * (reason == "stop"))
        groups, sizes = [], itertools.cycle(sizes)
        while tokens:
            groups.append([tokens.popleft() for _ in range(min(next(sizes), len(tokens)))])
        self.engine.play(groups, reason)

    def react(self, reply_to):
        """The model's replies become `reply_to(prompt)`."""
        self.engine.on_prompt = lambda prompt: self.say(reply_to(self._tokenizer.decode(prompt)), sizes=[5])

    def last_prompt(self):
        return self._tokenizer.decode(self.engine.prompts[-1], skip_special_tokens=False)

    def given_to_template(self):
        """Needs `SHOWING_TEMPLATE`."""
        return json.loads(self.last_prompt())

    def wait_for_open(self, count):
        wait_until(lambda: len(self.engine.open) == count)


@contextlib.contextmanager
def scripted_server(
    folder, *, api_key=None, access=None, max_sequences=16384, drain_seconds=300, variables=None, tls=None
):
    """`folder` holds a tokenizer. The model's name is "scripted"."""
    engine, listener = ScriptedEngine(), Listener("127.0.0.1", 0, tls)
    codec = TextCodec(folder, engine.max_model_len)
    model = ServedModel(
        names=["scripted"],
        location=str(folder),
        tokenizer_location=str(folder),
        vocabulary=1000,
        codec=codec,
        defaults=GenerationDefaults(folder, always_sample=True),
        variables=default_variables(codec, variables),
    )
    service = Service(model, engine, max_sequences)
    access = access or Access(keys=[api_key] if api_key else [])
    server = Server(service, listener, access=access, drain_seconds=drain_seconds)
    loop, ready = uvloop.new_event_loop(), threading.Event()
    thread = threading.Thread(target=loop.run_until_complete, args=[server.serve(ready.set)])
    thread.start()

    def stop():
        loop.call_soon_threadsafe(server.stop)

    try:
        wait_until(lambda: ready.is_set() or not thread.is_alive())
        yield ScriptedServer(listener.url, engine, model.codec.tokenizer, stop)
    finally:
        stop()
        stop()
        thread.join()
        loop.close()
        engine.close()
        # aiohttp's cache of handlers keeps the codec, and with it the template's processes.
        for name in ("template", "format"):
            vars(codec).pop(name, None)


def showing_server(folder, reply_format="hermes", **options):
    return scripted_server(write_format(folder, reply_format, SHOWING_TEMPLATE), **options)
