"""POST ROUTE/render: the token ids that ROUTE would give the engine for the same body.

vllm-router asks every replica for them, and then picks the one that has seen the longest prefix.
"""

from functools import partial
from typing import Any

from aiohttp import web

from nybble._server.apis import chat, completions
from nybble._server.apis.responses import request as responses
from nybble._server.apis.responses.tools import Toolbox
from nybble._server.apis.tokenizing import BYTES_PER_TOKEN, TOKENS_PER_PIECE
from nybble._server.conversation.answering import tokenize
from nybble._server.deferred import Deferred
from nybble._server.exchange import Exchange
from nybble._server.replies import send_json
from nybble._server.service import Service


async def render_completion(service: Service, exchange: Exchange) -> web.StreamResponse:
    """A list, with an entry for each prompt."""
    fields = await service.bodies.fields(exchange, completions.CompletionFields)
    service.check_name(fields.model)
    prompts = completions.as_batch("prompt", fields.prompt)
    encode = partial(service.encode, prompts, 1, add_special_tokens=fields.add_special_tokens)
    encoded = await service.prepare(exchange, encode, prompts)
    exchange.memory.add(sum(map(len, encoded)) * BYTES_PER_TOKEN)
    deferred = Deferred()
    entries = (_entry(service, tokens, deferred) for tokens in encoded)
    return await send_json(
        service, exchange.request, deferred.array(entries, len(encoded), per_piece=1), deferred
    )


async def render_chat(service: Service, exchange: Exchange) -> web.StreamResponse:
    fields = await service.bodies.fields(exchange, chat.ChatFields)
    translate = partial(chat.conversation_of, fields)
    tokens = await tokenize(service, exchange, fields, translate, fields.output_limit())
    return await _send_one(service, exchange, tokens)


async def render_response(service: Service, exchange: Exchange) -> web.StreamResponse:
    fields = await service.bodies.fields(exchange, responses.ResponseFields)
    translate = partial(responses.conversation_of, fields, Toolbox())
    tokens = await tokenize(service, exchange, fields, translate, fields.max_output_tokens)
    return await _send_one(service, exchange, tokens)


async def _send_one(service: Service, exchange: Exchange, tokens: list[int]) -> web.StreamResponse:
    exchange.memory.add(len(tokens) * BYTES_PER_TOKEN)
    deferred = Deferred()
    return await send_json(service, exchange.request, _entry(service, tokens, deferred), deferred)


def _entry(service: Service, tokens: list[int], deferred: Deferred) -> dict[str, Any]:
    listed = deferred.array(tokens, len(tokens), per_piece=TOKENS_PER_PIECE)
    return {"model": service.name, "token_ids": listed}
