"""The steps from a conversation to its reply, which are the same for every API."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web

from nybble._sampling import Sampling
from nybble._server.choice import Choice
from nybble._server.conversation.extras import with_extras_read
from nybble._server.conversation.form import Conversation
from nybble._server.conversation.prompt import encode_prompt
from nybble._server.conversation.rules import is_constrained, plan_reply
from nybble._server.exchange import Exchange
from nybble._server.fields import RequestFields
from nybble._server.replies import Writer, respond
from nybble._server.service import Service
from nybble._text.codec import Prompt


async def answer(
    service: Service,
    exchange: Exchange,
    fields: RequestFields,
    translate: Callable[[], Conversation],
    new_writer: Callable[[Sequence[Choice]], Writer],
    **lengths_and_logprobs: Any,
) -> web.StreamResponse:
    """`translate` and `new_writer` are the API's own halves. Both run on a worker's thread."""
    service.check_name(fields.model)

    def prepare() -> Writer | Callable[[], Writer]:
        """A grammar is left to other threads, so that requests without one never wait for it."""
        conversation = with_extras_read(translate(), service.codec)
        sampling = fields.sampling(service.codec, **lengths_and_logprobs)
        prompt = encode_prompt(service, conversation, sampling.max_tokens)
        conversation = _without_idle_budget(service, conversation, prompt, sampling.max_tokens)

        def finish() -> Writer:
            return new_writer(_choices(service, fields, conversation, prompt, sampling))

        return finish if is_constrained(conversation) else finish()

    prepared = await service.workers.run(prepare, exchange, is_chat=True)
    writer = prepared if isinstance(prepared, Writer) else await service.workers.compile(prepared, exchange)
    return await respond(service, exchange, writer, stream=fields.stream, cache_salt=fields.cache_salt)


async def tokenize(
    service: Service,
    exchange: Exchange,
    fields: RequestFields,
    translate: Callable[[], Conversation],
    max_tokens: int | None = None,
) -> list[int]:
    """`max_tokens` says how much room a truncated prompt leaves."""
    service.check_name(fields.model)

    def encode() -> list[int]:
        return encode_prompt(service, with_extras_read(translate(), service.codec), max_tokens).token_ids

    return await service.workers.run(encode, exchange, is_chat=True)


def _without_idle_budget(
    service: Service, conversation: Conversation, prompt: Prompt, max_tokens: int | None
) -> Conversation:
    """A budget takes a grammar, which is not worth it if no answer could follow so much reasoning."""
    assert service.codec.format is not None
    if (budget := conversation.thinking.budget) is None:
        return conversation
    room = min(max_tokens or service.max_model_len, service.max_model_len - len(prompt.token_ids))
    if budget + 1 < room and service.codec.format.may_reason(prompt.start):
        return conversation
    return replace(conversation, thinking=replace(conversation.thinking, budget=None))


def _choices(
    service: Service, fields: RequestFields, conversation: Conversation, prompt: Prompt, sampling: Sampling
) -> list[Choice]:
    reply_format = service.codec.format
    assert reply_format is not None
    skips = fields.skip_special_tokens
    grammar, parser = plan_reply(
        reply_format, service.grammars, conversation, prompt.start, skip_special_tokens=skips
    )
    sampling = replace(sampling, grammar=grammar)
    is_single = conversation.tool_choice.is_single
    return service.choices([prompt.token_ids], fields, sampling, chat_parser=parser, single_call=is_single)
