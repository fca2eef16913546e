"""What OpenAI's two chat APIs spell alike: messages, tools, and the choice among them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from nybble._constraints.kinds import Constraint
from nybble._server import limits
from nybble._server.bodies import convert
from nybble._server.conversation.form import (
    Call,
    Content,
    Conversation,
    Message,
    Role,
    Thinking,
    Tool,
    ToolChoice,
    Unreadable,
)
from nybble._server.errors import ApiError, unsupported
from nybble._server.fields import OpenAiFields

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_EXTRAS = ("tools", "response_format", "task")

Verbosity: TypeAlias = Literal["low", "medium", "high"]
# Tools stay dicts, because a template prints them with their keys in the client's order.
Tools: TypeAlias = Annotated[list[dict[str, Any]], msgspec.Meta(max_length=limits.TOOLS)]


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


Parts: TypeAlias = str | list[_Part] | None


class FunctionCall(msgspec.Struct):
    name: str
    arguments: Any = None


class _ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None


class OpenAiMessage(msgspec.Struct):
    role: Role
    content: Parts = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    # DeepSeek-V4's. Other models ignore them, whatever they hold.
    tools: Any = None
    response_format: Any = None
    task: Any = None

    def translate(self, place: str, *, is_last: bool) -> Message:
        """An earlier message is taken as it is, since a client cannot mend its history."""
        if is_last and self.content is None and self.role not in ("assistant", "tool"):
            raise ApiError(f"{place} has a {self.role} message without content", place)
        for part in self.content if is_last and isinstance(self.content, list) else ():
            if part.type in _TEXT_TYPES and part.text is None and part.refusal is None:
                raise ApiError("a text part of content has no text", "content")
        reasoning = self.reasoning or self.reasoning_content
        return Message(
            self.role,
            content_of(self.content) or content_of(self.refusal),
            name=self.name,
            reasoning=[reasoning] if reasoning else [],
            calls=[
                Call(call.function.name, call.function.arguments, call.id) for call in self.tool_calls or ()
            ],
            call_id=self.tool_call_id,
            extras={name: value for name in _EXTRAS if (value := getattr(self, name))},
        )


class _Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Subset(msgspec.Struct):
    tools: Tools
    mode: Literal["auto", "required"] = "auto"


class _Named(msgspec.Struct):
    name: str
    namespace: str | None = None


class ConversationFields(OpenAiFields, kw_only=True):
    tools: Tools = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        *,
        answer: Constraint | None,
        thinking: Thinking,
        verbosity: Verbosity | None,
        shown_names: Callable[[str | None, str], list[str]] = lambda _, name: [name],
    ) -> Conversation:
        """`shown_names` gives the tools that `tool_choice` means by a namespace and a name."""
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=self._tool_choice(shown_names),
            answer=answer,
            thinking=thinking,
            ending=self._ending(),
            variables=({"verbosity": verbosity} if verbosity else {}) | self.chat_template_kwargs,
            may_truncate=self.truncation == "auto",
        )

    def _ending(self) -> Literal["new turn", "open", "closed"]:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new turn"
        if self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise ApiError(message, "continue_final_message")
        return "open"

    def _tool_choice(self, shown_names: Callable[[str | None, str], list[str]]) -> ToolChoice:
        def names(choice: Mapping[str, Any]) -> list[str]:
            kind = choice.get("type", "function")
            if kind not in ("function", "custom", "namespace"):
                return []
            named = convert(
                choice.get(kind, choice) if kind != "namespace" else choice, _Named, "tool_choice"
            )
            return shown_names(named.namespace, named.name)

        choice, is_single = self.tool_choice, not self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, is_single=is_single)
        if choice.get("type") == "allowed_tools":
            subset = convert(choice.get("allowed_tools", choice), _Subset, "tool_choice")
            return ToolChoice(subset.mode, [name for tool in subset.tools for name in names(tool)], is_single)
        if not (chosen := names(choice)):
            raise unsupported("tool_choice", f"this server runs no tools, such as '{choice.get('type')}'")
        return ToolChoice("required", chosen, is_single=True)


def content_of(parts: Parts) -> Content:
    if not isinstance(parts, list):
        return [parts] if parts else []
    return [
        (part.text or part.refusal or "") if part.type in _TEXT_TYPES else Unreadable(part.type)
        for part in parts
    ]


def function_tool(tool: Mapping[str, Any], place: str) -> Tool:
    """Chat has a function's fields under `function`, and the Responses API beside `type`."""
    function = tool.get("function", tool)
    checked = convert(function, _Function, f"{place}.function" if "function" in tool else place)
    shown = {
        key: value
        for key, value in function.items()
        if key in ("name", "description", "parameters") and value
    }
    return Tool(shown, is_strict=bool(checked.strict), place=place)
