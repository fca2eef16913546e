"""Constrained replies of DeepSeek-V4: any reasoning, then an answer or prose, and at most one block of calls.

No text matches DSML's token. So that token alone says where prose or a value ends, and either may hold any
characters. The "<" or "</" before it is part of the same terminal, since the lexer would not give it back.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from nybble._constraints.kinds import ConstraintError, JsonSchema, Lark, literal
from nybble._text.constrained.bare_values import Spellings
from nybble._text.constrained.json_arguments import JSON_ARGUMENTS
from nybble._text.constrained.listing import json_value, listed_parameters
from nybble._text.constrained.reader import ConstrainedReader, copy_through, expect, text_through
from nybble._text.constrained.writer import ANYTHING, TEXT, GrammarWriter, either
from nybble._text.parsing.call import Call
from nybble._text.parsing.dsml import DSML, read_value
from nybble._text.parsing.json_reader import DamagedError
from nybble._text.parsing.json_text import escape
from nybble._text.parsing.source import Waiting
from nybble._text.parsing.tags import CLOSE_REASONING, OPEN_REASONING
from nybble._text.reply import ReplyStart
from nybble._text.rules import ReplyRules, Tool
from nybble._text.tokenizer import Tokenizer

# What follows the token in each tag.
_BLOCK, _BLOCK_END = "tool_calls>\n", "tool_calls>"
_INVOKE_END = "invoke>\n"
_PARAMETER, _PARAMETER_END = 'parameter name="', "parameter>\n"
_AFTER_KEY, _AS_TEXT, _AS_JSON = '" string="', 'true">', 'false">'
_ANY_KEY = r'/[^"\n]{1,256}/'


@dataclass(frozen=True)
class DsmlReply:
    """All that its grammar and its reader depend on."""

    tokenizer: Tokenizer
    rules: ReplyRules
    start: ReplyStart
    may_open_reasoning: bool


def _invoke_head(name: str) -> str:
    return f'invoke name="{name}">\n'


class DsmlGrammar:
    def __init__(self, reply: DsmlReply) -> None:
        self._reply = reply
        self._grammar = GrammarWriter(reply.tokenizer)
        self._token = self._grammar.marker(DSML)

    def write(self) -> Lark:
        reply, grammar = self._reply, self._grammar
        reasoning = ""
        if reply.start.section == "reasoning":
            reasoning = self._reasoning()
        elif reply.may_open_reasoning:
            reasoning = f"({grammar.opening(OPEN_REASONING)} {self._reasoning()})?"
        return grammar.finish(f"{reasoning} {self._after_reasoning()}")

    def _reasoning(self) -> str:
        """It may hold drafts of calls. The other added tokens are for control, though few are special."""
        found = map(self._reply.tokenizer.token_id, (OPEN_REASONING, DSML))
        tokens = [token for token in found if token is not None]
        return self._grammar.free_text(tokens, CLOSE_REASONING, self._reply.rules.reasoning_budget)

    def _after_reasoning(self) -> str:
        rules, grammar, token = self._reply.rules, self._grammar, self._token
        if not rules.tools:
            return TEXT if rules.answer is None else grammar.part(rules.answer)
        call = grammar.rule(f'"<" {token} {either(self._call(*entry) for entry in rules.tools.items())}')
        calls = call + "+" * rules.allows_parallel_calls
        block = f'{token} {literal(_BLOCK)} {calls} "</" {token} {literal(_BLOCK_END)}'
        if rules.allows_prose:
            prose = grammar.terminal(f'{ANYTHING} "<"')
            return either([TEXT, f"{prose} {block}"])
        block = rf"/(\n\n)?</ {block}"
        return (
            block if rules.needs_call or rules.answer is None else either([grammar.part(rules.answer), block])
        )

    def _call(self, name: str, tool: Tool) -> str:
        if "\n" in name:
            raise ConstraintError(tool.label, "has a line break in its name")
        return (
            f'{literal(_invoke_head(name))} {self._arguments(tool)} "</" {self._token} {literal(_INVOKE_END)}'
        )

    def _arguments(self, tool: Tool) -> str:
        """A call without any has an empty line in their place."""
        if not tool.is_strict:
            return self._any_arguments
        listed = listed_parameters(self._grammar, tool, barred='"\n')
        if listed is None:
            return JSON_ARGUMENTS.write(self._grammar, tool) + r' "\n"'
        parameters = " ".join(
            self._parameter(literal(_PARAMETER + key + _AFTER_KEY), self._value(key, schema, tool))
            + "?" * (not is_required)
            for key, schema, is_required in listed
        )
        if any(is_required for _, _, is_required in listed):
            return parameters
        return either([parameters, r'"\n"']) if parameters else r'"\n"?'

    @cached_property
    def _any_arguments(self) -> str:
        head = self._grammar.terminal(f"{literal(_PARAMETER)} {_ANY_KEY} {literal(_AFTER_KEY)}")
        value = either([self._text(ANYTHING), self._json(self._grammar.part(JsonSchema({})))])
        return self._grammar.rule(rf'{self._parameter(head, value)}* | "\n"')

    def _parameter(self, head: str, value: str) -> str:
        """`value` starts within the opening tag, and ends before the closing tag's token."""
        return f'("<" {self._token} {head} {value} {self._token} {literal(_PARAMETER_END)})'

    def _value(self, key: str, schema: Any, tool: Tool) -> str:
        grammar = self._grammar
        if key in tool.patterns:
            regex = replace(tool.patterns[key], ending="</", may_hold_ending=True)
            return f"{literal(_AS_TEXT)} {grammar.part(regex)}"
        spellings = Spellings(schema, tool.parameters, end=None)
        grammar.steps += spellings.steps
        choices = []
        if strings := spellings.strings:
            words = either(literal(text + "</") for text in strings)
            choices.append(f"{literal(_AS_TEXT)} {grammar.terminal(words)}")
        if spellings.lengths:
            least, most = spellings.lengths
            choices.append(self._text(f"/(?s:.{{{least},{'' if most is None else most}}})/"))
        if not choices or spellings.has_other_values:
            choices.append(self._json(json_value(grammar, schema, tool)))
        return either(choices)

    def _text(self, pattern: str) -> str:
        return f"{literal(_AS_TEXT)} " + self._grammar.terminal(f'{pattern} "</"')

    def _json(self, part: str) -> str:
        return f'{literal(_AS_JSON)} {part} "</"'


