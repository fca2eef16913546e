"""POST /v1/chat/completions."""

import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from nybble._server import logprobs
from nybble._server.bodies import read_fields
from nybble._server.choice import Choice
from nybble._server.choice_writer import ChoiceWriter
from nybble._server.conversation import Conversation, ConversationFields, Effort, Messages
from nybble._server.errors import ApiError
from nybble._server.fields import PositiveCount
from nybble._server.replies import new_id, respond
from nybble._server.service import Service
from nybble._text.reply import Part


class ChatFields(ConversationFields, kw_only=True):
    messages: Messages
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Effort | None = None


async def chat(service: Service, request: web.Request) -> web.StreamResponse:
    arrived_at = time.monotonic()
    fields = await read_fields(request, ChatFields)
    logprobs.check_count("top_logprobs", fields.top_logprobs)
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    sampling = fields.sampling(
        max_tokens=fields.max_completion_tokens or fields.max_tokens,
        logprobs=fields.top_logprobs if fields.logprobs else None,
    )
    conversation = Conversation(service, fields, fields.messages, fields.reasoning_effort)
    choices = conversation.choices(await conversation.encode(request), sampling)
    return await respond(
        service, request, _Writer(service, choices, fields), arrived_at, stream=fields.stream
    )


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
        entries = []
        for choice in self.choices:
            parts, new = choice.take()
            entries.append(self._entry(choice, new, "message", _message(parts)))
        return self._with_usage(entries)

    def events(self, choice: Choice) -> bytes:
        # The role waits for the first token, because benchmarks time the first chunk.
        is_first, self._has_begun = not self._has_begun, True
        if is_first and len(self.choices) > 1:
            return self._roles() + self._chunks(choice, gives_role=False)
        return self._chunks(choice, gives_role=is_first)

    def _roles(self) -> bytes:
        """The openai package needs choices to open in order, and counts logprobs there twice."""
        entry = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return b"".join(self._chunk({"index": choice.index, **entry}) for choice in self.choices)

    def _chunks(self, choice: Choice, *, gives_role: bool) -> bytes:
        """A chunk holds one kind of part, since clients often look no further than the first they find."""
        parts, new = choice.take()
        deltas = [self._delta(choice.index, *part) for part in parts]
        if gives_role:
            deltas[:1] = [{"role": "assistant", **(deltas[0] if deltas else {"content": ""})}]
        if not deltas and not choice.finish_reason and not self._reports_every_token:
            return b""
        last = self._entry(choice, new, "delta", deltas.pop() if deltas else {})
        earlier = [{"index": choice.index, "delta": delta, "finish_reason": None} for delta in deltas]
        return b"".join(map(self._chunk, [*earlier, last]))

    def _entry(self, choice: Choice, new: slice, key: str, value: dict[str, Any]) -> dict[str, Any]:
        reason = "tool_calls" if choice.calls and choice.finish_reason == "stop" else choice.finish_reason
        entry: dict[str, Any] = {"index": choice.index, key: value, "logprobs": None, "finish_reason": reason}
        if self._gives_logprobs:
            entry["logprobs"] = logprobs.chat_logprobs(self._codec, choice.tokens[new], choice.logprobs[new])
        self._add_token_ids(entry, choice, new)
        return entry

    def _delta(self, index: int, kind: str, text: str) -> dict[str, Any]:
        if kind == "answer":
            return {"content": text}
        if kind == "reasoning":
            return _reasoning(text)
        if kind == "call":
            self._last_calls[index] += 1
        call = _new_call(text) if kind == "call" else {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._last_calls[index], **call}]}


def _message(parts: Sequence[Part]) -> dict[str, Any]:
    texts = {"answer": "", "reasoning": ""}
    calls = []
    for kind, text in parts:
        if kind == "call":
            calls.append(_new_call(text))
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
        else:
            texts[kind] += text
    message = {"role": "assistant", "content": texts["answer"], **_reasoning(texts["reasoning"] or None)}
    return message | {"content": texts["answer"] or None, "tool_calls": calls} if calls else message


def _reasoning(text: str | None) -> dict[str, Any]:
    """vLLM's clients read the first name; SGLang's and DeepSeek's read the second."""
    return {"reasoning": text, "reasoning_content": text}


def _new_call(name: str) -> dict[str, Any]:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}
