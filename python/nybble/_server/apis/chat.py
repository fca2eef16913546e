"""POST /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web

from nybble._server import limits
from nybble._server.apis import logprobs
from nybble._server.apis.choice_writer import ChoiceWriter
from nybble._server.apis.openai import ConversationFields, OpenAiMessage, Verbosity, function_tool
from nybble._server.apis.output_format import answer_constraint
from nybble._server.choice import Choice
from nybble._server.conversation.answering import answer
from nybble._server.conversation.form import Conversation, Effort, Thinking
from nybble._server.deferred import Deferred
from nybble._server.errors import ApiError, unsupported
from nybble._server.exchange import Exchange
from nybble._server.fields import MaxTokens, NPredict, length_limit
from nybble._server.ids import new_call
from nybble._server.service import Service
from nybble._text.reply import Part

_ROLE = {"role": "assistant"}


class ChatFields(ConversationFields, kw_only=True):
    messages: Annotated[list[OpenAiMessage], msgspec.Meta(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    n_predict: NPredict | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Effort | None = None
    response_format: dict[str, Any] | None = None
    verbosity: Verbosity | None = None
    thinking: Any = None  # As DeepSeek's own API has it.

    def output_limit(self) -> int | None:
        return length_limit(self.max_completion_tokens, self.max_tokens, self.n_predict)


async def chat(service: Service, exchange: Exchange) -> web.StreamResponse:
    fields = await service.bodies.fields(exchange, ChatFields)
    logprobs.check_count("top_logprobs", fields.top_logprobs)
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    for name in ("max_tokens", "max_completion_tokens"):
        if getattr(fields, name) == 0:
            raise ApiError(f"{name} must be at least 1, or -1 for no limit", name)
    return await answer(
        service,
        exchange,
        fields,
        partial(conversation_of, fields),
        partial(_Writer, service, fields=fields),
        max_tokens=fields.output_limit(),
        logprobs=fields.top_logprobs if fields.logprobs else None,
    )


def conversation_of(fields: ChatFields) -> Conversation:
    for index, tool in enumerate(fields.tools):
        if tool.get("type", "function") != "function":
            raise unsupported(f"tools[{index}].type", "only function tools are")
    last = fields.messages[-1]
    return fields.conversation(
        [message.translate("messages", is_last=message is last) for message in fields.messages],
        [function_tool(tool, f"tools[{index}]") for index, tool in enumerate(fields.tools)],
        answer=answer_constraint(fields, fields.response_format, "response_format"),
        thinking=_thinking(fields),
        verbosity=fields.verbosity,
    )


def _thinking(fields: ChatFields) -> Thinking:
    switch = fields.thinking.get("type") if isinstance(fields.thinking, dict) else None
    if switch == "disabled":
        return Thinking(False, ("none", "low"), "thinking")
    if switch == "enabled" and not fields.reasoning_effort:
        return Thinking(True)
    return Thinking.of_effort(fields.reasoning_effort, "reasoning_effort")


class _Writer(ChoiceWriter):
    def __init__(self, service: Service, choices: Sequence[Choice], fields: ChatFields) -> None:
        kind = "chat.completion.chunk" if fields.stream else "chat.completion"
        super().__init__(choices, fields, service.name, "chatcmpl-", kind)
        self._codec = service.codec
        self._gives_logprobs = fields.logprobs
        self._reports_every_token = fields.logprobs or fields.return_token_ids
        self._last_calls = [-1] * len(choices)  # The index of each choice's latest tool call.
        self._has_begun = False

    def whole(self) -> Any:
        return self._with_usage(self._each_choice(self._whole_entry))

    def events(self, choice: Choice) -> bytes:
        # The role waits for the first token, because benchmarks time the first chunk.
        is_first, self._has_begun = not self._has_begun, True
        if is_first and len(self.choices) > 1:
            return self._roles() + self._chunks(choice, gives_role=False)
        return self._chunks(choice, gives_role=is_first)

    def _whole_entry(self, choice: Choice) -> dict[str, Any]:
        parts, new = choice.take()
        return self._entry(choice, new, "message", _message(parts, self.deferred))

    def _roles(self) -> bytes:
        """The openai package needs choices to open in order, and counts logprobs there twice."""
        entry = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return b"".join(self._chunk({"index": choice.index, **entry}) for choice in self.choices)

    def _chunks(self, choice: Choice, *, gives_role: bool) -> bytes:
        """A chunk holds one kind of part, since clients often look no further than the first they find."""
        parts, new = choice.take()
        if not parts and not gives_role and not choice.finish_reason and not self._reports_every_token:
            return b""
        if len(parts) < 2:
            delta = self._delta(choice.index, *parts[0]) if parts else {"content": ""} if gives_role else {}
            return self._chunk(self._entry(choice, new, "delta", _ROLE | delta if gives_role else delta))
        last = self._entry(choice, new, "delta", {})

        def chunks() -> Iterator[bytes]:
            for place, part in enumerate(parts, 1):
                delta = self._delta(choice.index, *part)
                entry = last if place == len(parts) else {"index": choice.index, "finish_reason": None}
                yield self._chunk(entry | {"delta": _ROLE | delta if gives_role and place == 1 else delta})

        return self.deferred.text(chunks())

    def _entry(self, choice: Choice, new: slice, key: str, value: dict[str, Any]) -> dict[str, Any]:
        reason = "tool_calls" if choice.calls and choice.finish_reason == "stop" else choice.finish_reason
        entry: dict[str, Any] = {"index": choice.index, key: value, "logprobs": None, "finish_reason": reason}
        if self._gives_logprobs:
            entry["logprobs"] = logprobs.chat_logprobs(
                self._codec, self.deferred, choice.tokens[new], choice.logprobs(new)
            )
        self._add_token_ids(entry, choice, new)
        return entry

    def _delta(self, index: int, kind: str, text: str) -> dict[str, Any]:
        if kind == "answer":
            return {"content": text}
        if kind == "reasoning":
            return _reasoning(text)
        if kind == "call":
            self._last_calls[index] += 1
        call = new_call(text) if kind == "call" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._last_calls[index], **call}]}


def _message(parts: Sequence[Part], deferred: Deferred) -> dict[str, Any]:
    pieces: dict[str, list[str]] = {"answer": [], "reasoning": []}
    calls: list[tuple[str, list[str]]] = []
    for kind, text in parts:
        if kind == "call":
            calls.append((text, []))
        elif kind == "arguments":
            calls[-1][1].append(text)
        else:
            pieces[kind].append(text)
    content = "".join(pieces["answer"])
    message = {**_ROLE, "content": content, **_reasoning("".join(pieces["reasoning"]) or None)}
    if not calls:
        return message
    described = (new_call(name, "".join(arguments)) for name, arguments in calls)
    return message | {"content": content or None, "tool_calls": deferred.array(described, len(calls))}


def _reasoning(text: str | None) -> dict[str, Any]:
    """vLLM's clients read the first name; SGLang's and DeepSeek's read the second."""
    return {"reasoning": text, "reasoning_content": text}