class ConstrainedDsmlReader(ConstrainedReader):
    def __init__(self, reply: DsmlReply) -> None:
        super().__init__(reply.tokenizer, (OPEN_REASONING, CLOSE_REASONING, DSML), reply.rules)
        self._may_open_reasoning = reply.may_open_reasoning
        self._opening, self._closing = f"<{self.signs[DSML]}", f"</{self.signs[DSML]}"
        self._names = {self._opening + _invoke_head(name): name for name in reply.rules.tools}
        if reply.start.section == "reasoning":
            self.enter("reasoning")

    def read(self) -> Waiting[None]:
        source = self.source
        if self._may_open_reasoning and (yield from source.take(self.signs[OPEN_REASONING])):
            self.enter("reasoning")
        if self.section == "reasoning":
            yield from self.prose_through([self.signs[CLOSE_REASONING]])
            self.enter("answer")
        starts = [gap + self._opening for gap in ("\n\n", "\n", "")] if self.rules.tools else []
        if self.rules.needs_call:
            yield from source.take(*starts)
        else:
            yield from self.prose_through(starts)
        try:
            yield from expect(source, _BLOCK)
            while head := (yield from source.take(*self._names)):
                call = self.new_call(self._names[head])
                call.send()
                yield from self._read_arguments(call, self.rules.tools[call.name])
                yield from expect(source, self._closing + _INVOKE_END)
        except DamagedError:
            pass  # There was no block, or the token limit has cut it.

    def _read_arguments(self, call: Call, tool: Tool) -> Waiting[None]:
        source = self.source
        if (yield from source.peek()) == "{":
            yield from JSON_ARGUMENTS.read(source, call, tool)
            return (yield from expect(source, "\n"))
        copy = partial(copy_through, source, [self._closing])
        while (yield from source.take(self._opening + _PARAMETER)):
            key = yield from text_through(source, _AFTER_KEY)
            if not (kind := (yield from source.take(_AS_TEXT, _AS_JSON))):
                raise DamagedError
            if not tool.is_strict:
                yield from read_value(source, call, key, kind == _AS_TEXT, copy)
            elif kind == _AS_JSON:
                call.begin_argument(key)
                yield from copy(call.write)
            else:
                call.begin_argument(key)
                call.write('"')
                yield from copy(lambda text: call.write(escape(text)))
                call.write('"')
            yield from expect(source, _PARAMETER_END)
        yield from source.take("\n")
        if not (yield from source.sees(["</"])):
            raise DamagedError  # More parameters may have been to come.
        call.close()
