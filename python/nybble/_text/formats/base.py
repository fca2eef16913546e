"""What the rest of nybble knows of a reply format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from nybble._constraints.kinds import Constraint, ConstraintError, Lark
from nybble._text.chat_template import ChatTemplate
from nybble._text.constrained.reader import ConstrainedReader
from nybble._text.detokenizer import TextStream, open_stream
from nybble._text.formats.history import Message, has_text_parts, text_of_content
from nybble._text.formats.instructions import is_instruction, keeps_in_place, late_ones_as_user
from nybble._text.formats.prefill import start_within, up_to_end_of_answer
from nybble._text.markup import PromptText
from nybble._text.parsing.call import Functions
from nybble._text.parsing.reader import TokenParser
from nybble._text.reply import ReplyParser, ReplyStart
from nybble._text.rules import ReplyRules
from nybble._text.tokenizer import Tokenizer

Variables: TypeAlias = Mapping[str, Any]

_LOOP_OVER_CONTENT = re.compile(r"for \w+ in [^%]{0,80}?\bcontent\b")


class ReplyFormat(ABC):
    """One for each model. It keeps nothing of a request, so threads may share it."""

    # Markup that stays markup in an assistant message's own content, where `LLM.chat` leaves it.
    assistant_markers: tuple[str, ...] = ()
    # What stands inside each of the reasoning's tags, and twice after them.
    padding = "\n"
    # Whether a message may have its own `tools`, `response_format` or `task`, or the role `latest_reminder`.
    has_message_extras = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @property
    @abstractmethod
    def takes_tools(self) -> bool:
        """Whether tools reach the prompt, and calls of them can be read."""

    @abstractmethod
    def render(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        """The prompt's text. Any tools are `variables["tools"]`, in the form of OpenAI's chat."""

    def reply_start(self, prompt: str) -> ReplyStart:
        """For a prompt from `render`."""
        return ReplyStart()

    def may_reason(self, start: ReplyStart) -> bool:
        return start.section != "answer"

    def render_open_turn(
        self, messages: Sequence[Message], variables: Variables
    ) -> tuple[PromptText, ReplyStart]:
        """A prompt that ends within the last message, for the model to go on with."""
        *history, last = messages
        start = start_within(last)
        if start.section == "reasoning":
            return self._open_reasoning(
                history, {**variables, "add_generation_prompt": True}
            ) + start.text, start
        variables = {**variables, "add_generation_prompt": False}

        def render(message: Message) -> PromptText:
            return self.render([*history, message], variables)

        return up_to_end_of_answer(last, render, self.padding * 2), start

    @abstractmethod
    def _open_reasoning(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        """The prompt for the next turn, up to where the text of its reasoning starts."""

    def effort_variables(self, effort: str) -> Variables:
        """The variables for OpenAI's `reasoning_effort`. Raises `Error` if the model cannot honour it."""
        return {"reasoning_effort": effort, "enable_thinking": effort != "none"}

    def usual_variables(self, given: Variables) -> Variables:
        """With `enable_thinking` for the model's own switches, so that a request's overrides a server's."""
        return given

    def answer_variables(self, answer: Constraint | None) -> Variables:
        """Those that show the model what its answer is held to, if its prompts have a place for that."""
        return {}

    def end_tokens(self) -> list[int]:
        """Tokens that end the assistant's turn, whatever the checkpoint's configs say."""
        return []

    @abstractmethod
    def parser(self, start: ReplyStart, functions: Functions, *, skip_special_tokens: bool) -> ReplyParser:
        """For one free reply. Calls are looked for only if there are `functions`."""

    def grammar(self, start: ReplyStart, rules: ReplyRules) -> Lark:
        """Of a whole reply, in which the reasoning is free."""
        if rules.needs_call and not rules.tools:
            raise ConstraintError("tool_choice", "demands a call, and there is no tool to call")
        if rules.tools and not self.takes_tools:
            raise ConstraintError("tools", "cannot be called by this model")
        return self._grammar(start, rules)

    @abstractmethod
    def _grammar(self, start: ReplyStart, rules: ReplyRules) -> Lark: ...

    def constrained_parser(self, start: ReplyStart, rules: ReplyRules) -> ReplyParser:
        """For one reply that follows `grammar(start, rules)`."""
        reader = self._constrained_reader(start, rules)
        # The grammar counts a first token's leading space, so it must not be stripped.
        return TokenParser(reader, self.text_after("."), reader.token_signs, ())

    @abstractmethod
    def _constrained_reader(self, start: ReplyStart, rules: ReplyRules) -> ConstrainedReader: ...

    def text_stream(self, start: ReplyStart) -> TextStream:
        """One reply as a single text, which `render` takes back as an assistant message's content."""
        return self.text_after(start.text)

    def text_after(self, text: str, *, skip_special_tokens: bool = True) -> TextStream:
        """SentencePiece strips a leading space, unless it goes on from earlier text."""
        needs_context = text and not self.tokenizer.is_byte_level
        context = self.tokenizer.encode(text[-1], add_special_tokens=False) if needs_context else ()
        return open_stream(self.tokenizer, context, skip_special_tokens=skip_special_tokens)

    def token_ids(self, *tokens: str) -> list[int]:
        """Of those that the tokenizer has."""
        return [token_id for token_id in map(self.tokenizer.token_id, tokens) if token_id is not None]


class TemplateFormat(ReplyFormat):
    """A format whose prompts are written by the checkpoint's chat template."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        super().__init__(tokenizer)
        source = self.mend(template.source)
        self.template = template if source == template.source else template.with_source(source)

    @staticmethod
    @abstractmethod
    def matches(tokenizer: Tokenizer, source: str) -> bool:
        """Whether a model with this tokenizer and template writes the format."""

    @staticmethod
    def mend(source: str) -> str:
        """The template, less the known faults that no arrangement of the messages avoids."""
        return source

    @property
    def takes_tools(self) -> bool:
        return "tools" in self.template.source

    def render(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        messages = self.with_instructions_in_place(self.with_text_content(messages))
        return self.template.render(messages, variables, self.assistant_markers)

    def with_instructions_in_place(self, messages: Sequence[Message]) -> Sequence[Message]:
        # A template drops a role that it does not know, without a word.
        if "developer" not in self.template.source:
            messages = [_with_role(message, "system") for message in messages]
        late_roles = {message["role"] for message in messages[1:] if is_instruction(message)}
        if not late_roles or late_roles.issubset(self._roles_kept_in_place):
            return messages
        if not self._roles_kept_in_place:
            return late_ones_as_user(messages)
        return [messages[0], *(_with_role(message, self._roles_kept_in_place[0]) for message in messages[1:])]

    @cached_property
    def _roles_kept_in_place(self) -> list[str]:
        roles = ("system", "developer") if "developer" in self.template.source else ("system",)
        return [role for role in roles if keeps_in_place(self.template, role)]

    def with_text_content(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A template that does not expect a list of parts refuses it, or takes it for an empty message."""
        takes_parts = _LOOP_OVER_CONTENT.search(self.template.source)
        # One that asks this drops a tool's result that is other JSON, or takes it for parts.
        takes_json = "content is string" not in self.template.source

        def is_taken(message: Message) -> bool:
            if has_text_parts(message):
                return bool(takes_parts)
            return takes_json or message["role"] != "tool" or isinstance(message.get("content"), str)

        return [
            message if is_taken(message) else {**message, "content": text_of_content(message)}
            for message in messages
        ]


def _with_role(message: Message, role: str) -> Message:
    return {**message, "role": role} if is_instruction(message) else message
