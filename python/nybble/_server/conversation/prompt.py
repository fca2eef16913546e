"""From a conversation to its prompt."""

from collections.abc import Sequence
from typing import Any

from nybble._server import limits
from nybble._server.conversation.form import Conversation, Message
from nybble._server.conversation.history import for_template
from nybble._server.conversation.truncation import encode_within
from nybble._server.conversation.variables import thinking_variables
from nybble._server.errors import ApiError, unsupported
from nybble._server.service import Service
from nybble._text.codec import Prompt
from nybble._text.formats.base import ReplyFormat, Variables

# A truncated prompt leaves this share of the context for the reply, unless the request asks for less.
_CONTEXT_PER_REPLY_TOKEN = 8


def encode_prompt(service: Service, conversation: Conversation, max_tokens: int | None = None) -> Prompt:
    """Only for a worker's thread: a template may take seconds, however short the messages."""
    codec = service.codec
    if not codec.has_tokenizer or codec.format is None:
        raise ApiError("the model has no chat template: use /v1/completions, or serve with --chat-template")
    if not conversation.messages:
        raise ApiError("the conversation has no messages")
    variables = template_variables(conversation, codec.format, service.model.variables)

    def encode(messages: Sequence[Message]) -> Prompt:
        is_open = conversation.ending == "open"
        return codec.encode_chat(for_template(messages), variables, continue_final_message=is_open)

    if not conversation.may_truncate:
        return encode(conversation.messages)
    context = service.max_model_len
    room = max(1, min(max_tokens or context, context // _CONTEXT_PER_REPLY_TOKEN))
    return encode_within(context - room, conversation.messages, encode)


def template_variables(
    conversation: Conversation, reply_format: ReplyFormat, defaults: Variables
) -> dict[str, Any]:
    _check_tools(conversation, reply_format)
    variables = thinking_variables(reply_format, conversation.thinking, defaults)
    variables["add_generation_prompt"] = conversation.ending == "new turn"
    if conversation.tool_choice.mode != "required":
        variables |= reply_format.answer_variables(conversation.answer)
    variables |= reply_format.usual_variables(conversation.variables)
    if listed := [tool.function for tool in conversation.shown_tools if tool.is_listed]:
        variables["tools"] = [{"type": "function", "function": function} for function in listed]
    return variables


def _check_tools(conversation: Conversation, reply_format: ReplyFormat) -> None:
    choice, tools = conversation.tool_choice, conversation.tools
    if len(tools) > limits.TOOLS:
        raise ApiError(f"tools has more than the limit of {limits.TOOLS} functions", "tools")
    offered = {tool.name for tool in tools}
    for name in choice.names or ():
        if name not in offered:
            raise ApiError(f"tool_choice names '{name}', which is not a function in tools", "tool_choice")
    if choice.mode == "required" and not (tools if choice.names is None else choice.names):
        raise ApiError("tool_choice demands a call, and there is no function to call", "tool_choice")
    if conversation.shown_tools and not reply_format.takes_tools:
        raise unsupported(
            "tools", "this model's chat template has no place for them, or asks for calls in an unknown form"
        )
