"""POST /v1/completions."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from aiohttp import web

from nybble import _core
from nybble._server.apis import logprobs
from nybble._server.apis.choice_writer import ChoiceWriter
from nybble._server.apis.output_format import answer_constraint
from nybble._server.choice import Choice, Logprobs
from nybble._server.errors import ApiError
from nybble._server.exchange import Exchange
from nybble._server.fields import MaxTokens, NPredict, OpenAiFields, TokenId, length_limit
from nybble._server.replies import respond
from nybble._server.service import Service
from nybble._text.reply import text_of

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionFields(OpenAiFields, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    max_tokens: MaxTokens | None = None
    n_predict: NPredict | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    response_format: dict[str, Any] | None = None


async def complete(service: Service, exchange: Exchange) -> web.StreamResponse:
    fields = await service.bodies.fields(exchange, CompletionFields)
    service.check_name(fields.model)
    logprobs.check_count("logprobs", fields.logprobs)
    prompts = as_batch("prompt", fields.prompt)
    grammar = None
    if fields.response_format or fields.structured_outputs:
        grammar = await service.workers.compile(partial(_grammar, service, fields), exchange)

    def prepare() -> _Writer:
        encoded = service.encode(prompts, fields.n, add_special_tokens=fields.add_special_tokens)
        sampling = fields.sampling(
            service.codec,
            grammar=grammar,
            max_tokens=length_limit(fields.max_tokens, fields.n_predict),
            logprobs=fields.logprobs,
            prompt_logprobs=fields.logprobs if fields.echo else None,
        )
        choices = service.choices(encoded, fields, sampling, default_max_tokens=_DEFAULT_MAX_TOKENS)
        return _Writer(service, choices, fields, prompts)

    may_be_quick = not fields.echo and not fields.bad_words
    writer = await service.prepare(exchange, prepare, prompts, fields.n, may_be_quick=may_be_quick)
    return await respond(service, exchange, writer, stream=fields.stream, cache_salt=fields.cache_salt)


def _grammar(service: Service, fields: CompletionFields) -> _core.Grammar | None:
    constraint = answer_constraint(fields, fields.response_format, "response_format")
    return service.grammars.compile(constraint) if constraint else None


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
        self,
        service: Service,
        choices: Sequence[Choice],
        fields: CompletionFields,
        prompts: list[str | list[int]],
    ) -> None:
        super().__init__(choices, fields, service.name, "cmpl-", "text_completion")
        self._codec = service.codec
        self._fields = fields
        self._continuation = partial(self._codec.continuation, skip_special_tokens=fields.skip_special_tokens)
        self._echoes = [self._prompt_text(prompt) for prompt in prompts] if fields.echo else []
        self._offsets: dict[Choice, logprobs.TextOffsets] = {}

    def whole(self) -> Any:
        return self._with_usage(self._each_choice(self._entry))

    def events(self, choice: Choice) -> bytes:
        return self._chunk(self._entry(choice))

    def _entry(self, choice: Choice) -> dict[str, Any]:
        parts, new = choice.take()
        echo = self._echoes[choice.index // self._fields.n] if self._echoes and new.start == 0 else ""
        entry = {
            "index": choice.index,
            "text": echo + text_of(parts),
            "logprobs": None if self._fields.logprobs is None else self._columns(choice, new, len(echo)),
            "finish_reason": choice.finish_reason,
        }
        self._add_token_ids(entry, choice, new)
        return entry

    def _prompt_text(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else "".join(map(self._continuation(()).push, prompt))

    def _columns(self, choice: Choice, new: slice, echoed_characters: int) -> dict[str, Any]:
        if new.start == 0:
            self._offsets[choice] = logprobs.TextOffsets(self._continuation(choice.prompt), echoed_characters)
        tokens = choice.tokens[new]
        offsets: Iterable[int] = self._offsets[choice].of(tokens)
        echoes = self._fields.echo and new.start == 0
        if echoes:
            offsets = chain(logprobs.TextOffsets(self._continuation(())).of(choice.prompt), offsets)
            tokens = choice.prompt + tokens

        def entries() -> Iterable[Logprobs | None]:
            return chain(choice.prompt_logprobs() if echoes else (), choice.logprobs(new))

        return logprobs.completion_logprobs(self._codec, self.deferred, tokens, entries, offsets)
