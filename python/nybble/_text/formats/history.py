"""Earlier turns, as clients send them back. Nothing that was once written may keep a chat from going on."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from nybble._core import Error
from nybble._text.parsing.json_text import decode, quote

# As transformers gives it to a template: role, content, and perhaps reasoning_content, tool_calls and so on.
Message: TypeAlias = Mapping[str, Any]

_MEDIA = re.compile("(input_)?(image|video|audio)(_url|_pil|_embeds)?")
_MEDIA_OR_FILE = re.compile(f"{_MEDIA.pattern}|(input_)?file|document")


def normalize(message: Message) -> Message:
    """OpenAI's forms of an assistant's turn, in the ones that templates know."""
    _refuse_media(message)
    if message["role"] != "assistant":
        return message
    result = dict(message)
    content = message.get("content")
    if isinstance(content, list) and any(_is_part(part, "refusal") for part in content):
        texts = (part.get("refusal") or part.get("text") for part in content if isinstance(part, Mapping))
        result["content"] = "\n".join(str(text) for text in texts if text)
    elif content is None and not message.get("tool_calls"):
        result["content"] = message.get("refusal") or ""
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise Error("tool_calls must be a list of dicts, each with a function's name and arguments")
        result["tool_calls"] = [_with_decoded_arguments(call) for call in calls]
    return result


def _refuse_media(message: Message) -> None:
    """A template would drop such a part, or write a placeholder that nothing fills."""
    content = message.get("content")
    for part in content if isinstance(content, list | tuple) else [content]:
        if not isinstance(part, Mapping):
            continue
        # A tool's result may be any JSON, such as a list of files.
        is_result = message["role"] == "tool"
        for name in [part.get("type")] if is_result or "type" in part else part:
            if isinstance(name, str) and (_MEDIA if is_result else _MEDIA_OR_FILE).fullmatch(name):
                raise Error(f"only text can be read, and a part of a message has the type '{name}'")


def _is_part(part: object, kind: str) -> bool:
    return isinstance(part, Mapping) and part.get("type") == kind


def _with_decoded_arguments(call: Message) -> Message:
    """Templates want an object. Text that is not JSON, as in a call that was cut short, stays as it is."""
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Error("each of tool_calls must have a function's name")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = decode(arguments)
    return {**call, "function": {**function, "arguments": {} if arguments in (None, "") else arguments}}


def calls_of(message: Message) -> Sequence[Message]:
    return message.get("tool_calls", ()) if message["role"] == "assistant" else ()


def function_of(call: Message) -> dict[str, Any]:
    return {"name": call["function"]["name"], "arguments": call["function"]["arguments"]}


def with_objects_as_arguments(message: Message) -> Message:
    """For a format with a tag for each parameter. What is no object becomes one, so that it is not lost."""
    calls = calls_of(message)
    return {**message, "tool_calls": [_with_parameters(call) for call in calls]} if calls else message


def _with_parameters(call: Message) -> Message:
    function = function_of(call)
    arguments = function["arguments"]
    if not isinstance(arguments, dict):
        arguments = {"arguments": arguments if isinstance(arguments, str) else quote(arguments)}
    return {**call, "function": {**function, "arguments": arguments}}


def has_text_parts(message: Message) -> bool:
    content = message.get("content")
    return bool(content) and isinstance(content, list) and all(_is_part(part, "text") for part in content)


def text_of_content(message: Message) -> str:
    """`LLM.chat` lets content be a list of parts, and a tool's result any JSON value."""
    content = message.get("content")
    if content is None:
        return ""
    if has_text_parts(message):
        return "\n".join(str(part.get("text", "")) for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Gives each call a message of its own, followed by its result. Text stays with the first call."""
    turns: list[list[Message]] = []
    # Calls without a result, by id and then by place. Some clients give no ids, or repeat them.
    waiting: dict[str, list[list[Message]]] = {}
    latest: list[list[Message]] = []
    for message in messages:
        if message["role"] == "tool":
            same_id = waiting.get(str(message.get("tool_call_id")), [])
            turn = _first_unanswered(same_id) or _first_unanswered(latest)
            if turn:
                turn.append(message)
            else:
                turns.append([message])
        elif calls := calls_of(message):
            bare = {"role": "assistant", "content": ""}
            latest = [
                [{**(bare if index else message), "tool_calls": [call]}] for index, call in enumerate(calls)
            ]
            turns += latest
            latest.reverse()
            same_ids: dict[str, list[list[Message]]] = {}
            for call, turn in zip(reversed(calls), latest, strict=True):
                same_ids.setdefault(str(call.get("id")), []).append(turn)
            waiting |= same_ids
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _first_unanswered(turns: list[list[Message]]) -> list[Message] | None:
    """`turns` has the first last."""
    while turns and len(turns[-1]) > 1:
        turns.pop()
    return turns[-1] if turns else None
