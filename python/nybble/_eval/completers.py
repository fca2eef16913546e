"""Greedy completion of many prompts, on a local model or a server. A failure is never scored as a reply."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import aiohttp
import msgspec

from nybble import _core
from nybble._core import Error
from nybble._eval.model import LocalModel
from nybble._load.client import Client
from nybble._load.reply import Usage, error_message
from nybble._open_files import raise_open_file_limit
from nybble._text.detokenizer import TextStream
from nybble._text.scanner import Scanner

# Python handles Ctrl-C only between waits.
_WAIT_SECONDS = 0.1
_REQUEST_SECONDS = 60 * 60
_BUSY = (429, 503)
_RETRY_SECONDS = (0.25, 1, 4, 16)


@dataclass(frozen=True)
class Job:
    prompts: Sequence[str]
    stop_strings: Sequence[str]
    max_tokens: int
    concurrency: int
    progress: Callable[[int, int], None]


@dataclass
class Reply:
    text: str = ""  # Up to the first stop string.
    tokens: int = 0
    is_cut: bool = False  # By the token limit.


class Completer(Protocol):
    def complete(self, job: Job) -> tuple[list[Reply], dict[str, Any]]:
        """The replies in the prompts' order, and a description of what wrote them."""


class LocalCompleter:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    def complete(self, job: Job) -> tuple[list[Reply], dict[str, Any]]:
        codec = self._model.codec
        prompts = [codec.encode(prompt) for prompt in job.prompts]
        context = max(len(prompt.token_ids) for prompt in prompts) + job.max_tokens
        description = self._model.describe(context)
        # Not the checkpoint's defaults, whose penalties would change the answers.
        greedy = _core.SamplingParameters(max_tokens=job.max_tokens, temperature=0)
        readers = [_Reader(codec.stream_after(prompt), job.stop_strings) for prompt in prompts]
        with self._model.load(context, max_num_seqs=job.concurrency, enable_prefix_caching=True) as engine:
            requests = engine.add_requests([(prompt.token_ids, greedy) for prompt in prompts])
            unfinished = dict(zip(requests, readers, strict=True))
            # All are read as they arrive, or a request would run on past its stop string.
            while unfinished:
                for output in engine.take_outputs(_WAIT_SECONDS):
                    if output.request in unfinished and unfinished[output.request].read(output):
                        engine.cancel(output.request)
                        del unfinished[output.request]
                        job.progress(len(readers) - len(unfinished), len(readers))
        return [reader.reply for reader in readers], description


class _Reader:
    def __init__(self, text: TextStream, stop_strings: Sequence[str]) -> None:
        self.reply = Reply()
        self._text = text
        self._scanner = Scanner(stop_strings)

    def read(self, output: _core.RequestOutput) -> bool:
        """Whether the reply is complete."""
        if output.finish_reason == "error":
            raise Error(output.error)
        has_end_token = output.finish_reason == "stop"
        for token in output.tokens[:-1] if has_end_token else output.tokens:
            self.reply.tokens += 1
            text, stop_string, _ = self._scanner.push(self._text.push(token))
            self.reply.text += text
            if stop_string:
                return True
        if output.finish_reason:
            self.reply.tokens += has_end_token
            self.reply.text += self._scanner.flush() + self._text.finish()
            self.reply.is_cut = not has_end_token
        return bool(output.finish_reason)


class _Choice(msgspec.Struct):
    text: str
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: Usage | None = None


class ServerCompleter:
    """Without a `model`, it takes the first that the server lists."""

    def __init__(self, base_url: str, model: str | None, api_key: str | None) -> None:
        self._base_url = base_url
        self._url = f"{base_url}/v1/completions"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        served = Client(base_url, api_key).list_models()
        if not model and not served:
            raise Error(f"{base_url}/v1/models lists no model: give its name as MODEL")
        self._model = model or served[0].id

    def complete(self, job: Job) -> tuple[list[Reply], dict[str, Any]]:
        raise_open_file_limit()
        return asyncio.run(self._complete(job)), {"model": self._model, "base_url": self._base_url}

    async def _complete(self, job: Job) -> list[Reply]:
        replies: dict[int, Reply] = {}
        unsent = enumerate(job.prompts)

        async def work(session: aiohttp.ClientSession) -> None:
            for index, prompt in unsent:
                replies[index] = await self._ask(session, prompt, job)
                job.progress(len(replies), len(job.prompts))

        async with aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
        ) as session:
            workers = [asyncio.create_task(work(session)) for _ in job.prompts[: job.concurrency]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
        return [replies[index] for index in range(len(job.prompts))]

    async def _ask(self, session: aiohttp.ClientSession, prompt: str, job: Job) -> Reply:
        request = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": job.max_tokens,
            "stop": job.stop_strings,
            "temperature": 0,
            # A server would otherwise take these from the checkpoint.
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
        }
        body = await self._post(session, request)
        try:
            completion = msgspec.json.decode(body, type=_Completion)
        except ValueError as error:
            raise Error(f"{self._url} did not answer with a completion: {error_message(body)}") from error
        choice = completion.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise Error(f"{self._url} gave up on a reply: its finish_reason is '{choice.finish_reason}'")
        # Some servers leave the stop string in.
        scanner = Scanner(job.stop_strings)
        text, stop_string, _ = scanner.push(choice.text)
        return Reply(
            text=text + scanner.flush(),
            tokens=(completion.usage or Usage()).completion_tokens or 0,
            is_cut=choice.finish_reason == "length" and not stop_string,
        )

    async def _post(self, session: aiohttp.ClientSession, request: dict[str, Any]) -> bytes:
        """A busy server is asked again, so that one refusal does not lose the whole run."""
        pauses = iter(_RETRY_SECONDS)
        while True:
            try:
                async with session.post(self._url, json=request, allow_redirects=False) as response:
                    body = await response.read()
            except (aiohttp.ClientError, asyncio.TimeoutError) as error:
                raise Error(f"a request to {self._url} failed: {str(error) or 'timed out'}") from error
            if response.status == 200:
                return body
            if response.status not in _BUSY or (pause := next(pauses, None)) is None:
                raise Error(f"{self._url} answered HTTP {response.status}: {error_message(body)}")
            await asyncio.sleep(pause)
