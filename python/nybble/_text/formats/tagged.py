"""What the formats have in common that reason between <think> tags, and mark their calls within the prose."""

import re
from collections.abc import Sequence
from functools import cached_property

from nybble._constraints.kinds import Lark
from nybble._text.constrained.reader import ConstrainedReader
from nybble._text.constrained.tags import CallLayout, ConstrainedTagReader, TaggedReply
from nybble._text.detokenizer import TextStream
from nybble._text.formats.base import ReplyFormat, TemplateFormat, Variables
from nybble._text.formats.history import Message
from nybble._text.markup import PromptText, markup
from nybble._text.parsing.call import Functions
from nybble._text.parsing.prefill import after_prefill
from nybble._text.parsing.reader import TokenParser
from nybble._text.parsing.tags import CLOSE_REASONING, OPEN_REASONING, CallSyntax, TagReader
from nybble._text.reply import ReplyParser, ReplyStart
from nybble._text.rules import ReplyRules

_CLOSE_AND_GAP = re.compile(r"</think>(\n|\\n){2}")  # In a template's source.
_USUAL_CLOSE = re.compile(r"(?<=\n)</think>(?=\n\n)")
_REAL_CLOSE = re.compile(r"""(?<![ `"'])</think>|</think>(?=\n\n)""")


class TaggedReplies(ReplyFormat):
    """How free replies are read, whatever writes the prompts."""

    assistant_markers: tuple[str, ...] = (OPEN_REASONING, CLOSE_REASONING)
    syntax: CallSyntax  # All that a free reply's calls may look like.

    def parser(self, start: ReplyStart, functions: Functions, *, skip_special_tokens: bool) -> ReplyParser:
        markers = [*self.syntax.openers, *self.syntax.closers]
        if not functions and self.syntax.silent_opener:
            markers.remove(self.syntax.silent_opener)
        texts = self.syntax.signs or {marker: marker for marker in markers}
        texts = {OPEN_REASONING: OPEN_REASONING, CLOSE_REASONING: CLOSE_REASONING, **texts}
        tokens = {token: text for marker, text in texts.items() for token in self.token_ids(marker)}
        parser = TokenParser(
            TagReader(self.syntax, functions, start, has_gap=self._has_gap, is_padded=bool(self.padding)),
            self.text_after(start.text, skip_special_tokens=skip_special_tokens),
            tokens,
            self.tokenizer.special_ids - tokens.keys(),
        )
        return after_prefill(parser, start)

    @property
    def _has_gap(self) -> bool:
        return False

    def text_stream(self, start: ReplyStart) -> TextStream:
        stream = super().text_stream(start)
        shows_tags = self.tokenizer.token_id(CLOSE_REASONING) not in self.tokenizer.special_ids
        is_open = start == ReplyStart("reasoning") and shows_tags
        return _AfterOpeningTag(stream, OPEN_REASONING + self.padding) if is_open else stream


class TaggedFormat(TaggedReplies, TemplateFormat):
    layout: CallLayout  # The one way in which a constrained reply writes them.

    def arrange(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The history in a shape of which the template drops and refuses nothing."""
        return messages

    def render(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        if "reasoning_content" in self.template.source:
            messages = [_guard_quoted_close(message) for message in messages]
        text = super().render(self.arrange(messages), variables)
        must_not_think = variables.get("reasoning_effort") == "none" and not variables.get("enable_thinking")
        if must_not_think and _opens_reasoning(text):
            return text + markup(self.padding + CLOSE_REASONING + self.padding * 2)
        return text

    def reply_start(self, prompt: str) -> ReplyStart:
        if _opens_reasoning(prompt):
            return ReplyStart("reasoning")
        return ReplyStart("answer" if prompt.rstrip().endswith(CLOSE_REASONING) else "turn")

    def may_reason(self, start: ReplyStart) -> bool:
        # A model that never reasons would not find its way out again.
        has_learnt = CLOSE_REASONING in self.template.source
        return start.section == "reasoning" or (start.section == "turn" and has_learnt)

    def _open_reasoning(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        text = self.render(messages, {**variables, "enable_thinking": True})
        return text if _opens_reasoning(text) else text + markup(OPEN_REASONING + self.padding)

    @cached_property
    def _has_gap(self) -> bool:
        return bool(_CLOSE_AND_GAP.search(self.template.source))

    def _grammar(self, start: ReplyStart, rules: ReplyRules) -> Lark:
        return self._reply(start, rules).grammar()

    def _constrained_reader(self, start: ReplyStart, rules: ReplyRules) -> ConstrainedReader:
        return ConstrainedTagReader(self._reply(start, rules))

    def _reply(self, start: ReplyStart, rules: ReplyRules) -> TaggedReply:
        may_open_reasoning = start.section == "turn" and self.may_reason(start)
        return TaggedReply(self.tokenizer, self.layout, rules, start, may_open_reasoning)


class _AfterOpeningTag:
    """Where the prompt opens the reasoning, the reply's text still has both tags."""

    def __init__(self, stream: TextStream, opening: str) -> None:
        self._stream = stream
        self._opening = opening

    def push(self, token_id: int) -> str:
        opening, self._opening = self._opening, ""
        return opening + self._stream.push(token_id)

    def finish(self) -> str:
        return self._stream.finish()


def _opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN_REASONING)


def _guard_quoted_close(message: Message) -> Message:
    """Unless it is given the reasoning apart, a template drops all of an answer before its last </think>."""
    content = message.get("content")
    if message["role"] != "assistant" or "reasoning_content" in message or not isinstance(content, str):
        return message
    real = _USUAL_CLOSE.search(content) or _REAL_CLOSE.search(content)
    closes = content.count(CLOSE_REASONING)
    if closes == 0 or (closes == 1 and (real or content.startswith(OPEN_REASONING))):
        return message
    reasoning, answer = (content[: real.start()], content[real.end() :]) if real else ("", content)
    reasoning = reasoning.removeprefix(OPEN_REASONING).strip("\n")
    return {**message, "reasoning_content": reasoning, "content": answer.lstrip("\n")}
