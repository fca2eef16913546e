"""Completes prompts on an OpenAI-compatible server."""

import asyncio
from typing import Annotated, Any

import aiohttp
import msgspec

from nybble._core import Error
from nybble._eval.completion import Job, Reply
from nybble._load.client import Client
from nybble._load.reply import Usage, error_message
from nybble._open_files import raise_open_file_limit
from nybble._text.scanner import Scanner

_REQUEST_SECONDS = 60 * 60
_BUSY = (429, 503)
_RETRY_SECONDS = (0.25, 1, 4, 16)


class _Choice(msgspec.Struct):
    text: str
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: Usage | None = None


class ServerCompleter:
    """Without a `model`, it takes the first that the server lists."""

    def __init__(self, base_url: str, model: str | None, api_key: str | None) -> None:
        client = Client(base_url, api_key)
        self._base_url = base_url = client.base_url
        self._url = f"{base_url}/v1/completions"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        served = client.list_models()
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
