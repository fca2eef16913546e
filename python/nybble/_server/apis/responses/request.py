"""The request's fields, and the route."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web

from nybble._server import limits
from nybble._server.apis.openai import ConversationFields, Verbosity
from nybble._server.apis.output_format import answer_constraint
from nybble._server.apis.responses.items import read_items
from nybble._server.apis.responses.tools import Toolbox
from nybble._server.apis.responses.writer import ResponseWriter
from nybble._server.choice import Choice
from nybble._server.conversation.answering import answer
from nybble._server.conversation.form import Conversation, Effort, Message, Thinking
from nybble._server.deferred import encode
from nybble._server.errors import unsupported
from nybble._server.exchange import Exchange
from nybble._server.fields import PositiveCount
from nybble._server.service import Service


class _Reasoning(msgspec.Struct):
    effort: Effort | None = None


class _Text(msgspec.Struct):
    format: dict[str, Any] | None = None
    verbosity: Verbosity | None = None


class ResponseFields(ConversationFields, kw_only=True):
    input: str | Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1, max_length=limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    text: _Text = msgspec.field(default_factory=_Text)
    include: list[str] = msgspec.field(default_factory=list)
    metadata: dict[str, str] = msgspec.field(default_factory=dict)


# A response repeats these fields of its request.
_REPEATED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
)


async def create_response(service: Service, exchange: Exchange) -> web.StreamResponse:
    fields = await service.bodies.fields(exchange, ResponseFields)
    if fields.n > 1:
        raise unsupported("n", "a response has one output")
    if "message.output_text.logprobs" in fields.include:
        raise unsupported("include", "/v1/chat/completions gives log-probabilities")
    toolbox = Toolbox()

    def new_writer(choices: Sequence[Choice]) -> ResponseWriter:
        # Encoded once, because a stream repeats them three times, and tools can be long.
        settings = {name: msgspec.Raw(encode(getattr(fields, name))) for name in _REPEATED}
        head = {"model": service.name, **settings}
        return ResponseWriter(choices, head, toolbox.origins, streams=fields.stream)

    translate = partial(conversation_of, fields, toolbox)
    return await answer(service, exchange, fields, translate, new_writer, max_tokens=fields.max_output_tokens)


def conversation_of(fields: ResponseFields, toolbox: Toolbox) -> Conversation:
    toolbox.add(fields.tools, "tools")
    messages = [Message("system", [fields.instructions])] if fields.instructions else []
    if isinstance(fields.input, str):
        messages.append(Message("user", [fields.input]))
    else:
        messages += read_items(fields.input, toolbox)
    return fields.conversation(
        messages,
        toolbox.tools,
        answer=answer_constraint(fields, fields.text.format, "text.format"),
        thinking=Thinking.of_effort(fields.reasoning.effort, "reasoning.effort"),
        verbosity=fields.text.verbosity,
        shown_names=toolbox.shown_names,
    )
