"""DeepSeek-V4's format. Its checkpoints have no chat template, so nybble writes the prompts itself."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from nybble import _arguments
from nybble._constraints.kinds import Constraint, JsonSchema, Lark
from nybble._core import Error
from nybble._text.chat_template import ChatTemplate
from nybble._text.constrained.dsml import ConstrainedDsmlReader, DsmlGrammar, DsmlReply
from nybble._text.constrained.reader import ConstrainedReader
from nybble._text.formats import deepseek_prompt, deepseek_texts
from nybble._text.formats.base import Variables
from nybble._text.formats.history import Message, with_objects_as_arguments
from nybble._text.formats.tagged import TaggedFormat, TaggedReplies
from nybble._text.markup import PromptText
from nybble._text.parsing.dsml import DSML, SYNTAX
from nybble._text.parsing.tags import OPEN_REASONING
from nybble._text.reply import ReplyStart
from nybble._text.rules import ReplyRules
from nybble._text.tokenizer import Tokenizer

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The efforts that add a paragraph. Each release has xhigh where DeepSeek's own API puts it.
_FIRST_RELEASE = {"xhigh": deepseek_texts.THOROUGH, "max": deepseek_texts.THOROUGH}
_RELEASE_0731 = _FIRST_RELEASE | {"high": deepseek_texts.THOROUGH, "max": deepseek_texts.EXHAUSTIVE}
_MODES = {"thinking": True, "chat": False}


class Dsml(TaggedReplies):
    """Its replies and its switches, whatever writes the prompts."""

    assistant_markers = (*TaggedReplies.assistant_markers, DSML)
    padding = ""
    has_message_extras = True
    syntax = SYNTAX

    def usual_variables(self, given: Variables) -> Variables:
        """vLLM's and SGLang's users send `thinking`, and DeepSeek's own encoder takes `thinking_mode`."""
        variables = dict(given)
        switches = {
            name: _arguments.flag(name, value)
            for name in ("enable_thinking", "thinking")
            if (value := variables.pop(name, None)) is not None
        }
        if (mode := variables.pop("thinking_mode", None)) is not None:
            if not isinstance(mode, str) or mode not in _MODES:
                raise Error("thinking_mode must be thinking or chat")
            switches["thinking_mode"] = _MODES[mode]
        if len(set(switches.values())) > 1:
            raise Error(f"{' and '.join(switches)} disagree on whether the model thinks: give only one")
        if switches or variables.get("reasoning_effort") == "none":
            variables["enable_thinking"] = any(switches.values())
        return variables

    def end_tokens(self) -> list[int]:
        return self.token_ids(deepseek_prompt.END)

    def _grammar(self, start: ReplyStart, rules: ReplyRules) -> Lark:
        return DsmlGrammar(self._dsml_reply(start, rules)).write()

    def _constrained_reader(self, start: ReplyStart, rules: ReplyRules) -> ConstrainedReader:
        return ConstrainedDsmlReader(self._dsml_reply(start, rules))

    def _dsml_reply(self, start: ReplyStart, rules: ReplyRules) -> DsmlReply:
        return DsmlReply(self.tokenizer, rules, start, start.section == "turn" and self.may_reason(start))


class DeepSeek(Dsml):
    def __init__(self, tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
        super().__init__(tokenizer)
        # The releases share one tokenizer. Only the later has DSpark's draft blocks.
        self._paragraphs = _RELEASE_0731 if config.get("dspark_block_size") else _FIRST_RELEASE

    @staticmethod
    def matches(tokenizer: Tokenizer) -> bool:
        """V3.2 has DSML too, but other prompts, and no token for a reminder."""
        return tokenizer.possible_markup.issuperset((DSML, deepseek_prompt.USER, deepseek_prompt.REMINDER))

    @property
    def takes_tools(self) -> bool:
        return True

    def render(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        variables = self.usual_variables(variables)
        effort = variables.get("reasoning_effort")
        if effort is not None:
            _check_effort(effort)
        settings = deepseek_prompt.Settings(
            thinks=variables.get("enable_thinking", True),
            effort_paragraph=self._paragraphs.get(effort or "", ""),
            drops_reasoning=_arguments.flag("drop_thinking", variables.get("drop_thinking", True)),
            tools=variables.get("tools"),
            response_format=variables.get("response_format"),
            opens_turn=bool(variables.get("add_generation_prompt", True)),
        )
        return deepseek_prompt.write_prompt(messages, settings)

    def reply_start(self, prompt: str) -> ReplyStart:
        reasons = prompt.endswith(deepseek_prompt.ASSISTANT + OPEN_REASONING)
        return ReplyStart("reasoning" if reasons else "answer")

    def _open_reasoning(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        return self.render(messages, {**self.usual_variables(variables), "enable_thinking": True})

    def effort_variables(self, effort: str) -> Variables:
        _check_effort(effort)
        return super().effort_variables(effort)

    def answer_variables(self, answer: Constraint | None) -> Variables:
        if not isinstance(answer, JsonSchema):
            return {}
        try:
            schema = json.loads(answer.schema) if isinstance(answer.schema, str) else answer.schema
        except (ValueError, RecursionError):
            return {}  # The compiler says what is wrong with it.
        return {"response_format": schema} if isinstance(schema, Mapping) else {}


class DeepSeekTemplate(Dsml, TaggedFormat):
    """With a template that the user gives, or that came with a converted checkpoint."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        super().__init__(tokenizer, template)
        # One that was not made from DeepSeek's whole encoding would drop them without a word.
        self.has_message_extras = "latest_reminder" in template.source

    @staticmethod
    def matches(tokenizer: Tokenizer, source: str) -> bool:
        return DSML in source and DSML in tokenizer.possible_markup

    def arrange(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [with_objects_as_arguments(deepseek_prompt.with_reasoning_apart(turn)) for turn in messages]

    def render(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        variables = self.usual_variables(variables)
        if (thinks := variables.get("enable_thinking")) is not None:  # Templates differ in which they read.
            variables = {**variables, "thinking": thinks, "thinking_mode": "thinking" if thinks else "chat"}
        return super().render(messages, variables)

    def _open_reasoning(self, messages: Sequence[Message], variables: Variables) -> PromptText:
        return super()._open_reasoning(messages, self.usual_variables(variables))


def _check_effort(effort: object) -> None:
    if effort not in _EFFORTS:
        raise Error(f"reasoning_effort must be one of {', '.join(_EFFORTS)}")
