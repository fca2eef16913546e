"""The variables that tell a chat template how to think."""

from collections.abc import Sequence
from typing import Any

import msgspec

from nybble import _arguments
from nybble._core import Error
from nybble._server.conversation.form import Thinking
from nybble._server.errors import ApiError
from nybble._text.codec import TextCodec
from nybble._text.formats.base import ReplyFormat, Variables

_OPTION = "--default-chat-template-kwargs"
_SET_BY_REQUESTS = ("messages", "tools", "add_generation_prompt", "continue_final_message")


def default_variables(codec: TextCodec, text: str | None) -> Variables:
    """The server's own, from a JSON object."""
    if text is None:
        return {}
    try:
        given = msgspec.json.decode(_arguments.text(_OPTION, text), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise Error(
            f'{_OPTION} must be a JSON object such as {{"enable_thinking": false}}: {error}'
        ) from error
    if not codec.has_tokenizer or codec.format is None:
        raise Error(f"{_OPTION} needs a chat template, and the model has none")
    if taken := [name for name in _SET_BY_REQUESTS if name in given]:
        raise Error(f"{_OPTION} cannot set {taken[0]}, which comes from each request")
    given = dict(codec.format.usual_variables(given))
    # Templates differ in which of the two switches they read, so one sets the other.
    thinks = _arguments.flag(f"enable_thinking in {_OPTION}", given.get("enable_thinking", True))
    effort = given.get("reasoning_effort", None if thinks else "none")
    try:
        return {**codec.format.effort_variables(effort), **given} if effort else given
    except Error as error:
        verdict = "cannot turn this model's thinking off" if effort == "none" else "does not suit this model"
        raise Error(f"{_OPTION} {verdict}: {error}") from error


def thinking_variables(reply_format: ReplyFormat, thinking: Thinking, defaults: Variables) -> dict[str, Any]:
    """The `defaults`, with what the request says of thinking in their place."""
    if thinking.is_on is None and defaults.get("enable_thinking") is False:
        return dict(defaults)  # An effort alone does not turn it on.
    variables = {
        name: value for name, value in defaults.items() if (name, value) != ("reasoning_effort", "none")
    }
    if thinking.efforts:
        variables |= _effort_variables(reply_format, thinking.efforts, thinking.field)
    return variables if thinking.is_on is None else variables | {"enable_thinking": thinking.is_on}


def _effort_variables(reply_format: ReplyFormat, efforts: Sequence[str], field: str) -> Variables:
    try:
        return reply_format.effort_variables(efforts[0])
    except Error as error:
        if efforts[1:]:
            return _effort_variables(reply_format, efforts[1:], field)
        raise ApiError(str(error).replace("reasoning_effort", field), field) from error
