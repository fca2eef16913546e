"""What a client asks of a chat model, in no API's words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from nybble._constraints.kinds import Constraint, Grammar, Regex

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]


class Unreadable(NamedTuple):
    """Content that is not text, such as an image."""

    kind: str


Content: TypeAlias = list[str | Unreadable]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any  # Meant to be an object or its JSON text, but history holds whatever was once written.
    id: str | None


@dataclass
class Message:
    role: Role
    content: Content = field(default_factory=list)
    name: str | None = None
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # Of the call whose result this is.
    # Its own `tools`, `response_format` and `task`, as the client gave them. Few formats read them.
    extras: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer", "latest_reminder")


@dataclass(frozen=True)
class Tool:
    # Its name, and any description and parameters. A template prints them in the client's order.
    function: Mapping[str, Any]
    is_strict: bool = False
    is_listed: bool = True  # At the start of the prompt. If not, a message may describe it later.
    place: str = "tools"  # In the request, for errors.
    # What parameters of the type string must match, which needs `is_strict`. A grammar is in Lark.
    formats: Mapping[str, Regex | Grammar] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def schema(self) -> Mapping[str, Any]:
        return dict(self.function.get("parameters", {}))


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None  # The tools that may be called, if not all. The prompt keeps all.
    is_single: bool = False  # At most one call.


@dataclass(frozen=True)
class Thinking:
    """What is left unset is the server's default, or else the template's."""

    is_on: bool | None = None
    efforts: Sequence[Effort] = ()  # The first that the model has is used.
    field: str = ""  # The name to give in a refusal.
    budget: int | None = None  # The most tokens of reasoning.

    @classmethod
    def of_effort(cls, effort: Effort | None, field: str) -> "Thinking":
        return cls(effort != "none", [effort], field) if effort else cls()


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer: Constraint | None = None  # What the reply must be after its reasoning, unless it is calls.
    thinking: Thinking = Thinking()
    # The prompt opens the assistant's next turn, leaves the last message open, or ends with that message.
    ending: Literal["new turn", "open", "closed"] = "new turn"
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    may_truncate: bool = False

    @property
    def shown_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice.mode == "none" else self.tools
