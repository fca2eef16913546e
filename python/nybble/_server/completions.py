"""POST /v1/completions."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiohttp import web

from nybble._server import logprobs
from nybble._server.bodies import read_fields
from nybble._server.choice import Choice
from nybble._server.choice_writer import ChoiceWriter
from nybble._server.errors import ApiError
from nybble._server.fields import Count, OpenAiFields, TokenId
from nybble._server.replies import respond
from nybble._server.service import Service
from nybble._text.reply import text_of

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class _Fields(OpenAiFields, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    max_tokens: Count | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    arrived_at = time.monotonic()
    fields = await read_fields(request, _Fields)
    service.check_name(fields.model)
    logprobs.check_count("logprobs", fields.logprobs)
    prompts = as_batch("prompt", fields.prompt)
    encoded = await service.encode(prompts, add_special_tokens=fields.add_special_tokens)
    sampling = fields.sampling(
        max_tokens=fields.max_tokens,
        logprobs=fields.logprobs,
        prompt_logprobs=fields.logprobs if fields.echo else None,
    )
    choices = service.choices(encoded, fields, sampling, default_max_tokens=_DEFAULT_MAX_TOKENS)
    writer = _Writer(service, choices, fields, prompts)
    return await respond(service, request, writer, arrived_at, stream=fields.stream)


def as_batch(field: str, prompt: str | list[Any]) -> list[str | list[int]]:
    """From a text, token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    types = set(map(type, prompt))
    if int in types and len(types) > 1:
        raise ApiError(f"{field} mixes token ids with whole prompts", field)
    return [prompt] if int in types else prompt


class _Writer(ChoiceWriter):
    def __init__(
        self, service: Service, choices: Sequence[Choice], fields: _Fields, prompts: list[str | list[int]]
    ) -> None:
        super().__init__(choices, fields, service.name, "cmpl-", "text_completion")
        self._codec = service.codec
        self._fields = fields
        self._prompts = prompts
        self._continuation = partial(self._codec.continuation, skip_special_tokens=fields.skip_special_tokens)
        self._logprobs: dict[Choice, logprobs.CompletionLogprobs] = {}

    def whole(self) -> Any:
        return self._with_usage([self._entry(choice) for choice in self.choices])

    def events(self, choice: Choice) -> bytes:
        return self._chunk(self._entry(choice))

    def _entry(self, choice: Choice) -> dict[str, Any]:
        parts, new = choice.take()
        echo = self._prompt_text(choice) if self._fields.echo and new.start == 0 else ""
        entry = {
            "index": choice.index,
            "text": echo + text_of(parts),
            "logprobs": None if self._fields.logprobs is None else self._columns(choice, new, len(echo)),
            "finish_reason": choice.finish_reason,
        }
        self._add_token_ids(entry, choice, new)
        return entry

    def _prompt_text(self, choice: Choice) -> str:
        prompt = self._prompts[choice.index // self._fields.n]
        return prompt if isinstance(prompt, str) else "".join(map(self._continuation(()).push, prompt))

    def _columns(self, choice: Choice, new: slice, echoed_characters: int) -> dict[str, list[Any]]:
        if new.start == 0:
            text = self._continuation(choice.prompt)
            self._logprobs[choice] = logprobs.CompletionLogprobs(self._codec, text, echoed_characters)
        columns = self._logprobs[choice].columns(choice.tokens[new], choice.logprobs[new])
        if new.start > 0 or not self._fields.echo:
            return columns
        # Nothing predicts a prompt's first token.
        echoed = logprobs.CompletionLogprobs(self._codec, self._continuation(()))
        before = echoed.columns(choice.prompt, [None, *choice.prompt_logprobs])
        return {name: before[name] + column for name, column in columns.items()}
