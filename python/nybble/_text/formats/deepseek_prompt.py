"""DeepSeek-V4's prompts. No line break stands between turns, and a tool's result is part of a user's turn.

BEGIN effort system-text tools USER text ASSISTANT <think> reasoning </think> answer calls END USER ...
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from nybble._core import Error
from nybble._text.formats import deepseek_texts
from nybble._text.formats.history import Message, calls_of, text_of_content, with_objects_as_arguments
from nybble._text.formats.instructions import is_instruction
from nybble._text.markup import PromptText, concatenate, markup, pattern_of
from nybble._text.parsing.dsml import DSML
from nybble._text.parsing.tags import CLOSE_REASONING, OPEN_REASONING


def _token(name: str) -> PromptText:
    return markup(f"<\uff5c{name}\uff5c>")


BEGIN, END = _token("begin\u2581of\u2581sentence"), _token("end\u2581of\u2581sentence")
USER, ASSISTANT, REMINDER = _token("User"), _token("Assistant"), _token("latest_reminder")
# Each asks for a short verdict in the place of a reply.
_TASKS = ("action", "query", "authority", "domain", "title", "read_url")
_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
_ASSISTANT_MARKERS = pattern_of((OPEN_REASONING, CLOSE_REASONING, DSML))
_GAP = "\n\n"


@dataclass(frozen=True, kw_only=True)
class Settings:
    thinks: bool
    effort_paragraph: str
    drops_reasoning: bool  # That before the last user's turn. With any tools, all is kept.
    tools: Any  # These two follow the system text.
    response_format: Any
    opens_turn: bool  # Whether the prompt asks for the assistant's next one.


@dataclass
class _Turn:
    role: str  # "instruction" for a system's or a developer's message that is shown as a user's turn.
    messages: list[Message] = field(default_factory=list)  # Only a user's has several.

    @property
    def task(self) -> str | None:
        task: str | None = self.messages[-1].get("task")
        return task


def write_prompt(messages: Sequence[Message], settings: Settings) -> PromptText:
    for message in messages:
        _check(message)
    first = _first_instructions(messages)
    turns = _turns(messages[len(first) :])
    has_tools = settings.tools or any(message.get("tools") for message in messages if is_instruction(message))
    questions = [index for index, turn in enumerate(turns) if turn.role in ("user", "instruction")]
    kept_from = questions[-1] if questions and settings.drops_reasoning and not has_tools else 0

    has_own_format = any(message.get("response_format") for message in messages if is_instruction(message))
    parts: list[str] = [BEGIN, settings.effort_paragraph * settings.thinks]
    parts += _joined(_GAP, map(_instruction, first))
    parts += _sections(settings.tools, None if has_own_format else settings.response_format)
    task: str | None = None
    calls: Sequence[Message] = ()
    for index, turn in enumerate(turns):
        message = turn.messages[0]
        if turn.role == "assistant":
            reasons = settings.thinks and index >= kept_from
            parts += _opening(task, reasons=settings.thinks if task else reasons)
            parts += _reply(message, shows_reasoning=reasons and not task)
            calls = calls_of(message) or calls
        elif turn.role == "user":
            parts += [USER, *_joined(_GAP, map(_user_part, _in_call_order(turn.messages, calls)))]
        elif turn.role == "instruction":
            parts += [USER, *_instruction(message)]
        else:
            parts += [REMINDER, text_of_content(message)]
        task = turn.task or (task if turn.role == "latest_reminder" else None)
    if settings.opens_turn:
        parts += _opening(task, reasons=settings.thinks)
    return concatenate(parts)


def with_reasoning_apart(message: Message) -> Message:
    """Undoes the tags of a reply that was given as one text."""
    content = text_of_content(message) if message["role"] == "assistant" else ""
    if not content.lstrip().startswith(OPEN_REASONING) or _reasoning_of(message):
        return message
    reasoning, _, answer = content.partition(OPEN_REASONING)[2].partition(CLOSE_REASONING)
    return {**message, "reasoning_content": reasoning, "content": answer}


def _check(message: Message) -> None:
    if message["role"] not in _ROLES:
        raise Error(f"a message's role must be one of {', '.join(_ROLES)}, not {message['role'][:40]!r}")
    if message.get("task") not in (None, *_TASKS):
        raise Error(f"a message's task must be one of {', '.join(_TASKS)}")


def _first_instructions(messages: Sequence[Message]) -> list[Message]:
    """Those of the system text. A developer's message that the assistant answers is a question."""
    first = list(takewhile(is_instruction, messages))
    is_answered = len(first) == len(messages) or messages[len(first)]["role"] == "assistant"
    return first[:-1] if first and first[-1]["role"] == "developer" and is_answered else first


