"""The routes with which clients borrow the server's tokenizer."""

from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web

from nybble._server import limits
from nybble._server.apis.chat import ChatFields, conversation_of
from nybble._server.apis.logprobs import token_name
from nybble._server.bodies import to_fields
from nybble._server.conversation import answering
from nybble._server.deferred import Deferred
from nybble._server.errors import ApiError
from nybble._server.exchange import Exchange
from nybble._server.fields import TokenId
from nybble._server.replies import json_reply, send_json
from nybble._server.service import Service

TOKENS_PER_PIECE = 4096
BYTES_PER_TOKEN = 40


class _TokenizeFields(msgspec.Struct):
    prompt: str
    model: str = ""
    add_special_tokens: bool = True
    return_token_strs: Any = False


class _DetokenizeFields(msgspec.Struct):
    tokens: Annotated[list[TokenId], msgspec.Meta(max_length=limits.DETOKENIZED_TOKENS)]
    model: str = ""


async def tokenize(service: Service, exchange: Exchange) -> web.StreamResponse:
    """Takes a prompt, or the messages of a chat."""
    body = await service.bodies.object(exchange, ChatFields, _TokenizeFields)
    if body.get("messages") is not None:
        chat = to_fields(body, ChatFields)
        tokens = await answering.tokenize(service, exchange, chat, partial(conversation_of, chat))
    else:
        fields = to_fields(body, _TokenizeFields)
        service.check_name(fields.model)
        encode = partial(service.codec.token_ids, fields.prompt, add_special_tokens=fields.add_special_tokens)
        tokens = await service.prepare(exchange, encode, [fields.prompt])
    exchange.memory.add(len(tokens) * BYTES_PER_TOKEN)
    deferred = Deferred()
    listed = partial(deferred.array, count=len(tokens), per_piece=TOKENS_PER_PIECE)
    reply = {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": listed(tokens)}
    if body.get("return_token_strs"):
        reply["token_strs"] = listed(token_name(service.codec, token) for token in tokens)
    return await send_json(service, exchange.request, reply, deferred)


async def detokenize(service: Service, exchange: Exchange) -> web.StreamResponse:
    fields = await service.bodies.fields(exchange, _DetokenizeFields)
    service.check_name(fields.model)
    if max(fields.tokens, default=0) >= service.model.vocabulary:
        raise ApiError(f"tokens must be below the vocabulary's size, {service.model.vocabulary}", "tokens")
    decode = partial(service.codec.tokenizer.decode, fields.tokens, skip_special_tokens=False)
    text = await service.prepare(exchange, decode, [fields.tokens])
    exchange.memory.add(len(text) * 3)  # The text, its JSON, and what waits to be sent of that.
    return await send_json(service, exchange.request, {"prompt": text}, Deferred())


async def tokenizer_info(service: Service, exchange: Exchange) -> web.Response:
    tokenizer, template = service.codec.tokenizer, service.codec.template
    tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | tokenizer.special_tokens
    return json_reply(
        {
            **tokens,
            "tokenizer_class": tokenizer.config.get("tokenizer_class"),
            "chat_template": template.source if template else None,
        }
    )
