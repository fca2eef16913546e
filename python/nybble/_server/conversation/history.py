"""A conversation's messages, as a chat template takes them."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from nybble._server import limits
from nybble._server.conversation.form import Call, Message, Unreadable
from nybble._server.errors import unsupported
from nybble._server.json_size import measure
from nybble._text.parsing.json_text import quote


def for_template(messages: Sequence[Message]) -> list[dict[str, Any]]:
    _check_readable(messages)
    result = list(map(_message, messages))
    _keep_huge_arguments_as_text(result)
    return result


def _check_readable(messages: Sequence[Message]) -> None:
    """Only what is new. Clients keep what was refused, and to refuse it again would end the chat for good."""
    turns = [message for message in messages if not message.is_instruction]
    results = list(takewhile(lambda message: message.role == "tool", reversed(turns)))
    for message in (*results, *turns[-1:], messages[-1]):
        for part in message.content:
            if isinstance(part, Unreadable):
                raise unsupported("content", f"only text can be read, and a part has the type '{part.kind}'")


def _message(message: Message) -> dict[str, Any]:
    """Templates test whether a key is present, so one without a value is left out."""
    reasoning = "\n".join(message.reasoning)
    optional = {
        "name": message.name,
        "reasoning_content": reasoning,  # Qwen3's name
        "thinking": reasoning,  # gpt-oss's
        "tool_calls": list(map(_call, message.calls)),
        "tool_call_id": message.call_id,
        **message.extras,
    }
    return {
        "role": message.role,
        "content": "\n".join(map(_text, message.content)),
        **{key: value for key, value in optional.items() if value},
    }


def _text(part: str | Unreadable) -> str:
    if isinstance(part, str):
        return part
    return f"[A part of the type {part.kind} is left out: only text can be read.]"


def _call(call: Call) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _keep_huge_arguments_as_text(messages: Sequence[dict[str, Any]]) -> None:
    """To parse them would stall the server, and to refuse them would end the conversation for good."""
    room = limits.JSON_VALUES
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if isinstance(text := function["arguments"], str):
            values = sum(size.values for size in measure(text.encode()))
            if values > room:
                function["arguments"] = quote(text)  # Parsed, that is the text again.
            else:
                room -= values