def _turns(messages: Sequence[Message]) -> list[_Turn]:
    turns: list[_Turn] = []
    for message in messages:
        role = "instruction" if is_instruction(message) else message["role"].replace("tool", "user")
        if not (turns and turns[-1].role == role == "user" and not turns[-1].task):
            turns.append(_Turn(role))
        turns[-1].messages.append(message)
    return turns


def _in_call_order(messages: Sequence[Message], calls: Sequence[Message]) -> Iterator[Message]:
    """A result shows no id, so only its place says whose it is. A user's words keep their places."""
    results = [message for message in messages if message["role"] == "tool"]
    if len(results) > 1:
        places = {str(call["id"]): place for place, call in enumerate(calls) if call.get("id")}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
    ordered = iter(results)
    return (next(ordered) if message["role"] == "tool" else message for message in messages)


def _user_part(message: Message) -> list[str]:
    text = text_of_content(message)
    return [markup("<tool_result>"), text, markup("</tool_result>")] if message["role"] == "tool" else [text]


def _instruction(message: Message) -> list[str]:
    return [text_of_content(message), *_sections(message.get("tools"), message.get("response_format"))]


def _sections(tools: Any, response_format: Any) -> list[str]:
    parts: list[str] = []
    if tools:
        if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
            raise Error("tools must be a list of dicts, each with a function")
        schemas = "\n".join(_json(tool.get("function", tool)) for tool in tools)
        parts += [_GAP, markup(deepseek_texts.BEFORE_TOOLS), schemas, deepseek_texts.AFTER_TOOLS]
    if response_format:
        parts += [_GAP, deepseek_texts.BEFORE_RESPONSE_FORMAT, _json(response_format)]
    return parts


def _opening(task: str | None, *, reasons: bool) -> list[str]:
    """What asks for an assistant's message."""
    usual: list[str] = [ASSISTANT, markup(OPEN_REASONING if reasons else CLOSE_REASONING)]
    if task is None:
        return usual
    return [*usual, _token(task)] if task == "action" else [_token(task)]


def _reply(message: Message, *, shows_reasoning: bool) -> list[str]:
    message = with_objects_as_arguments(with_reasoning_apart(message))
    parts: list[str] = (
        [_own_words(_reasoning_of(message)), markup(CLOSE_REASONING)] if shows_reasoning else []
    )
    parts.append(_own_words(text_of_content(message)))
    if calls := calls_of(message):
        parts.append(markup(f"{_GAP}<{DSML}tool_calls>\n"))
        parts += [part for call in calls for part in _invoke(**call["function"])]
        parts.append(markup(f"</{DSML}tool_calls>"))
    return [*parts, END]


def _invoke(name: str, arguments: Mapping[str, Any]) -> list[str]:
    parameters = _joined("\n", (_parameter(key, value) for key, value in arguments.items()))
    return [markup(f'<{DSML}invoke name="'), name, '">\n', *parameters, markup(f"\n</{DSML}invoke>\n")]


def _parameter(key: str, value: Any) -> list[str]:
    kind, text = ("true", value) if isinstance(value, str) else ("false", _json(value))
    opening, closing = markup(f'<{DSML}parameter name="'), markup(f"</{DSML}parameter>")
    return [opening, f'{key}" string="{kind}">{text}', closing]


def _reasoning_of(message: Message) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or message.get("thinking") or "")


def _own_words(text: str) -> PromptText:
    """An assistant's, in which the tokens that it may have written stay tokens."""
    return PromptText(text, [match.span() for match in _ASSISTANT_MARKERS.finditer(text)])


def _joined(separator: str, items: Iterable[list[str]]) -> list[str]:
    return [part for item in items for part in (separator, *item)][1:]


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"a tool, a response format or a call's argument is not JSON: {error}") from None
