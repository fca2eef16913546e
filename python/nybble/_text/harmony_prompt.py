"""Puts an OpenAI conversation into the narrower shape that gpt-oss's template takes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

_Message: TypeAlias = dict[str, Any]


def arrange(messages: Sequence[_Message]) -> list[_Message]:
    """The template reads only a first system message and a message's first tool call, and drops the rest.

    It also takes a tool's result to be that of the call just before.
    """
    instructions = [message["content"] for message in messages if message["role"] in ("system", "developer")]
    arranged = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    unanswered: list[_Message] = []
    for message in messages:
        if message["role"] in ("system", "developer"):
            continue
        if message["role"] == "tool":
            ids = [call["tool_calls"][0]["id"] for call in unanswered]
            if ids:
                call_id = message.get("tool_call_id")
                arranged.append(unanswered.pop(ids.index(call_id) if call_id in ids else 0))
        else:
            arranged += unanswered
            unanswered = _one_call_each(message)
        if "tool_calls" not in message:
            arranged.append(message)
    return arranged + unanswered


def describe(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template needs a description, which OpenAI's API does not."""
    return [{**tool, "function": {"description": "", **tool["function"]}} for tool in tools]


def _one_call_each(message: _Message) -> list[_Message]:
    calls = [
        {"role": "assistant", "content": "", "tool_calls": [call]} for call in message.get("tool_calls", ())
    ]
    # Beside a call, the template takes reasoning or content and refuses both.
    text = "\n\n".join(filter(None, (message.get("thinking"), message["content"])))
    if calls and text:
        calls[0]["thinking"] = text
    return calls
