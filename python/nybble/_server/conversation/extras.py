"""What only some formats let a message have: tools of its own, a task, and the role of a reminder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from nybble._server.apis.openai import Tools, function_tool
from nybble._server.bodies import convert
from nybble._server.conversation.form import Conversation, Tool
from nybble._server.errors import unsupported
from nybble._text.codec import TextCodec
from nybble._text.formats.base import ReplyFormat
from nybble._text.formats.instructions import INSTRUCTING_ROLES


class _WithTools(msgspec.Struct):
    tools: Tools


def with_extras_read(conversation: Conversation, codec: TextCodec) -> Conversation:
    """The messages' own tools may then be called. Without a format that reads them, extras are left out."""
    messages = conversation.messages
    reply_format = codec.format if codec.has_tokenizer else None
    if reply_format is None or not reply_format.has_message_extras:
        if any(message.role == "latest_reminder" for message in messages):
            raise unsupported("role", "only DeepSeek-V4 has latest_reminder: send a system message")
        messages = [replace(message, extras={}) if message.extras else message for message in messages]
        return replace(conversation, messages=messages)
    if conversation.tool_choice.mode == "none":
        messages = [replace(message, extras={**message.extras, "tools": None}) for message in messages]
    tools = own_tools([{"role": message.role, **message.extras} for message in messages], reply_format)
    return replace(conversation, messages=messages, tools=[*conversation.tools, *tools])


def own_tools(messages: Sequence[Mapping[str, Any]], reply_format: ReplyFormat) -> list[Tool]:
    """Those that a message describes, where it stands."""
    tools = []
    for index, message in enumerate(messages if reply_format.has_message_extras else ()):
        if message["role"] in INSTRUCTING_ROLES and message.get("tools"):
            place = f"messages[{index}]"
            for number, tool in enumerate(convert({"tools": message["tools"]}, _WithTools, place).tools):
                tools.append(replace(function_tool(tool, f"{place}.tools[{number}]"), is_listed=False))
    return tools
