"""The routes with which clients borrow the server's tokenizer."""

from functools import partial

import msgspec
from aiohttp import web

from nybble._server.bodies import off_loop_if, read_fields, read_object, to_fields
from nybble._server.chat import ChatFields
from nybble._server.conversation import Conversation
from nybble._server.errors import ApiError
from nybble._server.fields import TokenId
from nybble._server.logprobs import token_name
from nybble._server.replies import json_reply
from nybble._server.service import Service
from nybble._text.tokenizer import LONG_TOKEN_COUNT


class _TokenizeFields(msgspec.Struct):
    prompt: str
    model: str = ""
    add_special_tokens: bool = True


class _DetokenizeFields(msgspec.Struct):
    tokens: list[TokenId]
    model: str = ""


async def tokenize(service: Service, request: web.Request) -> web.Response:
    """Takes a prompt, or the messages of a chat."""
    body = await read_object(request)
    if body.get("messages") is not None:
        chat = to_fields(body, ChatFields)
        tokens = await Conversation(service, chat, chat.messages, chat.reasoning_effort).encode(request)
    else:
        fields = to_fields(body, _TokenizeFields)
        service.check_name(fields.model)
        [tokens] = await service.encode([fields.prompt], add_special_tokens=fields.add_special_tokens)
    reply = {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens}
    if body.get("return_token_strs"):
        reply["token_strs"] = [token_name(service.codec, token) for token in tokens]
    return json_reply(reply)


async def detokenize(service: Service, request: web.Request) -> web.Response:
    fields = await read_fields(request, _DetokenizeFields)
    service.check_name(fields.model)
    if max(fields.tokens, default=0) >= service.model.vocabulary:
        raise ApiError(f"tokens must be below the vocabulary's size, {service.model.vocabulary}", "tokens")
    decode = partial(service.codec.tokenizer.decode, fields.tokens, skip_special_tokens=False)
    return json_reply({"prompt": await off_loop_if(len(fields.tokens) >= LONG_TOKEN_COUNT, decode)})


async def tokenizer_info(service: Service, request: web.Request) -> web.Response:
    tokenizer, template = service.codec.tokenizer, service.codec.template
    tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | tokenizer.special_tokens
    return json_reply(
        {
            **tokens,
            "tokenizer_class": tokenizer.config.get("tokenizer_class"),
            "chat_template": template.source if template else None,
        }
    )
